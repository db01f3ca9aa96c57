"""Every way to call backward gives the gradient that one process would get."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import hydraspeed
from hydraspeed.comm.exchange import Channel
from hydraspeed.errors import ConfigError, TrainingError
from tests.engine.oracle import (
    STAGES,
    TwoHeads,
    assert_identical,
    assert_like_oracle,
    build,
    inputs,
    oracle,
    through_engine,
)

every_stage = pytest.mark.parametrize("stage", STAGES)


def summed(engine, *where):
    engine.backward(sum(engine(inputs(*where))))


def retained(engine, *where):
    first, second = engine(inputs(*where))
    engine.backward(first, retain_graph=True)
    engine.backward(second)


def same_loss_twice(engine, *where):
    loss = sum(engine(inputs(*where)))
    engine.backward(loss, retain_graph=True)
    engine.backward(loss)


def all_retained(engine, *where):
    for loss in engine(inputs(*where)):
        engine.backward(loss, retain_graph=True)


def two_forwards(engine, step, rank, micro):
    engine.backward(engine(inputs(step, rank, micro))[0])
    engine.backward(engine(inputs(step, rank, micro + 5))[1])


def two_forwards_now_and_then(engine, step, rank, micro):
    (two_forwards if step % 2 else summed)(engine, step, rank, micro)


def retained_then_dropped(engine, *where):
    first, second = engine(inputs(*where))
    engine.backward(first, retain_graph=True)
    engine.zero_grad()
    engine.backward(second)


def sent_then_dropped(engine, step, rank, micro):
    engine.backward(engine(inputs(step, rank, micro))[0] * (float("nan") if step == 0 else 1))
    engine.zero_grad()
    engine.backward(engine(inputs(step, rank, micro + 5))[1])


def bare(engine, *where):
    engine.bare_backward(sum(engine(inputs(*where))))


def bare_after_ours(engine, step, rank, micro):
    summed(engine, step, rank, micro)
    bare(engine, step, rank, micro + 5)


def head_on_one_rank(engine, step, rank, micro):
    first, second = engine(inputs(step, rank, micro), with_second=rank == step % 2)
    engine.backward(first if second is None else first + second)


def head_on_no_rank(engine, *where):
    engine.backward(engine(inputs(*where), with_second=False)[0])


SCRIPTS = [
    *(summed, retained, same_loss_twice, all_retained, two_forwards, two_forwards_now_and_then),
    *(retained_then_dropped, sent_then_dropped, bare, bare_after_ours, head_on_one_rank, head_on_no_rank),
]


@pytest.mark.covering(2)
@every_stage
@pytest.mark.parametrize(
    ("size", "gas"), [(1, 3), (2, 1), (2, 3), pytest.param(3, 1, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("script", SCRIPTS)
def test_gives_the_oracles_weights(ranks, script, size, gas, stage):
    if (script, stage) == (head_on_one_rank, 3) and size > 1 and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 cannot send unused parameters, so this is refused there")
    assert_like_oracle(ranks(size), script, gas=gas, stage=stage, steps=4)


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage < 2])
def test_ranks_may_make_different_numbers_of_passes(ranks, stage):
    def script(engine, step, rank, micro):
        [summed, two_forwards, lambda *_: None, all_retained][(rank + step) % 4](engine, step, rank, micro)

    assert_like_oracle(ranks(3), script, stage=stage, steps=6)


@every_stage
def test_an_unused_head_does_not_decay(ranks, stage):
    state = assert_like_oracle(ranks(2), head_on_no_rank, stage=stage)
    torch.manual_seed(0)
    assert torch.equal(state["second.weight"], TwoHeads().second.weight)


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_clipping(ranks, size, stage):
    assert_like_oracle(ranks(size), retained, gradient_clipping=0.05, stage=stage)


@every_stage
def test_clipping_is_of_the_gradient_without_its_loss_scale(ranks, stage):
    fp16 = {"enabled": True, "initial_scale_power": 8}
    assert_like_oracle(ranks(2), retained, gradient_clipping=0.05, stage=stage, fp16=fp16, tolerance=2e-4)


class AppliedTwice(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.entry, self.shared, self.exit = nn.Linear(20, 33), nn.Linear(33, 33), nn.Linear(33, 3)

    def forward(self, values, times):
        hidden = self.entry(values)
        for _ in range(times):
            hidden = checkpoint(self.shared, hidden, use_reentrant=self.reentrant).tanh()
        return self.exit(hidden).square().mean()


def applied_ever_more_often(engine, step, rank, micro):
    # So that the engine's guess from the step before is wrong, and a gradient arrives late.
    engine.backward(engine(inputs(step, rank, micro), times=[2, 2, 1, 2, 3][step]))


def with_slow_collectives(script, without_the_wait_in=None, **options):
    """Each exchange is as slow as it may be: its bucket holds NaN from its start until it is waited for.

    The waits in one function can be taken out. They are made up for when the next exchange starts, which keeps
    the ranks' messages paired. Stage 3's own collectives return only when they are done, so they cannot race.
    """
    put_off = []

    def catch_up():
        while put_off:
            put_off.pop(0)()

    def slow(start):
        def start_slowly(exchange, values, tag, keep=None):
            catch_up()
            copy, kept = values.clone(), []
            values.fill_(torch.nan)
            wait = start(exchange, copy, tag, *[kept.append] * bool(keep))

            def finish():
                wait()
                values.copy_(copy)
                if keep:
                    keep(*kept)

            return lambda: (
                put_off.append(finish) if sys._getframe(1).f_code.co_name == without_the_wait_in else finish()
            )

        return start_slowly

    names = ("all_reduce", "reduce_scatter", "all_gather")
    with mock.patch.multiple(Channel, **{name: slow(getattr(Channel, name)) for name in names}):
        # More buckets than stage 2 keeps in flight.
        state = through_engine(script, reduce_bucket_mb=0.0005, **options)
    catch_up()
    return state


@pytest.mark.covering(2)
@every_stage
@pytest.mark.parametrize("runner", [through_engine, with_slow_collectives])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_module_applied_twice_under_checkpointing(ranks, reentrant, runner, stage):
    model_class = partial(AppliedTwice, reentrant)
    assert_like_oracle(
        ranks(2), applied_ever_more_often, runner=runner, model_class=model_class, steps=5, stage=stage
    )


@every_stage
@pytest.mark.parametrize("script", [two_forwards, two_forwards_now_and_then, bare_after_ours])
def test_nothing_is_added_to_a_bucket_in_flight(ranks, script, stage):
    assert_like_oracle(ranks(2), script, runner=with_slow_collectives, steps=4, stage=stage)


@pytest.mark.parametrize(
    ("stage", "function"),
    [
        *((0, "before_arrival"), (0, "_finish_round")),
        *((1, "before_arrival"), (1, "_finish_round"), (1, "wait")),
        *((2, "_free_buffer"), (2, "_finish_round"), (2, "wait")),
    ],
)
def test_slow_collectives_show_each_missing_wait(ranks, stage, function):
    options = {"model_class": partial(AppliedTwice, True), "steps": 5, "stage": stage}
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        assert_like_oracle(
            ranks(2),
            applied_ever_more_often,
            runner=partial(with_slow_collectives, without_the_wait_in=function),
            **options,
        )


def test_buckets_leave_during_the_last_pass_and_only_then(ranks):
    def sent_before_the_first_layer_is_reached():
        engine, seen = build(gas=2), []
        exchange = engine._engine.exchange
        engine.module.trunk[0].weight.register_hook(lambda _: seen.append(exchange.bytes_sent))
        for step in range(2):
            exchange.bytes_sent = 0
            for micro in range(2):
                retained(engine, step, dist.get_rank(), micro)
                engine.step()
        return seen[-4:], exchange.bytes_sent

    (*earlier, last), total = ranks(2).run(sent_before_the_first_layer_is_reached)[0]
    assert earlier == [0, 0, 0]
    assert total / 2 < last < total


def test_the_gradient_is_the_mean_when_backward_returns(ranks):
    def script(engine, *where):
        summed(engine, *where)
        nn.utils.clip_grad_norm_(engine.module.parameters(), 0.05)

    states = ranks(2).run(through_engine, script)
    torch.testing.assert_close(states[0], dict(oracle(summed, 2, clip=0.05)))


class TiedAndFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(20, 20).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(20, 20) for _ in range(3))
        self.layers[2].weight = self.layers[0].weight
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.register_buffer("offset", torch.randn(20))

    def forward(self, values):
        hidden = self.frozen(values) + self.offset
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return [self.conv(hidden.view(4, 2, 2, 5)).square().mean()]


@every_stage
def test_tied_frozen_and_strided_weights(ranks, stage):
    adam = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True)
    assert_like_oracle(ranks(2), summed, model_class=TiedAndFrozen, make_optimizer=adam, stage=stage)


@every_stage
def test_a_layer_that_is_unfrozen_later_is_averaged_too(ranks, stage):
    def script(engine, step, rank, micro):
        engine.module.frozen.requires_grad_(step > 0)
        summed(engine, step, rank, micro)

    assert_like_oracle(ranks(2), script, model_class=TiedAndFrozen, steps=4, stage=stage)


def test_float64_is_not_rounded(ranks):
    def script(engine, *where):
        engine.backward(sum(engine(inputs(*where).double())))

    assert_like_oracle(ranks(2), script, model_class=lambda: TwoHeads().double(), tolerance=1e-13)


@pytest.mark.covering(2)
@every_stage
@pytest.mark.parametrize("wire", ["fp32", "fp16", "bf16", "int8"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(ranks, poison, wire, stage):
    def work():
        engine, rank = build(stage=stage, communication_data_type=wire), dist.get_rank()
        for step in range(3):
            first, second = engine(inputs(step, rank))
            engine.backward(first + second * (poison if (step, rank) == (1, 1) else 1))
            engine.step()
        return engine.full_state_dict(), (engine.global_steps, engine.skipped_steps)

    states, counts = zip(*ranks(2).run(work), strict=True)
    assert counts == ((3, 1), (3, 1))
    assert_identical(states)
    torch.testing.assert_close(
        states[0], dict(oracle(summed, 2, skip=[1])), rtol=0, atol=1e-6 if wire == "fp32" else 2e-3
    )


def test_a_huge_but_finite_gradient_is_clipped_and_not_skipped(ranks):
    def script(engine, *where):
        engine.backward(sum(engine(inputs(*where))) * 1e25)

    states = ranks(2).run(through_engine, script, gradient_clipping=0.01)
    torch.testing.assert_close(states[0], dict(oracle(summed, 2, clip=0.01)))


def test_misuse_is_named(ranks):
    def work():
        rank = dist.get_rank()
        engine = build()
        loss = sum(engine(inputs(0, rank)))
        engine.backward(loss)
        with pytest.raises(RuntimeError, match="retain_graph"):
            engine.backward(loss)
        with pytest.raises(TrainingError, match=r"engine\.step\(\)"):
            engine.optimizer.step()
        if rank == 0:
            engine.zero_grad()
        with pytest.raises(TrainingError, match="Only some ranks called zero_grad"):
            engine.step()

        hydraspeed.initialize(model=engine.module, optimizer=engine.optimizer, config={"train_batch_size": 2})
        with pytest.raises(TrainingError, match="newer engine"):
            engine.step()

        with pytest.raises(ConfigError, match=r"weight \(\[4, 3\].* on rank 1"):
            build(lambda: nn.Linear(3, 3 + rank))

        engine = build()
        with pytest.raises(TrainingError, match="not finite in 20 steps in a row"):
            for step in range(100):
                engine.backward(sum(engine(inputs(step, rank))) * float("nan"))
                engine.step()
        return engine.skipped_steps

    assert ranks(2).run(work) == [20, 20]


def test_two_engines_on_one_graph(ranks):
    def work():
        engines = [build(lambda: nn.Linear(20, 20), gas=2, seed=seed) for seed in (0, 1)]
        for micro in range(2):
            engines[0].backward(engines[1](engines[0](inputs(0, dist.get_rank(), micro))).square().mean())
            for engine in engines:
                engine.step()
        return engines[1].full_state_dict()

    def both():
        first = nn.Linear(20, 20)
        torch.manual_seed(1)
        return nn.Sequential(first, nn.Linear(20, 20))

    expected = oracle(
        lambda plain, *where: plain.backward(plain(inputs(*where)).square().mean()), 2, both, gas=2, steps=1
    )
    torch.testing.assert_close(ranks(2).run(work)[0]["weight"], expected["1.weight"])


def test_a_collective_before_step_does_not_hang_after_a_step_with_uneven_passes(ranks):
    def work():
        engine, rank = build(), dist.get_rank()
        for step in range(3):
            (two_forwards if (step, rank) == (0, 0) else summed)(engine, step, rank, 0)
            dist.barrier()
            engine.step()
        return engine.full_state_dict()

    assert_identical(ranks(2).run(work))
