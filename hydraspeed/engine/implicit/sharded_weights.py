"""Makes a sharded parameter behave as the whole one, wherever a script or a model gets hold of it.

A bare DTensor fails beside plain tensors, and silently loses an edit made through a view. The user's original
objects have no values at all. So both get a class whose every operation runs on a gathered copy: gradients flow
from that copy to the parameter, and edits are written back. Passes use plain tensors, and never come here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hydraspeed.engine.implicit.master_edits import edit_copies
from hydraspeed.engine.implicit.operations import describes, name_of, takes_only_the_form
from hydraspeed.engine.implicit.watched import is_arithmetic_edit
from hydraspeed.engine.implicit.whole_access import WholeAccess
from hydraspeed.engine.model.half_weights import HALF_TYPES
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter
from hydraspeed.private.torch import share_local_values, tree_leaves, tree_map_only, without_subclasses


@dataclass(frozen=True)
class Origin:
    """What a guarded tensor stands for."""

    access: WholeAccess
    parameter: ShardedParameter
    # With its values: the parameter's own, its gradient, or what the parameter was before it got new `.data`.
    dtensor: Tensor
    is_gradient: bool = False
    # False after `detach()` or `.data`, and for a gradient.
    is_parameter: bool = True

    @property
    def is_weight(self) -> bool:
        return self.dtensor is self.parameter.sharded

    @property
    def held(self) -> Tensor | None:
        """Passes use FSDP's own tensors."""
        is_in_use = self.access.in_pass and self.parameter.in_model is self.parameter.gathered
        return self.access.held.get(self.parameter) if self.is_weight and not is_in_use else None

    def require_whole_mean(self) -> None:
        """Before it is used as the DTensor that it is."""
        if self.is_gradient and self.access.has_replicas:
            self.access.lockstep.refuse(
                f"With hybrid sharding, the DTensor of the gradient of {self.parameter.entry.name} has only its own "
                "group's part until step(). Use .grad as a plain tensor, without to_local() or full_tensor()."
            )

    def read(self) -> Tensor:
        return self.access.read(self.parameter, self.dtensor, self.is_gradient)

    def write(self, whole: Tensor, changed: bool = True) -> None:
        if changed and self.is_weight:
            self.access.agree_on_edit(self.parameter, whole)
        self.access.write(self.parameter, self.dtensor, self.is_gradient, whole)
        if changed:
            self.access.note_change(self.parameter, self.is_gradient)

    @property
    def version(self) -> int:
        return self.access.version(self.parameter, self.is_gradient)


@dataclass(eq=False)
class Copy:
    """A gathered copy, which its views share."""

    origin: Origin
    whole: Tensor
    version: int


class _Guarded:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})


class _ParameterProxy(_Guarded):
    __slots__ = ()
    _origin: Origin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        whole, parameter = self._origin.read(), self._origin.parameter
        return nn.Parameter(whole, parameter.trainable) if self._origin.is_parameter else whole

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class GuardedShard(_ParameterProxy, DTensor):
    """What the model holds between passes, and a gradient or a detached alias of that."""

    __slots__ = ()

    def to_local(self, *args: Any, **kwargs: Any) -> Tensor:
        self._origin.require_whole_mean()
        return super().to_local(*args, **kwargs)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """`full_tensor` comes here."""
        origin = self._origin
        origin.require_whole_mean()
        origin.access.meet_for(origin.parameter, origin.is_gradient)
        return super().redistribute(*args, **kwargs)


class OriginalParameter(_ParameterProxy, nn.Parameter):
    """The user's object from before the model was sharded."""


class ViewOfCopy(_Guarded, Tensor):
    """Such as `weight.data[0]`. An edit of it is written back too."""

    _copy: Copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


_GUARDED = (GuardedShard, OriginalParameter, ViewOfCopy)


def guard(parameter: ShardedParameter, access: WholeAccess) -> None:
    for tensor, kind in ((parameter.sharded, GuardedShard), (parameter.original, OriginalParameter)):
        _mark(tensor, kind, Origin(access, parameter, parameter.sharded))


def _mark(tensor: Tensor, kind: type, origin: Origin) -> Tensor:
    tensor.__class__ = kind
    vars(tensor)["_origin"] = origin
    return tensor


