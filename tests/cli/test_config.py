"""Bad input is refused by name before anything starts, and good input composes."""

import re
import sys

import pytest
import yaml

from hydraspeed.cli.arguments import CONF
from hydraspeed.cli.compose import settings_from
from tests.commands import TOY, here, run

OPTIONS = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml"))]


def config(*words):
    return yaml.safe_load(here(*words, "--cfg", "job").ok().output)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_to_valid_settings(option):
    from omegaconf import OmegaConf

    assert (
        settings_from(OmegaConf.create(config(option, "task.path=text", "++task.rewards=[]")))
        .task["_target_"]
        .startswith("hydraspeed.tasks.")
    )


def test_every_key_has_a_comment():
    for path in [
        CONF / "config.yaml",
        *(CONF / "task").iterdir(),
        *(CONF / "optim").iterdir(),
        CONF / "launch/slurm.yaml",
    ]:
        for line in path.read_text().partition("# Hydra itself")[0].splitlines():
            assert not re.match(r" *(?!_target_|kind)\w+: [^#]*$", line), f"{path.name}: {line}"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("comm=fp61", "Did you mean 'fp16'?"),
        ("com=fp16", "Did you mean 'comm'?"),
        ("comm.dtpye=fp16", "Did you mean 'comm.dtype'?"),
        ("comm.dtype=fp17", "comm.dtype: 'fp17' is not valid. Did you mean 'fp16'?"),
        ("lr=0.1", "Did you mean 'optim.lr'?"),
        ("+trainer.stesp=3", "trainer.stesp: no such key. Did you mean 'steps'?"),
        ("task=word2vec task.windw=3", "Did you mean 'task.window'?"),
        ("+task.layerz=3", "Did you mean 'layers'?"),
        ("trainer.steps=many", "trainer.steps"),
        ("trainer.steps=0", "trainer.steps"),
        ("trainer.steps=true", "trainer.steps"),
        ("optim.lr=-1", "learning rate"),
        ("optim.momentum=0.9", "optim.momentum"),
        ("task.width=10", "task.heads"),
        ("task._target_=no_such_module.Task", "no_such_module"),
        ("task.path=absent.txt", "absent.txt does not exist"),
        ("task.path=empty.tx", "Did you mean empty.txt?"),
        ("task.path=empty.txt", "empty.txt is empty"),
        ("batch.size=32 batch.mbs=4 batch.gas=3", "Use batch.gas=4"),
        ("batch.size=1", "below the 2 ranks"),
        ("batch.mbs=auto batch.gas=2", "batch.gas"),
        ("comm=fp16 comm.prescale=true", "comm.algorithm=allreduce"),
        ("comm=int8 comm.algorithm=allreduce", "quantised"),
        ("experiment=shakespeare", "task.path"),
        ("backward.combine=pcgrad", "backward.retain_graph"),
        ("launch.nodes=2", "launch=slurm"),
        ("launch=slurm launch.ranks_per_node=4 launch.gpus_per_node=2", "cannot share a GPU"),
        ("launch=slurm launch.sbatch.time=5", "launch.time_min"),
        ("launch=slurm", "sbatch"),
        ("hydra/launcher=submitit_slurm", "launch=slurm"),
        ("-m hydra/launcher=basic", "launch=slurm"),
        ("autotune=grid,fast", "one option"),
        ("autotune=gird", "Did you mean 'grid'?"),
        ("autotune.max_mbs=4", "no effect"),
        ("autotune=grid autotune.min_mbs=99", "autotune.min_mbs"),
        ("autotune=grid autotune.count=3", "autotune=capped"),
        ("autotune=grid launch.ranks_per_node=1,2", "cannot vary"),
        ("seed=1,2", "--multirun"),
        ("-m seed=range(1000000000)", "more than 1000"),
        ("-m trainer.steps=1,0", "trainer.steps"),
        ("=5", "names no key"),
        ("task=null", "task=null"),
        ("trian", "Did you mean 'train'?"),
        ("--multrun", "Did you mean '--multirun'?"),
        ("--config-dir absent", "absent"),
        ("seed=${nothing}", "seed"),
        ("export absent out", "absent"),
    ],
)
def test_bad_input_exits_with_two_and_starts_nothing(words, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "empty.txt").write_text(" \n")
    outcome = here(*words.split())
    assert outcome.status == 2, outcome.output
    assert expected in outcome.output
    assert "Traceback" not in outcome.output
    assert not list(tmp_path.rglob("run.json"))


def test_flags_and_overrides_come_in_any_order_and_spelling():
    found = config(
        "comm=Float16", "-m", "train", "+backward=retain_graph", "optim.amsgrad=true", "launch.env.A=1"
    )
    assert (found["comm"]["dtype"], found["backward"]["retain_graph"]) == ("fp16", True)
    assert (found["optim"]["amsgrad"], found["launch"]["env"]) == (True, {"A": 1})


@pytest.mark.parametrize("words", [["--help"], ["--cfg", "job"], ["comm.dtpye=fp16"]])
def test_quick_commands_import_no_torch(words):
    outcome = run(*words, program=(sys.executable, "-X", "importtime", "-m", "hydraspeed"))
    assert "comm" in outcome.output
    assert not re.search(r"\| +torch$", outcome.output, re.MULTILINE)


def test_help_fits_a_screen_or_two_and_lists_the_users_options_too():
    output = here(*TOY, "--help").ok().output
    assert re.search(r"task +bare, dpo, grpo, hf_lm, lm, toy, word2vec", output)
    assert len(output.splitlines()) < 50
