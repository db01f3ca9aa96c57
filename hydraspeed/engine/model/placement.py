"""Brings a model's weights into the form that training needs: full precision, real, and alike on all ranks."""

import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hydraspeed.accelerator import Accelerator, accelerator_of
from hydraspeed.comm.world import World
from hydraspeed.engine.aliases import overlapping
from hydraspeed.engine.model.half_weights import HALF_TYPES, narrow
from hydraspeed.engine.optim.sparse import refuse_renormalising, sparse_parameters
from hydraspeed.engine.parameters import Entry, ParameterTable
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.tensor_files import READ_VALUES


def promote(tensors: Iterable[Tensor]) -> None:
    """Master weights are fp32. In place, so that an optimizer that holds them still does."""
    for tensor in tensors:
        if tensor.dtype in HALF_TYPES:
            tensor.grad = None
            tensor.data = tensor.data.float()
        if tensor.is_leaf and tensor.is_floating_point() and tensor.grad_dtype != tensor.dtype:
            tensor.grad_dtype = tensor.dtype


def prepare(table: ParameterTable, world: World, half: torch.dtype | None) -> tuple[torch.dtype, Accelerator]:
    """Check the model, and widen half weights. Returns the trainable parameters' type, and where they will be.

    With `half`, buffers keep their type and frozen weights get that one.
    """
    entries = list(table)
    if not entries:
        raise ConfigError("The model has no parameters.")
    if any(entry.is_dtensor for entry in entries):
        raise ConfigError("The model is sharded already, by an earlier engine or by FSDP. Build a new one.")
    tensors = [*(entry.parameter for entry in entries), *table.model.buffers()]
    real = (entry.parameter.device for entry in entries if not entry.parameter.is_meta)
    # Ranks that share a GPU cannot have NCCL, so theirs is a CPU's world.
    device = world.device if world.accelerator.is_gpu else next(real, world.device)
    world.raise_on_all(lambda: _refuse_what_cannot_be_placed(entries, tensors, device))
    if half is None:
        promote(tensors)
    else:
        _round_frozen_weights(table, half)
    require_same_tensors(
        world, [*((entry.name, entry.parameter) for entry in entries), *table.model.named_buffers()]
    )
    if world.size > 1:
        refuse_renormalising(table.model)
    trainable = [entry for entry in entries if entry.parameter.requires_grad]
    dtype = trainable[0].parameter.dtype if trainable else torch.float32
    require_type(trainable, dtype)
    if half is not None and dtype != torch.float32:
        raise ConfigError(
            f"half_weights keeps fp32 masters, and cannot train {trainable[0].name}, which is {dtype}."
        )
    return dtype, world.accelerator if device == world.device else accelerator_of(device)


def full_precision_only(table: ParameterTable) -> set[Tensor]:
    """What stays in fp32 with half weights. Rounding a sparse table would touch all its rows in every step."""
    outside = {entry.parameter for entry in table.outside()}
    shared = overlapping([*(entry.parameter for entry in table), *table.model.buffers()])
    return outside | shared | sparse_parameters(table.model, table.optimizer)


def _round_frozen_weights(table: ParameterTable, half: torch.dtype) -> None:
    """Trained ones are widened, until they have been given their masters."""
    full = full_precision_only(table)
    for parameter in (entry.parameter for entry in table):
        if parameter.requires_grad or parameter in full:
            promote([parameter])
        elif parameter.dtype in (torch.float32, *HALF_TYPES):
            narrow(parameter, parameter.detach().to(half))


def _refuse_what_cannot_be_placed(entries: list[Entry], tensors: list[Tensor], device: torch.device) -> None:
    tied = overlapping(each for each in tensors if not is_lazy(each))
    for entry in entries:
        parameter = entry.parameter
        if is_lazy(parameter):
            raise ConfigError(f"The parameter {entry.name} is lazy. Run the model once before initialize().")
        if (
            parameter in tied
            and parameter.requires_grad
            and (parameter.device != device or parameter.dtype in HALF_TYPES)
        ):
            raise ConfigError(
                f"The parameter {entry.name} shares its memory with another tensor, which would end when it becomes "
                f"fp32 on {device}. Move and convert the model before you tie them, or tie the parameters themselves."
            )


def require_type(trainable: Iterable[Entry], dtype: torch.dtype) -> None:
    for entry in trainable:
        if entry.parameter.grad_dtype != dtype or not dtype.is_floating_point:
            raise ConfigError(
                f"The parameter {entry.name} is {entry.parameter.dtype}. Trainable parameters must be real "
                "numbers, and either all or none of them float64."
            )


