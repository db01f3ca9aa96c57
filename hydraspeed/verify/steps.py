"""Takes a few steps with the engine on all ranks, and the same with the reference on rank 0."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hydraspeed.config.batch import BatchPlan, ceil_div, plan_batch
from hydraspeed.config.schema import Settings
from hydraspeed.data.batches import Batches, training_requests
from hydraspeed.data.order import Sample
from hydraspeed.data.randomness import seed_step
from hydraspeed.data.transfer import on_host
from hydraspeed.engine.engine import Engine
from hydraspeed.errors import TrainingError
from hydraspeed.launch.rank import Rank
from hydraspeed.tasks.run import Run
from hydraspeed.train.preparation import Preparation
from hydraspeed.train.progress import Progress
from hydraspeed.train.run_sync import synchronize
from hydraspeed.train.step import Stepper
from hydraspeed.train.trainable_state import TrainableState
from hydraspeed.train.warm_start import warm_start
from hydraspeed.train.workload import Workload
from hydraspeed.verify.compare import Difference, compare_gradients, compare_updates, tolerance_of
from hydraspeed.verify.reference import Pass, Reference, Split, Tensors

STEPS = 3
# fp16's first steps overflow, until its loss scale has come down.
_MOST_ATTEMPTS = 40


@dataclass(frozen=True)
class Finding:
    step: int
    of: str
    difference: Difference
    # Where plain PyTorch itself gives another gradient when the step is split so: the settings, and why.
    split_fault: str | None = None
    is_random: bool = False


class Comparison:
    """Every rank makes each call, and gets the same finding."""

    def __init__(self, settings: Settings, rank: Rank) -> None:
        self._settings, self._rank, self._world = settings, rank, rank.world
        self._plan = settings.batch.plan(rank.world.size)
        # A task of its own for the reference, since a task may hold parameters and state.
        self._workload, self._plain = Workload(settings, rank), Workload(settings, rank)
        self._progress = Progress(settings, self._plan.size, self._workload)
        self._order = self._progress.order()
        # With a rollout, by rank: what it got in this step, and what it made. Plain PyTorch is given the latter.
        self._given: list[list[Any]] = []
        self._made: list[list[Any]] = []

    def run(self) -> Finding:
        """The first mismatch, or else the difference that comes nearest to one."""
        settings, world, task = self._settings, self._world, self._workload.task
        engine = self._workload.build_engine(settings)
        try:
            if settings.init.path is not None:
                warm_start(
                    settings.init.model_copy(update={"load": "weights"}), self._workload, engine, self._rank
                )
            reference = Reference(settings, self._plain) if world.rank == 0 else None
            switches, task.run = (
                TrainableState(engine.model),
                Run(steps=self._progress.run_length.steps, seed=settings.seed),
            )
            (prepare := Preparation(self._workload, engine)).begin()
            stepper, findings = Stepper(task, engine, world, settings), list[Finding]()
            while len(findings) < STEPS and not any(each.difference.is_mismatch for each in findings):
                if engine.steps == _MOST_ATTEMPTS:
                    raise TrainingError(
                        f"The gradient was not finite in {engine.skipped_steps} steps, so there is none to compare."
                        if engine.skipped_steps
                        else f"task: rollout() has left too few of {engine.steps} steps a sample."
                    )
                changes = switches.changes()
                if reference is not None:
                    TrainableState(reference.model).apply(changes)
                findings += filter(None, [self._step(engine, prepare, stepper, reference)])
            return max(
                findings,
                key=lambda each: (
                    each.difference.is_mismatch,
                    each.difference.error / each.difference.allowed,
                ),
            )
        finally:
            engine.close()

    def _step(
        self, engine: Engine, prepare: Preparation, stepper: Stepper, reference: Reference | None
    ) -> Finding | None:
        task, step, gradients = self._workload.task, engine.steps + 1, Tensors()
        self._rank.heartbeat.begin(f"verifying step {step}")
        task.run.step, task.run.epoch = step, self._progress.run_length.epoch_of(step)
        run, before = copy.deepcopy(task.run), _weights(engine)
        buffers = {name: each.detach().cpu().clone() for name, each in engine.model.named_buffers()}
        self._made = []
        [read] = self._split(self._workload, self._plan, step, [self._world.rank])
        own = prepare(read, self._workload.training)
        if task.has("rollout"):
            self._given, self._made = (
                self._world.gather_object(
                    on_host([sample for each in part if each.samples for sample in each.read])
                )
                for part in (read, own)
            )
        seed_step(self._settings.seed, step, self._world.rank, engine.device)
        updated = stepper.run(own, before_update=lambda: gradients.update(_gradients(engine))).updated
        after, finding = _weights(engine), None
        if reference is not None and updated and own:
            reference.task.run = run
            reference.load(before, buffers)
            finding = self._check_gradients(reference, gradients, step, engine.uses_tf32)
            if step == 1 and len(self._given) > 1 and not finding.difference.is_mismatch:
                finding = self._check_rollout(reference, finding)
            update = compare_updates(after, reference.updated(gradients), before)
            if update.is_mismatch and not finding.difference.is_mismatch:
                finding = Finding(step, "update", update)
        if task.has("after_step"):
            with torch.no_grad(), engine.autocast():
                task.after_step(engine.model)
        synchronize(task.run, self._world)
        return self._world.broadcast_object(finding)

    def _check_gradients(self, reference: Reference, found: Tensors, step: int, uses_tf32: bool) -> Finding:
        plan, precision = self._plan, self._settings.precision
        one_rank = plan_batch(plan.size, None, None, 1, plan.group)
        split = self._split(self._plain, one_rank, step, [0], balanced=False)
        whole, tolerance = reference.run(split, step), tolerance_of(self._settings, plan.ranks, uses_tf32)
        # Noise that a task draws itself depends on the split, so then the reference takes the same split and draws.
        is_random = compare_gradients(
            reference.run(split, -step).gradients, whole.gradients, 1e-4
        ).is_mismatch
        if is_random and not reference.task.represents:
            split = self._split(self._plain, plan, step, range(plan.ranks))
            whole = reference.run(split, step)
        rounded = None if precision == "fp32" else reference.run(split, step, precision).gradients
        difference = compare_gradients(found, whole.gradients, tolerance, rounded)
        is_suspect = difference.is_mismatch and not (is_random or reference.task.represents or plan.group)
        return Finding(
            step,
            "gradient",
            difference,
            self._split_fault(reference, whole, step) if is_suspect else None,
            is_random,
        )

    def _check_rollout(self, reference: Reference, finding: Finding) -> Finding:
        """Whether it makes the same of all the step's samples at once as of each rank's."""

        def gradients(parts: list[list[Any]], seed: int) -> Tensors:
            self._made = [reference.rollout(copy.deepcopy(each), seed) for each in parts]
            one_rank = plan_batch(self._plan.size, None, None, 1, self._plan.group)
            return reference.run(self._split(self._plain, one_rank, 1, [0]), 1).gradients

        whole = [[sample for own in self._given for sample in own]]
        expected = gradients(whole, 1)
        if not (difference := compare_gradients(gradients(self._given, 1), expected, 1e-3)).is_mismatch:
            return finding
        if compare_gradients(gradients(whole, 2), expected, 1e-4).is_mismatch:
            return replace(finding, is_random=True)
        fault = (
            f"The cause is the split of the batch by the {self._plan.ranks} ranks: what rollout() makes of a sample "
            "depends on the others that it gets with it, as when it normalises rewards over them all."
        )
        return Finding(1, "gradient", difference, fault)

    def _split_fault(self, reference: Reference, whole: Pass, step: int) -> str | None:
        size, mbs, ranks = self._plan.size, self._plan.mbs, self._plan.ranks
        splits = (
            {f"batch.mbs={mbs}": BatchPlan(size, mbs, ceil_div(size, mbs), 1)} if self._plan.gas > 1 else {}
        )
        splits |= (
            {f"the {ranks} ranks (launch.ranks_per_node)": BatchPlan(size, ceil_div(size, ranks), 1, ranks)}
            if ranks > 1
            else {}
        )
        causes, reason = [], ""
        for setting, plan in splits.items():
            parts = reference.run(self._split(self._plain, plan, step, range(plan.ranks)), step)
            if compare_gradients(parts.gradients, whole.gradients, 1e-3).is_mismatch:
                causes.append(setting)
                reason = reason or _usual_reason(whole, parts, plan.gas * plan.ranks)
        return (
            f"The cause is the split of the batch by {', and also by '.join(causes)}. {reason}"
            if causes
            else None
        )

    def _split(
        self, workload: Workload, plan: BatchPlan, step: int, ranks: Iterable[int], balanced: bool = True
    ) -> Split:
        if samples := [sample for own in self._made for sample in own]:
            plan, made = replace(plan, size=len(samples)), Batches(workload.task, {"": samples}, 0, "train")
            order: Any = {(step - 1) * plan.size + each: Sample(0, each) for each in range(plan.size)}
            return [made[training_requests(order, plan, rank, step)] for rank in ranks]
        cost = workload.training.balancing_cost(self._settings.batch.balance and balanced)
        return [
            workload.training[training_requests(self._order, plan, rank, step, cost=cost)] for rank in ranks
        ]


def _usual_reason(whole: Pass, parts: Pass, passes: int) -> str:
    for name, count in whole.counts.items():
        if abs(parts.counts.get(name, 0) - count) > 1e-6 * abs(count):
            return (
                f"The counts do not add up: counts() gives {count:g} for '{name}' on the whole batch, and "
                f"{parts.counts.get(name, 0):g} over its micro-batches. Count real items, and not padding or batches."
            )
    for name, total in whole.sums.items():
        if total and 0.6 < parts.sums[name] / total / passes < 1.6:
            return f"The loss '{name}' is a mean in place of a sum. Return the sum, and its divisor from counts()."
    return (
        "A sample's loss depends on the others in its micro-batch, as with in-batch negatives or padding that is not "
        "masked. Set batch.group_size, or for in-batch negatives set couples_samples and add represent()."
    )


def _weights(engine: Engine) -> Tensors:
    with engine.gathered() as weights:
        return _on_first_rank(engine, weights.__getitem__)


def _gradients(engine: Engine) -> Tensors:
    return _on_first_rank(engine, engine.gradient)


def _on_first_rank(engine: Engine, read: Callable[[Tensor], Tensor | None]) -> Tensors:
    found = {}
    for entry in engine.table:
        if (whole := read(entry.parameter)) is not None and engine.world.rank == 0:
            found[entry.name] = whole.to_dense().to("cpu", torch.promote_types(whole.dtype, torch.float32))
    return found
