"""The manual's commands run, its examples compute what they say, and its lists match the product."""

import contextlib
import inspect
import json
import re
import shlex
import shutil
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pydantic import BaseModel

import hydraspeed
from hydraspeed.cli.arguments import CONF, GROUPS
from hydraspeed.config.launch import SlurmSettings
from hydraspeed.config.schema import Settings
from hydraspeed.dropin.config.answers import SETTINGS
from hydraspeed.dropin.imports.names import NAMES
from hydraspeed.stored import flatten
from tests import manual
from tests.commands import ROOT, TOY, here, on, summary

SHORT = ["trainer.steps=2", "trainer.eval_samples=2"]


@pytest.fixture(scope="module")
def project(ranks, tmp_path_factory):
    """The files that the manual's reader is taken to have."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "book.txt").write_text("Call me a small book. " * 200)
    np.arange(2000, dtype="<u2").tofile(folder / "train.bin")
    (folder / "ds_config.json").write_text(
        json.dumps({"train_batch_size": 4, "zero_optimization": {"stage": 2}})
    )
    (folder / "my_conf" / "task").mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "conf" / "task" / "toy.yaml", folder / "my_conf" / "task" / "my_task.yaml")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(folder / "train.bin", folder / "examples" / "own_task")
    on(ranks(2), *TOY, *SHORT, f"output_dir={folder / 'DIR'}").ok()
    return folder


def here_in(folder, *words):
    with contextlib.chdir(folder):
        return here(*words)


def require_target_or_extra(words):
    if words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    else:
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(re.findall(r"[\[,](\w+)", words[-1])) <= extras.keys()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, lines in manual.COMMANDS.items() if lines])
def test_the_commands_of_a_page_run_in_turn(page, project, ranks, tmp_path):
    folder = project
    elsewhere = {line for test in manual.ELSEWHERE for line in manual.left_to(test, page)}
    for number, line in enumerate(line for line in manual.COMMANDS[page] if line not in elsewhere):
        line, _, target = line.partition(" > ")
        shell, words = shlex.split(line, comments=True), manual.arguments(line)
        if shell[0] == "cd":
            folder /= shell[1]
        elif shell[:2] == ["mkdir", "-p"]:
            (folder / shell[2]).mkdir(parents=True, exist_ok=True)
        elif shell[0] in ("make", "pip"):
            require_target_or_extra(shell)
        elif words[0] == "dashboard" and "--dry-run" not in words:
            assert "not logged in" in here(*words).output
        elif words[0] != "train" or "--cfg" in words:
            output = here_in(folder, *words).ok().output
            if target:
                (folder / target).write_text(output)
        else:
            given = (word.partition("=")[2] for word in words if word.startswith("output_dir="))
            results = folder / next(given, tmp_path / str(number))
            smaller = ["batch.size=4", *(["task.layers=1"] if "task=" not in line else [])]
            outcome, _ = ranks(2).run(here_in, folder, *words, *SHORT, *smaller, f"output_dir={results}")
            outcome.ok()
            assert summary(results)["status"] == "done"


@pytest.mark.parametrize("test", manual.ELSEWHERE)
def test_a_test_that_commands_are_left_to_takes_them(test):
    path, _, name = test.partition("::")
    function = getattr(import_module(f"tests.{path.removesuffix('.py').replace('/', '.')}"), name)
    assert "manuals_lines" in inspect.signature(function).parameters
    assert "full" not in [mark.name for mark in getattr(function, "pytestmark", [])]


def test_every_code_block_says_what_it_is():
    for page, path in manual.PAGES.items():
        assert set(re.findall(r"^```(\w*)$", path.read_text(), re.MULTILINE)[::2]) <= {"sh", "python"}, page


class Heads(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch).square().mean(dim=0)


def run_the_python_examples(save_dir):
    """Each block in a namespace with what its page speaks of. Returns the weights, and plain PyTorch's."""
    torch.manual_seed(0)
    model, plain, batches = Heads(3, 2), Heads(3, 2), torch.randn(5, 3).split([2, 3])
    plain.load_state_dict(model.state_dict())
    names = {"hydraspeed": hydraspeed, "torch": torch, "model": model, "save_dir": save_dir}
    names |= {
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "batches": batches,
        "micro_batches": batches,
    }
    names |= {"config": {"gradient_accumulation_steps": 2, "gradient_clipping": 0}, "count": len}
    names["summed_loss"] = lambda batch: model(batch).sum() * len(batch)
    for page in ("backward.md", "slurm.md", "deepspeed.md"):
        for block in manual.blocks(page, "python"):
            exec(block, names)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for weights in ((1 / 2, 1 / 2), (2 / 5, 3 / 5)):
        sum(plain(batch).sum() * weight for batch, weight in zip(batches, weights, strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert names["client_state"] == {"epoch": 3}
    return names["engine"].full_state_dict(), plain.state_dict()


def test_the_python_examples_compute_what_plain_pytorch_does(ranks, tmp_path):
    for found, expected in ranks(2).run(run_the_python_examples, tmp_path):
        torch.testing.assert_close(found, expected)


def test_the_example_of_sums_and_counts_gives_the_mean_over_real_targets():
    [block], names = manual.blocks("tasks.md", "python"), {"F": torch.nn.functional}
    exec(block, names)
    model = torch.nn.Embedding(4, 4)
    batch = {"inputs": torch.tensor([[0, 1, 2]]), "targets": torch.tensor([[1, 2, -100]])}
    mean = names["losses"](None, model, batch)["lm"] / names["counts"](None, batch)["lm"]
    torch.testing.assert_close(mean, names["F"].cross_entropy(model(batch["inputs"][0]), batch["targets"][0]))


def rows(page, heading):
    section = manual.PAGES[page].read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kind = SlurmSettings if name == "launch" else field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from keys_of(kind, f"{name}.")
        else:
            yield prefix + name


def test_the_configuration_page_lists_each_key_of_the_schema_with_its_default():
    listed = {
        row[0].strip("`"): yaml.safe_load(row[1].strip("`")) for row in rows("configuration.md", "Keys")
    }
    assert listed.keys() == set(keys_of(Settings)) - {"task", "optim"}
    printed = (here(*words, "--cfg", "job").ok().output for words in ([], ["launch=slurm"]))
    local, slurm = (yaml.safe_load(re.sub(r"\$\{hydraspeed.default:(.*)}", r"\1", each)) for each in printed)
    assert dict(flatten(listed)) == dict(flatten(slurm | {"task": {}, "optim": {}})) | {
        "launch.kind": local["launch"]["kind"]
    }


def test_the_configuration_page_lists_each_option_of_each_group():
    listed = {
        row[0].strip("`"): set(re.findall(r"`(\w+)`", row[1])) for row in rows("configuration.md", "Groups")
    }
    assert listed == {group: {path.stem for path in (CONF / group).iterdir()} for group in GROUPS}


def engine_names():
    model = torch.nn.Linear(1, 1)
    engine, *_ = hydraspeed.initialize(model=model, config={})
    return {name for name in set(dir(engine)) - set(dir(torch.nn.Module())) if name[0] != "_"}


def test_the_public_surface_is_the_one_listed(ranks):
    listed = {
        row[0]: set(re.findall(r"`([\w.]+)`", row[1])) for row in rows("formats.md", "The public surface")
    }
    assert listed["engine"] - {"zero_grad", "compile"} | set(SETTINGS) == ranks(1).run(engine_names)[0]
    assert set(hydraspeed.__all__) <= listed["library"]
    for name in listed["library"]:
        *modules, attribute = name.split(".")
        assert getattr(__import__(".".join(["hydraspeed", *modules]), fromlist="_"), attribute)
    for path in (CONF / "task").iterdir():
        assert yaml.safe_load(path.read_text())["_target_"] in listed["tasks"]


def test_the_deepspeed_page_lists_each_name_that_exec_answers():
    cells = [row[1] for row in rows("deepspeed.md", "Names")[:10] if row[0] != "the engine"]
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == {
        name for names in NAMES.values() for name in names
    }


def test_links_lead_to_files_and_headings_that_exist():
    for path in manual.PAGES.values():
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = Path(path.parent, link or path.name)
            assert target.exists(), f"{path.name}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [each.lower().replace(" ", "-") for each in headings], (
                    f"{path.name}: {anchor}"
                )
