"""A tiny model learns one-line repairs through a real shell, on generated tasks in Harbor's format.

python examples/repair/one_line.py
"""

import json
import random
from pathlib import Path

import spa_rl

OPERATORS = {"sum": "+", "difference": "-", "quotient": "//", "remainder": "%"}
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def new_task(number: int) -> tuple[str, str, str, str]:
    """What to tell the agent, the broken file, its operator, and the right one."""
    rng = random.Random(number)
    wanted, written = rng.sample(list(OPERATORS), 2)
    left, right = rng.sample("abcdxyz", 2)
    code = f"def f({left}, {right}):\n    return {left} {OPERATORS[written]} {right}\n"
    return f"Report {number}: f in calc.py should give the {wanted}.", code, OPERATORS[written], OPERATORS[wanted]


def replacing(old: str, new: str) -> str:
    return f"sed -i 's| {old} | {new} |' calc.py"


def write_task(number: int, folder: Path) -> None:
    instruction, code, written, wanted = new_task(number)
    check = f"from calc import f; assert f(17, 5) == 17 {wanted} 5 and f(40, 7) == 40 {wanted} 7"
    files = {
        "instruction.md": instruction,
        "task.toml": "[verifier]\ntimeout_sec = 10\n",
        "environment/Dockerfile": "FROM python:3.11-slim\nWORKDIR /app\nCOPY calc.py .\n",
        "environment/calc.py": code,
        "solution/solve.sh": replacing(written, wanted),
        "tests/test.sh": f"python -S -c '{check}'\necho $((! $?)) > /logs/verifier/reward.txt\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def dialogue(number: int) -> dict:
    """A tiny model must first learn to talk. It imitates one who reads the file, and then guesses the operator."""
    instruction, code, written, _ = new_task(number)
    guess = random.Random(f"guess {number}").choice(list(OPERATORS.values()))
    pages = [instruction, *(f"<returncode>0</returncode>\n<output>\n{output}</output>" for output in (code, ""))]
    messages = []
    for page, command in zip(pages, ["cat calc.py", replacing(written, guess), SUBMIT], strict=True):
        messages.append({"role": "user", "content": page})
        messages.append({"role": "assistant", "content": f"```mswea_bash_command\n{command}\n```"})
    return {"messages": messages}


if __name__ == "__main__":
    data = Path("runs/one-line-tasks")
    for number in range(600):
        write_task(number, data / ("test" if number < 100 else "train") / f"report-{number}")
    (data / "dialogues.json").write_text(json.dumps([dialogue(number) for number in range(150, 600)]))
    print(spa_rl.train(Path(__file__).with_name("recipe.toml"), "runs/one-line")["changes"]["avg_reward"])