def require_same_tensors(world: World, named: Iterable[tuple[str, Tensor]]) -> None:
    """Ranks with different models would abort inside a collective, or average one parameter with another."""
    facts = {
        f"the model's tensor number {number}": f"{name} ({list(tensor.shape)}, {tensor.dtype}"
        + ("" if tensor.requires_grad else ", frozen")
        + (", on the meta device)" if tensor.is_meta else ")")
        for number, (name, tensor) in enumerate(named)
    }
    world.require_same(facts, "Every rank must build the same model.")


def own_tensors(module: nn.Module) -> list[Tensor]:
    return list(chain(module.parameters(recurse=False), module.buffers(recurse=False)))


def bottom_up(root: nn.Module, skip: Iterable[nn.Module] = ()) -> Iterator[nn.Module]:
    """Each module once and after its children, which is also FSDP's order."""
    seen = set(skip)

    def visit(module: nn.Module) -> Iterator[nn.Module]:
        if module not in seen:
            seen.add(module)
            for child in module.children():
                yield from visit(child)
            yield module

    return visit(root)


class Placer:
    """Puts modules on the device with rank 0's values, filling those that were built on the meta device.

    Each is filled under a seed of its own, so the values are the same in whatever order modules come.
    """

    def __init__(self, model: nn.Module, world: World, accelerator: Accelerator) -> None:
        self._model = model
        self._world = world
        self._accelerator, self._device = accelerator, accelerator.device
        self._names = {module: name for name, module in model.named_modules()}
        has_meta = any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))
        self._seed = world.broadcast_object(int(torch.randint(2**31, (), device="cpu"))) if has_meta else 0

    def place_outside(self, tensors: Sequence[Tensor]) -> None:
        """For tensors that the optimizer holds, and that no placed module does."""
        for tensor in tensors:
            tensor.data = tensor.data.to(self._device)
        self._world.broadcast(tensors)

    def place(self, modules: Iterable[nn.Module]) -> None:
        tensors: dict[Tensor, None] = {}
        for module in modules:
            self._read_stored(module)
            if any(tensor.is_meta for tensor in own_tensors(module)):
                self._fill(module)
            module._apply(lambda tensor: tensor.to(self._device), recurse=False)
            tensors |= dict.fromkeys(own_tensors(module))
        self._world.broadcast(list(tensors))

    @torch.no_grad()
    def _read_stored(self, module: nn.Module) -> None:
        """A parameter on the meta device may bring a function that reads its values. The broadcast follows."""
        for tensor in own_tensors(module):
            if tensor.is_meta and (read := vars(tensor).get(READ_VALUES)) is not None:
                self._make_real(tensor)
                if self._world.rank == 0:
                    tensor.copy_(read())

    def _make_real(self, tensor: Tensor) -> None:
        real = torch.empty_like(tensor, device=self._device)
        real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
        real.__dict__.update(tensor.__dict__)
        if tensor.grad_dtype != tensor.dtype:
            real.grad_dtype = tensor.grad_dtype
        torch.utils.swap_tensors(tensor, real)
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(tensor, hooks):  # Autograd has to be told of them again.
                setattr(tensor, hooks, getattr(tensor, hooks))

    @torch.no_grad()
    def _fill(self, module: nn.Module) -> None:
        name = self._names[module]
        # A tied weight has been filled by its first owner, and must stay so.
        kept = {tensor: tensor.clone() for tensor in own_tensors(module) if not tensor.is_meta}
        for tensor in (tensor for tensor in own_tensors(module) if tensor.is_meta):
            self._make_real(tensor)
        first = self._initialise(module, kept, integer_fill=0)
        # An integer has no NaN to show that it was left alone. It shows by following what it was filled with.
        integers = {key: each.clone() for key, each in first.items() if not each.is_floating_point()}
        second = self._initialise(module, kept, integer_fill=1) if integers else first
        for tensor, values in kept.items():
            tensor.copy_(values)
        for key, tensor in second.items():
            if tensor.isnan().any() or (key in integers and not torch.equal(tensor, integers[key])):
                raise ConfigError(
                    f"{f'{name}.{key}'.lstrip('.')} was built on the meta device, and nothing fills all of it. Give "
                    f"{type(module).__name__} a reset_parameters() method, or the model an _init_weights(module)."
                )

    def _initialise(self, module: nn.Module, kept: Container[Tensor], integer_fill: int) -> dict[str, Tensor]:
        """Returns the module's tensors that this was to fill."""

        def unfilled() -> dict[str, Tensor]:
            named = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            return {key: tensor for key, tensor in named if tensor not in kept}

        for tensor in unfilled().values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else integer_fill)
        with self._accelerator.fork_rng():
            seed = zlib.crc32((self._names[module] or "the model").encode(), self._seed)
            torch.default_generator.manual_seed(seed)
            self._accelerator.seed(seed)
            # torch's attention layer has it under the private name.
            reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
            if reset is not None:
                reset()
            if hasattr(self._model, "_init_weights"):
                self._model._init_weights(module)  # type: ignore[operator]
        return unfilled()
