"""Files as people have them."""

import copy
import gzip
import json
import pickle
import tracemalloc

import pyarrow as pa
import pytest
from helpers import load, summary
from pyarrow import ipc, parquet

from spa_rl.cli import main
from spa_rl.cli.checking import check_file
from spa_rl.data import records as reader
from spa_rl.data.episode import read_episodes
from spa_rl.data.experts import read_experts
from spa_rl.models.packing import Pack
from spa_rl.runtime.errors import UserError


@pytest.fixture
def clean(shop_folder):
    return load(shop_folder / "webshop_sft.json")[:12]


@pytest.fixture
def checked(capsys):
    def run(*arguments):
        main(["data", "check", *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def arrow(records, writer):
    table, sink = pa.Table.from_pylist(records), pa.BufferOutputStream()
    with writer(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


CONTAINERS = {
    "array": lambda records: json.dumps(records).encode(),
    "indented array": lambda records: b"\n " + json.dumps(records, indent=2).encode() + b"\n\n",
    "indented objects": lambda records: "\n".join(json.dumps(record, indent=2) for record in records).encode(),
    "lines, no last newline": lambda records: lines(records).strip().encode(),
    "mark, CRLF and blank lines": lambda records: ("\n" + lines(records)).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": lambda records: lines(records).encode("utf-16"),
    "utf-16 with no mark": lambda records: json.dumps(records).encode("utf-16-be"),
    "gzip": lambda records: gzip.compress(lines(records).encode()),
    "parquet": lambda records: arrow(records, parquet.ParquetWriter),
    "gzipped parquet": lambda records: gzip.compress(arrow(records, parquet.ParquetWriter)),
    "arrow file": lambda records: arrow(records, ipc.new_file),
    "arrow stream": lambda records: arrow(records, ipc.new_stream),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_reads_alike_whatever_its_name(container, clean, experts, tasks, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK", 97)
    (tmp_path / "data.parquet").write_bytes(CONTAINERS[container](clean))
    assert list(read_experts(tmp_path / "data.parquet", tasks.read_dialogue)) == experts[:12]


def test_a_folder_is_read_in_natural_order_without_its_notes(clean, experts, tasks, tmp_path):
    for number, (record, write) in enumerate(zip(clean, CONTAINERS.values(), strict=True)):
        (tmp_path / f"part-{number}").write_bytes(write([record]))
    for name in ("README.md", "dataset_info.json", ".DS_Store"):
        (tmp_path / name).write_text("notes")
    assert list(read_experts(tmp_path, tasks.read_dialogue)) == experts[:12]


def each(change):
    return lambda record: record | {"conversations": [change(said) for said in record["conversations"]]}


def before(*pairs):
    said = [{"from": speaker, "value": text} for speaker, text in pairs]
    return lambda record: record | {"conversations": said + record["conversations"]}


def text(old, new):
    return each(lambda said: said | {"value": said["value"].replace(old, new)})


def as_messages(record):
    roles = {"human": "User", "gpt": "ASSISTANT"}
    said = [{"role": roles[said["from"]], "content": said["value"]} for said in record["conversations"]]
    return {"id": record["id"], "messages": said}


SPELLINGS = {
    "messages": as_messages,
    "capitals": each(lambda said: said | {"from": said["from"].upper()}),
    "text parts": each(lambda said: {"role": said["from"], "content": [{"type": "text", "text": said["value"]}]}),
    "loss flags": each(lambda said: said | {"loss": said["from"] == "gpt" or None}),
    "system message": before(("system", "Be brief.")),
    "OK": before(("human", "Rules."), ("gpt", "OK")),
    "system and Ok.": before(("System", "Be brief."), ("human", "Rules."), ("gpt", "Ok.")),
    "last observation": lambda r: r | {"conversations": [*r["conversations"], {"from": "human", "value": "Thanks"}]},
    "id as text": lambda record: record | {"id": str(record["id"]), "reward": "0.5"},
    "id with a name": lambda record: record | {"id": f"webshop_{record['id']}", "reward": None},
    "bare pages": text("Observation:\n", ""),
    "page after a space": text("Observation:\n", "Observation: "),
    "action on its own line": text("\nAction: ", "\r\n\r\nAction:\r\n"),
    "bold label": text("Action: ", "**Action:** "),
    "full-width colon": text("Action: ", "Action\uff1a"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_as_the_clean_file(spelling, clean, experts, tasks, tmp_path):
    (tmp_path / "data").write_text(lines(map(SPELLINGS[spelling], clean)), encoding="utf-8")
    read = read_experts(tmp_path / "data", tasks.read_dialogue)
    assert [(one.task, one.turns) for one in read] == [(one.task, one.turns) for one in experts[:12]]


def test_a_reply_without_loss_is_context_and_is_not_trained_on(clean, tasks, renderer, tmp_path):
    clean[0]["conversations"][1]["loss"] = False
    (tmp_path / "data").write_text(lines(clean[:1]))
    [episode] = map(renderer.tokenize, read_experts(tmp_path / "data", tasks.read_dialogue))
    trained = Pack.predicting_replies([episode])[1].tolist()
    assert trained == [token for turn in episode.turns[1:] for token in turn.reply_ids]


def count_replies(records, key, n_earlier):
    return sum(
        sum(said.get("from", said.get("role")) in ("gpt", "assistant") for said in record[key]) - n_earlier
        for record in records
    )


def test_every_real_file_has_the_counts_that_a_plain_reading_gives(data, checked):
    steps = data / "spa-rl-files"
    expected = {
        data / "webshop-1k/conformance/episodes.jsonl.gz": (266, 1715),
        data / "gsm8k/test.jsonl": (1319, 0),
        data / "gsm8k/test_verl.parquet": (1319, 0),
    }
    for path, key in [
        (data / "webshop-1k/webshop_sft.json", "conversations"),
        (data / "dialogues/agenttraj_verl.parquet", "conversations"),
        (steps / "exploration.json", "conversations"),
        (steps / "exploration_inference_results_webshop.json", "conversations"),
        (steps / "webshop_traj_0.json", "agent_conversations"),
    ]:
        records = parquet.read_table(path).to_pylist() if path.suffix == ".parquet" else load(path)
        # Each has an OK, and step 8's file an example of four actions too.
        expected[path] = len(records), count_replies(records, key, 5 if key == "agent_conversations" else 1)
    responses = load(steps / "sampled_data_rl_training_webshop.json")["response"]
    expected[steps / "sampled_data_rl_training_webshop.json"] = len(responses), sum(len(one) - 1 for one in responses)
    for path, counts in expected.items():
        metrics = checked(path)
        assert (metrics["records"], metrics["actions"], metrics["dropped"]) == (*counts, 0), path.name


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"conversations": [', "not valid JSON"),
        (b"[1, 2]", "not an object"),
        (b'{"id": 3}', "neither conversations nor messages"),
        (b'{"messages": [{"role": "narrator", "content": "x"}]}', "should be 'system', 'user' or 'assistant'"),
        (b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "neither UTF-8 nor UTF-16"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "neither UTF-8 nor UTF-16"),
        (b'{"messages": [{"role": "user", "content": "' + b"x" * 1_000_001 + b'"}]}', "at most 1000000"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "deeper than the limit of 64"),
        (b'{"a":' * 100_000, "deeper than the limit of 64"),
        (b'{"id": ' + b"9" * 5000 + b"}", "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_or_on_request_skipped_and_counted(line, reason, clean, tmp_path, refused, checked):
    path = tmp_path / "data.jsonl"
    path.write_bytes(lines(clean[:2]).encode() + line + b"\n" + lines(clean[2:]).encode())
    message = refused("data", "check", path)
    assert f"{path}, record 3" in message and reason in message
    metrics = checked(path, "--skip-bad")
    assert (metrics["records"], metrics["episodes"], metrics["dropped"]) == (13, 12, 1)


@pytest.mark.parametrize("container", ["array", "indented objects", "gzip", "parquet", "arrow file", "arrow stream"])
def test_a_file_that_was_cut_off_is_refused_even_when_skipping(container, clean, tmp_path, refused):
    (tmp_path / "data").write_bytes(CONTAINERS[container](clean)[:-300])
    assert "Repair or replace the file" in refused("data", "check", tmp_path / "data", "--skip-bad")


@pytest.mark.parametrize("opening", [b'{"a": "', b'[{"a": "', b"[[["])
def test_an_endless_record_is_refused_at_the_limit(opening, tmp_path, refused):
    (tmp_path / "data").write_bytes(
        gzip.compress(opening) + gzip.compress(opening[-1:].replace(b'"', b"x") * 10**6) * 5000
    )
    assert "than the limit of 64" in refused("data", "check", tmp_path / "data")


def test_the_first_line_decides_between_json_lines_and_indented_objects(tmp_path):
    (tmp_path / "data").write_text('{}\n{\n  "a": 1\n}')
    with pytest.raises(UserError, match="record 2: it is not valid JSON"):
        list(reader.read_records(tmp_path / "data", dict))


def test_pickles_newer_formats_and_empty_files_are_refused(clean, tmp_path, refused):
    for content, message in [
        (pickle.dumps(clean), "is a pickle"),
        (b'{"version": 2, "turns": []}', "format version 2, and this spa-rl reads 1. Upgrade"),
        (b"", "holds no records"),
        (b"[ ]", "holds no records"),
    ]:
        (tmp_path / "data").write_bytes(content)
        assert message in refused("data", "check", tmp_path / "data", "--skip-bad")


@pytest.mark.parametrize("container", ["array", "gzip"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_episodes(container, clean, tmp_path):
    peaks = []
    for copies in (20, 200):
        (tmp_path / "data").write_bytes(CONTAINERS[container](clean * copies))
        tracemalloc.start()
        assert check_file(tmp_path / "data", False, None)["episodes"] == 12 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_replaying_names_the_episodes_whose_pages_are_not_the_shops(clean, shop_folder, tmp_path, checked):
    clean[4] = copy.deepcopy(clean[4])
    clean[4]["conversations"][2]["value"] += " [SEP] B0ELSEWHERE"
    (tmp_path / "data").write_text(lines(clean))
    mismatches = checked(tmp_path / "data", "--shop", shop_folder)["mismatches"]
    assert mismatches == ["record 5: its page 2 is not the one that this shop shows"]


def test_a_run_stops_at_a_bad_record_unless_asked_to_skip(shop_folder, tmp_path, refused):
    (tmp_path / "data").write_text(lines([*load(shop_folder / "webshop_sft.json")[700:704], {"id": 1}]), "utf-16")
    command = ["sft", "smoke", "--out", str(tmp_path), f"shop.path={shop_folder}", f"sft.data={tmp_path / 'data'}"]
    assert "record 5" in refused(*command)
    main([*command, "skip_bad_records=true", "pretrain.steps=1"])
    assert (summary(tmp_path, "experts")["skipped_bad_records"], summary(tmp_path, "sft")["episodes"]) == (1, 4)


@pytest.mark.parametrize("name", ["out.json", "out.jsonl", "out.parquet"])
def test_exported_episodes_read_back_the_same(name, shopper, tmp_path, refused):
    main(["data", "export", str(shopper.folder / "eval"), "--out", str(tmp_path / name)])
    rows = list(reader.read_records(tmp_path / name, dict))
    for row, episode in zip(rows, read_episodes(shopper.folder / "eval"), strict=True):
        assert (row["id"], row["reward"]) == (episode.task, episode.outcome)
        said = [(said["from"], said["value"]) for said in row["conversations"]]
        assert said == [pair for turn in episode.turns for pair in (("human", turn.observation), ("gpt", turn.reply))]
    assert "Give a new file" in refused("data", "export", shopper.folder / "eval", "--out", tmp_path / name)
    with pytest.raises(UserError, match="Check the path"):
        list(reader.read_records(tmp_path / "absent", dict))
