import re
import sys
from types import SimpleNamespace

import pytest

from hydraspeed.report import workspace
from tests.commands import TOY, here, metrics, on, run, summary
from tests.tracking.wandb_files import wandb_runs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:wandb_workspaces")

PANELS = [panel for panels in workspace.SECTIONS.values() for panel in panels]


def assert_logged(panels, logged):
    for panel in panels:
        for name in (panel.x, *panel.metrics) if panel.kind in ("lines", "pattern") else panel.metrics:
            pattern = name if panel.kind == "pattern" else re.escape(name)
            assert any(re.fullmatch(pattern, key) for key in logged), f"Nothing logs {name}"


@pytest.mark.slow
def test_a_run_logs_every_metric_of_the_training_sections(ranks, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("to be or not to be, that is the question\n" * 200)
    short = ["trainer.log_every=1", "batch.size=4"]
    # The first steps overflow in fp16, until the loss scale has come down.
    toy = [*TOY, "backward=retain_graph", "precision=fp16", "backward.skip_spikes=9", "trainer.steps=20"]
    lm = [f"task.path={text}", "task.layers=1", "trainer.steps=1", "trainer.eval_samples=0"]
    logged = set()
    for name, words in {"toy": toy, "lm": lm}.items():
        on(ranks(2), *words, *short, f"output_dir={tmp_path / name}").ok()
        logged.update(*metrics(tmp_path / name))
    assert not [name for name in logged if re.match(workspace.TASKS_OWN, name)]
    logged |= {
        "train/accuracy",
        "perf/mfu",
        *summary(tmp_path / "toy"),
    }  # W&B's summary has the same best step.
    assert_logged([panel for panel in PANELS if panel not in workspace.SECTIONS["Tuning"]], logged)


@pytest.mark.slow
def test_a_sweep_logs_every_metric_of_the_tuning_section(tmp_path):
    run(*TOY, "autotune=grid", "batch.size=4", "wandb.mode=offline", f"output_dir={tmp_path}").ok()
    rows = [row for logged in wandb_runs(tmp_path) for row in (*logged.history, logged.summary)]
    # The reader lists a table as its fields, such as "tuning/trials.nrows".
    assert_logged(workspace.SECTIONS["Tuning"], {key.removesuffix(".nrows") for row in rows for key in row})


def test_what_would_be_saved_names_every_metric():
    saved = workspace.build("project", "team")._to_model().model_dump_json()
    assert [name for panel in PANELS for name in panel.metrics if name not in saved] == []


def test_a_dry_run_prints_the_sections_without_a_login():
    output = here("dashboard", "--dry-run", "--project", "mine").ok().output
    for words in ("/mine", "Learning", "Speed", "Communication", "Tuning", "comm/rel_error"):
        assert words in output


def test_a_missing_extra_names_its_install_command(monkeypatch):
    for name in ["wandb_workspaces", *(name for name in sys.modules if name.startswith("wandb_workspaces"))]:
        monkeypatch.setitem(sys.modules, name, None)
    outcome = here("dashboard")
    assert outcome.status == 2
    assert "pip install 'hydraspeed[dashboard]'" in outcome.output


def test_logged_out_is_an_error_and_no_prompt():
    outcome = run("dashboard")
    assert outcome.status == 2
    assert outcome.output.startswith("Error: You are not logged in")


@pytest.mark.parametrize("failure", [None, OSError("no route")])
def test_logged_in_saves_under_the_default_entity(monkeypatch, failure):
    saved = []

    def save(view):
        saved.append((view.entity, view.project))
        if failure:
            raise failure

    monkeypatch.setattr("wandb_workspaces.workspaces.Workspace.save", save)
    monkeypatch.setattr("wandb_workspaces.workspaces.Workspace.url", "the address")
    monkeypatch.setattr("wandb.setup", lambda settings: None)
    monkeypatch.setattr("wandb.login", lambda **_: True)
    monkeypatch.setattr("wandb.Api", lambda **_: SimpleNamespace(default_entity="me"))
    outcome = here("dashboard", "--project", "mine")
    assert saved == [("me", "mine")]
    assert outcome.status == (2 if failure else 0)
    assert ("no route" if failure else "the address") in outcome.output
