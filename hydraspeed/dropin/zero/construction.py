"""`zero.Init`: builds a model of which no rank holds more than a layer whole.

Constructors run as ever, on real values. Once they have moved on from a large parameter, each rank keeps a slice of
rank 0's values. The next operation on it makes it whole again, so the result is that of building it plainly. This is
also how `initialize` gets the values back, one block at a time.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from hydraspeed.comm.process_groups import init_world
from hydraspeed.config.batch import ceil_div
from hydraspeed.dropin.config import ConfigSource, read_config
from hydraspeed.dropin.distributed import init_distributed
from hydraspeed.dropin.zero.marks import mark
from hydraspeed.engine.implicit.operations import describes, name_of
from hydraspeed.engine.model.half_weights import HALF_TYPES
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.private.torch import is_held_by_torch, tree_leaves, view_count, without_subclasses

# Smaller ones save too little memory to be worth a collective for each use.
FEWEST_VALUES = 1 << 16
# How long a rank that uses a sharded parameter waits for the others. They may be reading a file.
PATIENCE_S = 120.0
_ADDRESSES = ("data_ptr", "untyped_storage", "storage")
_SAME_MODEL = "Every rank must build the same model."


@dataclass
class _Built:
    # The same on all ranks.
    number: int
    gathers: int = 0
    # None while the parameter is whole.
    own_slice: Tensor | None = None
    # What `detach()` has handed out meanwhile.
    aliases: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    is_handed_over: bool = False


_built = WeakIdKeyDictionary()
_numbers = itertools.count()


class Init(ContextDecorator):
    _open: ClassVar[list["Init"]] = []

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        **parallel: Any,
    ) -> None:
        """Slices stay where the constructor has put the parameter. From `initialize` on, the config places them."""
        self._enabled, self._dtype = enabled, dtype
        self._made: list[weakref.ref[Tensor]] = []
        self._whole: list[weakref.ref[Tensor]] = []
        if not enabled:
            return
        for name in (name for name, value in parallel.items() if value):
            raise ConfigError(
                f"zero.Init: {name} is not supported. All ranks are data-parallel, and nothing is quantised."
            )
        if remote_device == "nvme":
            raise ConfigError("zero.Init: NVMe offload is not supported. Use the device cpu.")
        # What it refuses should show before a large model is built.
        for source in (each for each in (config_dict_or_path, config) if each is not None):
            read_config(source)
        init_distributed()
        if dist.get_world_size(data_parallel_group) != dist.get_world_size():
            raise ConfigError("zero.Init: data_parallel_group must have all ranks.")
        if module is not None:
            for parameter in module.parameters():
                self._adopt(parameter)
            self._finish()

    def __enter__(self) -> Self:
        if self._enabled:
            self._hook = register_module_parameter_registration_hook(self._on_registration)
            Init._open.append(self)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._enabled:
            self._hook.remove()
            Init._open.pop()
            if kind is None:
                self._finish()

    def _on_registration(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        # A tied weight is registered twice. The module's others are about to be filled.
        if Init._open[-1] is self and parameter is not None and self._adopt(parameter):
            self._shard_all_but([parameter, *module.parameters(recurse=False)])

    def _adopt(self, parameter: Tensor) -> bool:
        is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if parameter in _built or not is_plain or parameter.is_meta:
            return False
        _number(parameter)
        self._made.append(weakref.ref(parameter))
        if parameter.numel() >= FEWEST_VALUES:
            self._whole.append(weakref.ref(parameter))
        return True

    def _shard_all_but(self, needed: Iterable[Tensor]) -> None:
        kept = set(needed)
        # By their places, since the garbage collector may have taken one on some ranks only.
        places = [place for place, each in enumerate(self._whole) if each() not in kept]
        shard([self._whole[place]() for place in places])
        self._whole = [each for place, each in enumerate(self._whole) if place not in places]

    def _finish(self) -> None:
        made = [each() for each in self._made]
        self._made, self._whole = [], []
        shard(made)
        world = init_world()
        gone = world.max([each is None for each in made])
        kept = [each for each, is_gone in zip(made, gone, strict=True) if each is not None and not is_gone]
        world.require_same({"the list of shapes from zero.Init": [each.shape for each in kept]}, _SAME_MODEL)
        world.broadcast([each for each in kept if not is_sharded(each)])
        for parameter in kept:
            if self._dtype is not None and parameter.is_floating_point():
                _convert(parameter, self._dtype)
            _show_own_values(parameter)


def _number(parameter: Tensor) -> None:
    _built[parameter] = _Built(next(_numbers))
    mark(parameter)


def is_sharded(parameter: Tensor) -> bool:
    return type(parameter) is _Sharded


def shard(parameters: list[Tensor | None]) -> None:
    """Those that are whole and large, and whose memory nobody else relies on. Every rank calls this."""
    world = init_world()
    if world.size == 1 or not parameters:
        return
    world.require_same({"the number of parameters from zero.Init": len(parameters)}, _SAME_MODEL)
    for whole in (each for each in parameters if each is not None and not is_sharded(each)):
        vars(whole).pop("ds_tensor", None)
    stays = world.max([each is None or not _can_be_sharded(each) for each in parameters])
    for parameter in dict.fromkeys(each for each, stay in zip(parameters, stays, strict=True) if not stay):
        assert parameter is not None
        world.require_same({"a parameter from zero.Init": (parameter.shape, parameter.dtype)}, _SAME_MODEL)
        world.broadcast([parameter])
        values = parameter.detach().view(-1)
        length = ceil_div(len(values), world.size)
        own = values[world.rank * length : (world.rank + 1) * length]
        _built[parameter].own_slice = torch.cat([own, own.new_zeros(length - len(own))])
        _empty(parameter, parameter.dtype)
    for parameter in (each for each in parameters if each is not None):
        _show_own_values(parameter)


def _show_own_values(parameter: Tensor) -> None:
    """Scripts add these up, to see what a rank holds."""
    vars(parameter)["ds_tensor"] = (
        _built[parameter].own_slice if is_sharded(parameter) else parameter.detach()
    )


def _can_be_sharded(parameter: Tensor) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.numel() >= FEWEST_VALUES
        and parameter.is_floating_point()
        and parameter.is_contiguous()
        and not parameter.is_inference()
        and parameter.grad is None
        # No graph, no view, and not NumPy's memory.
        and not is_held_by_torch(parameter)
        and view_count(parameter) == 1
        and parameter.untyped_storage().resizable()
    )


def _empty(parameter: Tensor, dtype: torch.dtype) -> None:
    """NaN, in case anything reads it without going through PyTorch's functions."""
    parameter.__class__ = nn.Parameter
    parameter.data = parameter.new_full((), torch.nan, dtype=dtype).expand(parameter.shape)
    parameter.__class__ = _Sharded


