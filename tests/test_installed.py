"""The package as pip installs it, in an environment of its own and far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from hydraspeed import __version__
from hydraspeed.cli.arguments import COMMANDS
from tests import manual
from tests.commands import ROOT, run, summary, trials
from tests.tasks.tiny_models import save_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SMALL = ["task.layers=1", "task.width=16", "trainer.steps=3", "trainer.eval_samples=4", "batch.size=4"]
# Python compiles only what is imported, and keeps that.
CLEAN = {"PYTHONPATH": "", "WANDB_MODE": "offline", "PYTHONDONTWRITEBYTECODE": ""}
TORCH_AND_ITS_LIBRARIES = r"torch$|triton|nvidia|cuda"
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
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python, self.script = folder / "bin" / "python", folder / "bin" / "hydraspeed"
        [self.packages] = folder.glob("lib/*/site-packages")

    def borrow_torch(self, links):
        """Installing it again takes minutes and gigabytes. pip leaves alone what lies outside its environment."""
        links.mkdir()
        packages = [each for each in distributions() if re.match(TORCH_AND_ITS_LIBRARIES, each.name)]
        owners = {file.parts[0]: each for each in packages for file in each.files if file.parts[0] != ".."}
        for name, package in owners.items():
            (links / name).symlink_to(package.locate_file(name))
        (self.packages / "borrowed.pth").write_text(f"{links}\n")

    def pip(self, *words):
        call(sys.executable, "-m", "pip", "--python", self.python, "--quiet", *words)

    def hydraspeed(self, *words, cwd):
        return run(*words, program=[self.script], cwd=cwd, env=CLEAN)

    def files(self):
        found = [*self.packages.glob("hydraspeed/**/*"), *self.packages.glob("hydra_plugins/hydraspeed*")]
        return {path: path.read_bytes() for path in found if path.is_file() and path.suffix != ".pyc"}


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
    environment.pip(
        "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *folder.glob("*.whl")
    )
    return environment


def test_from_a_wheel(installed, tmp_path):
    assert (installed.packages / "hydraspeed" / "py.typed").exists()
    assert installed.hydraspeed("--version", cwd=tmp_path).ok().output == f"hydraspeed {__version__}\n"
    sources = {
        path.relative_to(ROOT) for path in ROOT.glob("hydraspeed/**/*.py") if "_plugins" not in path.parts
    }
    assert sources <= {path.relative_to(installed.packages) for path in installed.files()}
    words = ["--multirun", "autotune=grid", "comm=fp16", "autotune.then_train=true", *SMALL]
    run("train", *words, program=[installed.python, "-m", "hydraspeed"], cwd=tmp_path, env=CLEAN).ok()
    [sweep] = tmp_path.glob("outputs/*/*")
    assert [line["status"] for line in trials(sweep)] == ["ok", "ok"]
    results = sweep / "train"
    assert (summary(results)["status"], summary(results)["comm_dtype"]) == ("done", "fp16")
    assert (results / "report.html").exists() and list(results.glob("wandb/offline-run-*"))
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"]
    (tmp_path / "script.py").write_text(DEEPSPEED_SCRIPT)
    assert "step 1" in installed.hydraspeed("exec", "script.py", cwd=tmp_path).ok().output


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        (["task=hf_lm"], "hf"),
        (["dashboard", "--dry-run"], "dashboard"),
        (["search=halving", "search.trials=2", "optim.lr=interval(0,1)"], "search"),
    ],
)
def test_a_missing_extra_names_its_install_command(installed, tmp_path, words, extra):
    outcome = installed.hydraspeed(*words, cwd=tmp_path)
    assert outcome.status == 2
    assert f"pip install 'hydraspeed[{extra}]'" in outcome.output


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_every_command_and_recipe(repository, tmp_path, source):
    environment = Environment(tmp_path / "venv")
    environment.borrow_torch(tmp_path / "borrowed")
    where = f"git+file://localhost{repository}"  # An older pip wants a host.
    if source == "wheel":
        environment.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        [where] = (path.as_uri() for path in tmp_path.glob("*.whl"))
    wanted = f"hydraspeed[dashboard,hf,search] @ {where}"
    environment.pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", wanted)

    (work := tmp_path / "work").mkdir()
    (work / "script.py").write_text(DEEPSPEED_SCRIPT)
    (work / "config.json").write_text('{"train_batch_size": 4}')
    (work / "tinyshakespeare.txt").write_text("To be, or not to be. " * 200)
    for name in ("chats.jsonl", "pairs.jsonl"):
        shutil.copy(ROOT / "examples" / name, work)
    tiny = [f"task.model={save_model(work / 'tiny')}", *SMALL[2:]]
    recipes = dict.fromkeys(
        ["chat", "finetune", "pretrain"], (*tiny, "task.path=chats.jsonl", "task.context=256")
    )
    recipes |= {
        "dpo": [*tiny, "task.path=pairs.jsonl"],
        "grpo": tiny,
        "shakespeare": SMALL,
        "shakespeare_muon": SMALL,
    }
    assert recipes.keys() == {path.stem for path in (ROOT / "conf" / "experiment").iterdir()}
    search = [
        "search=halving",
        "search.trials=2",
        "optim.lr=interval(0.001,0.01)",
        *SMALL,
        "output_dir=search",
    ]
    commands = [
        *(["train", f"experiment={name}", *words, f"output_dir={name}"] for name, words in recipes.items()),
        *(["train", *search], ["train", "autotune=grid", *SMALL, "output_dir=sweep"]),
        *(["eval", "search"], ["report", "search"], ["export", "chat", "model", "--merge"]),
        *(["plan", *SMALL], ["verify", *SMALL], ["exec", "script.py"]),
        *(["convert", "config.json"], ["dashboard", "--dry-run"]),
    ]
    assert {words[0] for words in commands} == set(COMMANDS)
    for words in commands:
        environment.hydraspeed(*words, cwd=work).ok()
    assert {summary(work / name)["status"] for name in (*recipes, "search", "sweep")} == {"done"}
    assert (work / "model" / "model.safetensors").exists()


def test_optuna_tunes_the_learning_rate(installed, tmp_path, manuals_lines):
    # It pins an Optuna of its own, which is too old for our draws.
    pins = re.sub(r"(?im)^(optuna|alembic|sqlalchemy)==.*", "", (ROOT / "constraints.txt").read_text())
    (tmp_path / "pins.txt").write_text(pins)
    installed.pip(
        "install", "--no-compile", "--constraint", tmp_path / "pins.txt", "hydra-optuna-sweeper==1.3.0"
    )
    [words] = map(manual.arguments, manuals_lines)
    few = ["hydra.sweeper.n_trials=2", "launch.ranks_per_node=1", "wandb.mode=disabled"]
    outcome = installed.hydraspeed(*words, *SMALL, *few, "output_dir=search", cwd=tmp_path).ok()
    losses = [summary(tmp_path / "search" / job)["val_loss"] for job in "01"]
    assert losses[0] != losses[1]
    assert float(re.search(r"Best value: (\S+)", outcome.output)[1]) == min(losses)
