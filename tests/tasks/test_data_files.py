"""Files as people bring them give the clean file's records, or a message that names the cause."""

import csv
import json
import random
import zipfile

import fsspec
import pyarrow.feather
import pyarrow.parquet
import pytest
import yaml

from hydraspeed.errors import ConfigError
from hydraspeed.files import read_text
from hydraspeed.tasks.hf.reader import Reader
from hydraspeed.tasks.hf.rows import rows
from hydraspeed.tasks.hf.sources import DataFile, held_out_by_name
from tests.tasks.tiny_models import turns

PAIRS = [["Is it?", "No"], ["Count", "007"], ['Say "é"', "12:30"]]
RECORDS = [{"messages": turns(*each)} for each in PAIRS]
LINES = "".join(f"{json.dumps(each)}\n" for each in RECORDS)
TABLE = "question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in PAIRS)


def read(path, rules=2):
    reader = Reader(rules=rules)
    files = reader.sources(str(path), "key")[""].files
    reader.check(files)
    return [
        content
        for file in files
        for content in (
            ["".join(file.chunks())]
            if file.kind == "text"
            else [[each["content"] for each in record.content.messages] for _, record in reader.records(file)]
        )
    ]


def write(folder, files):
    for name, text in files.items():
        with fsspec.open(folder / name, "wt", compression="infer", encoding="utf-8") as file:
            file.write(text)
    return folder


TEXTS = {
    "a.jsonl.txt": LINES,
    "a.txt": LINES,
    "array": json.dumps(RECORDS, indent=2),
    "array.txt": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pretty.json": json.dumps({"rows": RECORDS}, indent=1),
    "objects.jsonl": "\n".join(json.dumps(each, indent=1) for each in RECORDS),
    "lists.jsonl": "\n".join(json.dumps(each["messages"]) for each in RECORDS),
    "nan.json": json.dumps([RECORDS[0], RECORDS[1] | {"score": float("nan"), "id": 10**30}, RECORDS[2]]),
    "comma.json": json.dumps(RECORDS)[:-1] + ",\n]",
    "a.yaml": yaml.safe_dump(RECORDS),
    "documents.yml": yaml.safe_dump_all(RECORDS),
    "wrapped.yaml": yaml.safe_dump({"data": RECORDS}),
    "by_hand.txt": "".join(f"- question: {question}\n  answer: {answer}\n" for question, answer in PAIRS),
    "a.csv.txt": TABLE,
    "table": TABLE,
    "report.csv": "My report\n\n" + TABLE,
    **{f"a.jsonl.{ending}": LINES for ending in ("gz", "zst", "xz", "bz2", "zip")},
    "a.csv.zst": TABLE,
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_alone_and_in_a_folder(tmp_path, name):
    write(
        tmp_path, {name: TEXTS[name], "NOTES.md": "On these chats", "config.yaml": "lr: 1", "plot.png": "?"}
    )
    assert read(tmp_path / name) == read(tmp_path) == PAIRS


@pytest.mark.parametrize(
    "text",
    [
        "[1] A note\n",
        '{"a": 1}\nis an object.\n',
        "user: Hi\nassistant: Ho\n",
        "- one: 1\n",
        "| question | answer |\n",
        "Question, and answer\n",
    ],
)
def test_a_text_that_resembles_records_is_a_text(tmp_path, text):
    assert read(write(tmp_path, {"a.txt": text}) / "a.txt") == [text]


def test_an_archive_is_a_folder(tmp_path):
    first, rest = LINES.split("\n", 1)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, text in {
            "d/b.jsonl": rest,
            "d/a.jsonl": first,
            "d/README.md": "?",
            "__MACOSX/d/a.jsonl": "?",
        }.items():
            archive.writestr(name, text)
    assert read(tmp_path / "a.zip") == read(tmp_path) == PAIRS
    with pytest.raises(ConfigError, match="not of one file"):
        read_text(tmp_path / "a.zip", "key")


def test_a_file_beside_its_compressed_copy_is_read_once(tmp_path):
    assert read(write(tmp_path, {"a.jsonl": LINES, "a.jsonl.gz": LINES})) == PAIRS
    assert len(read(write(tmp_path, {"a.jsonl.gz": LINES * 2}))) == 3 * len(PAIRS)


@pytest.mark.parametrize("ending", ["gz", "zst", "xz", "bz2", "zip"])
def test_a_download_that_was_cut_off(tmp_path, ending):
    path = write(tmp_path, {f"a.jsonl.{ending}": LINES}) / f"a.jsonl.{ending}"
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(ConfigError, match=r"is not a whole \w+ file"):
        read(path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": LINES, "b.xlsx": "?"}, "b.xlsx is a spreadsheet"),
        ({"a.tar.gz": "?"}, "is an archive"),
        ({"a.jsonl": LINES, "my_notes.txt": "?"}, "my_notes.txt is plain text, and may be data or a note"),
        (
            {"a.json": json.dumps({"train": RECORDS, "test": RECORDS})},
            "several lists of records: train, test",
        ),
        ({"a.json": '[{"prompt": "a", "completion": "\\ud83d b"}]'}, "half of a character"),
        ({"a.jsonl": LINES.replace("}, {", ", ")}, "line 1: an object has 'role' twice"),
        ({"a.json": json.dumps(RECORDS).replace("}, {", ", ", 1)}, "an object has 'role' twice"),
        ({"a.json": "[" * 100_000}, "nested too deeply"),
        ({"a.yaml": "- question: a\n  answer: b\n  question: c"}, None),
        ({"a.tsv": 'question\tanswer\na\t"b\nc\td"\n'}, "line 2: .* one row or two"),
    ],
)
def test_what_is_ambiguous_or_unreadable_is_named(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message or "line 3 is not YAML: 'question' is there twice"):
        read(write(tmp_path, files))


