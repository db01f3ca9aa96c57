"""Samples that are balanced by cost: the same step, in shares of equal work."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.config.batch import balanced_part, plan_batch
from hydraspeed.data.balancing import balance_by_length
from hydraspeed.data.batches import training_requests
from hydraspeed.data.order import Order
from tests.commands import metrics, on, summary, trials, weights
from tests.experiments import Classifier, Contrastive, command, oracle, points

COSTS = st.lists(st.integers(0, 2000), min_size=8, max_size=60)


@given(COSTS, st.integers(1, 8))
def test_shares_differ_by_less_than_one_sample(costs, ranks):
    balanced = balance_by_length(costs, ranks)
    shares = [
        [costs[balanced[each]] for each in balanced_part(range(len(costs)), ranks, rank)]
        for rank in range(ranks)
    ]
    assert sorted(balanced) == list(range(len(costs)))
    assert all(share == sorted(share, reverse=True) for share in shares)
    assert max(map(sum, shares)) - min(map(sum, shares)) <= max(costs)


def test_a_split_that_taking_turns_would_miss():
    costs = [8, 7, 6, 5, 4, 0]
    assert sum(costs[each] for each in balance_by_length(costs, 2)[:3]) == 15


@given(COSTS, st.integers(1, 4), st.integers(1, 9), st.integers(4, 70), st.integers(1, 5))
def test_a_step_keeps_its_samples_and_no_pass_exceeds_mbs(costs, ranks, mbs, size, step):
    plan, order = plan_batch(size, mbs, None, ranks), Order(len(costs), 0)
    requests = [
        each
        for rank in range(ranks)
        for each in training_requests(order, plan, rank, step, cost=costs.__getitem__)
    ]
    assert len(requests) == ranks * plan.gas
    assert all(0 < len(each.samples) <= mbs for each in requests)
    found = [sample for each in requests if not each.dummy for sample in each.samples]
    assert sorted(found) == sorted(order[(step - 1) * size + offset] for offset in range(size))


class Costed:
    def __init__(self, split):
        self.data = points(split)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]

    def sample_cost(self, index):
        return index * 7 % 11


class CostedClassifier(Classifier):
    def build_dataset(self, split):
        return Costed(split)

    def losses(self, model, batch, run=None):
        if run and model.training:
            run.log({"sorted": (batch[2] * 7 % 11).diff().le(0).all()})
        return super().losses(model, batch)


class CostedContrastive(Contrastive):
    def build_dataset(self, split):
        return Costed(split)


@pytest.mark.covering(1)
@pytest.mark.slow
@pytest.mark.parametrize("task", [CostedClassifier, CostedContrastive])
@pytest.mark.parametrize(("size", "how"), [(2, "batch.gas=1"), (3, "batch.gas=4 zero.stage=3")])
def test_the_result_is_the_oracles(ranks, tmp_path, task, size, how):
    on(ranks(size), *command(task, tmp_path, "trainer.steps=3", *how.split())).ok()
    torch.testing.assert_close(weights(tmp_path), oracle(task(), 3)[-1].state_dict())


@pytest.mark.parametrize("balance", [True, False])
def test_the_key_turns_it_off(ranks, tmp_path, balance):
    on(ranks(1), *command(CostedClassifier, tmp_path, "trainer.steps=1", f"batch.balance={balance}")).ok()
    assert metrics(tmp_path)[0]["sorted"] == balance


class RareAndLong(Classifier):
    """Memory runs out in a pass with more than two samples, if one is the long one that no trial's step has."""

    def build_dataset(self, split):
        return self if split == "train" else None

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.ones(4), 0, self.sample_cost(index)

    def sample_cost(self, index):
        return 1000 if index == 54_321 else 1

    def losses(self, model, batch):
        if len(batch[2]) * batch[2].max() > 2000:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().losses(model, batch)


@pytest.mark.slow
def test_the_tuner_meets_the_costliest_micro_batch(ranks, tmp_path):
    on(ranks(2), *command(RareAndLong, tmp_path, "autotune=grid")).ok()
    assert summary(tmp_path)["best"]["mbs"] <= 2
    assert {line["mbs"]: line["status"] for line in trials(tmp_path)}[3] == "oom"
