import shlex
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hydraspeed.config.command import Command
from hydraspeed.config.secrets import redact, restore
from hydraspeed.config.target import build


@given(st.text(st.sampled_from("ab/ ,=é'\"\\${}[]:;`!日"), min_size=1, max_size=12))
def test_any_folder_name_survives_the_shell_and_hydra(name):
    override = shlex.split(str(Command().into(name)))[-1]
    assert OmegaConf.create({"key": OverridesParser.create().parse_override(override).value()}).key == name


def test_changes_replace_and_drop_whole_keys():
    command = Command(("--multirun",), ("batch.mbs=2", "batches=1", "+batch.gas=3", "seed=1"))
    assert (
        str(command.single_run().without("batch").plus("seed=2"))
        == "python -m hydraspeed train batches=1 seed=2"
    )


def test_secrets_are_neither_printed_nor_saved():
    command = Command((), ("++launch.env.WANDB_API_KEY=abc123", "launch.env={HF_TOKEN: abc123, A: 1}"))
    assert "abc123" not in str(command)
    values = {"task": {"hf_token": "abc123", "pad_token": "<pad>", "max_tokens": 5}}
    assert redact(values) == {"task": {"hf_token": "<hidden>", "pad_token": "<pad>", "max_tokens": 5}}


@pytest.mark.parametrize(
    "line", ["export WANDB_API_KEY=abc123", "A=1 HF_TOKEN='abc123' make", "wandb login --relogin abc123"]
)
def test_a_secret_in_a_shell_line_is_hidden(line):
    assert "abc123" not in str(redact({"setup": [line]})) + str(Command((), (f'launch.setup=["{line}"]',)))


def test_a_line_that_only_says_where_the_secret_is_stays():
    lines = ["export HF_TOKEN=$(cat ~/.token)", "export TOKENIZERS_PARALLELISM=false"]
    assert redact(lines) == lines


def test_a_hidden_secret_comes_back_from_the_environment_or_is_left_out(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "again")
    monkeypatch.delenv("DB_PASSWORD", raising=False)
    saved = redact({"hub_token": "a", "source": {"db_password": "b", "rows": 3}})
    assert restore(saved, Path()) == {"hub_token": "again", "source": {"rows": 3}}


def test_arguments_may_name_classes_too():
    node = {"_target_": "argparse.Namespace", "parts": [{"_target_": "fractions.Fraction", "numerator": 3}]}
    assert build("task", node).parts == [3]


def test_a_resolved_argument_is_not_resolved_again():
    node = {"_target_": "argparse.Namespace", "template": "${name}", "nested": {"list": ["${name}"]}}
    assert vars(build("task", node)) == {"template": "${name}", "nested": {"list": ["${name}"]}}
