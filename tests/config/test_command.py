import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hydraspeed.config.command import Command
from hydraspeed.config.secrets import redact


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
