"""Tensor classes that repeat a script's arithmetic on half weights in fp32.

A watched weight's aliases and views are watched too. So is what arithmetic makes of them, which carries its fp32
twin along in case it is written back, as in `weight.data = weight.data * 0.999`.
"""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hydraspeed.engine.aliases import bytes_of
from hydraspeed.engine.implicit.operations import name_of, writes
from hydraspeed.engine.model.half_weights import HALF_TYPES
from hydraspeed.private.torch import tree_leaves, tree_map_only, without_subclasses

_ARITHMETIC = re.compile(
    r"_*(foreach_)?[ri]?(add|sub|subtract|mul|multiply|div|divide|truediv|true_divide|neg|pow|lerp|addcmul|addcdiv"
    r"|addmm|addr|index_add|clamp|clamp_min|clamp_max|clip|where|masked_fill|renorm|normalize)_*"
)
_COPIES = {"clone", "to", "type", "type_as", "float", "double", "half", "bfloat16"}
_ASSIGNMENTS = {"copy_", "_foreach_copy_", "__setitem__", "data.__set__"}
Function = Callable[..., Any]


class Owner(Protocol):
    def widen(self, weight: Tensor) -> Tensor:
        """A copy in fp32, with the weight's strides."""

    def commit(self, weight: Tensor, before: Tensor, wide: Tensor, is_incremental: bool) -> None:
        """An edit has been made on the weight and on that copy. An incremental one goes by the old values."""


# By the id of a watched weight.
owners: "weakref.WeakValueDictionary[int, Owner]" = weakref.WeakValueDictionary()


