"""The library's entry points, with the arguments of DeepSpeed's."""

import logging
import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hydraspeed.comm.codec import WIRE_DTYPES
from hydraspeed.comm.process_groups import init_world
from hydraspeed.dropin.config import ConfigSource, DeepSpeedConfig, read_config
from hydraspeed.dropin.config.settings import Precision
from hydraspeed.dropin.distributed import DEFAULT_PORT, init_distributed
from hydraspeed.dropin.engine import DeepSpeedEngine
from hydraspeed.dropin.imports.finder import is_answering
from hydraspeed.dropin.loader import Loader, build_loader
from hydraspeed.dropin.optimizer import require_same_optimizer, require_whole_state
from hydraspeed.dropin.plug_ins.versions import calling_library, require_supported_caller
from hydraspeed.dropin.schedulers import build_scheduler
from hydraspeed.dropin.weight_files import leave_converter
from hydraspeed.dropin.zero.construction import release_to_engine
from hydraspeed.dropin.zero.leaves import blocks_outside_leaves
from hydraspeed.dropin.zero.release import release
from hydraspeed.engine.implicit.engine import ImplicitEngine
from hydraspeed.engine.optim.kernels import fuse
from hydraspeed.errors import ConfigError
from hydraspeed.heap import keep_freed_pages
from hydraspeed.optim import muon_as_in_deepspeed

_log = logging.getLogger("hydraspeed")
on_new_engine: list[Callable[[DeepSpeedEngine], None]] = []
_ADDED_BY_ACCELERATE = ("steps_per_print", "zero_allow_untested_optimizer")


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, Optimizer | None, Loader | None, Any]:
    """The engine, the optimizer, the data loader and the scheduler. Every rank calls this.

    An optimizer or scheduler that is passed, itself or as a function that builds it, wins over the config's.
    """
    require_supported_caller()
    caller = calling_library()
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    world = init_world()
    described = world.raise_on_all(
        lambda: _read_arguments(
            model, mpu, mesh_param, training_data, _one_source(args, config, config_params)
        )
    )
    assert model is not None
    if hasattr(args, "local_rank"):
        args.local_rank = world.local_rank

    settings, (mbs, gas) = described.engine, world.raise_on_all(lambda: described.mbs_and_gas(world.size))
    precision = _precision_of(model) if settings.precision == "fp32" else settings.precision
    settings = world.raise_on_all(
        lambda: replace(
            described.engine,
            precision=precision,
            half_weights=described.has_half_weights(by_default=is_answering()),
            # A script's own loop may keep a CUDA graph, which would not wait for a weight.
            overlap=caller == "accelerate" if described.overlap is None else described.overlap,
            delta_gather=described.delta_gather,
            shard_size=described.shard_size(world.size),
        )
    )
    loader = None
    if training_data is not None:
        loader = build_loader(training_data, world, mbs, collate_fn, described.drop_last)
    idle = list(described.without_effect)
    if optimizer is not None and described.optimizer is not None:
        idle.insert(0, "optimizer (the script's is used)")
    if lr_scheduler is not None and described.scheduler is not None:
        idle.insert(0, "scheduler (the script's is used)")
    parameters = model.parameters() if model_parameters is None else model_parameters
    built, scheduler = world.raise_on_all(
        lambda: _optimizer_and_scheduler(optimizer, model, parameters, lr_scheduler, described)
    )
    world.require_same(
        {
            "train_micro_batch_size_per_gpu": mbs,
            "gradient_accumulation_steps": gas,
            "the length of training_data": None if training_data is None else len(training_data),
            "the scheduler's class": type(scheduler).__name__,
        }
    )
    if built is not None:
        fuse(built)
    if described.deterministic:
        _be_deterministic()
    release(model, built)
    # Without an optimizer, half weights need no masters, and nothing needs room for gradients.
    with _frozen(model) if built is None and settings.half_weights else nullcontext():
        release_to_engine(model, half=WIRE_DTYPES[precision] if settings.half_weights else None)
        core = ImplicitEngine(model, built, world, settings, blocks_outside_leaves(model))
    engine = DeepSpeedEngine(core, described, scheduler, loader, collate_fn)
    if is_answering() and world.rank == 0:
        engine._save_listeners.append(leave_converter)
    if is_answering() and not world.accelerator.is_gpu and settings.stage < 3:
        keep_freed_pages()
    for listener in on_new_engine:
        listener(engine)
    # TRL's further engines get a copy of the config that has been spoken of.
    if world.rank == 0 and caller != "trl":
        if is_answering():
            facts = (
                f"ZeRO stage {settings.stage} on {world.size} rank{'s' * (world.size > 1)}, in {precision}"
            )
            print(f"hydraspeed: {facts}, with mbs {mbs} and gas {gas}.", file=sys.stderr)
        _name_ignored_keys(idle, described.foreign, caller)
    return engine, engine.optimizer, loader, engine.lr_scheduler


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    group = parser.add_argument_group("hydraspeed", "DeepSpeed's arguments")
    for name in ("deepspeed", "deepscale"):
        group.add_argument(f"--{name}", action="store_true", help="a flag for the script's own use")
        group.add_argument(f"--{name}_config", metavar="FILE", help="a DeepSpeed JSON config")
    return parser


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """By name, since stage 3 replaces the objects."""
    trained = {name for name, each in model.named_parameters() if each.requires_grad}
    model.requires_grad_(False)
    try:
        yield
    finally:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trained)


