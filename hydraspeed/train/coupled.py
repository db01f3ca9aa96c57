"""Losses that couple all samples of a step, from micro-batches (Gao et al., GradCache, 2021).

With three micro-batches a, b and c, a rank computes the rows of a and b without a graph and those of c with one.
It gathers the other ranks' rows, and computes the whole loss. That loss's backward pass runs through c, and
leaves a gradient on the rows of a and b. Each of those then runs again, with a graph, to carry it back.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hydraspeed.data.batches import MicroBatch
from hydraspeed.data.randomness import seed_everything
from hydraspeed.data.transfer import to_device
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.model.repeats import differ, excerpt
from hydraspeed.engine.model.rewind import Rewind
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.protocol import Task
from hydraspeed.train.batch_norm import handled_by


@dataclass
class _Deferred:
    """A micro-batch whose backward pass has yet to come."""

    micro_batch: MicroBatch
    rewind: Rewind
    rows: list[Tensor]
    # By loss, one for each tensor of rows.
    gradients: dict[str, list[Tensor | None]] = field(default_factory=dict)


class CoupledPasses:
    """For one step, or one group of validation samples. Every rank makes each call."""

    def __init__(self, task: Task, engine: Engine) -> None:
        self._task, self._engine = task, engine
        self._deferred: list[_Deferred] = []
        # Makes of a list of tensors what `represent` returns.
        self._pack: Callable[[list[Tensor]], Any] = tuple

    def losses(
        self, micro_batches: Sequence[MicroBatch], seed: int, beat: Callable[[], None]
    ) -> dict[str, Tensor]:
        """The sums over all ranks' samples. `seed` is the same on all ranks, and so the loss's random numbers are."""
        engine, parts, rewind = self._engine, [], None
        for micro_batch in micro_batches[:-1]:
            beat()
            rewind = Rewind(engine.model, rewind) if torch.is_grad_enabled() else None
            with torch.no_grad():
                # Copies, since a view would keep all that it was cut from.
                rows = [each.clone() for each in engine.forward(partial(self._rows, micro_batch))]
            if rewind is not None:
                rows = [each.requires_grad_(each.is_floating_point()) for each in rows]
                self._deferred.append(_Deferred(micro_batch, rewind, rows))
            parts.append(rows)

        # As one pass, so that stage 3 gathers no weight twice.
        def last_pass() -> dict[str, Tensor]:
            whole = self._gathered([*parts, self._rows(micro_batches[-1])])
            if micro_batches[0].positions is not None:
                own = torch.tensor([position for each in micro_batches for position in each.positions or ()])
                in_turn = self._gathered([[own]])[0].argsort()
                whole = [rows[in_turn.to(rows.device)] for rows in whole]
            seed_everything(seed, engine.device)
            with handled_by(None):  # Every rank has all rows.
                return self._task.losses(engine.model, self._pack(whole))

        beat()
        return engine.forward(last_pass)

    def keep_gradients(self, name: str) -> None:
        """After the backward pass of the loss with this name."""
        for each in self._deferred:
            each.gradients[name] = [rows.grad for rows in each.rows]
            for rows in each.rows:
                rows.grad = None

    def replay(self, compare: bool) -> dict[str, Tensor]:
        """Run the next deferred micro-batch again. Returns, by loss, a term whose gradient is that loss's."""
        engine, deferred = self._engine, self._deferred.pop(0)
        with deferred.rewind, self._task.run._averaging(0):  # It has logged already.
            rows = engine.forward(partial(self._rows, deferred.micro_batch))
        with engine.autocast():
            if compare and differ(excerpt(deferred.rows), excerpt(rows)):
                raise ConfigError(
                    "task: represent() gave other rows when a micro-batch ran again, so its gradient would be "
                    "wrong. It may depend on the model and the global random generators, but not on a generator "
                    "of its own or on state that it changes in the task."
                )
        terms = {}
        for name, gradients in deferred.gradients.items():
            pairs = [
                (each, own)
                for each, own in zip(rows, gradients, strict=True)
                if own is not None and each.requires_grad
            ]
            if pairs:
                # The engine will apply the loss scale, which these gradients have already.
                terms[name] = torch.stack([_inner(*pair) for pair in pairs]).sum() / engine.loss_scale.value
        return terms

    def _rows(self, micro_batch: MicroBatch) -> list[Tensor]:
        """A dummy's have length 0."""
        batch = to_device(micro_batch.batch, self._engine.device)
        output = self._task.represent(self._engine.model, batch, micro_batch.samples)
        if isinstance(output, Tensor):
            self._pack = lambda rows: rows[0]
            return [output[: micro_batch.samples]]
        self._pack = getattr(type(output), "_make", list if isinstance(output, list) else tuple)
        return [each[: micro_batch.samples] for each in output]

    def _gathered(self, parts: list[list[Tensor]]) -> list[Tensor]:
        world, advice = (
            self._engine.world,
            "Apart from its rows, each must have one shape and type in all batches.",
        )
        forms = list(
            dict.fromkeys(str([(tuple(each.shape[1:]), each.dtype) for each in rows]) for rows in parts)
        )
        if len(forms) > 1:
            raise ConfigError(
                f"task: represent() returned tensors of {forms[0]}, and then of {forms[1]}. {advice}"
            )
        own = [torch.cat(column) for column in zip(*parts, strict=True)]
        if world.size == 1:
            return own
        self._engine.meet("the gathering of the rows of represent()")
        lengths, checksums = zip(*world.all_gather([len(own[0]), zlib.crc32(forms[0].encode())]), strict=True)
        if len(set(checksums)) > 1:
            world.require_same({"what represent() returns": forms[0]}, advice)
        return [self._with_the_others(rows, list(map(int, lengths))) for rows in own]

    def _with_the_others(self, own: Tensor, lengths: list[int]) -> Tensor:
        engine, rank = self._engine, self._engine.world.rank
        padded = own.new_zeros(len(lengths), max(lengths), *own.shape[1:], device=engine.device)
        padded[rank, : len(own)] = own.detach()
        if padded.numel():
            # Weights that are still on their way use the same group.
            engine.wait_for_params()
            with engine.exchange.clock.phase("exchange"):
                # As bytes, because the backends do not know every type.
                engine.exchange.everyone.all_gather_here(padded.view(len(lengths), -1).view(torch.uint8))()
        if own.requires_grad:
            # The engine averages over ranks. That is right for the loss's own parameters, whose gradient every
            # rank has whole. These rows' share of the rest only this rank has.
            own.register_hook(lambda gradient: gradient * len(lengths))
        return torch.cat(
            [
                own if other == rank else padded[other, :length].to(own.device)
                for other, length in enumerate(lengths)
            ]
        )


def _inner(rows: Tensor, gradient: Tensor) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    return (rows.to(wide) * gradient.to(wide)).sum()
