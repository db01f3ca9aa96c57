"""Repeats a script's arithmetic on half weights in fp32, for their masters.

In bf16, `weight.mul_(0.999)` changes no bit, so comparing values cannot find it. Between passes a half weight
therefore has a class that sees each operation. So have its aliases, and what arithmetic makes of them, which
carries its fp32 twin along in case it is written back.
"""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hydraspeed.engine.model.half_weights import HALF_TYPES, take_edits
from hydraspeed.engine.model.operations import name_of, writes
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.errors import TrainingError

_ARITHMETIC = re.compile(
    r"_*(foreach_)?[ri]?(add|sub|subtract|mul|multiply|div|divide|truediv|true_divide|neg|pow|lerp|addcmul|addcdiv"
    r"|addmm|addr|index_add|clamp|clamp_min|clamp_max|clip|where|masked_fill|renorm|normalize)_*"
)
_COPIES = {"clone", "to", "type", "type_as", "float", "double", "half", "bfloat16"}
_ASSIGNMENTS = {"copy_", "_foreach_copy_", "__setitem__", "data.__set__"}
# Only so many training passes are watched, unless they turn out to edit. The checks at the start take some.
_FIRST_PASSES = 16
# By the id of a watched parameter.
_owners: "weakref.WeakValueDictionary[int, WideEdits]" = weakref.WeakValueDictionary()


class WideEdits:
    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self._entries: dict[int, Entry] = {}
        self._is_on = self._passes_edit = False
        # Whether one rank edits for all, so that the others' masters are out of its reach.
        self._is_alone = False
        self._edits = self._passes = 0

    def watch(self) -> None:
        """Whichever weights have masters by now."""
        self._entries = {id(entry.parameter): entry for entry in self._table if entry.has_half_weight}
        _owners.update(dict.fromkeys(self._entries, self))
        self._switch(True)

    def stop(self) -> None:
        self._switch(False)

    def class_of(self, parameter: Tensor) -> type[nn.Parameter]:
        return WatchedParameter if self._is_on and id(parameter) in self._entries else nn.Parameter

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self._is_on
        self._switch(False)
        try:
            yield
        finally:
            self._switch(was_on)

    @contextmanager
    def in_pass(self) -> Iterator[None]:
        """Few models edit their weights as they run, and the others should not pay for it."""
        self._passes += self._table.model.training
        if self._entries and (
            self._passes_edit or (self._passes <= _FIRST_PASSES and not self._is_compiled())
        ):
            before = self._edits
            yield
            self._passes_edit |= self._edits > before
        else:
            with self.paused():
                yield

    @contextmanager
    def by_one_rank(self) -> Iterator[None]:
        outer, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = outer

    def are_ahead(self) -> bool:
        """Whether any of this rank's shards has an edit that its weight may not show."""
        return any(
            shard.shown is not None for entry in self._entries.values() for shard in entry.shards or ()
        )

    def widen(self, entry: Entry) -> Tensor:
        """The whole weight in fp32, unrounded where this rank has its master."""
        half = entry.parameter.detach()
        wide = torch.empty_strided(half.shape, half.stride(), dtype=torch.float32, device=half.device)
        if self._is_alone:
            return wide.copy_(half)
        if entry.shards is None:
            take_edits([entry.masters[0].tensor.data], [half])
            return wide.copy_(entry.masters[0].tensor.data)
        take_shard_edits(entry)
        flat = half.flatten().float()
        for shard in entry.shards:
            flat[shard.start : shard.start + len(shard.weight)] = shard.weight
        return wide.copy_(flat.view(half.shape))

    def commit(self, entry: Entry, before: Tensor, wide: Tensor) -> None:
        """After an edit has been made both on the weight and on what `widen` gave, which was `before`."""
        half = entry.parameter.data
        self._edits += 1
        if self._is_alone:
            _require_visible(entry, before, wide, half)
            return
        # Where they part by more than rounding, the edit has gone by something that was not repeated.
        slack = 4 * torch.finfo(half.dtype).eps * (before.abs() + wide.abs()) + torch.finfo(half.dtype).tiny
        wide = torch.where((wide - half).abs() <= slack, wide, half)
        if entry.shards is None:
            half.copy_(entry.masters[0].tensor.data.copy_(wide))
        # Other ranks cannot know how a shard rounds, so the weight follows it only with the next update.
        for shard in entry.shards or ():
            own = slice(shard.start, shard.start + len(shard.weight))
            shard.weight.copy_(wide.reshape(-1)[own])
            shard.shown = half.reshape(-1)[own].clone()

    def _switch(self, on: bool) -> None:
        if on or self._is_on:
            self._is_on = on
            for entry in self._entries.values():
                if type(entry.parameter) in (nn.Parameter, WatchedParameter):
                    entry.parameter.__class__ = self.class_of(entry.parameter)

    def _is_compiled(self) -> bool:
        """It would be compiled once for each class."""
        return any(
            "forward" in vars(each) or vars(each).get("_compiled_call_impl") or hasattr(each, "_orig_mod")
            for each in self._table.model.modules()
        )