# Whatever mode the first use happens to be in.
@torch.inference_mode(False)
def make_whole(parameter: Tensor) -> None:
    """Every rank calls this."""
    world, built = init_world(), _built[parameter]
    own, built.own_slice = built.own_slice, None
    built.gathers += 1
    rows = own.new_empty(world.size, len(own))
    group = world.gradient_group if own.is_cuda else world.control_group
    dist.all_gather(list(rows.view(torch.uint8)), own.view(torch.uint8), group=group)
    parameter.__class__ = nn.Parameter
    # A copy, since a backend holds on to its tensors for a while, and would pass for a user's view.
    parameter.data = rows.view(-1)[: parameter.numel()].view(parameter.shape).clone()
    if not built.is_handed_over:
        _show_own_values(parameter)
    if Init._open:
        Init._open[-1]._whole.append(weakref.ref(parameter))


def shard_parameter(parameter: Tensor) -> None:
    """As if it had been built under `Init`. Every rank calls this."""
    _number(parameter)
    shard([parameter])


def release_to_engine(model: nn.Module, half: torch.dtype | None) -> None:
    """For `initialize`, which would take `ds_tensor` for a user's view, and convert all weights at once."""
    for parameter in (each for each in model.parameters() if each in _built):
        vars(parameter).pop("ds_tensor", None)
        _built[parameter].is_handed_over = True
        if is_sharded(parameter) and parameter.dtype in (torch.float32, *HALF_TYPES):
            _convert(parameter, half if half and not parameter.requires_grad else torch.float32)


def _convert(parameter: Tensor, dtype: torch.dtype) -> None:
    if is_sharded(parameter):
        _built[parameter].own_slice = _built[parameter].own_slice.to(dtype)
        _empty(parameter, dtype)
    else:
        parameter.data = parameter.data.to(dtype)


class _GatheredOnUse:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, first = name_of(func), _parameter_of(args[0]) if args else None
        if first is not None and is_sharded(first):
            if name == "is_contiguous":
                return True
            # Libraries call `state_dict()` just for its names. Not `.data`: `other.data = ...` would bypass an alias.
            if name == "detach":
                return _alias_of(first)
            # Whoever asks for the address may read from it. The engine only looks for shared memory.
            if describes(func) and (name not in _ADDRESSES or _built[first].is_handed_over):
                with without_subclasses():
                    return func(*args, **kwargs or {})
        _gather_for_use([each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)])
        return func(*args, **kwargs or {})

    def __repr__(self) -> str:
        return f"Tensor of shape {tuple(cast(Tensor, self).shape)}, sharded by zero.Init"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _gather_for_use([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _gather_for_use([self])
        return self.__reduce_ex__(protocol)


class _Sharded(_GatheredOnUse, nn.Parameter):  # type: ignore[misc]
    pass


class _Alias(_GatheredOnUse, Tensor):  # type: ignore[misc]
    """Its first use makes it a view of the whole parameter."""

    parameter: Tensor


def _parameter_of(tensor: Any) -> Any:
    return tensor.parameter if isinstance(tensor, _Alias) else tensor


def _alias_of(parameter: Tensor) -> Tensor:
    with without_subclasses():
        alias = parameter.detach().as_subclass(_Alias)
    alias.parameter, _built[parameter].aliases[alias] = parameter, None
    return alias


def _gather_for_use(tensors: list[Any]) -> None:
    """Makes room by sharding others, but none of these."""
    if not any(isinstance(each, _GatheredOnUse) for each in tensors):
        raise TrainingError(
            "A parameter from zero.Init is used from inside a container. Use zero.GatheredParameters."
        )
    parameters = list(map(_parameter_of, tensors))
    is_collective = any(map(is_sharded, parameters))
    for parameter in (each for each in parameters if each in _built):
        built = _built[parameter]
        if is_sharded(parameter):
            if not init_world().all_arrive_within(PATIENCE_S, f"init/{built.number}/{built.gathers}"):
                raise TrainingError(
                    f"zero.Init has sharded a parameter of shape {tuple(parameter.shape)}, so using it gathers it "
                    f"from all ranks, but the others did not come within {PATIENCE_S:g} s. Use it on all ranks, or "
                    "inside zero.GatheredParameters."
                )
            make_whole(parameter)
        for alias in list(built.aliases):
            alias.__class__ = Tensor
            alias.data = vars(alias).pop("parameter").data
        built.aliases.clear()
    if is_collective and Init._open:
        Init._open[-1]._shard_all_but(parameters)
