"""`hydraspeed.fit` and `launch=debug`."""

import json
import subprocess
import sys
import threading

import hydra
import pytest
import torch

import hydraspeed
from tests.commands import ROOT, here, metrics, run, summary, weights
from tests.experiments import Classifier, command, oracle

PLAIN = ["optim=sgd", "schedule=constant", "batch.size=10"]
SCRIPT = """
import json, sys, torch, hydraspeed
from neighbour import Classifier

SCALE = 1.0

class Own(Classifier):
    def losses(self, model, batch):
        return {"label": SCALE * super().losses(model, batch)["label"]}

    def export(self, weights, out):
        (out / "note.txt").write_text(str(self.outputs))

print(json.dumps(hydraspeed.fit(sys.argv[1:], task=Own())))
"""


@pytest.mark.slow
def test_a_class_from_a_script_trains_on_two_ranks_and_is_scored_and_exported_later(ranks, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("from tests.experiments import Classifier")
    folder = tmp_path / "run"
    output = (
        run(
            tmp_path / "script.py",
            *PLAIN,
            "trainer.steps=3",
            f"output_dir={folder}",
            program=[sys.executable],
        )
        .ok()
        .output
    )
    assert json.loads(output.splitlines()[-1]) == summary(folder)
    assert summary(folder)["world_size"] == 2
    torch.testing.assert_close(weights(folder), oracle(Classifier(), 3)[-1].state_dict())
    assert (folder / "exported" / "note.txt").read_text() == "3"
    assert f"{summary(folder)['val_loss']:.5g}"[:-1] in here("eval", folder, "launch=debug").ok().output


def test_debug_runs_the_object_itself_and_leaves_the_process_as_it_was(tmp_path, monkeypatch):
    class Counting(Classifier):
        def after_step(self, model, run):
            self.steps.append(run.step)

    monkeypatch.chdir(tmp_path)
    task = Counting()
    task.steps, task.lock = [], threading.Lock()
    with hydra.initialize_config_dir(str(ROOT / "tests" / "conf"), version_base="1.3"):
        for _ in range(2):
            assert hydraspeed.fit([*PLAIN, "launch=debug", "trainer.steps=2"], task)["steps"] == 2
        assert hydra.compose("task/toy").task.samples == 50
    assert task.steps == [1, 2, 1, 2]
    assert not torch.distributed.is_initialized()
    with pytest.raises(hydraspeed.errors.ConfigError, match="cannot be pickled"):
        hydraspeed.fit([], task)


def test_a_failure_raises_and_the_printed_call_resumes(tmp_path, capsys):
    class Failing(Classifier):
        fails = True

        def after_step(self, model, run):
            assert not (self.fails and run.step == 3), "a fault of the task's"

    task, words = (
        Failing(),
        ["launch=debug", "trainer.steps=4", "checkpoint.every=1", f"output_dir={tmp_path}"],
    )
    with pytest.raises(hydraspeed.errors.TrainingError, match="a fault of the task's"):
        hydraspeed.fit(words, task)
    task.fails = False
    assert eval(capsys.readouterr().err.splitlines()[-1].strip())["steps"] == 4
    with pytest.raises(hydraspeed.errors.ConfigError, match=r"task\.outputs was 3, and is now 4"):
        hydraspeed.fit(words, Failing(outputs=4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.steps=1"], "a list of strings"),
        ([["trainer.stepz=1"]], "Did you mean 'trainer.steps'"),
        ([[], Classifier], "takes an object"),
        ([["task.width=3"], Classifier()], "task.width has no effect"),
        ([["-m", "seed=1,2"]], "once for each run"),
        ([["launch=debug", "launch.ranks_per_node=2"]], "has one rank"),
        ([[], object()], "has no method build_model"),
        ([["task=toy", "task.nothing=1"], None, ROOT / "tests" / "conf"], "task.nothing: no such key"),
    ],
)
def test_bad_arguments_raise(arguments, message):
    with pytest.raises(hydraspeed.errors.ConfigError, match=message):
        hydraspeed.fit(*arguments)


class Paused(Classifier):
    def after_step(self, model, run):
        print("printed by the task")
        breakpoint()


@pytest.mark.slow
def test_a_breakpoint_takes_commands_and_print_shows(tmp_path):
    words = map(str, command(Paused, tmp_path, "launch=debug", "trainer.steps=1"))
    ended = subprocess.run(
        [sys.executable, "-m", "hydraspeed", *words],
        input="p run.step + 4321\nc\n",
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == 0, ended.stderr
    assert "printed by the task" in ended.stdout
    assert "4322" in ended.stdout
    assert len(metrics(tmp_path)) == 1


def test_a_refused_task_does_not_replace_the_stored_one(tmp_path):
    class Sized(Classifier):
        def __init__(self, sizes, outputs):
            super().__init__(outputs=outputs)
            self.sizes = sizes

    words = ["launch=debug", f"output_dir={tmp_path}"]
    hydraspeed.fit([*words, "trainer.steps=1"], Sized((1, 2), 3))
    before, wider = (tmp_path / "task.pickle").read_bytes(), Sized((1, 2), 3)
    wider.build_model = Classifier(outputs=5).build_model
    for task, message in ((Sized((1, 3), 3), "task.sizes was"), (wider, "another model")):
        with pytest.raises(hydraspeed.errors.ConfigError, match=message):
            hydraspeed.fit([*words, "trainer.steps=2"], task)
    assert (tmp_path / "task.pickle").read_bytes() == before


def test_tuning_with_half_weights_leaves_a_held_model_unrounded(ranks, tmp_path):
    class Holding(Classifier):
        def build_model(self):
            if "model" not in vars(self):
                self.model = super().build_model()
            return self.model

    words = [*PLAIN, "precision=bf16", "half_weights=true", "trainer.steps=1", "optim.lr=1e-9"]
    for name, mbs in (("tuned", "auto"), ("plain", 10)):
        ranks(1).run(
            hydraspeed.fit, [*words, f"batch.mbs={mbs}", f"output_dir={tmp_path / name}"], task=Holding()
        )
    torch.testing.assert_close(weights(tmp_path / "tuned"), weights(tmp_path / "plain"), rtol=0, atol=1e-7)
