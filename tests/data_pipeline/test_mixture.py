"""Large sets and mixtures: a sample is a pure function of its position."""

import collections
import tracemalloc
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.data import order
from hydraspeed.data.mixture import DataPosition, Mixture, read_before, shares_of
from hydraspeed.engine.checkpoint.reader import Checkpoint
from hydraspeed.errors import ConfigError
from hydraspeed.train.state import TrainerState
from tests.commands import ROOT, metrics, on, summary, weights
from tests.experiments import Classifier, command


@given(st.integers(1, 700), st.integers(0, 2**32 - 1))
def test_a_keyed_permutation_is_one(length, key):
    permutation = order.KeyedPermutation(length, key)
    assert sorted(permutation[number] for number in range(length)) == list(range(length))


def test_ten_billion_samples_take_no_memory_and_are_well_mixed():
    tracemalloc.start()
    large = order.Order(10**10, 0)
    numbers = [large[320_000_000 + position].number for position in range(4000)]
    assert tracemalloc.get_traced_memory()[1] < 1e6
    tracemalloc.stop()
    for digit in (lambda each: each // 10**9, lambda each: each % 10):
        assert all(320 < count < 480 for count in collections.Counter(map(digit, numbers)).values())
    assert large[5].number != large[10**10 + 5].number
    # Stored runs rely on it.
    assert [large[position].number for position in range(2)] == [1794585415, 9607455838]


def test_a_run_of_the_first_release_keeps_its_table(monkeypatch):
    stored = TrainerState.of(Checkpoint(ROOT / "tests/data/released/81a32c3/run/checkpoints/step-00000002"))
    table = [order.Order(50, 0)[position] for position in range(50)]
    monkeypatch.setattr(order, "LARGEST_TABLE", 10)
    for reading, is_same in ((DataPosition(**stored.reading), True), (DataPosition(), False)):
        mixture = Mixture({"": 50}, {"": 1}, 0, reading)
        assert ([mixture[position] for position in range(50)] == table) == is_same


WEIGHTS = st.lists(
    st.sampled_from([0, 1e-4, 0.1, 1, 3, 1000]) | st.floats(0.01, 10), min_size=1, max_size=40
).filter(any)


@given(WEIGHTS, st.integers(0, 10**12))
def test_each_source_is_within_two_of_its_share_and_is_read_in_turn(weights, start):
    lengths = {f"s{number}": 3 + number for number in range(len(weights))}
    shares = shares_of(lengths, dict(zip(lengths, weights, strict=True)))
    mixture, counts = Mixture(lengths, shares, 0, DataPosition()), read_before(start, shares, DataPosition())
    owners = [name for name, length in lengths.items() for _ in range(length)]
    for position in range(start, start + 30):
        assert all(
            abs(counts[name] - Fraction(position * share, sum(shares.values()))) < 2
            for name, share in shares.items()
        )
        epoch, number = mixture[position]
        assert epoch == counts[owners[number]] // lengths[owners[number]]
        counts[owners[number]] += 1
    assert counts == read_before(start + 30, shares, DataPosition())


@pytest.mark.parametrize(
    ("lengths", "weights", "message"),
    [
        ({"": 4}, {"a": 1}, "needs named training sets"),
        ({"web": 4}, {"wbe": 1}, "Did you mean 'web'"),
        ({"a": 4, "b": 4}, {"a": 1}, "no weight for 'b'"),
        ({"a": 4}, {"a": 0}, "every weight is 0"),
    ],
)
def test_bad_weights(lengths, weights, message):
    with pytest.raises(ConfigError, match=message):
        shares_of(lengths, weights)


class Numbered:
    def __init__(self, first, length, cost):
        self.numbers, self.cost = range(first, first + length), cost

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return torch.arange(4.0).mul(self.numbers[index]).sin(), self.numbers[index] % 3, self.numbers[index]

    def sample_cost(self, index):
        return self.cost + index % 2


class Mixed(Classifier):
    """Writes down which samples each step has."""

    def __init__(self, trace):
        super().__init__()
        self.trace = trace

    def build_dataset(self, split):
        return {"web": Numbered(1000, 10**10, 10), "code": Numbered(0, 6, 100)} if split == "train" else None

    def losses(self, model, batch, run):
        if torch.is_grad_enabled():
            with Path(self.trace).open("a") as file:
                file.write("".join(f"{run.step} {number}\n" for number in batch[2].tolist()))
        return super().losses(model, batch)


def seen(path):
    steps = collections.defaultdict(list)
    for line in path.read_text().splitlines():
        steps[int(line.split()[0])].append(int(line.split()[1]))
    return {step: sorted(numbers) for step, numbers in steps.items()}


def mixed(folder, *words):
    return command(
        Mixed, folder, "batch.size=12", "data.weights={web:3,code:1}", *words, trace=f"{folder}.txt"
    )


@pytest.fixture(scope="module")
def whole(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture") / "whole"
    output = (
        on(ranks(1), *mixed(folder, "trainer.steps=5", "checkpoint.every=1", "checkpoint.keep=null"))
        .ok()
        .output
    )
    assert "code: 25.0% of the samples; its 6 are read 2.50 times" in output
    return folder


@pytest.mark.slow
def test_other_ranks_go_on_with_the_same_samples(whole, ranks, tmp_path):
    on(ranks(3), *mixed(tmp_path / "run", "trainer.steps=2", "batch.mbs=2", "zero.stage=3")).ok()
    on(ranks(2), *mixed(tmp_path / "run", "trainer.steps=5", "batch.mbs=3")).ok()
    steps = seen(tmp_path / "run.txt")
    assert steps == seen(whole.with_suffix(".txt"))
    assert sorted(steps[1][:3] + steps[2][:3]) == list(range(6))
    assert metrics(tmp_path / "run")[-1]["train/tokens"] == sum(
        (100 if each < 6 else 10) + each % 2 for step in steps.values() for each in step
    )
    torch.testing.assert_close(weights(tmp_path / "run"), weights(whole))
    assert "data.weights.web was 3.0" in on(ranks(2), *mixed(tmp_path / "run", "data.weights.web=2")).output


@pytest.mark.slow
def test_a_branch_reads_each_source_on_under_new_weights(whole, ranks, tmp_path):
    start = [f"init.path={whole / 'checkpoints' / 'step-00000001'}", "init.load=all"]
    on(ranks(2), *mixed(tmp_path / "same", *start, "trainer.steps=5")).ok()
    torch.testing.assert_close(weights(tmp_path / "same"), weights(whole))
    for steps in (3, 4):
        on(ranks(2), *mixed(tmp_path / "web", *start, "data.weights.code=0", f"trainer.steps={steps}")).ok()
    later = [
        each
        for step, numbers in seen(whole.with_suffix(".txt")).items()
        for each in numbers
        if step > 1 and each > 6
    ]
    assert sorted(each for numbers in seen(tmp_path / "web.txt").values() for each in numbers) == sorted(
        later
    )


def test_a_length_in_tokens_goes_by_the_mean_cost(ranks, tmp_path):
    # A sample costs 0.75 × 10.5 + 0.25 × 100.5 = 33, and a step 396.
    words = mixed(tmp_path / "run", "trainer.tokens=1e3")
    on(ranks(2), *words).ok()
    assert summary(tmp_path / "run")["steps"] == 3
    assert "already finished" in on(ranks(2), *words).ok().output
    assert (
        "needs a sample_cost"
        in on(ranks(1), *command(Classifier, tmp_path / "other", "trainer.tokens=9")).output
    )
