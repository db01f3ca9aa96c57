"""Calls a task's `rollout`, and makes micro-batches of what it returns. Every rank makes each call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

from hydraspeed.config.batch import balanced_part
from hydraspeed.data.batches import MicroBatch
from hydraspeed.data.order import derive_seed
from hydraspeed.data.randomness import seed_everything
from hydraspeed.data.transfer import on_host
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.implicit.fsdp import WatchedFSDP
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.modes import evaluating
from hydraspeed.tasks.protocol import Task


def rolled_out(
    task: Task, engine: Engine, micro_batches: Sequence[MicroBatch], is_rehearsal: bool
) -> list[MicroBatch]:
    """As many as before, since stage 3 needs the same passes on all ranks. Or none, if no sample is left."""
    world, given = engine.world, [sample for each in micro_batches if each.samples for sample in each.read]
    seed_everything(derive_seed(task.run.seed, "rollout", task.run.step, world.rank), engine.device)

    def work() -> list[Any]:
        made = engine.forward(lambda: task.rollout(engine.model, given, is_rehearsal))
        if len(made) != len(given) and (task.couples_samples or micro_batches[0].group is not None):
            raise ConfigError(
                f"task: rollout() returned {len(made)} samples for {len(given)}. With batch.group_size or "
                "couples_samples it must return one for each, so that the same ones meet on any ranks."
            )
        return made

    with with_whole_weights(engine):
        made = world.raise_on_all(work)
    sizes = [each.samples for each in micro_batches]
    if len(made) != len(given):
        sizes = [len(balanced_part(range(len(made)), len(sizes), index)) for index in range(len(sizes))]
    # For a dummy pass, a rank that has no sample borrows one.
    spare = made[:1]
    if any(world.max([not made])):
        spare = next(filter(None, [spare, *world.all_gather_object(on_host(spare))]), [])
    if not spare:
        return []
    results, rest = [], iter(made)
    for before, size in zip(micro_batches, sizes, strict=True):
        batch = task.collate(read := list(islice(rest, size)) or spare)
        results.append(
            before._replace(
                batch=batch,
                samples=size,
                counts=task.counts(batch) if size else {},
                positions=before.positions if len(made) == len(given) else None,
                read=read,
                numbers=None,
                is_collated=True,
            )
        )
    return results


@contextmanager
def with_whole_weights(engine: Engine) -> Iterator[None]:
    """Inside, a rank may run the model as often as it likes, without gradients and without the others."""
    engine.wait_for_params()
    # At stage 3, a task with a rollout always has the implicit engine.
    fsdp = engine.assignment.fsdp
    with fsdp.whole_model() if isinstance(fsdp, WatchedFSDP) else nullcontext(), evaluating(engine.model):
        yield
