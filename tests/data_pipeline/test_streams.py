"""An IterableDataset gives the batches of a plain loop over it, on any ranks and after any resume."""

import copy
import os
import random
import tracemalloc
from datetime import date
from functools import cache, partial
from itertools import chain, count, islice, repeat
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import IterableDataset

from hydraspeed.data.checksum import Checksum
from hydraspeed.data.stream import AHEAD, Stream
from hydraspeed.engine.checkpoint.values import dump_values, load_values
from hydraspeed.errors import ConfigError
from tests.commands import TOY, here, lines, on, summary, weights


class Plain(IterableDataset):
    reads = 0

    def __init__(self, length=None):
        self.length, self.at = length, 0

    def numbers(self, start=0):
        for self.at in count(start + 1) if self.length is None else range(start + 1, self.length + 1):  # noqa: B020
            Plain.reads += 1
            yield self.at - 1

    def __iter__(self):
        return self.numbers()


class Exact(Plain):
    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        return self.numbers(start)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


class Sticky(Exact):
    """Each later pass would begin where the state says, too."""

    def __iter__(self):
        return self.numbers(self.start)


class Lossy(Exact):
    def state_dict(self):
        return {"at": self.at + 1}


class Unloadable(Exact):
    def load_state_dict(self, state):
        raise NotImplementedError


class Noisy(Exact):
    def __iter__(self):
        return (
            each + random.random() + np.random.rand() + torch.rand(()).item() for each in super().__iter__()
        )


class Reshuffled(Plain):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (each * self.epoch for each in self.numbers())


class OneShot(Plain):
    def __iter__(self):
        return vars(self).setdefault("only", self.numbers())


def stream_of(make):
    return Stream(make(), make, 0, "the stream")


def resumed(make, stream, notes):
    again = stream_of(make)
    again.seek(stream.position, load_values(dump_values(stream.state(stream.position))), notes.append)
    return again


@pytest.mark.parametrize("kind", [Plain, Exact, Sticky, Lossy, Unloadable, Noisy, Reshuffled, OneShot])
@settings(max_examples=6)
@given(
    length=st.sampled_from([None, 1, 50, 208, 300]),
    stops=st.lists(st.integers(1, 200), min_size=2, max_size=3),
)
def test_a_resumed_stream_goes_on_as_an_unbroken_one(kind, length, stops):
    def make():
        return kind(length)

    stream, taken = stream_of(make), []
    for amount in stops:
        taken += stream.take(amount)
        stream = resumed(make, stream, [])
    assert taken == stream_of(make).take(len(taken))


@pytest.mark.parametrize(
    ("kind", "is_skipped"), [(Exact, False), (Noisy, False), (Lossy, True), (Plain, True)]
)
def test_only_an_exact_state_spares_the_skipping(kind, is_skipped):
    stream, notes = stream_of(kind), []
    stream.take(4000)
    Plain.reads = 0
    resumed(kind, stream, notes)
    assert (Plain.reads > 4000, Plain.reads < 1000, bool(notes)) == (is_skipped, not is_skipped, is_skipped)


def test_a_stream_that_has_changed_far_from_its_start_is_refused():
    stream = stream_of(Plain)
    stream.take(300)
    with pytest.raises(ConfigError, match="no longer gives the samples"):
        resumed(lambda: Plain(250), stream, [])


def test_memory_does_not_grow_with_the_stream():
    def held_after(steps):
        for _ in range(steps):
            stream.take(100)
            stream.state(stream.position)
        return tracemalloc.get_traced_memory()[0]

    stream = stream_of(Exact)
    tracemalloc.start()
    try:
        assert 1.5 * held_after(10) > held_after(50)
    finally:
        tracemalloc.stop()


