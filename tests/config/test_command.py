import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hydraspeed.config.command import Command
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


def test_arguments_may_name_classes_too():
    node = {"_target_": "argparse.Namespace", "parts": [{"_target_": "fractions.Fraction", "numerator": 3}]}
    assert build("task", node).parts == [3]


def test_a_resolved_argument_is_not_resolved_again():
    node = {"_target_": "argparse.Namespace", "template": "${name}", "nested": {"list": ["${name}"]}}
    assert vars(build("task", node)) == {"template": "${name}", "nested": {"list": ["${name}"]}}
