"""`safe_get_full_*` and `safe_set_full_*`: a parameter's master, gradient and state. Every rank calls them."""

import torch
from torch import Tensor

from hydraspeed.dropin.zero.marks import owner_of
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.parameters import Entry
from hydraspeed.errors import ConfigError
from hydraspeed.private.torch import local_values, without_subclasses


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    if (owner := owner_of(param)) is None:
        return None
    engine, entry = owner
    _meet(engine, entry)
    with engine.gathered() as weights:
        whole = weights[param]
    return whole.to(torch.promote_types(whole.dtype, torch.float32))


@torch.no_grad()
def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    engine, entry = _require_owner(param, value)
    _meet(engine, entry)
    with engine.gathered() as weights:
        weights[param] = value


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Between `backward` and `step`: what `.grad` gives, as a plain copy."""
    if owner := owner_of(param):
        _meet(*owner)
    return None if param.grad is None else param.grad.detach().clone()


@torch.no_grad()
def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _meet(*_require_owner(param, value))
    if param.grad is None:
        raise ConfigError("safe_set_full_grad: there is no gradient. Call it between backward() and step().")
    param.grad.copy_(value)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """None before the parameter's first update."""
    if (owner := owner_of(param)) is None or owner[0].optimizer is None:
        return None
    engine, entry = owner
    slots = _slots(engine, entry)
    parts = [(start, own[optim_state_key]) for start, own in slots if optim_state_key in own]
    keys = {key for _, own in slots for key in own}
    if entry.shards is not None:
        on_host = [(start, torch.as_tensor(value).cpu()) for start, value in parts]
        by_rank = engine.world.all_gather_object((on_host, keys))[: engine.exchange.shards.size]
        parts, keys = [part for own, _ in by_rank for part in own], {key for _, own in by_rank for key in own}
    if not parts and keys:
        raise ConfigError(f"The optimizer keeps no {optim_state_key!r}. Choices: {', '.join(sorted(keys))}.")
    if not parts:
        return None
    start, first = parts[0][0], torch.as_tensor(parts[0][1])
    if start is None or not first.dim():
        return first.to(engine.device, copy=True)
    ordered = sorted(parts, key=lambda part: part[0] or 0)
    return torch.cat([values for _, values in ordered]).view(param.shape).to(engine.device)


@torch.no_grad()
def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    engine, entry = _require_owner(param, value)
    slots = _slots(engine, entry)

    def require_state() -> None:
        if any(optim_state_key not in own for _, own in slots):
            raise ConfigError(
                f"The optimizer has no {optim_state_key!r} for {entry.name}. Call this after a step."
            )

    engine.world.raise_on_all(require_state)
    for start, own in slots:
        target = own[optim_state_key]
        target.copy_(value if start is None else value.reshape(-1)[start : start + len(target)])


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    """This and the next two are for stage 3. They give this rank's values, flat, and one rank may call them alone."""
    _, entry = _require_stage_3(param)
    values = local_values(entry.parameter) if entry.is_dtensor else entry.masters[0].tensor
    return values.detach().flatten().to(torch.promote_types(values.dtype, torch.float32), copy=True)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    engine, entry = _require_stage_3(param)
    if engine.exchange.replicas:
        raise ConfigError(
            "safe_get_local_grad: with hybrid sharding, a shard has only its own group's gradient until step(). "
            "Call safe_get_full_grad on all ranks."
        )
    with without_subclasses():
        gradient = entry.parameter.grad
    if gradient is None:
        return None
    # What stays replicated has not been averaged yet. Its `.grad` sees to that, and to the loss scale.
    return (
        local_values(gradient) / engine.loss_scale.value if entry.is_dtensor else gradient.flatten().clone()
    )


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    engine, entry = _require_stage_3(param)
    slots = {} if engine.optimizer is None else engine.optimizer.state.get(entry.parameter, {})
    return slots[optim_state_key].flatten().clone() if slots else None


def _require_stage_3(param: Tensor) -> tuple[ImplicitEngine, Entry]:
    if (owner := owner_of(param)) is None or owner[0].settings.stage != 3:
        raise ConfigError(
            "The safe_get_local functions need ZeRO stage 3. Use those with `full` in their names."
        )
    return owner


def _slots(engine: ImplicitEngine, entry: Entry) -> list[tuple[int | None, dict[str, Tensor]]]:
    """The state of each of this rank's masters, with where that starts."""
    engine.wait_for_params()
    _meet(engine, entry)
    state = {} if engine.optimizer is None else engine.optimizer.state
    return [(master.start, state.get(master.tensor, {})) for master in entry.masters]


def _meet(engine: ImplicitEngine, entry: Entry) -> None:
    """At stage 3. Unlike a stray use of a parameter, this call is meant for all ranks, however late they come."""
    if entry.is_dtensor:
        engine.meet(f"a safe_get_full or safe_set_full of {entry.name}")


def _require_owner(param: Tensor, value: Tensor) -> tuple[ImplicitEngine, Entry]:
    if (owner := owner_of(param)) is None:
        raise ConfigError("This parameter belongs to no engine. Call initialize() first.")
    if value.shape != param.shape:
        raise ConfigError(f"{owner[1].name} has the shape {tuple(param.shape)}, not {tuple(value.shape)}.")
    return owner
