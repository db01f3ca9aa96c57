"""Puts the simulation behind torch's names for CUDA, for the rest of the process's life."""

import os
import sys
import threading
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import handle_torch_function, has_torch_function

from tests.accelerator import attention, nccl, streams
from tests.accelerator.memory import allocator, block_of, is_on_device
from tests.accelerator.operations import CPU, Operations, generator, moving, tensors_in
from tests.accelerator.streams import DEVICE, Violation, current_stream


def install():
    """Before the process groups start."""
    for part in (_pose_as_cuda, _place_tensors, _move_tensors, _follow_storages, _use_the_cpus_autocast):
        part()
    nccl.install()
    attention.install()
    sys.modules["bitsandbytes"] = None  # peft imports it if it can, and it would load its CUDA kernels.
    run = threading.Thread._bootstrap_inner
    threading.Thread._bootstrap_inner = lambda thread: (Operations().__enter__(), run(thread))
    Operations().__enter__()


def _pose_as_cuda():
    def always(value):
        return lambda *_, **__: value

    def properties(device=None):
        return SimpleNamespace(name="Simulated GPU", total_memory=allocator.capacity, major=9, minor=0)

    names = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), always(True)),
        **dict.fromkeys(("_lazy_init", "set_device", "set_device_index"), always(None)),
        **dict.fromkeys(("current_device", "current_device_index"), always(DEVICE.index)),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), generator.manual_seed),
        "device": always(nullcontext()),
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "is_current_stream_capturing": always(False),
        "get_device_properties": properties,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "current_stream": current_stream,
        "default_stream": always(streams.default_stream),
        "synchronize": streams.synchronize,
        "empty_cache": allocator.empty_cache,
        "reset_peak_memory_stats": lambda device=None: allocator.reset_peaks(),
        "memory_allocated": lambda device=None: allocator.allocated,
        "max_memory_allocated": lambda device=None: allocator.peak,
        "memory_reserved": lambda device=None: allocator.reserved,
        "max_memory_reserved": lambda device=None: allocator.peak_reserved,
        "mem_get_info": lambda device=None: (allocator.capacity - allocator.reserved, allocator.capacity),
    }
    vars(torch.cuda).update(names)
    vars(torch.accelerator).update({name: names[name] for name in names.keys() & vars(torch.accelerator)})
    torch.accelerator.current_accelerator = always(torch.device("cuda"))


def _place_tensors():
    def device(tensor):
        return DEVICE if is_on_device(tensor) else torch._C.TensorBase.device.__get__(tensor)

    Tensor.device = property(device)
    Tensor.is_cuda = property(is_on_device)
    Tensor.is_cpu = property(lambda tensor: device(tensor) == CPU)
    Tensor.is_pinned = lambda tensor, device=None: block_of(tensor) is not None and not is_on_device(tensor)
    Tensor.record_stream = lambda tensor, stream: block_of(tensor).recorded.add(stream)

    make_wrapper, group = Tensor._make_wrapper_subclass, torch._C._group_tensors_by_device_and_dtype

    def wrapper(*args, device=None, **options):
        return make_wrapper(*args, device=CPU if device == DEVICE else device, **options)

    def by_device(lists, with_indices=False):
        groups = {}
        for place in {each.device for each in lists[0]}:
            numbers = [number for number, each in enumerate(lists[0]) if each.device == place]
            own = [[each[number] for number in numbers] if each else [] for each in lists]
            for (_, dtype), (tensors, indices) in group(own, with_indices).items():
                groups[place, dtype] = tensors, [numbers[each] for each in indices]
        return groups

    Tensor._make_wrapper_subclass = staticmethod(wrapper)
    torch._C._group_tensors_by_device_and_dtype = by_device


def _replacing(owner, name):
    """The new function gets the real one first. Subclasses and modes see it as they would the real one."""
    real = getattr(owner, name)

    def decorate(function):
        @wraps(real)
        def replacement(*args, **options):
            tensors = [each for each in args if isinstance(each, Tensor)]
            if has_torch_function(tensors) or torch._C._is_torch_function_mode_enabled():
                return handle_torch_function(replacement, tensors, *args, **options)
            return function(real, *args, **options)

        setattr(owner, name, replacement)

    return decorate