def _natively(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with without_subclasses():
        return func(*args, **kwargs)


def _dispatch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name, first = name_of(func), args[0] if args else None
    if isinstance(first, GuardedShard | OriginalParameter):
        origin = first._origin
        if origin.is_parameter and name in _ON_PARAMETER:
            return _ON_PARAMETER[name](origin, *args[1:], **kwargs)
        if name in ("detach", "data.__get__") and origin.held is not None:
            return origin.held.detach()
        if name in ("detach", "data.__get__"):
            alias = _mark(
                _natively(Tensor.detach, origin.dtensor), GuardedShard, replace(origin, is_parameter=False)
            )
            if origin.is_weight:
                origin.access.aliases[origin.parameter][alias] = None
            return alias
        if name == "grad.__get__" and "_leaf" in vars(first):
            return _leaf_of(first).grad
        if name == "numpy":
            array = origin.read().numpy(*args[1:], **kwargs)
            array.flags.writeable = False  # An edit would never be written back.
            return array
        if name == "data.__set__":
            return _set_data(origin, args[1])
        if name == "__repr__" and origin.is_parameter:
            return _natively(repr, origin.parameter.sharded)
    if describes(func):
        return _natively(func, *args, **kwargs)
    if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        args, kwargs = tree_map_only(_GUARDED[:2], _leaf_of, (args, kwargs))
        return _natively(func, *args, **kwargs)
    if any(type(each) is DTensor for each in tree_leaves((args, kwargs))):  # The script knows about DTensors.
        tree_map_only(GuardedShard, lambda each: each._origin.require_whole_mean(), (args, kwargs))
        return _natively(func, *args, **kwargs)
    if takes_only_the_form(func, first_is_guarded=isinstance(first, _GUARDED)):
        args, kwargs = tree_map_only(_GUARDED, _without_values, (args, kwargs))
        return func(*args, **kwargs)
    return _on_whole_tensors(func, args, kwargs)


def _on_whole_tensors(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    plain: dict[Tensor, Tensor] = {}
    copies: dict[Copy, int] = {}

    def whole(guarded: Any) -> Tensor:
        if guarded not in plain:
            plain[guarded], copy = _resolve(guarded)
            if copy is not None:
                copies[copy] = copy.whole._version
        return plain[guarded]

    def guard_again(result: Tensor) -> Tensor:
        if result.requires_grad or type(result) is not Tensor or result.layout != torch.strided:
            return result
        copy = next(
            (each for each in copies if result.untyped_storage() is each.whole.untyped_storage()), None
        )
        if copy is None:
            return result
        if (
            given := next((guarded for guarded, values in plain.items() if values is result), None)
        ) is not None:
            return given
        view = result.as_subclass(ViewOfCopy)
        view._copy = copy
        return view

    args, kwargs = tree_map_only(_GUARDED, whole, (args, kwargs))
    rounded = {each.whole: each.origin.parameter.entry for each in copies if each.whole.dtype in HALF_TYPES}
    is_checked = rounded and is_arithmetic_edit(func, kwargs)
    result = edit_copies(func, args, kwargs, rounded) if is_checked else func(*args, **kwargs)
    for copy, version in copies.items():
        # Always, since a fused kernel writes without a new version. Changed ones last, as two may be of one tensor.
        if copy.whole._version == version and copy.version == copy.origin.version:
            copy.origin.write(copy.whole, changed=False)
    for copy, version in copies.items():
        if copy.whole._version != version:
            copy.origin.write(copy.whole)
            copy.version = copy.origin.version
    return tree_map_only(Tensor, guard_again, result)


def _resolve(guarded: Any) -> tuple[Tensor, Copy | None]:
    """The plain tensor to compute with, and the copy that may have to be written back."""
    if isinstance(guarded, ViewOfCopy):
        copy = guarded._copy
        if copy.version != copy.origin.version:
            copy.origin.access.lockstep.refuse(
                f"A view of {copy.origin.parameter.entry.name} was kept while that changed, and at ZeRO stage 3 it "
                "cannot follow. Take the view again, or keep a .clone()."
            )
        return _natively(Tensor.detach, guarded), copy
    origin: Origin = guarded._origin
    parameter = origin.parameter
    if not origin.is_parameter and guarded.requires_grad and torch.is_grad_enabled():
        return _leaf_of(guarded), None
    if origin.is_weight and origin.access.in_pass and parameter.in_model is parameter.gathered:
        return parameter.gathered if origin.is_parameter else parameter.memory, None
    whole = origin.read() if origin.held is None else origin.held
    if origin.is_parameter and parameter.trainable and torch.is_grad_enabled():
        return _GradientTo.apply(parameter.gathered, whole), None
    return whole, Copy(origin, whole, origin.version) if origin.held is None else None


def _leaf_of(guarded: Any) -> Tensor:
    """Where its gradient accumulates. Reentrant checkpointing, for one, asks for that of a detached alias."""
    if guarded._origin.is_parameter:
        return guarded._origin.parameter.gathered  # type: ignore[no-any-return]
    if "_leaf" not in vars(guarded):
        guarded._leaf = guarded._origin.read().requires_grad_()
    return guarded._leaf  # type: ignore[no-any-return]


class _GradientTo(torch.autograd.Function):
    """The copy's values, whose gradient goes to the gathered parameter, whether or not that has memory."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gathered: Tensor, whole: Tensor) -> Tensor:
        return whole

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _without_values(guarded: Any) -> Tensor:
    origin = guarded._copy.origin if isinstance(guarded, ViewOfCopy) else guarded._origin
    return torch.empty((), dtype=guarded.dtype, device=origin.access.device).expand(guarded.shape)


def _plain(value: Tensor) -> Tensor:
    return _resolve(value.detach())[0] if isinstance(value, _GUARDED) else value


def _set_data(origin: Origin, value: Tensor) -> None:
    gathered = origin.parameter.gathered
    if value.shape != gathered.shape or value.dtype not in (gathered.dtype, origin.parameter.values.dtype):
        origin.access.lockstep.refuse(
            f"At ZeRO stage 3, {origin.parameter.entry.name} cannot get a new shape or type. Change it before "
            "initialize()."
        )
    if (
        isinstance(value, GuardedShard) and value._origin.dtensor is origin.dtensor
    ):  # As in `weight.data += 1`.
        return
    if (held := origin.held) is not None:
        if (value := _plain(value)).data_ptr() != held.data_ptr() or value.stride() != held.stride():
            origin.access.held[origin.parameter] = torch.empty_like(held).copy_(value.detach())
        return
    whole, aliases = _plain(value).clone(), origin.access.aliases[origin.parameter]
    # As in PyTorch, earlier aliases keep the old values, which a script may hold as a backup.
    if origin.is_parameter and aliases:
        former = _natively(Tensor.clone, _natively(Tensor.detach, origin.dtensor))
        for alias in list(aliases):
            alias._origin = replace(alias._origin, dtensor=former)
            share_local_values(alias, former)
        aliases.clear()
    origin.write(whole)


def _get_grad(origin: Origin) -> Tensor | None:
    gradient = origin.parameter.gradient()
    if gradient is None or isinstance(gradient, GuardedShard):
        return gradient
    # Of a second DTensor on the same values, so that the gradient does not hold itself alive.
    source = Origin(origin.access, origin.parameter, gradient.detach(), is_gradient=True, is_parameter=False)
    return _mark(gradient, GuardedShard, source)


def _set_grad(origin: Origin, value: Tensor | None = None) -> None:
    if type(value) is DTensor:  # From FSDP.
        _natively(setattr, origin.parameter.sharded, "grad", value)
    elif value is None or value is not _natively(getattr, origin.parameter.sharded, "grad"):
        origin.access.set_gradient(origin.parameter, None if value is None else _plain(value))


def _set_requires_grad(origin: Origin, requires_grad: bool = True) -> Tensor:
    origin.parameter.set_requires_grad(requires_grad)
    return origin.parameter.sharded


_ON_PARAMETER: dict[str, Callable[..., Any]] = {
    "grad.__get__": _get_grad,
    "grad.__set__": _set_grad,
    "grad.__delete__": _set_grad,
    # Where it is used. Callers such as generate() put their inputs there, even if its shards are offloaded.
    "device.__get__": lambda origin: origin.access.device,
    "requires_grad_": _set_requires_grad,
    "requires_grad.__set__": _set_requires_grad,
    # Autograd's gradient arrives at the gathered parameter. FSDP itself runs the other kind, on the DTensor.
    "register_hook": lambda origin, hook: origin.parameter.gathered.register_hook(hook),
    "register_post_accumulate_grad_hook": lambda origin, hook: _natively(
        Tensor.register_post_accumulate_grad_hook, origin.parameter.sharded, hook
    ),
}
