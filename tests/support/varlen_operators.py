"""CPU implementations of torch's CUDA-only attention operators, so that the engine's own calls to them can run here.

They follow the operators' sources, and refuse what those refuse. The backward formulas are torch's own.
"""

import functools
import itertools
from collections import Counter

import torch

calls = Counter()
"""How often each forward operator has run."""


@functools.cache
def register():
    """Give the four operators a CPU implementation, for the rest of this process."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    library.impl("_efficient_attention_forward", _efficient_forward, "CPU")
    library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
    return library


def _weights(query, key, value, cu_q, cu_k, max_q, max_k, scale, bottom_right=True, keys_before=None):
    """Return the attention weights [heads, queries, keys], the scale, and the inputs as fp32 [heads, tokens, dim]."""
    assert query.dtype == key.dtype == value.dtype
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert all(tensor.stride(-1) == 1 for tensor in (query, key, value, cu_q, cu_k))
    assert query.shape[-1] % 8 == value.shape[-1] % 8 == 0
    assert (cu_q[-1], cu_k[-1], cu_q.diff().max(), cu_k.diff().max()) == (len(query), len(key), max_q, max_k)
    sees = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True):
        diagonal = (k1 - k0) - (q1 - q0) if bottom_right else 0
        block = sees[q0:q1, k0:k1].fill_(True).tril_(diagonal)
        if keys_before is not None and keys_before >= 0:
            block.triu_(diagonal - keys_before)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = (
        x.float().repeat_interleave(query.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (query, key, value)
    )
    return (q @ k.mT * scale).masked_fill(~sees, -torch.inf).softmax(-1), scale, q, k, v


@torch.autocast("cpu", enabled=False)
def _forward(query, *arguments, **options):
    weights, *_, v = _weights(query, *arguments, **options)
    return (weights @ v).transpose(0, 1).to(query.dtype).contiguous()


@torch.autocast("cpu", enabled=False)
def _backward(grad_output, query, key, value, *arguments, **options):
    weights, scale, q, k, v = _weights(query, key, value, *arguments, **options)
    grad = grad_output.float().transpose(0, 1)
    grad_weights = grad @ v.mT
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * scale
    gradients = grad_scores @ k, grad_scores.mT @ q, weights.mT @ grad
    return tuple(
        gradient.transpose(0, 1).unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype)
        for gradient, x in zip(gradients, (query, key, value), strict=True)
    )


def _flash_forward(
    query, key, value, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, *,
    scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    """Unlike the real one, it also takes fp32, so that its results can be compared closely."""
    assert (dropout_p, is_causal, query.dim(), query.shape[-1]) == (0, True, 3, value.shape[-1])
    assert query.shape[-1] <= 256
    calls["flash"] += 1
    output = _forward(query, key, value, cu_q, cu_k, max_q, max_k, scale, keys_before=window_size_left)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(
    grad, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout_p, is_causal, rng_state, unused, *,
    scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    return _backward(grad, query, key, value, cu_q, cu_k, max_q, max_k, scale, keys_before=window_size_left)


def _efficient_forward(
    query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout_p, custom_mask_type, compute_log_sumexp=False, *,
    scale=None,
):  # fmt: skip
    assert (bias, dropout_p, len(query), query.dim(), query.shape[2]) == (None, 0, 1, 4, key.shape[2])
    assert custom_mask_type in (1, 2)
    calls["efficient"] += 1
    output = _forward(query[0], key[0], value[0], cu_q, cu_k, max_q, max_k, scale, custom_mask_type == 2)
    logsumexp = torch.zeros(len(cu_q) - 1, query.shape[2], max_q if compute_log_sumexp else 0)
    return output[None], logsumexp, torch.zeros(()), torch.zeros(()), max_q, max_k


def _efficient_backward(
    grad, query, key, value, bias, output, cu_q, cu_k, max_q, max_k, logsumexp, dropout_p, seed, offset,
    custom_mask_type, bias_requires_grad, *, scale=None,
):  # fmt: skip
    assert logsumexp.numel() > 0
    gradients = _backward(grad[0], query[0], key[0], value[0], cu_q, cu_k, max_q, max_k, scale, custom_mask_type == 2)
    return *(gradient[None] for gradient in gradients), None