def _be_deterministic() -> None:
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def _read_arguments(
    model: Any, mpu: Any, mesh_param: Any, training_data: Any, source: ConfigSource
) -> DeepSpeedConfig:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model: must be a torch.nn.Module, not {type(model).__name__}. Pass it as model=..."
        )
    if mpu is not None or mesh_param is not None:
        raise ConfigError(f"{'mesh_param' if mpu is None else 'mpu'}: only data parallelism is supported.")
    described = read_config(source)
    if training_data is not None and described.size is None and described.mbs is None:
        raise ConfigError(
            "training_data needs train_micro_batch_size_per_gpu or train_batch_size as a number."
        )
    return described


def _one_source(args: Any, config: ConfigSource | None, config_params: ConfigSource | None) -> ConfigSource:
    given = {"config": config_params if config is None else config}
    given |= {f"args.{name}": getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")}
    sources = {name: source for name, source in given.items() if source is not None}
    if not sources:
        raise ConfigError("config: pass a dict or a path as config=..., or as --deepspeed_config in args.")
    first, *others = sources.values()
    if any(other != first for other in others):
        raise ConfigError(f"{' and '.join(sources)} each give a config. Keep one.")
    return first


def _precision_of(model: nn.Module) -> Precision:
    """The type of most of the weights, since a half-precision model often keeps its norms in fp32."""
    sizes = Counter({torch.float32: 0})
    for parameter in filterfalse(is_lazy, model.parameters()):
        sizes[parameter.dtype] += parameter.numel() * parameter.is_floating_point()
    names: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
    return names.get(sizes.most_common(1)[0][0], "fp32")


def _optimizer_and_scheduler(
    given_optimizer: Any,
    model: nn.Module,
    parameters: Iterable[Any],
    given_scheduler: Any,
    described: DeepSpeedConfig,
) -> tuple[Optimizer | None, Any]:
    optimizer = _optimizer(given_optimizer, model, parameters, described)
    require_whole_state(optimizer)
    scheduler = _scheduler(given_scheduler, optimizer, described)
    require_same_optimizer(scheduler, optimizer)
    return optimizer, scheduler


def _optimizer(
    given: Any, model: nn.Module, parameters: Iterable[Any], described: DeepSpeedConfig
) -> Optimizer | None:
    built: Optimizer | None = given(list(parameters)) if _is_factory(given) else given
    if built is None and (recipe := described.optimizer):
        groups = list(parameters)
        try:
            make = (
                partial(muon_as_in_deepspeed, model)
                if recipe.name == "Muon"
                else getattr(torch.optim, recipe.name)
            )
            built = make(groups, **recipe.arguments)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"optimizer: {recipe.name} cannot be built: {error}") from None
    return built


def _scheduler(given: Any, optimizer: Optimizer | None, described: DeepSpeedConfig) -> Any:
    if given is not None:
        return given(optimizer) if _is_factory(given) else given
    if described.scheduler is None:
        return None
    if optimizer is None:
        raise ConfigError("scheduler: needs an optimizer, in the config or as initialize(optimizer=...).")
    return build_scheduler(described.scheduler, optimizer)


def _is_factory(given: Any) -> bool:
    return isinstance(given, type) or (callable(given) and not hasattr(given, "step"))


def _name_ignored_keys(idle: list[str], foreign: Sequence[str], caller: str) -> None:
    if foreign:
        _log.warning(
            "hydraspeed: these keys of the config are not DeepSpeed's, and are left to the script: %s.",
            ", ".join(foreign),
        )
    if caller == "accelerate":
        idle = [key for key in idle if key not in _ADDED_BY_ACCELERATE]
    if idle:
        _log.warning("hydraspeed: these keys of the config have no effect here: %s.", _abridged(idle))


def _abridged(names: Sequence[str], shown: int = 5) -> str:
    listed = ", ".join(name.rpartition(".")[2] for name in names[:shown])
    return f"{listed} and {len(names) - shown} more" if len(names) > shown else listed
