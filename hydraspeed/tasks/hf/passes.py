"""The loss of a micro-batch, by the quickest way that gives what the model's plain pass does."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hydraspeed.errors import TrainingError
from hydraspeed.private.transformers import attention_of, set_attention
from hydraspeed.tasks.hf import head
from hydraspeed.tasks.hf.chat import token_ids
from hydraspeed.tasks.hf.long_rope import long_tokens, scaled_apart
from hydraspeed.tasks.hf.ragged import NoKernelError
from hydraspeed.tasks.hf.router import Routing, require_known_loss, top_k_of
from hydraspeed.tasks.hf.varlen_attention import NAME, Row, attending
from hydraspeed.tasks.lm import PADDING
from hydraspeed.tasks.modes import evaluating
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.pooling import current_pool

# Of two tensors, with a tolerance.
Comparison = Callable[[Tensor, Tensor, float], bool]


class Batch(NamedTuple):
    # All samples end to end. What is no target is marked in the targets, never by a token.
    inputs: Tensor
    targets: Tensor
    positions: Tensor
    # Plain numbers, so that no pass has to ask the device for them.
    lengths: list[int]
    target_counts: list[int]
    # For each sample: how many first tokens are the same in all of its group, and lead to no target. 0 for the first.
    shared: list[int]


def collate(groups: Sequence[Sequence[Tensor]]) -> Batch:
    """What the samples of a group begin with, such as their prompt, will be computed once."""
    arrays = [each.numpy() for group in groups for each in group]
    inputs = token_ids(np.concatenate([each[:-1] for each in arrays]))
    targets, lengths = (
        np.concatenate([each[1:] for each in arrays]),
        np.array([len(each) - 1 for each in arrays]),
    )
    targets[targets < 0], starts = PADDING, lengths.cumsum() - lengths
    positions, sizes = np.arange(len(inputs)) - starts.repeat(lengths), np.array(list(map(len, groups)))
    leaders = sizes.cumsum() - sizes
    differs = (targets != PADDING) | (positions == (lengths - 1).repeat(lengths))
    differs |= inputs != inputs[starts[leaders].repeat(sizes).repeat(lengths) + positions]
    shared = np.minimum.reduceat(np.where(differs, positions, len(inputs)), starts[leaders]).repeat(sizes)
    shared[leaders] = 0
    counts = np.add.reduceat(targets != PADDING, starts, dtype=np.int64)
    tensors = [torch.from_numpy(each) for each in (inputs, targets, positions)]
    return Batch(tensors[0], tensors[1], tensors[2], lengths.tolist(), counts.tolist(), shared.tolist())


class LogProbs(NamedTuple):
    """Of a batch's answers."""

    # Of each token, one answer after another.
    tokens: Tensor
    # The tokens in each answer, as plain numbers.
    counts: list[int]
    # To be returned with the task's own: a mixture of experts' balancing loss, or nothing.
    losses: dict[str, Tensor]

    @property
    def sums(self) -> Tensor:
        """Of each answer."""
        return pad_sequence(list(self.tokens.split(self.counts)), batch_first=True).sum(1)

    @property
    def lengths(self) -> Tensor:
        return torch.tensor(self.counts, device="cpu").to(self.tokens.device, non_blocking=True)


class Shortcuts(NamedTuple):
    joins: bool
    # Whether the logits are just a linear layer's output, which need then be computed only for targets.
    slim_head: bool


