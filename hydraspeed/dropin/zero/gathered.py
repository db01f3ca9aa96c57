"""`zero.GatheredParameters`: inside, one rank may read or edit whole parameters by itself."""

import json
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hydraspeed.comm.process_groups import init_world
from hydraspeed.dropin.zero import construction
from hydraspeed.dropin.zero.marks import ZeroParamStatus, engines, is_zero_param, owner_of
from hydraspeed.engine.implicit.sharded_weights import GuardedShard, OriginalParameter
from hydraspeed.engine.implicit.whole_access import WholeAccess
from hydraspeed.engine.parallel.fsdp.unit import ShardedParameter
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.private.torch import default_store

# How long the rank that has edited whole weights waits for the others.
PATIENCE_S = 120.0
# For each editor and set of weights: the step of its last use, and how many uses that step has had.
_uses: dict[tuple[int, int], tuple[int, int]] = {}


class GatheredParameters:
    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        """`fwd_module` has no effect, since a pass may use any parameter anywhere."""
        listed = [] if not enabled or params is None else [params] if isinstance(params, Tensor) else params
        tensors = (each for each in listed if isinstance(each, nn.Parameter | GuardedShard))
        # Callers pass sets, whose order differs between the ranks.
        self._parameters: list[Tensor] = sorted(dict.fromkeys(tensors), key=_place)
        self._editor = modifier_rank
        self._stacks: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(_shown_as_available(self._parameters))
            if self._parameters and dist.is_initialized():
                self._gather(stack)
            self._stacks.append(stack.pop_all())

    def __exit__(self, *error: Any) -> None:
        self._stacks.pop().__exit__(*error)

    def _gather(self, stack: ExitStack) -> None:
        if self._editor not in (None, *range(dist.get_world_size())):
            raise ConfigError(
                f"modifier_rank: {self._editor!r} is not one of the {dist.get_world_size()} ranks."
            )
        sharded: dict[WholeAccess, list[ShardedParameter]] = defaultdict(list)
        whole: list[Tensor] = []
        for each in self._parameters:
            if isinstance(each, GuardedShard | OriginalParameter):
                sharded[each._origin.access].append(each._origin.parameter)
            else:
                whole.append(each)
        for access, parameters in sharded.items():
            stack.enter_context(_held(access, parameters, self._editor))
        if unfinished := list(filter(construction.is_sharded, whole)):
            stack.enter_context(_made_whole(unfinished))
        if dist.get_world_size() > 1 and (whole := [each for each in whole if not each.is_meta]):
            stack.enter_context(_edits_shared(whole, self._editor))


def _place(parameter: Tensor) -> tuple[int, str]:
    owner = owner_of(parameter)
    return (-1, f"{engines[owner[0]]}/{owner[1].name}") if owner else (getattr(parameter, "ds_id", -2), "")


@contextmanager
def _shown_as_available(parameters: list[Tensor]) -> Iterator[None]:
    before = {each: vars(each)["ds_status"] for each in parameters if is_zero_param(each)}
    for each in before:
        vars(each)["ds_status"] = ZeroParamStatus.AVAILABLE
    try:
        yield
    finally:
        for each, status in before.items():
            vars(each)["ds_status"] = status


@contextmanager
def _held(access: WholeAccess, parameters: list[ShardedParameter], editor: int | None) -> Iterator[None]:
    """At stage 3."""
    with access.holding(parameters, editor or 0) as edited:
        yield
    if edited and editor is None:
        warnings.warn(
            f"{edited[0].entry.name} was edited inside GatheredParameters without a modifier_rank. Rank 0's edit is "
            "kept, as it would be at any other stage. DeepSpeed's stage 3 would have dropped it.",
            stacklevel=2,
        )


@contextmanager
def _made_whole(parameters: list[Tensor]) -> Iterator[None]:
    """Between `zero.Init` and `initialize`."""
    shapes = [each.shape for each in parameters]
    init_world().require_same({"the list of shapes in GatheredParameters": shapes})
    for parameter in parameters:
        construction.make_whole(parameter)
    yield
    construction.shard(list(parameters))


@contextmanager
def _edits_shared(parameters: list[Tensor], editor: int | None) -> Iterator[None]:
    """For whole parameters. DeepSpeed does nothing with those, so a script may come here on the editor alone.

    Therefore the editor waits for nobody unless it has edited, which only a comparison can show.
    """
    # These views also keep `zero.Init` from sharding the parameters meanwhile.
    views = [each.detach() for each in parameters]
    if editor is None:
        yield
        return
    is_editor = dist.get_rank() == editor
    watches = {owner[0].edits for owner in map(owner_of, parameters) if owner}
    with ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch.by_one_rank())
        before = [each.to("cpu", copy=True) for each in views if is_editor]
        yield
    place = _next_place(parameters, editor)
    store = dist.PrefixStore(place, default_store())
    if is_editor:
        pairs = enumerate(zip(parameters, before, strict=True))
        edited = [number for number, (now, then) in pairs if not torch.equal(now.detach().cpu(), then)]
        store.set("edited", json.dumps(edited))
    else:
        edited = json.loads(store.get("edited"))
        if store.add("readers", 1) == dist.get_world_size() - 1:
            store.delete_key("edited")
            store.delete_key("readers")
    if edited:
        world = init_world()
        if not world.all_arrive_within(PATIENCE_S, place):
            raise TrainingError(
                f"Rank {editor} has edited weights inside GatheredParameters, and the others did not come for them "
                f"within {PATIENCE_S:g} s. Enter it on all ranks, and put the test of the rank inside."
            )
        tensors = [parameters[number] for number in edited]
        world.require_same({"the edited shapes": [(each.shape, each.dtype) for each in tensors]})
        world.broadcast(tensors, editor)


def _next_place(parameters: list[Tensor], editor: int) -> str:
    """Counted afresh in each step, so that a visit by the editor alone does not put the ranks out of step."""
    owners = list(filter(None, map(owner_of, parameters)))
    step = owners[0][0].steps if owners else -1
    key = (
        editor,
        zlib.crc32(
            repr([len(parameters), *((engines[engine], entry.name) for engine, entry in owners)]).encode()
        ),
    )
    last_step, count = _uses.get(key, (step, 0))
    _uses[key] = step, (count := count + 1 if step == last_step else 1)
    return f"edit/{key}/{step}/{count}"


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """There is nothing to register: at stage 3 a parameter is gathered wherever a pass uses it."""
