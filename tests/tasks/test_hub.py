"""A run stays on one commit of a Hub model. The oracle is the same run on a folder with that commit's files."""

import contextlib
import json
import os
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hydraspeed
from hydraspeed.cli.single_run import single_run
from hydraspeed.errors import ConfigError
from hydraspeed.launch.fork_server import ForkServer
from hydraspeed.migrations import read_config
from hydraspeed.tasks.hf.hub import TOKENIZER_FILES
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.protocol import Task
from hydraspeed.train.revision import pinned
from tests import warm
from tests.commands import ROOT, here, losses, summary
from tests.data.released.write import RUNS
from tests.ranks import Ranks
from tests.tasks.mock_hub import MockHub
from tests.tasks.tiny_models import CHATML, CHATS, save_model, write_chats

WORDS = "task=hf_lm task.path=chats.jsonl task.val_fraction=0.2 batch.size=2 trainer.log_every=1"
WORDS += " trainer.eval_every=1 schedule=constant schedule.warmup_steps=0"
LORA = f"{WORDS} task.lora.rank=2"


@pytest.fixture(scope="module")
def hub():
    with MockHub() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def group(hub, tmp_path_factory):
    """Two ranks from a server of their own, since the client reads its variables as it is imported."""
    home = tmp_path_factory.mktemp("huggingface")
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    variables |= {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    server, ranks = ForkServer(variables, warm.MODULES, may_fork=False), Ranks(2)
    assert server.wait_until_ready(300)
    with mock.patch.object(warm, "_server", lambda: server), mock.patch.dict(os.environ, variables):
        ranks.run(lambda: os.environ.update(HF_TOKEN=f"rank-{os.environ['RANK']}"))
    yield ranks
    ranks.close()
    server.close()


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Other weights, another config and another template."""
    folder = tmp_path_factory.mktemp("versions")
    later = {"template": CHATML.replace("\n", "\n\n", 2), "seed": 1, "intermediate_size": 32}
    return save_model(folder / "first", shard="10KB"), save_model(folder / "second", **later)


@pytest.fixture
def model(tmp_path):
    """A name that the cache has not seen."""
    write_chats(tmp_path / "chats.jsonl", CHATS)
    return f"owner/{tmp_path.name}"


@pytest.fixture
def command(group, tmp_path):
    def on_a_rank(words, offline):
        from huggingface_hub import constants

        alone = words.startswith(("export", "plan"))
        with (
            contextlib.chdir(tmp_path),
            mock.patch.object(constants, "HF_HUB_OFFLINE", offline),
            mock.patch.dict(os.environ, HF_HUB_OFFLINE=str(int(offline))),
        ):
            return None if alone and os.environ["RANK"] != "0" else here(*words.split())

    return lambda words, offline=False: group.run(on_a_rank, words, offline)[0]


def commit_of(run):
    return read_config(run)["task"]["revision"]


def assert_same_weights(first, second):
    torch.testing.assert_close(*(load_file(each) for each in (first, second)), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("revision", ["null", "release"])
@pytest.mark.full
def test_a_run_stays_on_its_commit_when_the_hub_moves_on(hub, model, versions, command, tmp_path, revision):
    first, words = (
        hub.push(model, versions[0], "release"),
        f"{LORA} task.model={model} task.revision={revision}",
    )
    hub.requests.clear()
    assert first in command(f"{words} trainer.steps=1 output_dir=run").ok().output
    assert commit_of(tmp_path / "run") == first
    assert not [each for each in hub.requests if each[0] != "rank-0"]
    fetched = [path for _, method, path in hub.requests if method == "GET" and "/resolve/" in path]
    assert len(fetched) == len(set(fetched)) > 5

    second = hub.push(model, versions[1], "release", "v2")
    command(f"{words} trainer.steps=1 output_dir=later").ok()
    assert commit_of(tmp_path / "later") == second
    hub.requests.clear()
    command(f"{words} trainer.steps=2 output_dir=run").ok()
    command(f"{words} trainer.steps=3 output_dir=run", offline=True).ok()
    command("export run adapter", offline=True).ok()
    assert not hub.requests
    command(f"{LORA} task.model={versions[0]} trainer.steps=3 output_dir=plain").ok()
    assert losses(tmp_path / "run") == losses(tmp_path / "plain")

    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (model, first)
    for run in ("run", "plain"):
        command(f"export {run} {run}-merged --merge").ok()
    assert_same_weights(*(tmp_path / f"{run}-merged/model.safetensors" for run in ("run", "plain")))
    assert (tmp_path / "run-merged/chat_template.jinja").read_text() == CHATML
    command("eval run").ok()
    score = json.loads((tmp_path / "run/eval/val.json").read_text())["val/loss"]
    assert score == pytest.approx(summary(tmp_path / "plain")["val_loss"])

    command(f"{words} init.path=run init.load=all trainer.steps=4 output_dir=next").ok()
    assert commit_of(tmp_path / "next") == first
    for other in ("v2", second):
        refused = command(f"{LORA} task.model={model} task.revision={other} trainer.steps=4 output_dir=run")
        assert refused.status == 2 and f"task.revision was '{first}', and is now '{second}'" in refused.output
    for same in ("null", first):
        again = command(f"{LORA} task.model={model} task.revision={same} trainer.steps=3 output_dir=run")
        assert "already finished" in again.ok().output


@pytest.mark.slow
def test_the_jobs_of_a_multirun_share_a_commit(hub, model, versions, command, tmp_path):
    first, words = hub.push(model, versions[0]), f"--multirun {WORDS} task.model={model} trainer.steps=1"
    command(f"{words} seed=0 output_dir=runs").ok()
    hub.push(model, versions[1])
    command(f"{words} seed=0,1 output_dir=runs").ok()
    assert commit_of(tmp_path / "runs/1") == first


@pytest.mark.full
@pytest.mark.slow
def test_a_sweep_and_verify_and_plan_take_the_stored_commit(hub, model, versions, command, tmp_path):
    first, words = hub.push(model, versions[0]), f"{LORA} task.model={model}"
    command(f"{words} autotune=grid output_dir=sweep").ok()
    hub.push(model, versions[1])
    hub.requests.clear()
    command(f"{words} autotune=grid autotune.then_train=true trainer.steps=1 output_dir=sweep").ok()
    assert commit_of(tmp_path / "sweep/train") == first
    command(f"verify {words} init.path=sweep").ok()
    command(f"plan {words} output_dir=sweep/train").ok()
    assert not [path for _, _, path in hub.requests if first not in path]


@pytest.mark.slow
def test_a_run_of_an_earlier_release_exports_and_then_keeps_the_commit_it_resumes_with(
    hub, model, command, tmp_path
):
    released = ROOT / "tests/data/released"
    shutil.copytree(released / "inputs", tmp_path, dirs_exist_ok=True)
    run = shutil.copytree(released / "91e370f/folders/lora", tmp_path / "lora")
    for path in (run / "run.json", run / "config.yaml"):
        path.write_text(re.sub(r'(model"?: "?)model', rf"\1{model}", path.read_text()))
    commit = hub.push(model, tmp_path / "model")
    command("export lora stored").ok()
    command(f"{RUNS['91e370f']['lora']} task.model={model} trainer.steps=4 output_dir=lora").ok()
    assert commit_of(run) == commit
    command("export lora resumed").ok()
    for name in ("stored", "resumed"):
        expected = load_file(released / f"91e370f/expected/lora/{name}.safetensors")
        found = load_file(tmp_path / name / "adapter_model.safetensors")
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


class Fixed(FineTuning):
    def __init__(self, name, data):
        super().__init__(name, data, val_fraction=0.2)


@pytest.mark.slow
def test_a_subclass_that_takes_no_revision_stays_on_its_commit_too(hub, group, model, versions, tmp_path):
    def fit(steps):
        words = ["batch.size=2", f"trainer.steps={steps}", f"output_dir={tmp_path}/run"]
        return hydraspeed.fit(words, task=Fixed(model, str(tmp_path / "chats.jsonl")))["steps"]

    def commit_built():
        node = {"_target_": f"{__name__}.Fixed", "name": model, "data": str(tmp_path / "chats.jsonl")}
        return Task(node | {"revision": first}).hub_model.commit

    first = hub.push(model, versions[0])
    group.run(fit, 1)
    hub.push(model, versions[1])
    assert group.run(fit, 2)[0] == 2
    assert commit_of(tmp_path / "run") == first == group.run(commit_built)[0]


@pytest.mark.slow
def test_what_cannot_be_had_is_explained(hub, model, versions, command, tmp_path):
    hub.push(model, versions[0])
    for words, offline, message in [
        ("task.revision=v9", False, f"task.revision: {model} has no branch, tag or commit 'v9'"),
        (f"task.revision={'a' * 40}", False, f"has no branch, tag or commit '{'a' * 40}'"),
        ("task.model=owner/absent", False, "there is no such model"),
        ("", True, f"hf download {model}"),
    ]:
        refused = command(f"{WORDS} task.model={model} {words} output_dir=run", offline)
        assert refused.status == 2 and message in " ".join(refused.output.split())


@pytest.mark.slow
def test_a_revision_is_resolved_with_the_variables_that_the_ranks_will_have(hub, group, model, versions):
    def resolve(*words):
        _, settings = single_run(["task=hf_lm", f"task.model={model}", *words], "plan")
        return pinned(settings, lambda work: work(), {}).task["revision"]

    first = hub.push(model, versions[0])
    group.run(resolve)
    hub.push(model, versions[1])
    assert group.run(resolve, "+launch.env.HF_HUB_OFFLINE=1")[0] == first


def test_every_file_that_a_tokenizer_may_read_is_fetched():
    sources = (path.read_text() for path in Path(transformers.__file__).parent.rglob("tokenization_*.py"))
    tables = [table for text in sources for table in re.findall(r"(?is)vocab_files_names = \{(.*?)\}", text)]
    names = set(re.findall(r': "([^"]+)"', " ".join(tables)))
    assert "merges.txt" in names
    assert not [name for name in names if not any(fnmatch(name, each) for each in TOKENIZER_FILES)]


def test_a_subclass_that_takes_no_revision_may_inherit_the_key(versions):
    node = {"_target_": f"{__name__}.Fixed", "name": str(versions[0]), "data": None}
    assert Task(node | {"revision": None}).hub_model is None
    with pytest.raises(ConfigError, match=r"task\.revision"):
        Task(node | {"revision": "main"})


def test_a_revision_that_can_mean_nothing_is_refused(versions):
    with pytest.raises(ConfigError, match=r"task\.revision is for a model on the Hugging Face Hub"):
        FineTuning(str(versions[0]), revision="main")
    with pytest.raises(ConfigError, match="Quote one that looks like a number"):
        FineTuning("owner/model", revision=1.1)
    with pytest.raises(ConfigError, match=r"task\.revision: .* takes no such argument"):
        Task({"_target_": "tests.toy.Toy", "revision": "main"})