class Passes:
    def __init__(self) -> None:
        # Found in the first pass, since at stage 3 the weights are at hand only inside one.
        self._shortcuts: Shortcuts | None = None
        self.balances_experts = self.is_compiled = False
        # Under `plan`, the kind of device that the fake tensors stand for.
        self.planned_device: str | None = None

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        outputs, targets, router = self._at_targets(model, batch)
        if not self._shortcuts_of(model).slim_head:
            return {"lm": functional.cross_entropy(outputs.float(), targets, reduction="sum")} | router
        return {"lm": head.cross_entropy_sum(outputs, *self._head_of(model, targets))} | router

    def log_probs(self, model: Any, batch: Batch, temperature: float) -> LogProbs:
        outputs, targets, router = self._at_targets(model, batch)
        if self._shortcuts_of(model).slim_head:
            tokens = head.log_probs(outputs, *self._head_of(model, targets), temperature)
        else:
            tokens = -functional.cross_entropy(outputs.float() / temperature, targets, reduction="none")
        return LogProbs(tokens, batch.target_counts, router)

    def _head_of(self, model: Any, targets: Tensor) -> tuple[nn.Linear, Tensor, str, bool]:
        kind = self.planned_device or targets.device.type
        return model.get_output_embeddings(), targets, kind, self.is_compiled

    def _at_targets(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The outputs that lead to a target, those targets, and the routers' loss if there is one."""
        pool = current_pool() if self.balances_experts and model.training else None
        outputs, targets, routing = self._forward(model, batch, with_routing=pool is not None)
        where = (targets == PADDING).byte().argsort(stable=True)[: sum(batch.target_counts)]
        router = {"router": routing.loss_sum(pool)} if routing and pool else {}
        return outputs.index_select(0, where), targets[where], router

    def tally(self, model: Any, batch: Batch) -> Tensor:
        routing = self._forward(model, batch, with_routing=True)[2]
        assert routing is not None
        return routing.tally()

    def joins(self, model: Any) -> bool:
        return self._shortcuts_of(model).joins

    def uncompiled(self) -> AbstractContextManager[object]:
        """For a few passes of another kind, which would each be compiled anew."""
        return torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext()

    def _shortcuts_of(self, model: Any) -> Shortcuts:
        if self._shortcuts is None:
            # Fake tensors have no values, so a shortcut that the architecture allows is taken to be right.
            are_close = _have_one_shape if self.planned_device else _are_close
            with self.uncompiled():
                self._shortcuts = _find_shortcuts(model, model.device, self.balances_experts, are_close)
            if not self._shortcuts.joins:
                notices().note("Samples are padded, since this architecture may not keep joined ones apart.")
            if not self._shortcuts.slim_head:
                notices().note(
                    "Logits are computed for all tokens, since the head is more than a linear layer."
                )
        return self._shortcuts

    def _forward(self, model: Any, batch: Batch, with_routing: bool) -> tuple[Tensor, Tensor, Routing | None]:
        """A row of outputs for each of the targets."""
        joins, slim_head = self._shortcuts_of(model)
        part = model.base_model if slim_head else model
        is_long = long_tokens(model, batch.lengths, batch.inputs.device)
        more = {"output_router_logits": True} if with_routing else {}
        if joins:
            # With dropout, each sample is to have a draw of its own.
            shares = is_long is None and not (model.training and _has_dropout(model.config))
            row = Row(batch.lengths, [each * shares for each in batch.shared])
            with scaled_apart(model, None if is_long is None else is_long[None]):
                output = _joined(model, part, row, batch.inputs, batch.positions, **more)
            targets = row.join(batch.targets).flatten()
            weights = row.copies() if with_routing else None
        else:
            # No token sees the padding after it. Given a mask, some models would take that to be on the left.
            with scaled_apart(model, None if is_long is None else _padded(is_long, batch, 0)):
                output = _run(part, _padded(batch.inputs, batch, 0), **more)
            weights = _padded(torch.ones_like(batch.inputs), batch, 0) if with_routing else None
            targets = _padded(batch.targets, batch, PADDING).flatten()
        routing = None
        if weights is not None:
            weights = weights.flatten().to(targets.device, torch.float32, non_blocking=True)
            routing = Routing(output.router_logits, weights, top_k_of(model))
        return _values(output).flatten(0, 1), targets, routing


def _run(part: Any, tokens: Tensor, **more: object) -> Any:
    return part(input_ids=tokens, use_cache=False, **more)


def _values(output: Any) -> Tensor:
    """A model's logits, which a router's loss may come before, or a base model's hidden states."""
    values: Tensor = output.logits if hasattr(output, "logits") else output[0]
    return values


def _padded(flat: Tensor, batch: Batch, padding: int) -> Tensor:
    return pad_sequence(list(flat.split(batch.lengths)), batch_first=True, padding_value=padding)


def _joined(model: Any, part: Any, row: Row, inputs: Tensor, positions: Tensor, **more: object) -> Any:
    inputs = row.join(inputs)
    # Without a mask, transformers would read the positions from the device, to see if samples are joined.
    more |= {"attention_mask": torch.ones_like(inputs), "position_ids": row.join(positions)}
    with attending(model, row):
        return _run(part, inputs, **more)


def _is_dropout(name: str) -> bool:
    return "drop" in name or "jitter" in name


def _has_dropout(config: Any) -> bool:
    return any(value for name, value in vars(config).items() if _is_dropout(name))


def remove_dropout(model: Any) -> None:
    """Also where a layer keeps its rate as a plain number, as attention does."""
    for part in (*model.modules(), model.config, model.config.get_text_config()):
        for name, value in list(vars(part).items()):
            is_rate = _is_dropout(name) or (name == "p" and "Dropout" in type(part).__name__)
            if is_rate and isinstance(value, float):
                setattr(part, name, 0.0)


def _find_shortcuts(
    model: Any, device: torch.device, balances_experts: bool, are_close: Comparison
) -> Shortcuts:
    # cuDNN's attention makes a plan for each new shape, in up to half a second, and nearly every pass has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (3, 4), generator=torch.Generator().manual_seed(0)).to(device)
    with evaluating(model):
        if balances_experts:
            require_known_loss(model, tokens)
        return Shortcuts(
            slim_head=_head_is_plain(model, tokens[:1], are_close),
            joins=_keeps_samples_apart(model, tokens, are_close),
        )


def _head_is_plain(model: Any, tokens: Tensor, are_close: Comparison) -> bool:
    """By what goes in and out, with large logits put in the head's place: a cap leaves small ones as they are."""
    layer, base, seen = model.get_output_embeddings(), model.base_model, dict[str, Tensor]()
    if type(layer) is not nn.Linear or base is model:
        return False

    def replace_logits(module: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        ramp = torch.linspace(-4096, 4096, logits.shape[-1], device=logits.device)
        seen["input"], seen["logits"] = inputs[0], ramp.to(logits.dtype).expand_as(logits)
        return seen["logits"].clone()

    with layer.register_forward_hook(replace_logits):
        logits = _values(_run(model, tokens))
    return (
        bool(seen)
        and torch.equal(logits.float(), seen["logits"].float())
        and are_close(seen["input"], _values(_run(base, tokens)), 1e-6)
    )


def _keeps_samples_apart(model: Any, tokens: Tensor, are_close: Comparison) -> bool:
    """Tokens must meet only in attention, and only in the function that transformers lets us replace."""
    config = model.config.get_text_config()
    mixes_otherwise = any(isinstance(each, nn.Conv1d | nn.RNNBase) for each in model.modules()) or not {
        *(getattr(config, "layer_types", None) or ())
    } <= {"full_attention", "sliding_attention"}
    if (
        mixes_otherwise
        # Llama 4 scales a query by its place in the row, and not by its position.
        or getattr(config, "attn_temperature_tuning", False)
        or not model.is_backend_compatible()
        or attention_of(model) not in ("sdpa", NAME)
        or "position_ids" not in inspect.signature(model.forward).parameters
    ):
        return False
    tokens[:, 0], before = tokens[0, 0], attention_of(model)
    alone = _values(_run(model, tokens[2:]))[:, 1:]
    positions = torch.tensor([0, 1, 2, 0, 1, 2, 3], device=tokens.device)
    try:
        # The last sample's outputs: after one neighbour, after another, and with their first token shared.
        outputs = (
            _joined(
                model,
                model,
                Row([3, 4], [0, shared]),
                torch.cat([tokens[other, :3], tokens[2]]),
                positions,
            )
            for other, shared in ((0, 0), (1, 0), (1, 1))
        )
        first, second, sharing = (_values(each)[:, -3:] for each in outputs)
    except (TrainingError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The model takes its mask for a tensor, say.
        if isinstance(error, NoKernelError):
            notices().note(str(error))
        first = second = sharing = alone.new_empty(0)
    rounding = 8 * torch.finfo(alone.dtype).eps
    # Another neighbour must change nothing at all, short of the order in which experts add up.
    if are_close(first, second, 1e-5) and all(
        are_close(each, alone, max(1e-4, rounding)) for each in (first, sharing)
    ):
        return True
    set_attention(model, before)
    return False


def _have_one_shape(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return first.shape == second.shape


def _are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return first.shape == second.shape and bool(
        (first.float() - second.float()).norm() <= tolerance * second.float().norm()
    )
