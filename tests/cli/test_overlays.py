"""YAML overlays as people save them."""

import pytest
import yaml

from tests.commands import here, run

OVERLAY = "# @package _global_\n# Größe, 日本語\nbatch:\n  size: 48\n"


def compose(folder, text, name="mine.yaml", **saving):
    (folder / "experiment").mkdir(exist_ok=True)
    (folder / "experiment" / name).write_text(text, **saving)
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


def test_the_ending_yml_serves_unless_both_are_there(tmp_path):
    assert yaml.safe_load(compose(tmp_path, OVERLAY, "mine.yml").ok().output)["batch"]["size"] == 48
    assert "Did you mean 'mine'" in here("--config-dir", tmp_path, "experiment=mime").output
    assert "mine.yml are both there" in compose(tmp_path, OVERLAY).output


def test_a_key_with_dots_means_what_it_does_on_the_command_line(tmp_path):
    text = "# @package _global_\nbatch.size: 64\nbatch:\n  mbs: 2\ndata:\n  weights:\n    web.v2: 1\n"
    config = yaml.safe_load(compose(tmp_path, text + "task:\n  lora.rank: 4").ok().output)
    assert (config["batch"]["size"], config["batch"]["mbs"], config["task"]["lora"]) == (64, 2, {"rank": 4})
    assert config["data"]["weights"] == {"web.v2": 1}
    assert "batch.mbs is given twice" in compose(tmp_path, text + "batch.mbs: 3").output


@pytest.mark.parametrize("line", ["lr: 0,0002", "eps: 1*10^-8", "betas: (0.9, 0.99)", "weight_decay: '0.1'"])
def test_a_number_that_yaml_takes_for_text_is_named(tmp_path, line):
    compose(tmp_path, f"# @package _global_\noptim:\n  {line}\n")
    outcome = here("--config-dir", tmp_path, "experiment=mine", f"output_dir={tmp_path}/run")
    assert (outcome.status, f"optim.{line.partition(':')[0]}: '" in outcome.output) == (2, True)


@pytest.mark.parametrize("recipe", ["chat", "finetune", "pretrain"])
def test_a_recipe_for_the_users_data_does_not_run_without(tmp_path, recipe):
    outcome = here(f"experiment={recipe}", f"task.model={tmp_path}", f"output_dir={tmp_path}/run")
    assert (outcome.status, "task.path: a value is required" in outcome.output) == (2, True)
