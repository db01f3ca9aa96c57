"""Whatever the project's own readers are given, they read it or refuse it with a message."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hydraspeed.cli.arguments import parse
from hydraspeed.dropin.config import read_config
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.errors import CheckpointError, ConfigError
from hydraspeed.files import read_text
from hydraspeed.tasks.hf.reader import Reader
from hydraspeed.tasks.hf.sources import DataFile
from tests.commands import ROOT, here

sharing_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


def texts_of(path):
    return [each.content for _, each in Reader().records(DataFile(path, "json", "key"))]


def soup(*pieces, most=12):
    """Random text would hardly ever get past a reader's first character."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=most).map("".join)


@sharing_a_folder
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"))), ENCODINGS, st.data()
)
def test_text_is_the_same_in_any_encoding_and_with_any_line_ends(tmp_path, lines, encoding, data):
    text = "\n".join(["start", *lines])
    (tmp_path / "text").write_text(text, encoding, newline=data.draw(st.sampled_from(["\n", "\r\n", "\r"])))
    assert read_text(tmp_path / "text", "key") == text


@sharing_a_folder
@given(
    st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"\xff\xfe\0\0"]), st.binary(max_size=20)
)
def test_bytes_are_never_read_as_damaged_text(tmp_path, mark, rest):
    (tmp_path / "text").write_bytes(mark + rest)
    with suppress(ConfigError):
        assert b"\0" not in read_text(tmp_path / "text", "key").encode()


@sharing_a_folder
@given(
    soup(
        *"{}[]:,\"\n\\'", '"train_batch_size"', '"fp16"', "5e8", "1e999", "-", "//", "/*", "*/", "'''", "\\u"
    )
)
def test_any_deepspeed_file_is_read_or_refused_by_name(tmp_path, text):
    (tmp_path / "ds.json").write_text("{" + text, errors="replace")
    try:
        config = read_config(tmp_path / "ds.json")
    except ConfigError as error:
        assert str(error)
    else:
        assert config.size is None or "train_batch_size" in text


@sharing_a_folder
@given(st.lists(st.sampled_from(["\n", " ", "\t", "// } ,\n", "/* { */", "\r\n"]), min_size=6, max_size=6))
def test_comments_and_spaces_change_no_deepspeed_file(tmp_path, gaps):
    tokens = ["{", '"train_batch_size"', ":", "48", ",", "}"]
    (tmp_path / "ds.json").write_text(
        "".join(f"{gap} {token}" for gap, token in zip(gaps, tokens, strict=True))
    )
    assert read_config(tmp_path / "ds.json").size == 48


@settings(sharing_a_folder, max_examples=15)
@given(
    soup(*"\n\t:-[]{}&*!|'\"", "  ", ": ", "batch", "defaults", "_self_", "${", "???", "!!set ", "2001-01-01")
)
def test_any_overlay_composes_or_is_refused(tmp_path, text):
    (tmp_path / "experiment").mkdir(exist_ok=True)
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\n" + text, errors="replace")
    assert here("--config-dir", tmp_path, "experiment=mine", "--cfg", "job").status in (0, 2)


@settings(sharing_a_folder, max_examples=15)
@given(
    st.sampled_from(["", "+", "++", "~"]),
    st.sampled_from(["seed", "comm", "batch", "task.path", "launch.env.A", "task@x", "", "hydra"]),
    soup(*"=,[]{}()'\"\\ *", "${", "range(", "glob(", "null", "1", most=5),
)
def test_any_override_composes_or_is_refused(prefix, key, value):
    assert here(f"{prefix}{key}={value}".replace("\0", ""), "--cfg", "job").status in (0, 2)


@sharing_a_folder
@given(
    st.lists(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), min_size=1), st.booleans()
)
def test_any_text_survives_json_lines(tmp_path, texts, ascii_only):
    lines = (json.dumps({"text": text}, ensure_ascii=ascii_only) for text in texts)
    (tmp_path / "data.jsonl").write_text("\r\n\r\n".join(lines), newline="")
    assert texts_of(tmp_path / "data.jsonl") == texts


@sharing_a_folder
@given(soup(*'{}[]:,"\n\\', '{"text":', '"a"', "null", "NaN", "\\ud800", '"}', "[" * 5000, "9" * 5000))
def test_any_json_lines_give_text_or_a_line_number(tmp_path, text):
    (tmp_path / "data.jsonl").write_text('{"text": "first"}\n' + text, errors="replace")
    try:
        assert all(each.encode() for each in texts_of(tmp_path / "data.jsonl"))
    except ConfigError as error:
        assert "line" in str(error)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--cfg jobs", "Did you mean 'job'"),
        ("--info=x", "--info: cannot be 'x'"),
        ("--cfg -m", "--cfg needs a value"),
        ("-cd=--cfg", "--config-dir needs a value"),
        ("--multirun=1", "--multirun takes no value"),
        ("-h=r", "--help takes no value"),
        ("-m seed=range(1,5,0)", "has no values"),
        ("-m seed=range(0,1,0.0)", "has no values"),
        ("-m seed=range(0,nan)", "has no values"),
        ("-m seed=range(5,1)", "has no values"),
        ("-m seed=shuffle(range(0,9999999999999999))", "more than 1000 combinations"),
    ],
)
def test_an_odd_command_line_is_refused_by_name(words, message):
    with pytest.raises(ConfigError, match=message):
        parse(words.split())


def test_a_group_may_be_swept_by_a_glob():
    assert parse(["-m", "schedule=glob(c*)"]).overrides == ("schedule=glob(c*)",)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"files": {', '"files": {}, "lost": {'),
        ('"files": {', '"files": ' + "[" * 5000),
        ('"files": {', '"files": {"' + "a" * 300 + '": 1,'),
        ('"files": {', '"files": {"\\ud800": 1,'),
        ('"files": {', '"files": {"\\u0000": 1,'),
    ],
    ids=["empty", "deep", "long name", "half a character", "NUL"],
)
def test_any_damaged_manifest_is_called_so(tmp_path, old, new):
    manifest = (
        shutil.copytree(ROOT / "tests/data/released/81a32c3/engine/0", tmp_path / "saved") / "manifest.json"
    )
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(CheckpointError, match="is damaged") as raised:
        Checkpoint(manifest.parent)
    assert str(raised.value).isprintable()


@pytest.mark.parametrize("name", [".metadata", "values.pt", "__1_0.distcp"])
def test_no_file_is_read_that_the_manifest_does_not_vouch_for(tmp_path, name):
    manifest = (
        shutil.copytree(ROOT / "tests/data/released/81a32c3/engine/0", tmp_path / "saved") / "manifest.json"
    )
    listed = json.loads(manifest.read_text())
    del listed["files"][name]
    manifest.write_text(json.dumps(listed))
    with pytest.raises(CheckpointError, match=f"does not list {name}"):
        Checkpoint(manifest.parent)
