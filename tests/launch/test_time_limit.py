"""When a run stops for its job's time limit, on a clock and a squeue of the test's own."""

import math
import signal
import subprocess
from types import SimpleNamespace

import pytest

from hydraspeed.launch.rank import Rank
from hydraspeed.launch.signals import TIME_LIMIT, StopRequest
from hydraspeed.launch.slurm import commands, task, time_limit
from hydraspeed.launch.slurm.queue import JobFiles
from hydraspeed.tracking.events import Events
from tests.launch.test_slurm_script import slurm_settings

GB = 10**9


class Job:
    """Of an hour."""

    def __init__(self, folder, monkeypatch, checkpoint_bytes=0, **settings):
        self.now, self.end, self.answers, self.questions = 0, 3600, True, 0
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(time_limit, "seconds_left", self.seconds_left)
        (folder / "logs").mkdir(exist_ok=True)
        self.rank = Rank(SimpleNamespace(rank=0), None, StopRequest(), Events(folder))
        self.limit = time_limit.TimeLimit(slurm_settings(**settings), folder, self.rank, checkpoint_bytes)

    def seconds_left(self, job_id):
        self.questions += 1
        return self.end - self.now if self.answers else None

    def step(self, seconds=1):
        self.limit.before_step()
        self.now += seconds

    def left_at_the_stop(self):
        while self.now < self.end:
            self.step()
            if self.rank.stop.signal == TIME_LIMIT:
                return self.end - self.now
        return None


@pytest.mark.parametrize(
    ("size", "at_least", "at_most"), [(0, 1, 60), (96 * GB, 960, 1020), (840 * GB, 1800, 1860)]
)
def test_before_any_save_a_slow_disk_is_assumed_for_up_to_half_the_job(
    tmp_path, monkeypatch, size, at_least, at_most
):
    job = Job(tmp_path, monkeypatch, size)
    assert at_least <= job.left_at_the_stop() <= at_most
    assert job.questions == 2
    assert job.rank.events.warnings() == []


def test_the_slowest_save_replaces_the_guess_and_is_known_to_the_next_job(tmp_path, monkeypatch):
    job = Job(tmp_path, monkeypatch, 96 * GB)
    for seconds in (100, 10):
        job.limit.record_save(seconds)
    assert 300 <= job.left_at_the_stop() <= 360
    second = Job(tmp_path, monkeypatch, 96 * GB)
    second.limit.record_save(10)
    assert 300 <= second.left_at_the_stop() <= 360
    assert 30 <= Job(tmp_path, monkeypatch, 96 * GB).left_at_the_stop() <= 90


def test_a_job_that_is_too_short_for_its_saves_says_so(tmp_path, monkeypatch):
    job = Job(tmp_path, monkeypatch)
    job.limit.record_save(700)
    assert job.left_at_the_stop() > 2100
    assert "Raise launch.time_min" in job.rank.events.warnings()[0]


def test_there_is_time_for_a_validation_but_not_for_compiling_again(tmp_path, monkeypatch):
    job = Job(tmp_path, monkeypatch)
    for seconds in (900, 1, 100):
        job.step(seconds)
    assert 200 <= job.left_at_the_stop() <= 260


def test_a_job_that_is_given_more_time_uses_it(tmp_path, monkeypatch):
    job = Job(tmp_path, monkeypatch)
    job.step()
    job.end = 7200
    assert job.left_at_the_stop() <= 60


def test_a_delay_that_was_given_leaves_the_stop_to_slurms_signal(tmp_path, monkeypatch):
    assert Job(tmp_path, monkeypatch, 96 * GB, signal_delay_s=30).left_at_the_stop() is None


def test_a_silent_squeue_is_reported_once_and_asked_again(tmp_path, monkeypatch):
    job = Job(tmp_path, monkeypatch)
    job.answers = False
    for _ in range(1000):
        job.step()
    job.answers = True
    assert job.left_at_the_stop() and job.questions < 10
    assert (tmp_path / "logs" / "events.jsonl").read_text().count("squeue does not say") == 1


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [
        ("7|0:59\n", 59),
        ("8|9:00\n7|1:02:03\n", 3723),
        ("7|2-00:00:01\n", 172801),
        ("7|UNLIMITED\n", math.inf),
        ("7|INVALID\n", None),
        ("", None),
    ],
)
def test_squeues_time_left_is_read(monkeypatch, answer, seconds):
    monkeypatch.setattr(commands, "command", lambda *_: subprocess.CompletedProcess([], 0, answer))
    assert commands.seconds_left("7") == seconds


@pytest.mark.parametrize(
    ("stopped_by", "status", "calls", "kind"),
    [(0, 0, 1, "stopped"), (TIME_LIMIT, 1, 1, "error"), (signal.SIGTERM, 0, 0, None)],
)
def test_a_job_is_requeued_once_unless_it_was_told_to_end(
    tmp_path, monkeypatch, stopped_by, status, calls, kind
):
    asked, stop = [], StopRequest()
    answer = subprocess.CompletedProcess([], status, "", "")
    monkeypatch.setattr(task, "command", lambda *words: asked.append(words) or answer)
    job = SimpleNamespace(folder=tmp_path, progress=lambda: 0)
    requeue, stop.signal = task._Requeue(job, JobFiles(tmp_path, "7"), "7", stop), stopped_by
    requeue()
    requeue()
    assert asked == [("scontrol", "requeue", "7")] * calls
    assert (requeue.outcome and requeue.outcome.kind) == kind
