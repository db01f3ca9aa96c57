"""The same command on the same folder ends with the result of an unbroken run."""

import contextlib
import json
import subprocess

import pytest
import torch

from hydraspeed.launch.lock import claim
from tests.commands import TOY, assert_same_run, here, losses, metrics, on, snapshot, summary, weights
from tests.covering import in_full

# 20 samples in steps of 5: an epoch ends after every fourth step.
RUN = [
    *TOY,
    "task.samples=20",
    "batch.size=5",
    "trainer.log_every=1",
    "schedule=constant",
    "checkpoint.every=2",
]
NOISY = [*RUN, "task.dropout=0.2", "task.noisy=true", "trainer.steps=12", "trainer.eval_every=5"]


def stop_in(step, marker):
    return ["task.fault=SIGTERM", f"+task.when={{rank:1,pass:{step - 1},once:{marker}}}"]


@pytest.mark.parametrize(
    ("step", "stage"),
    [
        (4, 0),
        (7, 2),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(8, 0), (7, 3)]),
        *in_full((7, 0), (7, 1)),
    ],
)
def test_a_stop_saves_at_one_step_and_the_printed_command_resumes(ranks, tmp_path, step, stage):
    words = [*NOISY, f"zero.stage={stage}"]
    on(ranks(2), *words, f"output_dir={tmp_path}/unbroken").ok()
    stopped = on(ranks(2), *words, *stop_in(step, tmp_path / "marker"), f"output_dir={tmp_path}/a b")
    assert stopped.status == 143
    assert (summary(tmp_path / "a b")["status"], summary(tmp_path / "a b")["steps"]) == ("stopped", step)
    assert f"Resuming after step {step}" in on(ranks(2), *stopped.printed_command()).ok().output
    assert_same_run(tmp_path / "a b", tmp_path / "unbroken")
    assert [path.name for path in sorted((tmp_path / "a b").glob("checkpoints/*step*"))] == [
        "step-00000010",
        "step-00000012",
    ]


@pytest.mark.slow
def test_resumes_with_other_ranks_sizes_and_more_steps(ranks, tmp_path):
    on(ranks(1), *RUN, "trainer.steps=9", f"output_dir={tmp_path}/unbroken").ok()
    on(ranks(2), *RUN, "trainer.steps=3", f"output_dir={tmp_path}/run").ok()
    on(ranks(3), *RUN, "trainer.steps=6", "batch.mbs=1", f"output_dir={tmp_path}/run").ok()
    on(ranks(1), *RUN, "trainer.steps=9", "comm=fp16", f"output_dir={tmp_path}/run").ok()
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"))
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, 10))


@pytest.fixture
def finished(ranks, tmp_path):
    words = [*RUN, "trainer.steps=4", f"output_dir={tmp_path}/run"]
    on(ranks(2), *words).ok()
    return words, tmp_path / "run"


@pytest.mark.slow
def test_a_finished_run_or_another_experiment_leaves_the_folder_untouched(finished):
    words, folder = finished
    before = snapshot(folder)
    assert "already finished" in here(*words).ok().output
    for change, key in [
        ("seed=1", "seed"),
        ("batch.size=6", "batch.size"),
        ("optim=sgd", "optim._target_"),
        ("optim.lr=1", "optim.lr"),
        ("task.dropout=0.5", "task.dropout"),
        ("autotune=grid", "holds a run"),
    ]:
        outcome = here(*words, "trainer.steps=8", change)
        assert outcome.status == 2
        assert key in outcome.output
    with claim(folder):
        outcome = here(*words, "trainer.steps=8")
    assert outcome.status == 2
    assert "in use" in outcome.output
    assert snapshot(folder) == before


@pytest.mark.parametrize("cause", ["more samples", "all damaged", "newer format"])
def test_a_resume_that_only_the_ranks_can_refuse_leaves_the_folder_untouched(ranks, tmp_path, cause):
    text, folder = tmp_path / "text.txt", tmp_path / "run"
    text.write_text("abc" * 200)
    words = [f"task.path={text}", "task.layers=1", "task.heads=1", "task.width=4", "task.context=8"]
    on(ranks(1), *words, "trainer.steps=1", f"output_dir={folder}").ok()
    manifest = folder / "checkpoints" / "step-00000001" / "manifest.json"
    path, content = {
        "more samples": (text, "abc" * 300),
        "all damaged": (manifest, "{"),
        "newer format": (manifest, '{"format": 99}'),
    }[cause]
    path.write_text(content)

    def results():
        return {path: data for path, data in snapshot(folder).items() if path.name != "events.jsonl"}

    before = results()
    assert on(ranks(1), *words, "trainer.steps=2", f"output_dir={folder}").status == 2
    assert results() == before


@pytest.mark.slow
def test_a_stopped_multirun_prints_the_command_for_all_its_jobs_and_saves_no_secret(ranks, tmp_path):
    words = [*RUN, "trainer.steps=4", "-m", "seed=0,1", "launch.env.MY_TOKEN=hush-hush"]
    stopped = on(ranks(2), *words, *stop_in(3, tmp_path / "marker"), f"output_dir={tmp_path}/all")
    assert stopped.status == 143
    assert not metrics(tmp_path / "all" / "1")
    assert not [path for path, data in snapshot(tmp_path).items() if b"hush-hush" in data]
    on(ranks(2), *stopped.printed_command(-1)).ok()
    assert [summary(tmp_path / "all" / job)["status"] for job in "01"] == ["done", "done"]
    assert (tmp_path / "all" / "report.html").exists()


def test_a_folder_with_other_peoples_files_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("precious: true")
    assert here(*RUN, f"output_dir={tmp_path}").status == 2
    assert snapshot(tmp_path) == {tmp_path / "config.yaml": b"precious: true"}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__1_0.distcp", flip_a_bit),
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:100])),
        (".metadata", lambda path: path.unlink()),
        ("manifest.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_loads(ranks, finished, name, damage):
    words, folder = finished
    expected = losses(folder)
    damage(folder / "checkpoints" / "step-00000004" / name)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/lo')
    refused = here("export", folder, folder / "out")
    assert refused.status == 2 and "--checkpoint 2 takes the one before" in refused.output
    outcome = on(ranks(2), *words, "trainer.steps=5").ok()
    assert "step-00000004 is damaged" in outcome.output
    assert [line[:2] for line in losses(folder)[:4]] == [line[:2] for line in expected]
    assert [line["step"] for line in metrics(folder)] == [1, 2, 3, 4, 5]


def test_records_the_commit_and_warns_on_other_code(tmp_path, ranks):
    def commit():
        git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run([*git, "init", "-q"], check=True)
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "change"], check=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    def train_there(steps):
        with contextlib.chdir(tmp_path):
            return here(*RUN, f"trainer.steps={steps}", "output_dir=run").ok().output

    first = commit()
    ranks(1).run(train_there, 1)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["code"]["commit"] == first
    assert "other code" not in ranks(1).run(train_there, 2)[0]
    commit()
    assert f"other code: git commit {first[:10]}" in ranks(1).run(train_there, 3)[0]


def test_an_infinite_argument_resumes_and_its_change_is_seen(ranks, tmp_path):
    words = [*RUN, "+task.when={from_pass:inf}", f"output_dir={tmp_path}"]
    on(ranks(1), *words, "trainer.steps=1").ok()
    assert "Resuming after step 1" in on(ranks(1), *words, "trainer.steps=2").ok().output
    assert "task.when.from_pass was" in on(ranks(1), *words, "task.when.from_pass=-inf").output
