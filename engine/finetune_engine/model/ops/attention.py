"""Attention within each example of a packed row, registered as one of transformers' attention implementations.

Each example's keys are gathered from the row, its shared prefix included, so the cost follows the example's own length.
The reference is the model's own attention on padded rows. `varlen_attention.py` has faster kernels for a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa

from finetune_engine.hardware.device import capabilities
from finetune_engine.model.ops.attention_layout import AttentionLayout

PACKED_ATTENTION = "within_examples"
"""The name under which transformers finds this implementation."""

_current_layout: ContextVar[AttentionLayout] = ContextVar("attention_layout")


@contextmanager
def use_layout(layout: AttentionLayout) -> Iterator[None]:
    """Make a layout known to the masks that the model builds during one forward pass."""
    token = _current_layout.set(layout)
    try:
        yield
    finally:
        _current_layout.reset(token)


class PackedMask:
    """What a layer receives in place of a mask tensor: the row's layout, and the model's rule for who sees whom."""

    def __init__(self, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: object) -> None:
        self.layout = _current_layout.get()
        self.mask_function = mask_function
        self.local_size = local_size
        """The length of the sliding window or of a chunk, if the rule has one."""

    def for_bucket(self, index: int, device: torch.device, is_required: bool) -> torch.Tensor | None:
        """Return a bucket's mask, [examples or 1, 1, queries, keys], or None if plain causal attention is right."""
        layout = self.layout.bucketed
        bucket = layout.buckets[index]
        window = self.local_size if self.local_size and bucket.key_length > self.local_size else None
        if bucket.query_positions is None and window is None and not is_required:
            return None
        if (index, window) not in layout.masks:
            key_positions = torch.arange(bucket.key_length, device=device)
            query_positions = key_positions[None] if bucket.query_positions is None else bucket.query_positions
            zero = key_positions[:1]  # The batch and head indices, on which no supported rule depends.
            layout.masks[index, window] = self.mask_function(
                zero, zero, query_positions[:, None, :, None], key_positions[None, None, None]
            )
        return layout.masks[index, window]


# The buckets differ from row to row, so a compiled layer would be compiled again.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: PackedMask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Attend within each example. `s_aux` is transformers' name for attention sinks.

    The query is [1, heads, tokens, head_dim], and the key and value are [1, kv_heads, tokens, head_dim]. The output is
    [1, tokens, heads, head_dim].
    """
    key = key.to(value.dtype)
    if cache := attention_mask.layout.cache:
        key, value = cache.store(key, value)
    layout = attention_mask.layout.bucketed
    query_shapes = [(bucket.examples, bucket.query_length) for bucket in layout.buckets]
    key_shapes = [(bucket.examples, bucket.key_length) for bucket in layout.buckets]
    queries = _gather(query.to(value.dtype), layout.query_indices, query_shapes)
    keys = _gather(key, layout.key_indices, key_shapes)
    values = _gather(value, layout.key_indices, key_shapes)
    needs_eager = softcap is not None or s_aux is not None
    outputs = []
    for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        mask = attention_mask.for_bucket(index, q.device, is_required=needs_eager)
        if needs_eager or not _has_grouped_query_kernel(q, mask):
            k, v = repeat_kv_heads(q, k, v)
        if needs_eager and mask is not None:
            output = eager_attention(q, k, v, mask, scaling or q.shape[-1] ** -0.5, softcap, s_aux)
        else:
            is_grouped = q.shape[1] > k.shape[1]
            output = scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scaling, enable_gqa=is_grouped
            )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    all_outputs = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return all_outputs.index_select(0, layout.output_indices)[None], None


def eager_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scaling: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Compute attention with what torch's kernels lack: Gemma 2's cap on the scores, and gpt-oss's sinks.

    The inputs and the output are [examples, heads, length, head_dim], and `sinks` is [heads].
    """
    scores = (query @ key.transpose(2, 3)).float() * scaling
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


def _sdpa_in_linear_memory(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: object,
    **kwargs: object,
) -> tuple[torch.Tensor, None]:
    """Run transformers' SDPA, but repeat the keys and values where grouped heads would get the quadratic kernel."""
    asks_for_grouped_heads = attention_mask is None and use_gqa_in_sdpa(None, key, value)
    if asks_for_grouped_heads and not _has_grouped_query_kernel(value, None):
        key, value = repeat_kv_heads(query, key, value)
    output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)
    return output, None


def _gather(states: torch.Tensor, indices: torch.Tensor, shapes: list[tuple[int, int]]) -> list[torch.Tensor]:
    """Gather [1, heads, tokens, head_dim] into one [examples, heads, length, head_dim] tensor for each bucket."""
    gathered = states.squeeze(0).transpose(0, 1).index_select(0, indices)
    parts = gathered.split([examples * length for examples, length in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def repeat_kv_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the key and the value with as many heads as the query has. Heads are the second dimension."""
    groups = query.shape[1] // key.shape[1]
    if groups == 1:
        return key, value
    return key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)


def _has_grouped_query_kernel(states: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Return whether SDPA takes grouped heads in linear memory. On a GPU, only its flash kernel does."""
    abilities = capabilities(states.device)
    if abilities.kind != "cuda":
        return True
    has_flash = abilities.has_flash_attention and torch.backends.cuda.flash_sdp_enabled()
    return has_flash and mask is None and states.dtype != torch.float32


transformers.AttentionInterface.register("sdpa", _sdpa_in_linear_memory)
transformers.AttentionInterface.register(PACKED_ATTENTION, packed_attention)
transformers.AttentionMaskInterface.register(PACKED_ATTENTION, PackedMask)