def _move_tensors():
    @_replacing(Tensor, "to")
    def _(real, tensor, *args, copy=False, **options):
        if args and isinstance(args[0], Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **options)
        options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format}
        if device is None or device.type == tensor.device.type:
            return real(tensor, **options, copy=copy)
        if device.type == "meta" or tensor.is_meta:
            return real(tensor, CPU if device.type == "cuda" else device, **options)
        moving.to_device, source = device.type == "cuda", tensor.device
        moved = real(tensor, **options, copy=True)
        if moved.grad_fn is not None:
            moved.grad_fn.register_hook(lambda gradients, _: (gradients[0].to(source),))
        return moved

    _replacing(Tensor, "cpu")(lambda _, tensor, **options: tensor.to(CPU, **options))
    _replacing(Tensor, "cuda")(lambda _, tensor, device=None, **options: tensor.to(DEVICE, **options))
    _replacing(Tensor, "type_as")(lambda _, tensor, other: tensor.to(other))
    _replacing(Tensor, "tolist")(lambda real, tensor: real(_read(tensor.detach().cpu())))

    @_replacing(Tensor, "numpy")
    def _(real, tensor, force=False):
        if tensor.is_cuda and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        return real(_read(tensor.cpu()), force=force)

    @_replacing(Tensor, "pin_memory")
    def _(real, tensor, device=None):
        if tensor.is_cuda or tensor.layout != torch.strided:
            raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
        # With the same strides, as in torch, which therefore fails for an expanded tensor.
        form = {"dtype": tensor.dtype, "device": CPU, "pin_memory": True}
        return (
            tensor
            if tensor.is_pinned()
            else torch.empty_strided(tensor.shape, tensor.stride(), **form).copy_(tensor)
        )

    @_replacing(Tensor, "new_tensor")
    def _(real, tensor, data, dtype=None, device=None, **options):
        return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **options)

    def from_data(real, data, dtype=None, device=None, requires_grad=False, pin_memory=False):
        if isinstance(data, Tensor):
            return real(data, dtype=dtype).to(device or data.device)
        if tensors_in([data]) and any(each.is_cuda for each in tensors_in([data])):
            current_stream().synchronize()
        made = real(data, dtype=dtype, device=CPU).to(device or CPU)
        return (made.pin_memory() if pin_memory else made).requires_grad_(requires_grad)

    # It goes where its values are.
    _replacing(torch, "sparse_coo_tensor")(lambda real, *args, device=None, **options: real(*args, **options))
    for name in ("tensor", "as_tensor"):
        _replacing(torch, name)(from_data)
    torch.utils._device._device_constructors.cache_clear()


def _read(tensor):
    """For what reaches the memory without an operation."""
    if tensor.is_pinned():
        tensor.clone()
    return tensor


def _follow_storages():
    resize, clone, cut = UntypedStorage.resize_, UntypedStorage.clone, UntypedStorage.__getitem__

    def resize_(storage, size):
        if (block := getattr(storage, "block", None)) is not None:
            if size and storage.nbytes():
                raise Violation("Only FSDP's way of resizing, from or to nothing, is simulated.")
            allocator.free(block)
            allocator.allocate(block, size)
        return resize(storage, size)

    def copy(storage):
        if not hasattr(storage, "block"):
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage).clone().untyped_storage()

    def part(storage, index):
        found = cut(storage, index)
        if hasattr(storage, "block") and isinstance(index, slice):
            found.block, found.offset = storage.block, getattr(storage, "offset", 0) + (index.start or 0)
        return found

    UntypedStorage.resize_, UntypedStorage.clone, UntypedStorage.__getitem__ = resize_, copy, part


def _use_the_cpus_autocast():
    def translated(real, position):
        def call(*args, **options):
            args = [_kind(each) if number == position else each for number, each in enumerate(args)]
            return real(*args, **{key: _kind(value) for key, value in options.items()})

        return call

    torch.autocast.__init__ = translated(torch.autocast.__init__, 1)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, translated(getattr(torch, name), 0))


def _kind(value):
    return "cpu" if isinstance(value, str) and value == "cuda" else value
