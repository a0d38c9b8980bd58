"""Trainable rows of the embedding and the output head, without a copy of the whole matrix.

peft's layer writes the trained rows into a copy of the matrix on every call, and its backward pass makes a gradient of
that size. For an 8B model each is over a gigabyte. Here the frozen layer runs as it is, and the trained rows' results
are then written over its output. peft still builds, names, merges and saves the layer.
"""

from types import MethodType
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from peft.tuners.trainable_tokens import TrainableTokensLayer


def patch_trainable_tokens_forward(model: torch.nn.Module) -> None:
    """Replace the forward of each of peft's trainable-token layers in a model."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.forward = MethodType(_forward, layer)


def stored_weight(layer: torch.nn.Module) -> torch.Tensor:
    """Return the weight of an embedding or a head. On peft's wrapper, reading `.weight` would make a merged copy."""
    weight: torch.Tensor = getattr(layer, "original_module", layer).weight  # type: ignore[assignment]
    return weight


def _forward(layer: "TrainableTokensLayer", x: torch.Tensor) -> torch.Tensor:
    """Map token ids [...] to embeddings [..., hidden], or hidden states [..., hidden] to logits [..., vocab]."""
    if layer.disable_adapters or layer.merged:
        return layer.forward_adapters(x, layer.active_adapters)  # type: ignore[no-any-return]
    base = layer.base_layer
    output: torch.Tensor = base(x)
    rows = layer.trainable_tokens_delta["default"].to(base.weight.dtype)  # [trainable tokens, hidden]
    if isinstance(base, torch.nn.Embedding):
        scale = getattr(base, "embed_scale", 1)  # Gemma's embedding scales its output.
        for token, row in zip(layer.token_indices["default"], rows, strict=True):
            embedded = row * torch.as_tensor(scale).to(row.dtype)
            output = torch.where((x == token).unsqueeze(-1), embedded, output)
        return output
    for token, row in zip(layer.token_indices["default"], rows, strict=True):
        bias = None if base.bias is None else base.bias[token : token + 1]
        output[..., token : token + 1] = torch.nn.functional.linear(x, row[None], bias)
    return output
