"""TREC's question classification (Li and Roth, 2002) as task files, and its reward."""

import argparse
import json
import re
from pathlib import Path

WORDS = {
    "HUM": "person",
    "LOC": "place",
    "NUM": "number",
    "ENTY": "thing",
    "DESC": "explanation",
    "ABBR": "abbreviation",
}
# Ours, not the data set's. With them the untrained model knows the form, so a gain is not merely one of form.
EXAMPLES = {
    "Which town lies at the mouth of the Tyne ?": "place",
    "Why does bread go stale ?": "explanation",
    "Who designed the first lighthouse ?": "person",
    "What is RSVP short for ?": "abbreviation",
    "What wood are oboes made of ?": "thing",
    "How many keys has an accordion ?": "number",
}
SYSTEM = f"Do not answer the question. Say in one word what it asks for: {', '.join(WORDS.values())}."


def score(reply: str, ground_truth: str) -> float:
    """The first of the six words that the reply holds is its answer, whatever stands around it."""
    named = re.search(rf"\b({'|'.join(WORDS.values())})", reply.lower())
    return float(named is not None and named[1] == ground_truth)


def as_task(line: str) -> dict:
    """A line is `NUM:date When did it end ?`."""
    label, question = line.split(" ", 1)
    prompt = [{"role": "system", "content": SYSTEM}]
    for example, word in EXAMPLES.items():
        prompt += [{"role": "user", "content": example}, {"role": "assistant", "content": word}]
    prompt.append({"role": "user", "content": question.strip()})
    return {"data_source": "trec", "prompt": prompt, "reward_model": {"ground_truth": WORDS[label.split(":")[0]]}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="NLTK's corpora/qc, which has train.txt and test.txt")
    parser.add_argument("--out", type=Path, default=Path("data/trec"))
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        lines = (flags.corpus / f"{split}.txt").read_text(encoding="latin-1").splitlines()
        tasks = [as_task(line) for line in lines if line.strip()]
        (flags.out / f"{split}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
        answers = [task["reward_model"]["ground_truth"] for task in tasks]
        commonest = max(map(answers.count, WORDS.values())) / len(answers)
        print(f"{split}: {len(tasks)} questions, {commonest:.1%} of them in the commonest class")


if __name__ == "__main__":
    main()