VALUES = st.recursive(
    st.integers() | st.text() | st.binary() | st.none() | st.floats(-1e6, 1e6).map(np.array),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(VALUES)
def test_a_checksum_tells_samples_apart_but_not_their_rounding(value):
    def of(*floats):
        return Checksum().plus({"a": value, "b": torch.tensor(floats)})

    assert of(1.0, 300.0).matches(of(1.000001, 300.0001))
    assert not of(1.0, 300.0).matches(of(1.1, 300.0))
    assert not Checksum().plus([value, 1]).plus(2).matches(Checksum().plus([value, 2]).plus(1))


class Private:
    __slots__ = ("_value", "me")

    def __init__(self, value):
        self._value, self.me = value, self


@pytest.mark.parametrize(
    "make", [Private, date.fromordinal, lambda n: {n, "a"}, lambda n: pandas.Series({"n": n, "text": "a"})]
)
def test_a_checksum_sees_into_any_object(make):
    first, again, other = (Checksum().plus(make(each)) for each in (1, 1, 2))
    assert (first.matches(again), first.matches(other)) == (True, False)


@pytest.mark.slow
def test_of_datasets_only_a_state_without_a_shuffle_buffer_is_trusted():
    plain = _datasets().Dataset.from_dict({"n": list(range(9000))}).to_iterable_dataset()
    rare = _datasets().interleave_datasets([plain, source("datasets", 900)], [0.999, 0.001], seed=0)
    for each, is_trusted in ((plain.map(dict), True), (rare.map(dict), False)):
        (stream := stream_of(partial(copy.deepcopy, each))).take(100)
        resumed(partial(copy.deepcopy, each), stream, notes := [])
        assert (not notes) == is_trusted


class ByRank(Plain):
    def __iter__(self):
        return (each + int(os.environ["RANK"]) * (each > AHEAD + 20) for each in self.numbers())


@cache
def _datasets():
    import datasets

    return datasets


def source(kind, length):
    if kind != "datasets":
        return globals()[kind](length)
    table = _datasets().Dataset.from_dict({"n": list(range(length))})
    return table.to_iterable_dataset(num_shards=3).shuffle(seed=1, buffer_size=20)


class Fit:
    """It stops with an error before the step `until`, once."""

    def __init__(self, kind="Exact", length=90, val=11, mixed=False, until=None, mark=None):
        self.stream, self.val, self.mixed = source(kind, length), val, mixed
        self.until, self.mark = until, mark

    def build_model(self):
        torch.manual_seed(0)
        return nn.Linear(2, 1)

    def build_dataset(self, split):
        if split != "train":
            return Plain(self.val)
        return {"few": [-1, -2, -3], "web": self.stream} if self.mixed else self.stream

    def collate(self, samples):
        return torch.tensor([float(each.pop("n") if isinstance(each, dict) else each) for each in samples])

    def losses(self, model, batch):
        return {"fit": (model(torch.stack([batch.sin(), batch.cos()], 1))[:, 0] - batch / 50).square().sum()}

    def predict(self, model, batch):
        return batch

    def after_step(self, model, run):
        run.log({"epoch": run.epoch})
        if run.step == self.until and Path(self.mark).exists():
            raise KeyError("a crash")


RUN = [*TOY[:2], "task=bare", f"task._target_={__name__}.Fit", "batch.size=7", "trainer.steps=20"]
RUN += ["optim=sgd", "optim.lr=0.1", "optim.momentum=0", "schedule=constant", "schedule.warmup_steps=0"]
RUN += ["backward.clip_norm=null", "checkpoint.every=5"]


def plain_loop(samples):
    task = Fit()
    optimizer = torch.optim.SGD((model := task.build_model()).parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        (task.losses(model, task.collate(list(islice(samples, 7))))["fit"] / 7).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "how"),
    [("Reshuffled", "batch.mbs=2"), pytest.param("datasets", "data.workers=1", marks=pytest.mark.slow)],
)
def test_a_run_that_resumes_on_other_ranks_is_a_plain_loop_over_the_stream(ranks, tmp_path, kind, how):
    words = [
        *RUN,
        f"+task.kind={kind}",
        "+task.until=8",
        f"+task.mark={tmp_path}/mark",
        f"output_dir={tmp_path}/run",
    ]
    (tmp_path / "mark").touch()
    assert here(*words, "launch=debug").status == 1
    (tmp_path / "mark").unlink()
    assert "Skipping 35 samples" in on(ranks(2), *words, how).ok().output
    torch.testing.assert_close(
        weights(tmp_path / "run"), plain_loop(chain.from_iterable(repeat(source(kind, 90))))
    )
    assert [line["epoch"] for line in lines(tmp_path / "run/metrics.jsonl")] == [0] * 13 + [1] * 7


def test_a_stream_is_mixed_with_a_set_and_taken_over_by_another_run(tmp_path):
    words = [*RUN, "launch=debug", "+task.mixed=true", "+task.length=null"]
    assert "data.weights: give each" in here(*words, f"output_dir={tmp_path}/whole").output
    words += ["data.weights.few=1", "data.weights.web=3"]
    assert "105 from a stream" in here(*words, f"output_dir={tmp_path}/whole").ok().output
    here(*words, "trainer.steps=9", f"output_dir={tmp_path}/half").ok()
    here(*words, f"init.path={tmp_path}/half", "init.load=all", f"output_dir={tmp_path}/rest").ok()
    torch.testing.assert_close(weights(tmp_path / "rest"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_stream_that_comes_to_differ_between_ranks_is_refused_before_that_step(ranks, tmp_path):
    outcome = on(ranks(2), *RUN, "+task.kind=ByRank", f"output_dir={tmp_path}")
    assert (outcome.status, "differs between ranks 0 and 1, within its first 91" in outcome.output) == (
        2,
        True,
    )
    assert summary(tmp_path)["steps"] == 12


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("trainer.epochs=1", "trainer.epochs needs the training data's length"),
        ("trainer.tokens=100", "trainer.tokens needs the training data's length"),
        ("+task.length=0", "gives no samples"),
        ("+task.val=null", "Set trainer.eval_samples"),
    ],
)
def test_what_needs_a_length_is_refused(tmp_path, word, cause):
    outcome = here(
        *(each for each in RUN if "trainer" not in each), "launch=debug", word, f"output_dir={tmp_path}"
    )
    assert (outcome.status, cause in outcome.output) == (2, True), outcome.output


@pytest.mark.slow
@pytest.mark.full
def test_the_other_commands_take_streams(ranks, tmp_path):
    words = [*RUN, "+task.val=null", "trainer.eval_samples=5"]
    on(ranks(2), *words, f"output_dir={tmp_path}").ok()
    on(ranks(2), "eval", tmp_path, "trainer.eval_samples=70").ok()
    on(ranks(2), "eval", tmp_path, "--split", "train", "trainer.eval_samples=80").ok()
    assert lines(tmp_path / "eval/val.predictions.jsonl") == list(range(70))
    assert lines(tmp_path / "eval/train.predictions.jsonl") == list(range(80))
    on(ranks(2), "verify", *words).ok()
    here("plan", *words).ok()