class _Watched:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with without_subclasses():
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
    """A view has its `_weight`. A result has its `_twin`, and in `_sources` the ids of the weights behind it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return plain(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def plain(tensor: Tensor) -> Tensor:
    with without_subclasses():
        return tensor.detach()


def is_arithmetic_edit(func: Function, kwargs: dict[str, Any]) -> bool:
    return writes(func, kwargs) and bool(_ARITHMETIC.fullmatch(name_of(func)))


def targets_of(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return tree_leaves(args[:1] if kwargs.get("out") is None else kwargs["out"])


@contextmanager
def _as_plain(tensors: list[Any]) -> Iterator[None]:
    """Unlike switching dispatch off, this leaves other subclasses their turn."""
    kinds: list[tuple[Any, type]] = [(each, type(each)) for each in tensors if isinstance(each, _Watched)]
    for each, kind in kinds:
        each.__class__ = Tensor if kind is _Derived else nn.Parameter
    try:
        yield
    finally:
        for each, kind in kinds:
            # nn.Parameter() only marks a subclass that it is given.
            is_new_parameter = kind is _Derived and vars(each).pop("_is_param", False)
            for name in ("_weight", "_twin", "_sources") * is_new_parameter:
                vars(each).pop(name, None)
            each.__class__ = nn.Parameter if is_new_parameter else kind


def _dispatch(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    watched = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, _Watched)}
    if not watched:  # It lies in a container that we cannot look into.
        with without_subclasses():
            return func(*args, **kwargs)
    with _as_plain(list(watched.values())):
        if not writes(func, kwargs):
            return _derive(func, args, kwargs, watched)
        # A plain value that is assigned shows in a comparison, and where it does not the master is better.
        assigns = name_of(func) in _ASSIGNMENTS and any(id(each) in watched for each in tree_leaves(args[1:]))
        if assigns or is_arithmetic_edit(func, kwargs):
            return _edit(func, args, kwargs, watched)
        for each in targets_of(args, kwargs):
            if id(each) in watched:
                vars(each).pop("_twin", None)
        return func(*args, **kwargs)


def _derive(func: Function, args: Any, kwargs: dict[str, Any], watched: dict[int, Any]) -> Any:
    result, name = func(*args, **kwargs), name_of(func)
    if name.endswith(".__get__") and name not in ("data.__get__", "T.__get__", "mT.__get__"):
        return result
    twins: list[Tensor] = []
    for number, each in enumerate(result if isinstance(result, tuple | list) else [result]):
        if type(each) is not Tensor or id(each) in watched or each.layout != torch.strided:
            continue
        if each.requires_grad and torch.is_grad_enabled():
            continue
        weights = map(_weight_of, watched.values())
        if (weight := next((one for one in weights if _is_view_of(each, one)), None)) is not None:
            vars(each)["_weight"] = weight
        elif name in ("detach", "data.__get__"):
            vars(each).update(
                {key: value for key, value in vars(args[0]).items() if key in ("_twin", "_sources")}
            )
        # Of a weight's own shape, so that a pass without gradients does not take its activations along.
        elif (
            each.is_floating_point()
            and (name in _COPIES or _ARITHMETIC.fullmatch(name))
            and any((each.shape, each.device) == (one.shape, one.device) for one in watched.values())
        ):
            twins = twins or tree_leaves(_in_fp32(func, args, kwargs, watched, {}))
            vars(each).update(_twin=twins[number], _sources=_sources_of(list(watched.values())))
        else:
            continue
        each.__class__ = _Derived
    return result


def _edit(func: Function, args: Any, kwargs: dict[str, Any], watched: dict[int, Any]) -> Any:
    name, targets = name_of(func), targets_of(args, kwargs)
    if not any(id(each) in watched for each in targets):
        return func(*args, **kwargs)
    if name.startswith("_foreach") and len(targets) > 1:
        # One at a time, so that only one weight is ever held in fp32.
        for number in range(len(targets)):
            _edit(
                func,
                [each[number : number + 1] if _is_listed(each) else each for each in args],
                kwargs,
                watched,
            )
        return args[0]
    target, weight = targets[0], _weight_of(targets[0])
    is_weight = _is_view_of(target, weight)
    if name == "data.__set__" and not (
        is_weight
        and target is weight
        and "_twin" in vars(args[1])
        and (args[1].shape, args[1].dtype) == (weight.shape, weight.dtype)
    ):
        vars(target).pop("_twin", None)
        return func(*args, **kwargs)
    wide: dict[int, Tensor] = {}
    with torch.no_grad():
        before = _twin(weight, wide).clone() if is_weight else None
        if name == "data.__set__":
            wide[id(weight)] = _twin(args[1], wide)
        else:
            _in_fp32(func, args, kwargs, watched, wide)
    result = func(*args, **kwargs)
    sources = _sources_of([each for each in tree_leaves(args[name in _ASSIGNMENTS :]) if id(each) in watched])
    if before is None:
        vars(target)["_sources"] = sources
    else:
        with torch.no_grad(), _as_plain([weight]):
            owners[id(weight)].commit(weight, before, wide[id(weight)], id(weight) in sources)
    return result


@torch.no_grad()
def _in_fp32(
    func: Function, args: Any, kwargs: dict[str, Any], watched: dict[int, Any], wide: dict[int, Tensor]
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
    weight = _weight_of(tensor)
    if not _is_view_of(tensor, weight):
        return (
            vars(tensor)["_twin"] if "_twin" in vars(tensor) else plain(tensor).to(torch.float32, copy=True)
        )
    with _as_plain([weight]):
        if id(weight) not in wide:
            wide[id(weight)] = owners[id(weight)].widen(weight)
        offset = int(tensor.storage_offset() - weight.storage_offset())
    return wide[id(weight)].as_strided(tensor.shape, tensor.stride(), offset)


def _weight_of(tensor: Tensor) -> Tensor:
    weight: Tensor = vars(tensor).get("_weight", tensor)
    return weight


def _sources_of(tensors: list[Tensor]) -> set[int]:
    return {source for each in tensors for source in vars(each).get("_sources", [id(_weight_of(each))])}


def _is_view_of(tensor: Tensor, weight: Tensor) -> bool:
    """Of a watched weight, as it is now: that may have got new memory, or have lost its engine."""
    if id(weight) not in owners:
        return False
    with without_subclasses():
        is_half = tensor.dtype == weight.dtype and weight.dtype in HALF_TYPES
        if not is_half or tensor.untyped_storage() is not weight.untyped_storage():
            return False
        # At stages 1 and 2, all weights lie in one buffer.
        part, whole = bytes_of(tensor), bytes_of(weight)
        return whole.start <= part.start and part.stop <= whole.stop


def _is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.dim() == 1)
