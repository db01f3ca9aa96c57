"""What a script may do with the optimizer, and the scheduler, that it has handed to an engine."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from hydraspeed.comm.world import World
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.model.hooks import Hooks
from hydraspeed.engine.optim.optimizer import ShardedOptimizer
from hydraspeed.engine.optim.probe import is_elementwise
from hydraspeed.errors import ConfigError, TrainingError

# Marks a state dict that has one rank's shards. In its groups too, since a plain optimizer keeps only those.
_MARK = "hydraspeed_shards"
_USE_CHECKPOINTS = (
    "engine.save_checkpoint() and load_checkpoint() move the state between any ranks and stages."
)


def guard_optimizer(engine: ImplicitEngine) -> None:
    sharded, world, assignment = engine.sharded_optimizer, engine.world, engine.assignment
    if sharded is None:
        return

    def add_param_group(param_group: dict[str, Any]) -> None:
        type(sharded.inner).add_param_group(sharded.inner, param_group)
        # At once, so that no pass runs on weights that differ between the ranks.
        assignment.place_added()

    hooks = Hooks()
    engine.cleanup.callback(hooks.remove)
    hooks.keep(sharded.inner.register_step_pre_hook(_RefuseBareStep(sharded)))
    hooks.replace(sharded.inner, "add_param_group", add_param_group)
    hooks.replace(sharded.inner, "state_dict", lambda: _state_dict(sharded, world))
    hooks.replace(
        sharded.inner, "load_state_dict", lambda state_dict: _load_state_dict(sharded, world, state_dict)
    )


def show_loss_scale(engine: ImplicitEngine, overflow: bool) -> None:
    """Where DeepSpeed's wrapper of the optimizer has it, for scripts to log."""
    if engine.optimizer is not None:
        scale = dict.fromkeys(("cur_scale", "loss_scale"), engine.loss_scale.value)
        vars(engine.optimizer).update(scale, loss_scaler=SimpleNamespace(**scale), overflow=overflow)


class StepHooks:
    """Inside a sharded update, a hook on the optimizer would see shards. These run the hooks around it instead."""

    def __init__(self, sharded: ShardedOptimizer | None) -> None:
        self._optimizer = sharded.inner if sharded is not None and sharded.has_masters else None

    def run(self, kind: Literal["pre", "post"]) -> None:
        for hook in list(getattr(self._optimizer, f"_optimizer_step_{kind}_hooks", {}).values()):
            if not isinstance(hook, _RefuseBareStep):
                hook(self._optimizer, (self._optimizer,), {})

    @contextmanager
    def step_hooks_suspended(self) -> Iterator[None]:
        hooks = Hooks()
        if self._optimizer is not None:
            for kind in ("pre", "post"):
                hooks.replace(self._optimizer, f"_optimizer_step_{kind}_hooks", OrderedDict())
        try:
            yield
        finally:
            hooks.remove()


@dataclass(frozen=True)
class _RefuseBareStep:
    sharded: ShardedOptimizer

    def __call__(self, *_: object) -> None:
        if not self.sharded.is_stepping:
            raise TrainingError(
                "Call engine.step(), not optimizer.step(): the engine averages the gradients. Under Accelerate, "
                "step the optimizer that prepare() has returned."
            )


def require_whole_state(optimizer: Optimizer | None) -> None:
    if optimizer is not None and any(_MARK in group for group in optimizer.param_groups):
        raise ConfigError(
            f"optimizer: its state is one rank's share from an earlier engine. {_USE_CHECKPOINTS}"
        )


def require_same_optimizer(scheduler: Any, optimizer: Optimizer | None) -> None:
    """A wrapper shares its groups with the optimizers inside it, so a scheduler may be built on either."""
    theirs = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    own = optimizer.param_groups if optimizer else []
    if theirs is not None and not set(map(id, theirs)) & set(map(id, own)):
        raise ConfigError(
            f"lr_scheduler: this {type(scheduler).__name__} was built on another optimizer than the engine's, so it "
            "would have no effect. Pass that optimizer as optimizer=..., or a function that builds the scheduler."
        )


def _state_dict(sharded: ShardedOptimizer, world: World) -> dict[str, Any]:
    state = sharded.state_dict()
    if sharded.is_sharded:
        for part in (state, *state.get("param_groups", ())):
            part[_MARK] = [world.rank, world.size, sharded.layout()]
    return state


def _load_state_dict(sharded: ShardedOptimizer, world: World, given: dict[str, Any]) -> None:
    """Takes this rank's own share, or the state of an optimizer that was not sharded."""
    state = {key: value for key, value in given.items() if key != _MARK}
    if "param_groups" in state:
        state["param_groups"] = [
            {key: group[key] for key in group if key != _MARK} for group in state["param_groups"]
        ]
    mark, optimizer = given.get(_MARK), sharded.inner
    has_flat_shards = sharded.is_sharded and is_elementwise(optimizer)
    is_whole = (
        mark is None
        and has_flat_shards
        and _fits(state, [each for group in optimizer.param_groups for each in group["params"]])
    )

    def require_own() -> None:
        if mark not in (None, [world.rank, world.size, sharded.layout()]):
            raise ConfigError(
                f"Rank {world.rank} of {world.size} was given the optimizer state of rank {mark[0]} of {mark[1]}, "
                f"which has other shards than its own. {_USE_CHECKPOINTS}"
            )
        if (
            has_flat_shards
            and not is_whole
            and not _fits(state, [each.tensor for _, _, each in sharded.numbered_masters()])
        ):
            raise ConfigError(
                f"The optimizer state fits neither the model nor rank {world.rank}'s shards. {_USE_CHECKPOINTS}"
            )

    # Without shards, a script may load on each rank in its own time.
    world.raise_on_all(require_own) if sharded.is_sharded else require_own()
    if is_whole:
        sharded.load_whole_state_dict(state)
    else:
        sharded.load_state_dict(state)


def _fits(state: dict[str, Any], tensors: list[Tensor]) -> bool:
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    return len(numbers) == len(tensors) and all(
        value.shape == tensor.shape
        for number, tensor in zip(numbers, tensors, strict=True)
        for value in state["state"].get(number, {}).values()
        if isinstance(value, Tensor) and value.dim()
    )