@torch.no_grad()
def take_shard_edits(entry: Entry) -> None:
    """As `take_edits`, for shards that may be ahead of their weight."""
    for shard in entry.shards or ():
        half = _plain(entry.parameter).reshape(-1)[shard.start : shard.start + len(shard.weight)]
        if shard.shown is not None:
            half = torch.where(half == shard.shown, shard.weight.to(half), half)
        take_edits([shard.weight], [half])


def _require_visible(entry: Entry, before: Tensor, wide: Tensor, half: Tensor) -> None:
    if (wide - half).norm() > (wide - before).norm() / 2:
        raise TrainingError(
            f"An edit of {entry.name} is too small for its half type, and one rank cannot make it on the others' "
            "masters. Make it on all ranks, without a modifier_rank."
        )


class _Watched:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return _dispatch(func, args, kwargs or {})


class WatchedParameter(_Watched, nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _as_plain([self]):
            return self.__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        with _as_plain([self]):
            return repr(self)


class _Derived(_Watched, Tensor):
    """An alias or a view, which has `_weight`, or the result of arithmetic, which has `_wide`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _plain(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


def _plain(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


@contextmanager
def _as_plain(tensors: list[Any]) -> Iterator[None]:
    """Unlike switching dispatch off, this leaves other subclasses their turn."""
    kinds = [(each, type(each)) for each in tensors]
    for each, kind in kinds:
        each.__class__ = Tensor if kind is _Derived else nn.Parameter
    try:
        yield
    finally:
        for each, kind in kinds:
            # nn.Parameter() only marks a subclass that it is given.
            if vars(each).pop("_is_param", False):
                vars(each).pop("_weight", None)
                vars(each).pop("_wide", None)
                kind = nn.Parameter
            each.__class__ = kind


def _dispatch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    watched = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, _Watched)}
    if not watched:  # It lies in a container that we cannot look into.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    name = name_of(func)
    with _as_plain(list(watched.values())):
        if not writes(func, kwargs):
            return _derive(func, args, kwargs, watched)
        targets = tree_leaves(kwargs.get("out") if kwargs.get("out") is not None else args[:1])
        # A plain value that is assigned shows in a comparison, and where it does not the master is better.
        sources = (
            tree_leaves(args[1:]) if name in _ASSIGNMENTS else targets if _ARITHMETIC.fullmatch(name) else []
        )
        if all(any(id(each) in watched for each in side) for side in (targets, sources)):
            return _edit(func, args, kwargs, watched, targets)
        for each in targets:
            if id(each) in watched and name not in ("requires_grad_", "detach_"):
                vars(each).pop("_wide", None)
        return func(*args, **kwargs)


def _derive(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], watched: dict[int, Any]) -> Any:
    result, name = func(*args, **kwargs), name_of(func)
    if name.endswith(".__get__") and name not in ("data.__get__", "T.__get__", "mT.__get__"):
        return result
    twins = None
    for number, each in enumerate(result if isinstance(result, tuple | list) else [result]):
        if type(each) is not Tensor or id(each) in watched or each.layout != torch.strided:
            continue
        if each.requires_grad and torch.is_grad_enabled():
            continue
        weights = (vars(source).get("_weight", source) for source in watched.values())
        if (weight := next((one for one in weights if _is_view_of(each, one)), None)) is not None:
            each._weight, each.__class__ = weight, _Derived  # type: ignore[attr-defined]
        elif name in ("detach", "data.__get__"):
            each.__class__ = _Derived
            vars(each).update({key: value for key, value in vars(args[0]).items() if key == "_wide"})
        elif (
            each.is_floating_point()
            and (name in _COPIES or _ARITHMETIC.fullmatch(name))
            and any((each.shape, each.device) == (source.shape, source.device) for source in watched.values())
        ):
            twins = twins or tree_leaves(_in_fp32(func, args, kwargs, watched, {}))
            each._wide, each.__class__ = twins[number], _Derived  # type: ignore[attr-defined]
    return result


def _edit(
    func: Callable[..., Any], args: Any, kwargs: dict[str, Any], watched: dict[int, Any], targets: list[Any]
) -> Any:
    if name_of(func).startswith("_foreach") and len(targets) > 1:
        # One at a time, so that only one weight is ever held in fp32.
        for number, target in enumerate(targets):
            own = [each[number : number + 1] if _is_listed(each) else each for each in args]
            _edit(func, own, kwargs, watched, [target])
        return args[0]
    if id(targets[0]) not in watched:
        return func(*args, **kwargs)
    weights = [vars(targets[0]).get("_weight", targets[0])]
    weights = [each for each in weights if id(each) in _owners and _is_view_of(targets[0], each)]
    wide: dict[int, Tensor] = {}
    with torch.no_grad():
        before = [_twin(each, wide).clone() for each in weights]
        if name_of(func) != "data.__set__":
            _in_fp32(func, args, kwargs, watched, wide)
        elif (
            weights
            and weights[0] is args[0]
            and (args[1].shape, args[1].dtype) == (args[0].shape, args[0].dtype)
        ):
            wide[id(args[0])] = _twin(args[1], wide)
        else:
            weights, before = [], []
    result = func(*args, **kwargs)
    with torch.no_grad():
        for weight, old in zip(weights, before, strict=True):
            with _as_plain([weight]):
                owner = _owners[id(weight)]
                owner.commit(owner._entries[id(weight)], old, wide[id(weight)])
    return result


def _is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.dim() == 1)


@torch.no_grad()
def _in_fp32(
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    watched: dict[int, Any],
    wide: dict[int, Tensor],
) -> Any:
    """`wide` gets the twins of the weights that take part, by their ids."""

    def twin(tensor: Tensor) -> Tensor:
        if id(tensor) in watched:
            return _twin(tensor, wide)
        return tensor.float() if tensor.dtype in HALF_TYPES else tensor

    if name_of(func) in _COPIES:
        return twin(args[0]).clone()
    args, kwargs = tree_map_only(Tensor, twin, (args, kwargs))
    with torch.autocast(next(iter(watched.values())).device.type, enabled=False):
        return func(*args, **kwargs)


def _twin(tensor: Tensor, wide: dict[int, Tensor]) -> Tensor:
    weight = vars(tensor).get("_weight", tensor)
    if id(weight) not in _owners or not _is_view_of(tensor, weight):
        return (
            vars(tensor)["_wide"] if "_wide" in vars(tensor) else _plain(tensor).to(torch.float32, copy=True)
        )
    with _as_plain([weight]):
        if id(weight) not in wide:
            wide[id(weight)] = _owners[id(weight)].widen(_owners[id(weight)]._entries[id(weight)])
        offset = int(tensor.storage_offset() - weight.storage_offset())
    return wide[id(weight)].as_strided(tensor.shape, tensor.stride(), offset)


def _is_view_of(tensor: Tensor, weight: Tensor) -> bool:
    if not isinstance(weight, nn.Parameter):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.dtype == weight.dtype and tensor.untyped_storage() is weight.untyped_storage()
