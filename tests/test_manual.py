"""The manual's commands run, its examples compute what they say, and its lists match the product."""

import contextlib
import copy
import dataclasses
import inspect
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers
import yaml
from omegaconf import OmegaConf
from pydantic import BaseModel

import hydraspeed
from hydraspeed.cli.arguments import CONF, GROUPS
from hydraspeed.config.launch import SlurmSettings
from hydraspeed.config.schema import Settings
from hydraspeed.dropin.config.answers import SETTINGS
from hydraspeed.dropin.imports.names import NAMES
from hydraspeed.stored import flatten
from tests import manual
from tests.commands import ROOT, TOY, here, on, run, summary
from tests.tasks import tiny_models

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
    (folder / "conf" / "task").mkdir(parents=True)
    for name, page, config in (
        ("parity", "index.md", *manual.blocks("index.md", "yaml")),
        ("streamed", "streams.md", "_target_: streamed.Streamed"),
    ):
        (folder / f"{name}.py").write_text(*manual.blocks(page, "python"))
        (folder / "conf" / "task" / f"{name}.yaml").write_text(config)
    tiny_models.write_chats(folder / "chats.jsonl")
    on(ranks(2), *TOY, *SHORT, f"output_dir={folder / 'DIR'}").ok()
    return folder


def here_in(folder, *words):
    with contextlib.chdir(folder):
        return here(*words)


def smaller(line, folder):
    """Overrides that make a command a moment's work."""
    if re.search("Qwen|distilgpt2", line):
        return [f"task.model={tiny_models.save_model(folder)}"]
    if example := re.search("experiment=(tickets|dates)", line):
        save = tiny_models.save_t5 if example[1] == "dates" else tiny_models.save_encoder
        return [f"task.model={save(folder)}"]
    return [] if "task=" in line else ["task.layers=1", "task.width=16"]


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
        elif words[0] == "exec":
            assert 1.8 < float(re.search(r"radius is (\S+),", run(*words, cwd=folder).ok().output)[1]) < 2.2
        elif words[0] != "train" or "--cfg" in words:
            output = here_in(folder, *words).ok().output
            if target:
                (folder / target).write_text(output)
        else:
            given = (word.partition("=")[2] for word in words if word.startswith("output_dir="))
            results = folder / next(given, tmp_path / str(number))
            words = [word for word in words if not word.startswith("trainer.epochs")]
            words += [
                *SHORT,
                *smaller(line, tmp_path / "base"),
                *["batch.size=4"] * ("batch.gas" not in line),
            ]
            outcome, _ = ranks(2).run(here_in, folder, *words, f"output_dir={results}")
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
        assert set(re.findall(r"^```(\w*)$", path.read_text(), re.MULTILINE)[::2]) <= {
            "sh",
            "python",
            "yaml",
            "json",
        }, page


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
    for block in manual.blocks("engine.md", "python"):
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


def run_the_gan(stage):
    """Every rank has the same data, so one plain process has the same gradients."""
    torch.manual_seed(0)
    batches, [block] = torch.randn(3, 2, 4, 2), manual.blocks("several-optimizers.md", "python")
    models = [
        torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, n)) for n in (2, 1)
    ]
    generator, critic = plain = copy.deepcopy(models)
    softplus, config = (
        torch.nn.functional.softplus,
        {"gradient_clipping": 0, "zero_optimization": {"stage": stage}},
    )
    names = {"hydraspeed": hydraspeed, "softplus": softplus, "batches": batches, "config": config}
    for letter, model in zip("gc", models, strict=True):
        names |= {f"{letter}_model": model, f"{letter}_optimizer": torch.optim.SGD(model.parameters(), 0.5)}
    exec(block, names)
    for real, noise in batches:
        for model, loss in (
            (
                critic,
                lambda real=real, noise=noise: softplus(-critic(real)) + softplus(critic(generator(noise))),
            ),
            (generator, lambda noise=noise: softplus(-critic(generator(noise)))),
        ):
            model.zero_grad()
            loss().mean().backward()
            torch.optim.SGD(model.parameters(), 0.5).step()
    return [names[name].full_state_dict() for name in ("generator", "critic")], [
        each.state_dict() for each in plain
    ]


@pytest.mark.parametrize("stage", range(4))
def test_the_gan_is_plain_pytorchs(ranks, stage):
    for found, expected in ranks(2).run(run_the_gan, stage):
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


def test_the_key_reference_is_current_and_has_each_key_and_option():
    page = manual.PAGES["config.md"].read_text()
    assert page == runpy.run_path(str(ROOT / "docs" / "config_reference.py"))["page"](), "Run make docs."
    listed = set(re.findall(r"^\| `(\S+)`", page, re.MULTILINE))
    assert {key for key in listed if not key.startswith(("task.", "optim."))} == set(keys_of(Settings)) - {
        "task",
        "optim",
    }
    for group in GROUPS:
        options = re.findall(
            r"^- `(\w+)`", page.partition(f"### {group}=")[2].partition("###")[0], re.MULTILINE
        )
        assert set(options) == {path.stem for path in (CONF / group).iterdir()}


def test_the_trainers_table_has_its_defaults_and_our_keys():
    theirs = {each.name: each.default for each in dataclasses.fields(transformers.TrainingArguments)}
    ours = yaml.safe_load(here("--cfg", "job").ok().output)
    table = re.findall(
        r"^\| `(\w+)`.*? \| `(\S+)` \| `(\S+)`", manual.PAGES["from-the-trainer.md"].read_text(), re.M
    )
    for argument, default, key in table:
        assert theirs[argument] == OmegaConf.from_dotlist([f"value={default}"]).value, argument
        assert key in {*ours, *dict(flatten(ours))}
    assert len(table) > 20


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
    cells = [row[1] for row in rows("deepspeed.md", "Names")]
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == {
        name for names in NAMES.values() for name in names
    }


def test_the_site_builds_with_no_broken_link(tmp_path):
    """mkdocs.yml makes every warning an error, also one of a heading that is not there."""
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    assert "gradient accumulation" in (tmp_path / "search" / "search_index.json").read_text()


def test_the_readmes_links_lead_to_files_and_headings_that_exist():
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / "README.md").read_text()):
        assert (ROOT / link).exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / link).read_text(), re.MULTILINE)
            assert anchor in [each.lower().replace(" ", "-") for each in headings]


def test_each_how_to_opens_with_a_job_to_copy():
    for path in (ROOT / "docs" / "how-to").iterdir():
        assert len(path.read_text().partition("```")[0].split()) < 50, path.name
