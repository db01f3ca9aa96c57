"""YAML overlays as people save them."""

import pytest
import yaml

from tests.commands import here, run

OVERLAY = "# @package _global_\n# Größe, 日本語\nbatch:\n  size: 48\n"


def compose(folder, text, **saving):
    (folder / "experiment").mkdir()
    (folder / "experiment" / "mine.yaml").write_text(text, **saving)
    return here("--config-dir", folder, "experiment=mine", "--cfg", "job")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_unicode_encoding_with_crlf(tmp_path, encoding):
    outcome = compose(tmp_path, OVERLAY, encoding=encoding, newline="\r\n").ok()
    assert yaml.safe_load(outcome.output)["batch"]["size"] == 48


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("batch:\n\tsize: 4\n", "mine.yaml, line 2"),
        ("seed: 1\nseed: 2\n", "duplicate key seed"),
        ("a: " + "[" * 5000, "20 levels"),
        (BOMB, "20,000 values"),
        ("#" * 2_000_000, "1 MB"),
        ("defaults:\n", "defaults must be a list"),
    ],
    ids=["tab", "twice", "deep", "aliases", "large", "no defaults"],
)
def test_a_bad_file_is_named(tmp_path, text, expected):
    outcome = compose(tmp_path, text)
    assert outcome.status == 2
    assert expected in outcome.output


def test_a_document_marker_may_come_before_the_header(tmp_path):
    assert yaml.safe_load(compose(tmp_path, "---\n" + OVERLAY).ok().output)["batch"]["size"] == 48


def test_a_missing_header_is_named(tmp_path):
    compose(tmp_path, "batch:\n  size: 48\n")
    outcome = here("--config-dir", tmp_path, "experiment=mine")
    assert outcome.status == 2
    assert "# @package _global_" in outcome.output


def test_a_terminal_that_lacks_a_letter_gets_its_escape():
    outcome = run("wandb.project=café", "--cfg", "job", env={"PYTHONIOENCODING": "ascii"}).ok()
    assert "caf\\xe9" in outcome.output