def test_a_stored_run_has_the_files_that_it_had(tmp_path):
    write(
        tmp_path, {"a.jsonl.txt": LINES, "NOTES.md": "Notes", "b.jsonl.zip": LINES, "c.yaml": TEXTS["a.yaml"]}
    )
    assert read(tmp_path, rules=1) == ["Notes", LINES]


@pytest.mark.parametrize(
    "pairs",
    [
        [["a", '"Well'], ["b", "c"], ["d", 'so"']],
        [['"Well', "a"], ["b", "c"], ['5"', "d"]],
        [["a", '"Hi," she said'], ["b", '"Ho"']],
        [["a", '"open'], ["b", "c"]],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, pairs):
    write(tmp_path, {"a.tsv": "\n".join(map("\t".join, [["question", "answer"], *pairs]))})
    assert read(tmp_path) == pairs


def test_a_quoted_tsv_is_never_read_as_an_unquoted_one(tmp_path):
    draw, path = random.Random(0), tmp_path / "a.tsv"
    for _ in range(500):
        cells = [
            "".join(draw.choices(["a", "b ", '"', "\n", "\n\t", ","], k=draw.randint(0, 4))) + "z"
            for _ in range(6)
        ]
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t").writerows([["x", "y"], cells[:2], cells[2:4], cells[4:]])
        assert [cell for _, row in rows(DataFile(path, "csv", "key")) for cell in row.values()] == cells


@pytest.mark.parametrize("save", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_a_table_with_columns_that_are_not_used(tmp_path, save):
    table = pyarrow.Table.from_pylist(
        [each | {"image": {"bytes": b"?", "path": "a b c d.png"}} for each in RECORDS]
    )
    table = table.append_column("votes", pyarrow.array([[("up", 1)]] * 3, pyarrow.map_("string", "int8")))
    table = table.append_column("seen", pyarrow.array([1, 2, 3], pyarrow.timestamp("ns", "UTC")))
    save(
        table.replace_schema_metadata(
            {"huggingface": '{"info": {"features": {"image": {"_type": "Image"}}}}'}
        ),
        tmp_path / "a",
    )
    with fsspec.open(tmp_path / "b.gz", "wb", compression="gzip") as file:
        file.write((tmp_path / "a").read_bytes())
    assert read(tmp_path / "a") == read(tmp_path / "b.gz") == PAIRS


def test_columns_of_mixed_types_as_datasets_stores_them(tmp_path):
    import datasets

    records = [{"calls": [{"x": 1, "y": None}, {"x": "a"}]}, {"calls": []}]
    features = datasets.Features({"calls": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    assert [row for _, row in rows(DataFile(tmp_path / "a.parquet", "parquet", "key"))] == records


@pytest.mark.parametrize(
    ("names", "apart"),
    [
        ("train.jsonl dev.jsonl test_sft-00.parquet", 2),
        ("train/0.jsonl validation/0.jsonl", 1),
        ("wiki.train.txt wiki.valid.txt", 1),
        ("part-0.jsonl val.jsonl", 1),
        ("web.jsonl unit-test-code.jsonl contest.jsonl", 0),
        ("night-train.txt test-driven-design.txt dev.md", 0),
        ("test-0.jsonl test-1.jsonl", 0),
    ],
)
def test_a_name_may_set_a_file_apart_from_training(tmp_path, names, apart):
    files = [
        DataFile(tmp_path / name, "text" if name.endswith((".txt", ".md")) else "json", "key")
        for name in names.split()
    ]
    assert held_out_by_name(files) == files[len(files) - apart :]
