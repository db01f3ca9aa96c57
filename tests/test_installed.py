"""The package as pip installs it, in an environment of its own and far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from hydraspeed import __version__
from tests import manual
from tests.commands import ROOT, run, summary, trials

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SMALL = ["task.layers=1", "task.width=16", "trainer.steps=3", "trainer.eval_samples=4", "batch.size=4"]
CLEAN = {"PYTHONPATH": "", "WANDB_MODE": "offline"}
TORCH_AND_ITS_LIBRARIES = ("torch", "triton", "nvidia", "cuda", "sympy")
DEEPSPEED_SCRIPT = """
import deepspeed, torch
config = {"train_batch_size": 2, "optimizer": {"type": "Adam", "params": {"lr": 0.1}}}
model = torch.nn.Linear(2, 1)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
engine.backward(engine(torch.ones(2, 2, device=engine.device)).mean())
engine.step()
print("step", engine.global_steps)
"""


def call(*command, cwd=None):
    subprocess.run(command, cwd=cwd, env=os.environ | CLEAN, check=True, timeout=1000)


class Environment:
    def __init__(self, folder):
        call(sys.executable, "-m", "venv", folder)
        self.python, self.script = folder / "bin" / "python", folder / "bin" / "hydraspeed"
        [self.packages] = folder.glob("lib/*/site-packages")

    def borrow_torch(self, links):
        """Installing it again takes minutes and gigabytes. pip leaves alone what lies outside its environment."""
        links.mkdir()
        packages = [each for each in distributions() if each.name.startswith(TORCH_AND_ITS_LIBRARIES)]
        owners = {file.parts[0]: each for each in packages for file in each.files if file.parts[0] != ".."}
        for name, package in owners.items():
            (links / name).symlink_to(package.locate_file(name))
        (self.packages / "borrowed.pth").write_text(f"{links}\n")

    def pip(self, *words):
        call(self.python, "-m", "pip", "--quiet", *words)

    def hydraspeed(self, *words, cwd):
        return run(*words, program=[self.script], cwd=cwd, env=CLEAN)

    def files(self):
        found = [*self.packages.glob("hydraspeed/**/*"), *self.packages.glob("hydra_plugins/hydraspeed*")]
        return {path: path.read_bytes() for path in found if path.is_file() and path.suffix != ".pyc"}

    def runs_each_command(self, folder):
        run(
            "train", "comm=fp16", *SMALL, program=[self.python, "-m", "hydraspeed"], cwd=folder, env=CLEAN
        ).ok()
        [results] = folder.glob("outputs/*/*")
        assert (summary(results)["status"], summary(results)["comm_dtype"]) == ("done", "fp16")
        assert (results / "report.html").exists() and list(results.glob("wandb/offline-run-*"))
        self.hydraspeed("--multirun", "autotune=grid", *SMALL, cwd=folder).ok()
        [sweep] = set(folder.glob("outputs/*/*")) - {results}
        assert [line["status"] for line in trials(sweep)] == ["ok", "ok"]
        assert "val/loss" in self.hydraspeed("eval", results, cwd=folder).ok().output
        assert "largest mbs" in self.hydraspeed("plan", *SMALL, cwd=folder).ok().output
        assert "Verified" in self.hydraspeed("verify", *SMALL, cwd=folder).ok().output
        assert [path.name for path in folder.iterdir()] == ["outputs"]
        (folder / "script.py").write_text(DEEPSPEED_SCRIPT)
        assert "step 1" in self.hydraspeed("exec", "script.py", cwd=folder).ok().output


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository, so that what is not committed yet is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("hydraspeed", "conf"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=all"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    environment = Environment(folder / "venv")
    environment.borrow_torch(folder / "borrowed")
    environment.pip("wheel", "--no-deps", "--wheel-dir", folder, repository)
    environment.pip("install", "--constraint", ROOT / "constraints.txt", *folder.glob("*.whl"))
    return environment


def test_from_a_wheel(installed, tmp_path):
    assert (installed.packages / "hydraspeed" / "py.typed").exists()
    assert installed.hydraspeed("--version", cwd=tmp_path).ok().output == f"hydraspeed {__version__}\n"
    installed.runs_each_command(tmp_path)


@pytest.mark.parametrize(
    ("words", "extra"), [(["task=hf_lm"], "hf"), (["dashboard", "--dry-run"], "dashboard")]
)
def test_a_missing_extra_names_its_install_command(installed, tmp_path, words, extra):
    outcome = installed.hydraspeed(*words, cwd=tmp_path)
    assert outcome.status == 2
    assert f"pip install 'hydraspeed[{extra}]'" in outcome.output


def test_from_a_git_url(installed, repository):
    from_the_wheel = installed.files()
    installed.pip("uninstall", "--yes", "hydraspeed")
    assert not installed.files()
    installed.pip("install", f"git+{repository.as_uri()}")
    assert installed.files() == from_the_wheel


def test_optuna_tunes_the_learning_rate(installed, tmp_path, manuals_lines):
    installed.pip("install", "--constraint", ROOT / "constraints.txt", "hydra-optuna-sweeper==1.3.0")
    [words] = map(manual.arguments, manuals_lines)
    few = ["hydra.sweeper.n_trials=2", "launch.ranks_per_node=1", "wandb.mode=disabled"]
    outcome = installed.hydraspeed(*words, *SMALL, *few, "output_dir=search", cwd=tmp_path).ok()
    losses = [summary(tmp_path / "search" / job)["val_loss"] for job in "01"]
    assert losses[0] != losses[1]
    assert float(re.search(r"Best value: (\S+)", outcome.output)[1]) == min(losses)
