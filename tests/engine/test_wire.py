"""What a narrow wire costs in accuracy, and saves in bytes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.wire_bytes import bytes_by_connection
from tests.engine.oracle import STAGES, assert_identical, assert_like_oracle, build, bytes_per_step, inputs
from tests.engine.test_backward import retained, summed, two_forwards

BOUNDS = {"fp32": 1e-6, "fp16": 1e-3, "bf16": 8e-3, "int8": 2e-2}
MOST_BYTES = {"fp16": 0.55, "bf16": 0.55, "int8": 0.28}
SCALES = [1e-12, 1e12, 1e-8, 1.0, 1e6, 1e-3]
every_stage = pytest.mark.parametrize("stage", STAGES)


class Given(nn.Module):
    """Its gradient is its input."""

    def __init__(self, gradients):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros_like(gradient) for gradient in gradients)

    def forward(self, gradients):
        return sum(
            (weight * gradient).sum() for weight, gradient in zip(self.weights, gradients, strict=True)
        )


def exchanged(gradients_of, **config):
    gradients = gradients_of(dist.get_rank())
    engine = build(
        partial(Given, gradients), partial(torch.optim.SGD, lr=1), **{"reduce_bucket_mb": 0.02, **config}
    )
    engine.backward(engine(gradients))
    engine.step()
    return [-weight for weight in engine.full_state_dict().values()]


def gaussian(rank):
    generator = torch.Generator().manual_seed(rank)
    shapes = [(301,), (37, 41), (5,), (100, 90), (1000,), (3, 7, 11)]
    return [
        torch.randn(shape, generator=generator) * scale for shape, scale in zip(shapes, SCALES, strict=True)
    ]


@pytest.mark.covering(2)
@every_stage
@pytest.mark.parametrize("wire", BOUNDS)
@pytest.mark.parametrize("size", [2, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_the_error_is_bounded_at_any_scale_and_rank_count(ranks, size, wire, stage):
    results = ranks(size).run(exchanged, gaussian, communication_data_type=wire, stage=stage)
    assert_identical(results)
    errors = []
    for result, own in zip(results[0], zip(*map(gaussian, range(size)), strict=True), strict=True):
        stacked = torch.stack(own).double().flatten(1)
        errors.append(float((result.flatten() - stacked.mean(0)).norm() / stacked.norm(dim=1).mean()))
    assert max(errors) <= BOUNDS[wire]
    if wire != "fp32":
        assert max(errors) > BOUNDS[wire] / 40, "so little error means that the wire was wider than asked"


@every_stage
def test_fp16_does_not_overflow(ranks, stage):
    [result] = ranks(3).run(
        exchanged, lambda _: [torch.full((900,), 6e4)], communication_data_type="fp16", stage=stage
    )[0]
    assert torch.equal(result, torch.full((900,), 6e4))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.0), ({"prescale_gradients": True}, 4e4), ({"gradient_predivide_factor": 4.0}, 4e4)],
)
def test_the_plain_all_reduce_overflows_unless_it_divides_first(ranks, options, expected):
    config = {"communication_data_type": "fp16", "communication_algorithm": "allreduce", **options}
    [result] = ranks(2).run(exchanged, lambda _: [torch.full((9,), 4e4)], **config)[0]
    assert torch.equal(result, torch.full((9,), expected))


@pytest.mark.covering(1)
@every_stage
@pytest.mark.parametrize("algorithm", ["scaled", "allreduce"])
def test_both_algorithms_are_exact_in_fp32(ranks, algorithm, stage):
    assert_like_oracle(ranks(3), retained, communication_algorithm=algorithm, gas=2, stage=stage)


def test_one_rank_rounds_nothing(ranks):
    [result] = ranks(1).run(exchanged, gaussian, communication_data_type="bf16")
    torch.testing.assert_close(result, gaussian(0), rtol=0, atol=0)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(20, 600), nn.Linear(600, 600))
        self.first, self.second = nn.Linear(600, 50), nn.Linear(600, 50)

    def forward(self, values):
        hidden = self.trunk(values)
        return self.first(hidden).square().mean(), self.second(hidden).square().mean()


def sent(group, script=summed, **options):
    return max(group.run(bytes_per_step, script, **{"model_class": Wide, **options}))


@pytest.mark.parametrize("algorithm", ["scaled", "allreduce"])
@pytest.mark.parametrize("wire", ["fp16", "bf16"])
def test_half_types_halve_the_bytes(ranks, wire, algorithm):
    full = sent(ranks(2))
    assert full == pytest.approx(4 * sum(each.numel() for each in Wide().parameters()), rel=0.02)
    assert sent(ranks(2), communication_data_type=wire, communication_algorithm=algorithm) <= 0.55 * full


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage < 2])
@pytest.mark.parametrize("script", [retained, two_forwards])
def test_two_passes_cost_one_exchange(ranks, script, stage):
    assert sent(ranks(2), script, stage=stage) <= 1.05 * sent(ranks(2), stage=stage)


class Lookup(nn.Module):
    def __init__(self, rows, width, sparse):
        super().__init__()
        self.table = nn.Embedding(rows, width, sparse=sparse)

    def forward(self, rows):
        return self.table(rows).square().mean()


def lookup_bytes(group, rows, touched, sparse, **options):
    def script(engine, step, rank, micro):
        engine.backward(
            engine((torch.arange(touched) * 2 + rank) % rows if touched < rows else torch.arange(rows))
        )

    model_class = partial(Lookup, rows, 16, sparse)
    return sent(
        group, script, model_class=model_class, make_optimizer=partial(torch.optim.SGD, lr=0.1), **options
    )


@every_stage
def test_a_sparse_embedding_sends_only_its_rows(ranks, stage):
    assert lookup_bytes(ranks(2), 200_000, 64, True, stage=stage) < 0.02 * lookup_bytes(
        ranks(2), 200_000, 64, False
    )


@pytest.mark.covering(1)
@every_stage
@pytest.mark.parametrize("wire", MOST_BYTES)
def test_sparse_values_travel_in_the_wire_type(ranks, wire, stage):
    measure = partial(lookup_bytes, ranks(2), 200_000, 5000, True, stage=stage)
    # The row numbers, at 4 bytes for each rank's 5,000, are the same in any type.
    assert measure(communication_data_type=wire) - 20_000 <= MOST_BYTES[wire] * (measure() - 20_000)


def test_a_sparse_gradient_that_touches_every_row_costs_about_what_a_dense_one_does(ranks):
    assert lookup_bytes(ranks(3), 20_000, 20_000, True) < 1.05 * lookup_bytes(ranks(3), 20_000, 20_000, False)


def test_the_audit_reports_the_true_error(ranks):
    def work():
        engine = build(communication_data_type="bf16")
        engine._engine.exchange.start_audit()
        summed(engine, 0, dist.get_rank(), 0)
        reported = engine._engine.exchange.finish_audit()
        rounded = torch.cat([each.grad.flatten() for each in engine.module.parameters()])
        loss = sum(sum(engine(inputs(0, rank))) for rank in range(2)) / 2
        exact = torch.cat(
            [each.flatten() for each in torch.autograd.grad(loss, list(engine.module.parameters()))]
        )
        return reported, float((rounded - exact).norm() / exact.norm())

    reported, true = ranks(2).run(work)[0]
    assert reported == pytest.approx(true, rel=1e-2)


def test_int8_sends_about_a_quarter(ranks):
    assert sent(ranks(2), communication_data_type="int8") <= 0.28 * sent(ranks(2))


@pytest.mark.slow
@every_stage
def test_two_levels_give_the_oracle_within_the_same_bounds(ranks, stage):
    nodes = ranks(4, per_node=2)
    assert_like_oracle(nodes, retained, communication_algorithm="scaled", gas=2, stage=stage)
    for wire in MOST_BYTES:
        test_the_error_is_bounded_at_any_scale_and_rank_count(lambda _: nodes, 4, wire, stage)


def test_two_levels_send_half_a_gradient_out_of_a_node(ranks):
    def work():
        engine = build(Wide, communication_data_type="fp16", reduce_bucket_mb=1)
        before = bytes_by_connection()
        summed(engine, 0, dist.get_rank(), 0)
        engine.step()
        return {ends: count - before.get(ends, 0) for ends, count in bytes_by_connection().items()}

    by_rank = ranks(4, per_node=2).run(work)
    on_second_node = {ends for own in by_rank[2:] for ends in own}
    leaving = sum(count for own in by_rank[:2] for ends, count in own.items() if ends[::-1] in on_second_node)
    assert 0.45 <= leaving / (4 * sum(each.numel() for each in Wide().parameters())) <= 0.55
