"""What would make the result depend on the split is refused at the start, and honest tasks are not."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import default_collate

from hydraspeed.errors import ConfigError
from tests.commands import TOY, metrics, on
from tests.experiments import Classifier, Contrastive, command, tower

cross_entropy = functional.cross_entropy


def total(logits, labels):
    return cross_entropy(logits.float(), labels, reduction="sum")


def mixed(model, inputs, labels, share, order):
    logits = model(share * inputs + (1 - share) * inputs[order])
    return share * total(logits, labels) + (1 - share) * total(logits, labels[order])


def negatives(model, inputs, reduction):
    return cross_entropy(
        model(inputs) @ model(inputs.flip(1)).T, torch.arange(len(inputs)), reduction=reduction
    )


def penalty(model):
    return sum(each.square().sum() for each in model[0].parameters())


def slope(model, inputs):
    if not model.training:
        return model(inputs).sum()
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().sum()


def noise_of_many_draws(inputs):
    return torch.tensor(
        [[sum(random.random() for _ in range(1 + int(9 * row.abs().sum())))] for row in inputs]
    )


def other_labels(labels):
    while ((drawn := torch.randint(3, (1,))) == 1).any():
        pass
    return (labels + 1 + drawn // 2) % 3


def from_numpy(values):
    return torch.from_numpy(values).float()


MEANS = {
    "mean": lambda t, m, x, y: cross_entropy(m(x), y),
    "scaled_mean": lambda t, m, x, y: 0.5 * cross_entropy(m(x), y),
    "divided": lambda t, m, x, y: total(m(x), y) / len(x),
    "tiny_mean": lambda t, m, x, y: (1e-6 * m(x)).square().mean(),
    "sum_and_mean": lambda t, m, x, y: total(m(x), y) + 0.1 * m(x).square().mean(),
    "sum_and_penalty": lambda t, m, x, y: total(m(x), y) + 1e-3 * penalty(m),
    "noisy_mean": lambda t, m, x, y: 2 * (m(x) - torch.randn(len(x), 3)).square().mean(),
    "numpy_noisy_mean": lambda t, m, x, y: (m(x) - from_numpy(np.random.randn(len(x), 3))).square().mean(),
    "squeezed_mean": lambda t, m, x, y: functional.binary_cross_entropy_with_logits(
        m(x)[:, :1].squeeze(), y / 2
    ),
    "mean_of_negatives": lambda t, m, x, y: negatives(m, x, "mean"),
}
INTERACTIONS = {
    "batch_norm": lambda t, m, x, y: total(functional.batch_norm(m(x), None, None, training=True), y),
    "centred": lambda t, m, x, y: total(m(x - x.mean(0)), y),
    "mixup": lambda t, m, x, y: mixed(
        m, x, y, torch.distributions.Beta(0.2, 0.2).sample(), torch.randperm(len(x))
    ),
    "numpy_mixup": lambda t, m, x, y: mixed(m, x, y, np.random.beta(1, 1), np.random.permutation(len(x))),
    "rolled_mixup": lambda t, m, x, y: mixed(m, x, y, np.random.beta(0.2, 0.2), torch.arange(len(x)).roll(1)),
    "standardized": lambda t, m, x, y: total(m((x - x.mean(0)) / (x.std(0) + 1e-5)), y),
    "unseen_mixup": lambda t, m, x, y: mixed(lambda x: 1e-6 * m(x), x, y, 0.7, torch.randperm(len(x))),
    "rare_mixup": lambda t, m, x, y: mixed(
        m, x, y, 0.7 if np.random.rand() < 0.2 else 1, torch.randperm(len(x))
    ),
    "tossed_mixup": lambda t, m, x, y: mixed(
        m, x, y, 0.7 if torch.rand(1) > 0.5 else 1, torch.randperm(len(x))
    ),
    "negatives": lambda t, m, x, y: negatives(m, x, "sum"),
}
HONEST = {
    "dropout": lambda t, m, x, y: total(functional.dropout(m(x), 0.5, m.training), y),
    "attention": lambda t, m, x, y: total(
        functional.scaled_dot_product_attention(*[m(x)[:, None, :, None]] * 3, dropout_p=0.5).flatten(1), y
    ),
    "diffusion": lambda t, m, x, y: (
        (m(x + torch.randint(1, 99, (len(x), 1)) * torch.randn_like(x)) - torch.rand(len(x), 3))
        .square()
        .sum()
    ),
    "sampled": lambda t, m, x, y: total(m(x), torch.multinomial(m(x).float().softmax(1), 1)[:, 0]),
    "gumbel": lambda t, m, x, y: total(functional.gumbel_softmax(m(x)), y),
    "numpy_noise": lambda t, m, x, y: total(m(x + from_numpy(np.random.randn(*x.shape))), y),
    "weak_noise": lambda t, m, x, y: total(m(x + 0.005 * from_numpy(np.random.randn(*x.shape))), y),
    "many_draws": lambda t, m, x, y: total(m(x * noise_of_many_draws(x)), y),
    "own_generator": lambda t, m, x, y: total(m(x * noise_of_many_draws(x).pow(t.generator.random())), y),
    "unseeded": lambda t, m, x, y: total(m(x + from_numpy(np.random.default_rng().normal(size=x.shape))), y),
    "mean_times_size": lambda t, m, x, y: cross_entropy(m(x), y) * len(x),
    "mean_over_features": lambda t, m, x, y: m(x).square().sum(0).mean(),
    "penalty_for_each": lambda t, m, x, y: total(m(x), y) + 1e-3 * penalty(m) * len(x),
    "signed": lambda t, m, x, y: (m(x).float() - m(x.flip(1)).float()).sum(),
    "nearly_zero": lambda t, m, x, y: (m(x).softmax(1) * (m(x).log_softmax(1) - m(x).softmax(1).log())).sum(),
    "rejection": lambda t, m, x, y: total(m(x), other_labels(y)),
    "needs_a_graph": lambda t, m, x, y: slope(m, x),
}
METRICS = {
    "accuracy": lambda logits, y: (logits.argmax(1) == y).float().mean(),
    "per_cent": lambda logits, y: 100 * (logits.argmax(1) == y + 3).float().mean(),
    "never_right": lambda logits, y: (logits.argmax(1) == y + 3).sum() / len(y),
    "by_numpy": lambda logits, y: torch.tensor(np.mean(logits.argmax(1).numpy() == y.numpy())),
    "each_sample": lambda logits, y: logits[:, 0],
}


class Chosen(Classifier):
    def __init__(self, name="dropout", metric=None, largest=99):
        super().__init__()
        self.name, self.metric, self.largest, self.generator = name, metric, largest, np.random.default_rng(0)

    def losses(self, model, batch):
        if len(batch[0]) > self.largest:
            raise ConfigError("A batch is above batch.mbs.")
        return {"it": (MEANS | INTERACTIONS | HONEST)[self.name](self, model, *batch[:2])}

    def metrics(self, model, batch):
        own = {"it": METRICS[self.metric](model(batch[0]), batch[1])} if self.metric else {}
        return super().metrics(model, batch) | own


def train(group, folder, *words, task=Chosen, **arguments):
    return on(group, *command(task, folder, "trainer.steps=1", "batch.size=16", *words, **arguments))


def assert_refused(outcome, folder, *words):
    assert outcome.status == 2, outcome.output
    assert all(word in outcome.output for word in words), outcome.output
    assert not metrics(folder)


@pytest.mark.covering(1)
@pytest.mark.parametrize("name", MEANS)
@pytest.mark.parametrize("words", ["batch.mbs=2", "batch.group_size=4", "batch.gas=1"])
def test_a_mean_is_refused_under_any_split(ranks, tmp_path, name, words):
    outcome = train(ranks(1), tmp_path, words, name=name)
    assert_refused(outcome, tmp_path, "'it' from losses()", 'reduction="sum"')


@pytest.mark.parametrize(
    ("name", "message"),
    [("mean", "is a mean"), ("divided", "is a mean"), ("mixup", "permutes"), ("negatives", "softmax")],
)
def test_what_shows_in_passes_of_one_sample(ranks, tmp_path, name, message):
    assert_refused(train(ranks(2), tmp_path, "batch.mbs=1", name=name, largest=1), tmp_path, message)


@pytest.mark.slow
@pytest.mark.parametrize("name", INTERACTIONS)
def test_samples_may_interact_only_in_one_pass_or_in_groups(ranks, tmp_path, name):
    assert_refused(
        train(ranks(1), tmp_path, "batch.mbs=2", name=name, largest=2), tmp_path, "batch.group_size"
    )
    assert_refused(train(ranks(2), tmp_path, name=name), tmp_path, "into 2 passes", "batch.group_size")
    train(ranks(1), tmp_path / "whole", name=name).ok()
    train(ranks(2), tmp_path / "groups", "batch.group_size=4", "trainer.eval_samples=8", name=name).ok()


@pytest.mark.covering(1)
@pytest.mark.parametrize("name", HONEST)
@pytest.mark.parametrize(
    "words",
    [
        "batch.mbs=4",
        "batch.mbs=2 precision=bf16 zero.stage=3",
        "batch.mbs=1",
        "batch.mbs=3 precision=bf16 half_weights=true",
    ],
)
def test_honest_tasks_raise_no_alarm(ranks, tmp_path, name, words):
    assert (
        "Warning" not in train(ranks(2), tmp_path, *words.split(), name=name, largest=words[10]).ok().output
    )


@pytest.mark.parametrize("metric", METRICS)
def test_metrics_must_be_sums(ranks, tmp_path, metric):
    assert_refused(train(ranks(2), tmp_path, metric=metric), tmp_path, "'it' from metrics()", "Return sums")


class MixesInCollate(Classifier):
    def collate(self, samples):
        inputs, labels, _ = default_collate(samples)
        return (inputs + inputs[torch.randperm(len(inputs))]) / 2, labels


class Coupled(Classifier):
    couples_samples = True


class CentredRows(Contrastive):
    def represent(self, model, batch):
        return super().represent(model, (batch[0] - batch[0].mean(0), *batch[1:]))


class MeanOfRows(Contrastive):
    def losses(self, model, batch):
        return {"match": cross_entropy(batch[0] @ batch[1].T, torch.arange(len(batch[0])))}


class Pairs(Classifier):
    def counts(self, batch):
        return {"label": len(batch[0]) ** 2}


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(4))

    def forward(self, inputs):
        if self.training:
            self.largest.lerp_(inputs.abs().amax(0), 0.1)
        return inputs


class Tracks(Classifier):
    def build_model(self):
        return nn.Sequential(Tracker(), tower(3))


class Annealed(Classifier):
    def losses(self, model, batch, run):
        return {"it": total(model(batch[0]), batch[1]) + (run.step - 1) * model(batch[0]).square().mean()}


class Hardest(Classifier):
    def losses(self, model, batch):
        return {"it": cross_entropy(model(batch[0]), batch[1], reduction="none").topk(5).values.sum()}


class WithABaseline(Classifier):
    def __init__(self):
        super().__init__()
        self.baseline = 0.0

    def losses(self, model, batch):
        before, self.baseline = self.baseline, 0.9 * self.baseline + 0.1 * float(batch[0].mean())
        return {"it": (1 - before) * total(model(batch[0]), batch[1])}


class Hooked(Classifier):
    def build_model(self):
        self.features, self.calls = (features := {}), 0
        (model := super().build_model())[1].register_forward_hook(lambda *call: features.update(last=call[2]))
        return model

    def losses(self, model, batch):
        self.calls += 1
        return super().losses(model, batch) | {"early": total(self.features["last"], batch[1])}


class Spectral(Classifier):
    def build_model(self):
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), spectral_norm(nn.Linear(4, 3)))


@pytest.mark.parametrize(
    ("task", "words", "message"),
    [
        (MixesInCollate, "", "batch.group_size"),
        (Coupled, "", "the task sets couples_samples"),
        (CentredRows, "", "the rows of represent() depend"),
        (MeanOfRows, "", "'match' from losses() is a mean"),
        (Pairs, "", "counts() gives 'label' other items"),
        (Annealed, "trainer.steps=2", "has a mean or a penalty in it"),
        (Hardest, "", "'it' from losses() depends"),
        (WithABaseline, "", "changes self.baseline"),
        (Tracks, "", "changes the buffer 0.largest"),
        (Spectral, "batch.gas=2", "changes the buffer 0.weight_u"),
        (MixesInCollate, "batch.mbs=auto", "Tuning the micro-batch size would change"),
    ],
)
def test_other_ways_to_depend_on_the_split(ranks, tmp_path, task, words, message):
    assert_refused(train(ranks(2), tmp_path, *words.split(), task=task), tmp_path, message)


def test_a_data_set_that_augments_raises_no_alarm(ranks, tmp_path):
    on(ranks(1), *TOY, "task.noisy=true", "batch.mbs=2", "trainer.steps=1", f"output_dir={tmp_path}").ok()


def test_padding_in_batch_norms_statistics_is_refused(ranks, tmp_path):
    outcome = on(ranks(2), *TOY, "task.batch_norm=true", f"output_dir={tmp_path}")
    assert_refused(outcome, tmp_path, "of the padding too", "batch.group_size")


def test_state_may_change_alike_on_all_ranks_or_in_turn_on_one(ranks, tmp_path):
    train(ranks(2), tmp_path / "alike", task=Spectral).ok()
    train(ranks(2), tmp_path / "unread", "batch.gas=2", task=Hooked).ok()
    train(ranks(1), tmp_path / "in-turn", "batch.group_size=4", task=Tracks).ok()


class Counting(Classifier):
    def losses(self, model, batch):
        if not torch.is_grad_enabled() and model.training:
            print("A call of the check.")
        return {"noise": (model(batch[0]) - torch.randn(len(batch[0]), 3)).square().sum()}


def test_a_loss_that_samples_takes_four_calls(ranks, tmp_path):
    assert train(ranks(1), tmp_path, task=Counting).ok().output.count("A call of the check.") == 4
