import json
import socket
import sys
from unittest import mock

import pytest
import yaml

from tests.commands import TOY, here, metrics, on, run, summary, trials
from tests.experiments import Scripted, command
from tests.tracking.wandb_files import wandb_runs
from tests.tracking.wandb_server import wandb_server

RUN = [*TOY, "trainer.steps=6", "trainer.log_every=2"]


def test_logged_out_gives_one_offline_run_that_holds_what_the_files_hold(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    # As inherited from a script that uses W&B and has ended, or that runs on the login node.
    monkeypatch.setenv("WANDB_SERVICE", f"3-1-unix-{tmp_path}/gone")
    outcome = run(
        *RUN, "backward=retain_graph", "launch.env.HF_TOKEN=hush-hush", f"output_dir={tmp_path}"
    ).ok()
    [logged] = wandb_runs(tmp_path)
    assert logged.state == "finished"
    assert logged.history == [pytest.approx(line) for line in metrics(tmp_path)]
    assert logged.of_type("metric")[0]["step_metric"] == "step"
    assert logged.config["trainer"] == yaml.safe_load((tmp_path / "config.yaml").read_text())["trainer"]
    assert not [
        line for line in outcome.output.splitlines() if line.startswith(("wandb:", "[")) or "\x1b" in line
    ]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hush-hush" in path.read_bytes()]


@pytest.mark.slow
def test_logged_in_tries_the_service_and_one_that_never_answers_stops_nothing(tmp_path, monkeypatch):
    key = "0123456789" * 4
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", key)
        impatient = {"tracking.wandb_run._CONNECT_TIMEOUT_S": 3}
        outcome = run(*RUN, "wandb.mode=online", f"output_dir={tmp_path}", clocks=impatient).ok()
        silent.settimeout(1)
        silent.accept()[0].close()
    assert "kept offline" in outcome.output
    assert [row["step"] for row in wandb_runs(tmp_path)[0].history] == [1, 2, 4, 6]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_sweep_is_one_group_with_its_trials_charts_and_winner(ranks, tmp_path):
    words = [
        *TOY,
        "autotune=grid",
        "batch.size=4",
        "autotune.then_train=true",
        "trainer.steps=2",
        "wandb.mode=offline",
    ]
    on(ranks(2), *words, f"output_dir={tmp_path}").ok()
    [sweep], [training] = wandb_runs(tmp_path), wandb_runs(tmp_path / "train")
    assert sweep.of_type("run")[0]["run_group"] == training.of_type("run")[0]["run_group"] == sweep.id
    *points, panels = sweep.history
    measured = ("mbs", "samples_per_s", "peak_memory_mb")
    assert points == [
        pytest.approx({f"tuning/{key}": line[key] for key in measured}) for line in trials(tmp_path)
    ]
    for name in ("tuning/speed_table", "tuning/memory_table"):
        assert any(key.startswith(name) for key in panels)
    [path] = tmp_path.glob("wandb/offline-*/files/media/table/tuning/trials*.json")
    table = json.loads(path.read_text())
    for row, line in zip(table["data"], trials(tmp_path), strict=True):
        assert dict(zip(table["columns"][1:], row[1:], strict=True)).items() <= line.items()
    assert sweep.summary["best/mbs"] == summary(tmp_path)["best"]["mbs"]
    assert sweep.summary["best/command"] == summary(tmp_path)["command"]
    assert "config" in [artifact["type"] for artifact in sweep.of_type("artifact")]


@pytest.mark.slow
def test_an_offline_run_that_was_resumed_syncs_to_one_history(ranks, tmp_path):
    for steps in (4, 8):
        on(ranks(1), *RUN, f"trainer.steps={steps}", "wandb.mode=offline", f"output_dir={tmp_path}").ok()
    with wandb_server() as (address, histories):
        account = {"WANDB_BASE_URL": address, "WANDB_API_KEY": "0123456789" * 4, "WANDB_MODE": "online"}
        run("sync", "--yes", program=(sys.executable, "-m", "wandb"), cwd=tmp_path, env=account).ok()
    [history] = histories.values()
    assert [(row["_step"], row["step"]) for row in history] == list(enumerate([1, 2, 4, 6, 8]))


@pytest.mark.slow
def test_training_has_a_run_of_its_own_after_wandb_has_failed_in_the_sweep(ranks, tmp_path):
    def sweep_and_train():
        words = ["autotune=grid", "batch.size=1", "autotune.then_train=true", "wandb.mode=offline"]
        with mock.patch("wandb.Table", side_effect=RuntimeError("no tables today")):
            return here(*RUN, *words, f"output_dir={tmp_path}")

    assert "no tables today" in ranks(1).run(sweep_and_train)[0].ok().output
    [sweep], [training] = wandb_runs(tmp_path), wandb_runs(tmp_path / "train")
    assert (sweep.state, training.state) == ("failed", "finished")
    assert [row["step"] for row in training.history] == [1, 2, 4, 6]


def labels_of(folder):
    [start] = wandb_runs(folder)[-1].of_type("run")[:1]
    return [start.get(key) for key in ("display_name", "run_group", "tags", "notes")]


@pytest.mark.slow
def test_a_key_beats_wandbs_variable_which_beats_the_default(tmp_path, monkeypatch):
    variables = {
        "WANDB_NAME": "variable",
        "WANDB_RUN_GROUP": "team",
        "WANDB_TAGS": "a,b",
        "WANDB_MODE": "offline",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run(*RUN, "launch=debug", "wandb.name=key", "wandb.notes=why", f"output_dir={tmp_path}").ok()
    assert labels_of(tmp_path) == ["key", "team", ["a", "b"], "why"]


@pytest.mark.slow
def test_a_multiruns_runs_are_named_by_what_is_swept_even_when_resumed_alone(ranks, tmp_path):
    words = [*RUN, "wandb.mode=offline", "wandb.tags=small"]
    on(ranks(1), "-m", *words, "optim.lr=0.1,0.2", f"output_dir={tmp_path}").ok()
    on(ranks(1), *words, "optim.lr=0.2", "trainer.steps=7", f"output_dir={tmp_path / '1'}").ok()
    first, second = labels_of(tmp_path / "0"), labels_of(tmp_path / "1")
    assert (first[0], second[0], first[2]) == ("optim.lr=0.1", "optim.lr=0.2", ["small"])
    assert first[1] == second[1] != ""


class Tabulating(Scripted):
    def after_step(self, model, run):
        import wandb

        run.log({"table": wandb.Table(["step"], [[run.step]]), "number": 7})


@pytest.mark.slow
def test_media_go_to_wandb_alone_and_the_best_step_is_in_the_summary(ranks, tmp_path):
    watched = ["trainer.monitor=val/score", "trainer.eval_every=1", "trainer.steps=3", "wandb.mode=offline"]
    on(ranks(2), *command(Tabulating, tmp_path, *watched, scores="[3,1,2]")).ok()
    [logged] = wandb_runs(tmp_path)
    assert (logged.summary["best_step"], logged.summary["best_value"]) == (2, 1)
    assert [(row["number"], row["table.nrows"]) for row in logged.history] == [(7, 1)] * 3
    assert not any("table" in line for line in metrics(tmp_path))
