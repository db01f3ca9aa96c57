"""A task's predictions as lines of JSON, in the data set's order, a round of micro-batches at a time."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hydraspeed.config.batch import BatchPlan
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import validation_requests
from hydraspeed.data.order import derive_seed
from hydraspeed.data.randomness import seed_everything, seed_group
from hydraspeed.data.transfer import to_device
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import ConfigError
from hydraspeed.files import to_json
from hydraspeed.tasks.modes import evaluating
from hydraspeed.train.preparation import Preparation
from hydraspeed.train.step_norms import Norms, norms_for
from hydraspeed.train.workload import Workload


def predictions(
    workload: Workload,
    engine: Engine,
    settings: Settings,
    plan: BatchPlan,
    prepare: Preparation,
    beat: Callable[[], None],
) -> Iterator[bytes]:
    """Every rank runs through this, and rank 0 gets the lines. Named sets follow one another."""
    world, task, limit = workload.world, workload.task, settings.trainer.eval_samples
    seed_everything(derive_seed(settings.seed, "prediction", world.rank), engine.device)
    norms = Norms() if plan.group else norms_for(engine, in_groups=False)
    is_a_step = plan.mbs == plan.largest_share and not plan.group
    chunk = plan.size if is_a_step else plan.mbs * world.size
    with evaluating(engine.model):
        for batches in workload.scored.values():
            samples = min(batches.length, limit or batches.length)
            requests = validation_requests(samples, plan, world.rank, chunk)
            for read in batches.load(requests, settings.data.workers, engine.device):
                beat()
                if not (prepared := prepare(read, batches)):
                    continue
                [micro_batch] = prepared
                batch = to_device(micro_batch.batch, engine.device)
                seed_group(settings.seed, micro_batch.group, engine.device)
                with norms.step([micro_batch]):
                    values = engine.forward(partial(task.predict, engine.model, batch, micro_batch.samples))
                yield from world.gather_object(
                    world.raise_on_all(partial(as_lines, values[: micro_batch.samples]))
                )


def as_lines(values: Any) -> bytes:
    try:
        # There and back, so that what is not finite in a tensor becomes null too.
        plain = json.loads(json.dumps(values, default=_as_list))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"task: predict() must return JSON values: {error}.") from None
    return "".join(f"{to_json(value)}\n" for value in plain).encode()


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is none")
    return value.tolist()
