"""CUDA's two kernels for ragged attention, in plain arithmetic. Their rules are those in torch's headers."""

import math
from itertools import pairwise

import torch

_library = []
# A kernel runs below the simulation, which must not take this for a move to the host.
_listed = torch._C.TensorBase.tolist


def install():
    _library.append(library := torch.library.Library("aten", "IMPL"))
    for kernel in (_flash_attention_forward, _flash_attention_backward):
        library.impl(kernel.__name__, kernel, "CPU")
    for kernel in (_efficient_attention_forward, _efficient_attention_backward):
        library.impl(kernel.__name__, kernel, "CPU")


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check(query, key, value, starts, longest):
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(
        all(each.stride(-1) == 1 for each in (query, key, value)), "the last dimension must be contiguous"
    )
    _require(
        starts.dtype == torch.int32 and starts[-1] == len(query), "cu_seqlens must be int32, up to the end"
    )
    _require(starts.diff().max() <= longest and query.shape[-1] % 8 == 0, "max_seqlen, or the head's size")


def _samples(query, key, starts, scale, window, dropout, seed):
    """Each one's tokens, scores, and the factors of its dropout. `window` counts the token itself."""
    draws = torch.Generator().manual_seed(seed)
    for start, stop in pairwise(_listed(starts)):
        own = slice(start, stop)
        scores = torch.einsum("qhd,khd->hqk", query[own], key[own]) * scale
        distance = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        scores = scores.masked_fill((distance < 0) | (distance >= window), -math.inf)
        yield own, scores, (torch.rand(scores.shape, generator=draws) >= dropout) / (1 - dropout)


def _wide(query, *others):
    return [each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (query, *others)]


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, *rest):
    dtype, (query, key, value) = query.dtype, _wide(query, key, value)
    output, log_sums = torch.empty_like(query), query.new_empty(query.shape[1], len(query))
    for own, scores, kept in _samples(query, key, *rest):
        output[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1) * kept, value[own])
        log_sums[:, own] = scores.logsumexp(-1)
    return output.to(dtype), log_sums


@torch.autocast("cpu", enabled=False)
def _backward(gradient, inputs, output, log_sums, starts, scale, *rest):
    """From the saved output and log-sums, as the real ones do."""
    query, key, value, gradient, output = _wide(*inputs, gradient, output)
    results = [torch.empty_like(query) for _ in inputs]
    for own, scores, kept in _samples(query, key, starts, scale, *rest):
        weights = (scores - log_sums[:, own, None]).exp()
        by_weights = torch.einsum("qhd,khd->hqk", gradient[own], value[own]) * kept
        by_scores = weights * (by_weights - (gradient[own] * output[own]).sum(-1).T[..., None]) * scale
        results[0][own] = torch.einsum("hqk,khd->qhd", by_scores, key[own])
        results[1][own] = torch.einsum("hqk,qhd->khd", by_scores, query[own])
        results[2][own] = torch.einsum("hqk,qhd->khd", weights * kept, gradient[own])
    return tuple(
        each.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for each, like in zip(results, inputs, strict=True)
    )


def _flash_window(window_size_left=None, **_):
    return math.inf if window_size_left in (None, -1) else window_size_left + 1


def _flash_attention_forward(
    query, key, value, starts, _, longest, __, dropout, causal, debug, *, scale, **more
):
    _require(query.element_size() == 2, "FlashAttention only support fp16 and bf16 data type")
    _require(causal and query.shape[-1] == value.shape[-1] <= 256, "FlashAttention's head sizes")
    _check(query, key, value, starts, longest)
    state = torch.randint(1 << 31, (2,)) if dropout else torch.zeros(2, dtype=torch.long)
    results = _forward(query, key, value, starts, scale, _flash_window(**more), dropout, int(state[0]))
    return *results, state.view(torch.uint64), query.new_empty(0), query.new_empty(0)


def _flash_attention_backward(gradient, query, key, value, output, log_sums, starts, *rest, scale, **more):
    _, longest, _, dropout, _, state, _ = rest
    _check(query, key, value, starts, longest)
    _require(log_sums.is_contiguous() and log_sums.shape == (query.shape[1], len(query)), "softmax_lse")
    window, seed = _flash_window(**more), int(state.view(torch.long)[0]) if dropout else 0
    return _backward(gradient, (query, key, value), output, log_sums, starts, scale, window, dropout, seed)


def _efficient_attention_forward(query, key, value, bias, starts, _, longest, *rest, scale, window_size=None):
    _require(len(query) == 1 and query.shape[2] == key.shape[2] and bias is None, "one row, and equal heads")
    _require(rest[1:] == (0.0, 1, True), "only causal attention without dropout is simulated")
    _check(query[0], key[0], value[0], starts, longest)
    output, log_sums = _forward(query[0], key[0], value[0], starts, scale, window_size or math.inf, 0, 0)
    padded = log_sums.new_full((len(starts) - 1, len(log_sums), math.ceil(longest / 32) * 32), math.inf)
    for own, part in zip(padded, log_sums.split(_listed(starts.diff()), 1), strict=True):
        own[:, : part.shape[1]] = part
    return output[None], padded, torch.tensor(0), torch.tensor(0), longest, longest


def _efficient_attention_backward(
    gradient, query, key, value, _, output, starts, *rest, scale, window_size=None
):
    _, longest, _, padded, *_ = rest
    _check(*(inputs := (query[0], key[0], value[0])), starts, longest)
    _require(padded.shape[2] % 8 == 0 and padded.stride(2) == 1, "LSE is not correctly aligned")
    log_sums = torch.cat([own[:, :length] for own, length in zip(padded, starts.diff(), strict=True)], 1)
    window = window_size or math.inf
    results = _backward(gradient[0], inputs, output[0], log_sums, starts, scale, window, 0, 0)
    return *(each[None] for each in results), None
