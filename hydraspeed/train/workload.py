"""A task made ready on one rank: its data sets, and engines for its model."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hydraspeed.comm.world import World
from hydraspeed.config.batch import BatchPlan, ceil_div
from hydraspeed.config.schema import Settings
from hydraspeed.config.target import build
from hydraspeed.data.batches import Batches, MicroBatch
from hydraspeed.data.order import Sample
from hydraspeed.data.randomness import seed_everything
from hydraspeed.data.signature import Described, Signature, changes_in, compare, describe_sets, signature_of
from hydraspeed.data.sources import as_held_out, checksums_of, require_same_streams, sets_of
from hydraspeed.data.stream import Stream
from hydraspeed.engine.engine import Engine
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.model.blocks import compile_blocks, find_blocks, recompute
from hydraspeed.engine.optim.kernels import fuse
from hydraspeed.engine.optim.probe import is_elementwise
from hydraspeed.errors import ConfigError
from hydraspeed.launch.rank import Rank
from hydraspeed.optim import Muon, mark_matrices_in
from hydraspeed.tasks.notices import Notices
from hydraspeed.tasks.protocol import Task
from hydraspeed.tasks.returned import Dataset
from hydraspeed.train import batch_norm
from hydraspeed.train.folder import has_results, stored_pass_size
from hydraspeed.train.rebuilt import fingerprints, frozen_weights_to_omit, require_the_same
from hydraspeed.train.schedule import with_lr_scales
from hydraspeed.train.state import TrainerState

_USUAL_SPLITS = ("val", "train")


class Workload:
    def __init__(
        self, settings: Settings, rank: Rank, split: str = "val", planned_device: str | None = None
    ) -> None:
        """`split` names the sets that are scored. `planned_device` is what fake tensors stand for: cpu or cuda."""
        self._planned_device = planned_device
        self.world = world = rank.world
        rank.heartbeat.begin("building the data sets")
        self._excuse_compiling, self.note = rank.excuse_compiling, rank.events.note
        self._key = (settings.task, settings.seed)
        self._seed, self.workers = settings.seed, settings.data.workers
        self.notices = Notices(
            partial(_show_progress, rank), rank.events.note, rank.events.warn, rank.heartbeat.beat
        )
        # Set for a run that began under format 1, which let the size of its passes decide the result.
        self.stored_pass_size = world.broadcast_object(stored_pass_size(Path(settings.output_dir)))
        # Each node's first rank goes first, so that a cache is written once and read by the others.
        for my_turn in (world.local_rank == 0, world.local_rank != 0):
            with self.notices.listening():
                world.raise_on_all(partial(self._build_sets, settings, split) if my_turn else lambda: None)
        training, scored = self._sets["train"], self._sets[split]
        self.training_sets = training
        for each in training.values():
            if isinstance(each, Stream):
                each.beat = rank.heartbeat.beat
        if split == "train":
            scored = {
                name: as_held_out(each, settings.trainer.eval_samples) for name, each in training.items()
            }
        require_same_streams(world, checksums_of(training) | checksums_of(scored))
        self.training = self.batches_of(training, "train")
        self.lengths = {name: len(each) for name, each in training.items()}
        self.split = split
        self.is_cleared_for_tuning = self._saves_pretrained = False
        # Once an engine is built: the frozen weights that a checkpoint may leave out, and weights' fingerprints.
        self.rebuildable: list[str] = []
        self.as_built: dict[str, list[int]] = {}
        self.scored = {name: self.batches_of({name: each}, split) for name, each in scored.items()}
        lengths = world.all_gather_object((*self.lengths.values(), *map(len, scored.values())))
        world.require_same(
            {"the order of the named sets": [*training, *scored]}, "Every rank must build the same."
        )
        if len(set(lengths)) > 1:
            raise ConfigError(
                f"task: every rank must build the same data sets, but their lengths are {lengths}."
            )

    def _build_sets(self, settings: Settings, split: str) -> None:
        seed_everything(self._seed, self.world.device)
        self.task = Task(settings.task, settings.given_task)
        if self._planned_device:
            self.task.plan_for(self._planned_device)
        with self.task.downloading(is_first=self.world.local_rank == 0):
            # Always these, in this order: a task may draw its data from the seed, or size its model by it.
            self._sets = {
                each: sets_of(
                    self.task, each, self._seed, settings.trainer.eval_samples if each == split else 1
                )
                for each in dict.fromkeys(["train", "val", split])
            }

    def batches_of(self, sets: Mapping[str, Dataset], split: str) -> Batches:
        rolls_out = self.task.has("rollout")
        keeps_samples = rolls_out or self.task.has("reference_outputs")
        return Batches(
            self.task, sets, self._seed, split, collates=not rolls_out, keeps_samples=keeps_samples
        )

    def batches_after_rollout(self, micro_batches: Sequence[MicroBatch], length: int) -> Batches:
        """For checks: a rank's own samples, repeated to a length that is the same on all."""
        samples = list(islice(cycle(sample for each in micro_batches for sample in each.read), length))
        batches = Batches(self.task, {"": samples}, self._seed, "train")
        batches.is_rolled_out = True
        return batches

    def serves(self, settings: Settings) -> bool:
        return self._key == (settings.task, settings.seed)

    def can_train(self, settings: Settings) -> bool:
        """After trials, which read their samples in the rank itself."""
        return (
            self.serves(settings)
            and not (settings.data.workers and self.training.was_read)
            and self.workers == settings.data.workers
        )

    @cached_property
    def model(self) -> nn.Module:
        """The untrained model that the next engine will get."""
        seed_everything(self._seed, self.world.device)
        with self.notices.listening():
            return self.task.build_model()

    @cached_property
    def sources(self) -> Described:
        """What a checkpoint keeps of each training set. Every rank reads this."""
        return self._described("train")

    @cached_property
    def held_out(self) -> Described:
        """And of each set that is scored."""
        return self._described(self.split)

    def _described(self, split: str) -> Described:
        sets = self._sets[split] if self.world.rank == 0 else {}
        return self.world.broadcast_object(describe_sets(self.task, sets, self._seed, split, self.workers))

    def _signature(self, dataset: Dataset, split: str) -> Signature:
        return signature_of(self.batches_of({"": dataset}, split), self.workers)

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """Every rank reads this, once an engine is built."""
        task = self.task.pretrained
        own = self.world.raise_on_all(lambda: task.provenance() if task and self.world.rank == 0 else {})
        has_export = self.task.has("export")
        facts = {"has_export": has_export, "saves_pretrained": self._saves_pretrained and not has_export}
        return self.world.broadcast_object(own | facts)

    @property
    def omits_frozen_weights(self) -> bool:
        return bool(self.provenance.get("base"))

    def require_same_base(self, state: TrainerState) -> None:
        """As a checkpoint with this state was trained on, if it omits that. An engine has to be built first."""
        advice = "Restore what it loads. To start another model from that run, name its export."
        require_the_same(state.rebuilt, self.as_built, advice)
        if (then := state.provenance.get("base")) and then != self.provenance.get("base"):
            raise ConfigError(
                "task.model: the base model has changed since this adapter was trained on it, and the checkpoint "
                "holds only the adapter. Restore the base, or start a new run."
            )

    def changes_in_data(self, state: TrainerState) -> dict[str, str]:
        """By source, since a checkpoint with this state."""
        return changes_in(state.sources or {"": (self.training.length, [])}, self.sources, "train")

    def duplicate_of_split(self) -> str | None:
        """`train` or `val`, if the scored split is another name for it. Only rank 0 looks."""
        if self.split in _USUAL_SPLITS or self.world.rank:
            return None
        scored = self._sets[self.split].values()
        for split in _USUAL_SPLITS:
            usual = self._sets[split].values()
            if list(map(len, usual)) == list(map(len, scored)) and all(
                compare(self._signature(one, self.split), self._signature(other, self.split))
                for one, other in zip(usual, scored, strict=True)
            ):
                return split
        return None

    def costliest_samples(self, world: World, mbs: int, batch_size: int) -> list[Sample]:
        """The worst that one pass can meet. Empty if costs do not vary. Every rank of `world` calls this."""
        # A step that spans the end of an epoch may hold a sample more than once.
        shortest = min(self.lengths.values())
        is_aligned = len(self.lengths) == 1 and shortest % batch_size == 0
        repeats = 1 if is_aligned else ceil_div(batch_size - 1, shortest) + 1
        numbers = self.training.costs.costliest(world, mbs)
        return [Sample(0, number) for number in numbers for _ in range(repeats)][:mbs]

    def keeps_plain_norms(self, plan: BatchPlan) -> bool:
        """No groups can say what such a stored run did: BatchNorm by passes, under a loss over the whole step."""
        return self.task.represents and (self.stored_pass_size or plan.size) < plan.size

    def forget_model(self) -> None:
        vars(self).pop("model", None)

    def build_engine(self, settings: Settings) -> Engine:
        model, settings = self.model, settings.on_devices(self.world.have_bf16())
        self.forget_model()
        # An object that was given to fit() may hold its model, and cannot always be had again.
        if not self.task.pretrained and settings.given_task is None:
            self.rebuildable = frozen_weights_to_omit(model)
        # A checkpoint may have left out what is not frozen now.
        loads = settings.init.path or has_results(Path(settings.output_dir))
        found = fingerprints(model, None if loads and not self.task.pretrained else self.rebuildable)
        self.rebuildable, self.as_built = self.world.broadcast_object((self.rebuildable, found))
        self._saves_pretrained = callable(getattr(model, "save_pretrained", None))
        blocks = self.task.blocks(model)
        batch_norm.watch(model)
        self.task.set_compiled(settings.compile)
        if settings.compile:
            compile_blocks(model, blocks, settings.backward.retain_graph, self.task.varies_in_shape)
        self._excuse_compiling()  # The task may have compiled its model itself.
        if settings.backward.recompute:
            recompute(model, blocks, settings.backward.recompute_fraction)
        fuse(optimizer := self.build_optimizer(settings, model))
        # An unknown optimizer may part the ranks, as by rounding at random.
        is_known = is_elementwise(optimizer) or type(optimizer) is Muon
        is_known &= settings.given_task is None  # An object may have been given methods of its own.
        kind = Engine if is_known and self.task.is_explicit_at(settings.zero.stage) else ImplicitEngine
        return kind(model, optimizer, self.world, settings.for_engine(), blocks=blocks)

    def build_optimizer(self, settings: Settings, model: nn.Module) -> Optimizer:
        groups = self.task.parameter_groups(model)
        if self.stored_pass_size is None:  # Format 1 knew neither rule.
            groups = with_lr_scales(groups, settings)
        optimizer = build("optim", settings.optim, groups)
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(f"optim._target_: {settings.optim['_target_']} is not a torch.optim.Optimizer.")
        if isinstance(optimizer, Muon):
            mark_matrices_in(self.task.blocks(model) or find_blocks(model), model)
        return optimizer


def _show_progress(rank: Rank, label: str, percent: int, detail: str) -> None:
    rank.events.emit("progress", label=label, done=percent, total=100, detail=detail, plain=percent % 10 == 0)


def coupling(task: Task, model: nn.Module) -> str | None:
    """Why this task's result depends on which samples share a pass, if it does."""
    if task.couples_samples and not task.represents:
        return "the task sets couples_samples, and has no represent()"
    for name, module in model.named_modules():
        if batch_norm.takes_batch_statistics(module):
            return f"the model's {name} is a BatchNorm layer in training mode"
    return None
