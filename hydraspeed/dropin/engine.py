"""The engine as DeepSpeed's scripts call it: a module that counts micro-batches, with a scheduler and tags."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from hydraspeed.dropin.config import DeepSpeedConfig
from hydraspeed.dropin.gradients import ScriptGradients
from hydraspeed.dropin.loader import Loader, build_loader
from hydraspeed.dropin.optimizer import StepHooks, guard_optimizer, require_same_optimizer, show_loss_scale
from hydraspeed.dropin.weights import Weights
from hydraspeed.dropin.zero.marks import owner_of, register
from hydraspeed.engine.checkpoint.checkpointer import Checkpointer
from hydraspeed.engine.checkpoint.reader import open_checkpoint
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.model.half_weights import HALF_TYPES
from hydraspeed.engine.model.hooks import eager
from hydraspeed.errors import ConfigError, TrainingError


class DeepSpeedEngine(Weights, nn.Module):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if kwargs or (args and not isinstance(args[0], ImplicitEngine)):
            raise ConfigError(
                "DeepSpeedEngine is a type only, and cannot be built or extended. Call initialize()."
            )
        return super().__new__(cls)

    def __init__(
        self,
        engine: ImplicitEngine,
        described: DeepSpeedConfig,
        lr_scheduler: Any,
        loader: Loader | None,
        collate_fn: Callable[[list[Any]], Any] | None,
    ) -> None:
        super().__init__()
        self.module = engine.model
        self.optimizer = engine.optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader = loader
        self.micro_steps = 0
        self.is_compiled = False
        self._save_listeners: list[Callable[[Path], None]] = []
        self._step_listeners: list[Callable[[], None]] = []
        self.config = described.values
        self._engine, self._described, self._collate_fn = engine, described, collate_fn
        self._mbs, self._gas = described.mbs_and_gas(engine.world.size)
        self._applied, self._syncs = False, True
        self._checkpointer = Checkpointer(engine)
        self._boundary: bool | None = None
        self._mid_step = False
        # Passes of the last micro-batch that retain no graph: in this step so far, and in the one before.
        self._plain_passes, self._expected_plain_passes = 0, 1
        engine.external_backward.divisor = self._gas
        register(engine)
        guard_optimizer(engine)
        show_loss_scale(engine, overflow=False)
        me = weakref.proxy(self)
        self._gradients = gradients = ScriptGradients(engine, lambda: me.is_gradient_accumulation_boundary())
        engine.external_backward.before.append(gradients.before_pass)
        engine.external_backward.after.append(gradients.cover)
        engine.cleanup.callback(gradients.forget)
        if engine.settings.precision != "fp32" and not engine.settings.half_weights:
            engine.cleanup.callback(
                self.module.register_forward_pre_hook(_widen_inputs, with_kwargs=True).remove
            )
        # The hooks on the model now lead to the engine, which therefore no longer closes by being dropped.
        weakref.finalize(self, engine.close).atexit = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._current_engine()
        engine.follow_conversions()
        return engine.forward(lambda: self.module(*args, **kwargs))

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add the gradient of `loss` to the step. Any number of calls cost one exchange."""
        if scale_wrt_gas and self._gas > 1:
            loss = loss / self._gas
        self._require_usable()
        self._engine.follow_conversions()
        self._gradients.before_pass()
        try:
            self._engine.backward(loss, last=self._guess_last_pass(retain_graph), retain_graph=retain_graph)
        finally:
            self._gradients.cover()
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. The last one of a step averages, clips and updates."""
        self._require_usable()
        self._refuse_unseen_passes()
        self._mid_step = not self.is_gradient_accumulation_boundary()
        self.micro_steps += 1
        self._applied = False
        if self._mid_step:
            return
        require_same_optimizer(self.lr_scheduler, self._engine.optimizer)
        hooks = StepHooks(self._engine.sharded_optimizer)
        hooks.run("pre")
        # Agreed, since a rank that waited in `backward` for one that does not send there could deadlock.
        self._expected_plain_passes = self._gradients.reduce(self._plain_passes)
        self._plain_passes = 0
        with hooks.step_hooks_suspended():
            self._applied = self._engine.step()
        show_loss_scale(self._engine, overflow=not self._applied)
        if self._applied:
            hooks.run("post")
            if self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
        for listener in self._step_listeners:
            listener()

    def _clip_gradients(self, limit: float | None) -> float:
        """Between the step's last `backward` and `step`. Returns the norm from before. Every rank calls this."""
        self._require_usable()
        self._engine.grad_norm = self._gradients.clip(limit)
        return self._engine.grad_norm

    def _are_all_trained(self, parameters: list[Tensor]) -> bool:
        """Whether none that is trained is missing."""
        table = self._engine.table
        return {entry for entry in table if entry.is_trained} <= set(map(table.get, parameters))

    def _note_grad_norm(self, norm: float) -> None:
        self._engine.grad_norm = norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop what has accumulated."""
        self._gradients.forget()
        self._engine.zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """At stages 0 and 1, passes in here send nothing. `step` then sends what is left."""
        outer, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = outer

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
        **kwargs: Any,
    ) -> None:
        """torch.compile for the model, in place."""
        if schedule is not None or compiled_autograd_enabled:
            raise ConfigError(
                "compile: DeepCompile's schedule and compiled_autograd_enabled are not supported."
            )
        if not self.is_compiled:
            self.module.compile(**(compile_kwargs or {}) | kwargs | {"backend": backend})
            self.is_compiled = True

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Loader:
        """A loader like that for `training_data`. On the routes `eval` and `predict` it does not shuffle."""
        world, collate = self._engine.world, collate_fn or self._collate_fn
        if data_sampler is None and route in ("eval", "predict"):
            data_sampler = DistributedSampler(dataset, world.size, world.rank, shuffle=False)
        mbs, drop_last = batch_size or self._mbs, self._described.drop_last
        loader = build_loader(
            dataset, world, mbs, collate, drop_last, data_sampler, num_local_io_workers or 0
        )
        loader.pins &= pin_memory
        return loader

    def empty_partition_cache(self) -> None:
        """Free the weights that stage 3 has left gathered, and the device's cache. Every rank calls this."""
        self._engine.settle_weights()
        torch.cuda.empty_cache()

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        background: bool = False,
    ) -> bool:
        """Save the last whole step to `save_dir/tag`. Every rank calls this."""
        folder = Path(save_dir) / (f"global_step{self.global_steps}" if tag is None else str(tag))
        self._warn_in_mid_step()
        self._engine.world.require_same(
            {
                "the checkpoint's folder": folder.resolve(),
                "exclude_frozen_parameters": exclude_frozen_parameters,
            }
        )
        self._checkpointer.start_save(
            folder,
            client_state or {},
            scheduler_state=None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            mark_latest=save_latest,
            skip_frozen=exclude_frozen_parameters,
        )
        for listener in self._save_listeners:
            listener(Path(save_dir))
        if not background:
            self._checkpointer.wait()
        return True

    def wait_for_checkpoint(self) -> None:
        """Wait until a background save is on disk, and raise its error if it failed."""
        self._checkpointer.wait()

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """The checkpoint's path and client state, or two Nones if there is none. Every rank calls this."""
        if custom_load_fn is not None:
            raise ConfigError(
                "custom_load_fn is not supported. Use get_fp32_state_dict_from_zero_checkpoint()."
            )
        self._checkpointer.wait()
        # Not the folder, since each node may have a copy. The checkpoints themselves are compared.
        self._engine.world.require_same(
            {
                "the tag": None if tag is None else str(tag),
                "load_module_strict": load_module_strict,
                "load_optimizer_states": load_optimizer_states,
                "load_lr_scheduler_states": load_lr_scheduler_states,
                "load_module_only": load_module_only,
            }
        )
        checkpoint = open_checkpoint(Path(load_dir), tag, self._engine.world)
        if checkpoint is None:
            return None, None
        self._gradients.forget()
        self._checkpointer.load_weights(checkpoint, load_module_strict)
        self._plain_passes = 0
        if not load_module_only:
            self._checkpointer.load_training_state(checkpoint, load_optimizer_states)
            self.micro_steps, self._mid_step = self.global_steps * self._gas, False
            schedule = checkpoint.values["progress"]["scheduler"]
            if load_lr_scheduler_states and self.lr_scheduler is not None and schedule is not None:
                self.lr_scheduler.load_state_dict(schedule)
        show_loss_scale(self._engine, overflow=False)
        return str(checkpoint.folder), self._checkpointer.client_state(checkpoint)

    def destroy(self) -> None:
        """Take the engine's hooks off the model."""
        self._engine.close()

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self._gas == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on the caller says whether a micro-batch ends its step, before that one's `backward`."""
        self._boundary = is_boundary

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
        try:
            return getattr(self.module, name)
        except AttributeError as error:
            raise AttributeError(
                f"{error}, nor has hydraspeed's engine. docs/reference/deepspeed.md lists its names."
            ) from None

    @eager
    def _current_engine(self) -> ImplicitEngine:
        """The model may have gone on to a newer one."""
        owner = None if self._engine.close.alive else owner_of(next(self.module.parameters()))
        return owner[0] if owner else self._engine

    def _require_usable(self) -> None:
        if not self._engine.close.alive:
            raise TrainingError("This engine was destroyed, or its model was given to a newer engine.")
        if self.optimizer is None:
            raise TrainingError("This engine has no optimizer. Pass one to initialize().")

    def _refuse_unseen_passes(self) -> None:
        for entry in self._engine.follow_conversions():
            if entry.parameter.grad is not None and (self._gas > 1 or self._engine.loss_scale.value != 1):
                raise TrainingError(
                    f"The parameter {entry.name} has been converted, and a bare loss.backward() may since have "
                    "reached it unseen. Use engine.backward(loss), or convert the model between two steps and then "
                    "call the engine itself."
                )

    def _warn_in_mid_step(self) -> None:
        # Scripts for DeepSpeed save at the end of an epoch, wherever in a step that falls.
        if self._mid_step and self.global_rank == 0:
            warnings.warn(
                f"save_checkpoint() was called in mid-step. As in DeepSpeed, it saves the state after step "
                f"{self.global_steps}, and a run that resumes from it lacks the micro-batches since then.",
                stacklevel=3,
            )

    def _guess_last_pass(self, retain_graph: bool) -> bool:
        # A loop that makes two plain passes will again, and sending after the first would double the traffic.
        may_be_last = self.is_gradient_accumulation_boundary() and not retain_graph and self._syncs
        self._plain_passes += may_be_last
        return may_be_last and self._plain_passes >= self._expected_plain_passes


def _widen_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Scripts cast their inputs for DeepSpeed's half weights, which only a copy of the model may have here."""
    if next(module.parameters()).dtype in HALF_TYPES:
        return None
    return tuple(map(_widened, args)), {name: _widened(value) for name, value in kwargs.items()}


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_TYPES else value
