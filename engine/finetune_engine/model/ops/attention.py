"""Attention within each example of a pack, through torch's own kernels, registered with transformers.

Each example's keys are gathered from the pack, a shared prefix's among them, so cost follows its own length.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa

from finetune_engine.hardware.device import capabilities
from finetune_engine.model.batch import Pack

NAME = "within_examples"

_pack: ContextVar[Pack] = ContextVar("pack")


class _Rule:
    """What a layer gets in place of a mask: the pack, and the model's own word on which positions see which."""

    def __init__(self, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: object) -> None:
        self.pack, self._allows, self._window = _pack.get(), mask_function, local_size

    def mask(self, number: int, device: torch.device, always: bool) -> torch.Tensor | None:
        """For a bucket; None where plain causal attention is right."""
        bucket = self.pack.buckets[number]
        window = self._window if self._window and bucket.keys > self._window else None
        if bucket.query_positions is None and window is None and not always:
            return None
        if (number, window) not in self.pack.masks:
            keys = torch.arange(bucket.keys, device=device)
            queries = keys[None] if bucket.query_positions is None else bucket.query_positions
            zero = keys[:1]
            self.pack.masks[number, window] = self._allows(
                zero, zero, queries[:, None, :, None], keys[None, None, None]
            )
        return self.pack.masks[number, window]


@contextmanager
def attending_within(pack: Pack) -> Iterator[None]:
    token = _pack.set(pack)
    try:
        yield
    finally:
        _pack.reset(token)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _Rule,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, width], and returns [1, tokens, heads, width]."""
    pack, results = attention_mask.pack, []
    queries = _gather(query.to(value.dtype), pack.query_places, [(b.rows, b.queries) for b in pack.buckets])
    keys, values = (
        _gather(t.to(value.dtype), pack.key_places, [(b.rows, b.keys) for b in pack.buckets]) for t in (key, value)
    )
    is_unusual = softcap is not None or s_aux is not None
    for number, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        mask = attention_mask.mask(number, q.device, always=is_unusual)
        if is_unusual or not _takes_grouped_heads(q, mask):
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) if q.shape[1] > t.shape[1] else t for t in (k, v))
        if mask is not None and is_unusual:
            result = _by_hand(q, k, v, mask, scaling or q.shape[-1] ** -0.5, softcap, s_aux)
        else:
            grouped = q.shape[1] > k.shape[1]
            result = scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scaling, enable_gqa=grouped
            )
        results.append(result.transpose(1, 2).flatten(0, 1))
    together = results[0] if len(results) == 1 else torch.cat(results)
    return together.index_select(0, pack.result_places)[None], None


def _gather(states: torch.Tensor, places: torch.Tensor, shapes: list[tuple[int, int]]) -> list[torch.Tensor]:
    parts = states.squeeze(0).transpose(0, 1).index_select(0, places).split([rows * length for rows, length in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _takes_grouped_heads(query: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """On a GPU only the flash kernel does. Asking elsewhere, as on a T4, gets the one whose memory is quadratic."""
    abilities = capabilities(query.device)
    if abilities.kind != "cuda":
        return True
    has_flash = abilities.has_flash_attention and torch.backends.cuda.flash_sdp_enabled()
    return has_flash and mask is None and query.dtype != torch.float32


def _sdpa_in_linear_memory(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Run transformers' SDPA, but repeat the keys and values where grouped heads would get the quadratic kernel."""
    groups = query.shape[1] // key.shape[1]
    asks_for_grouped_heads = groups > 1 and attention_mask is None and use_gqa_in_sdpa(None, key, value)
    if asks_for_grouped_heads and not _takes_grouped_heads(value, None):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)  # type: ignore[no-any-return]


def _by_hand(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    scaling: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """With what torch's kernels lack: Gemma 2's cap on the scores, and gpt-oss's sinks."""
    scores = (q @ k.transpose(2, 3)).float() * scaling
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v


transformers.AttentionInterface.register("sdpa", _sdpa_in_linear_memory)
transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _Rule)
