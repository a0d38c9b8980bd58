"""The output head fused with cross-entropy, in chunks, so that the logits of all tokens never exist at once.

The reference is `label_logprobs` on the model's own logits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.sizes import logits_per_chunk
from finetune_engine.hardware.device import capabilities

ChunkFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps hidden states [chunk, hidden] and labels [chunk] to log-probabilities [chunk]."""


def label_logprobs(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Map logits [tokens, vocab] and labels [tokens] to fp32 log-probabilities [tokens], 0 at an ignored label."""
    return -torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=IGNORE_INDEX, reduction="none")


def scale_logits(config: PreTrainedConfig, logits: torch.Tensor) -> torch.Tensor:
    """Apply the scale or soft cap that some architectures put after their head. The probe checks that this is all."""
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits


def tokens_per_chunk(config: PreTrainedConfig, device: torch.device) -> int:
    return max(1, logits_per_chunk(capabilities(device).is_cpu) // int(config.vocab_size))


def chunked_logprobs(
    head: torch.nn.Module,
    config: PreTrainedConfig,
    hidden_states: torch.Tensor,
    labels: torch.Tensor,
    token_weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """Map hidden states [tokens, hidden] and labels [tokens] to the labels' log-probabilities [tokens].

    `token_weights` [tokens] promises that the loss will be a multiple of `(token_weights * logprobs).sum()`. A head
    that is trained needs that promise to compute its logits only once. A frozen head never computes them twice.
    """

    def chunk_logprobs(hidden_chunk: torch.Tensor, label_chunk: torch.Tensor) -> torch.Tensor:
        return label_logprobs(scale_logits(config, head(hidden_chunk)), label_chunk)

    chunk_size = tokens_per_chunk(config, hidden_states.device)
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    function: ChunkFunction = chunk_logprobs
    if len(labels) > chunk_size and hidden_states.requires_grad:
        if token_weights is not None or not parameters:
            arguments = (chunk_logprobs, chunk_size, labels, token_weights, hidden_states, *parameters)
            logprobs: torch.Tensor = FusedLinearCrossEntropy.apply(*arguments)  # type: ignore[no-untyped-call]
            return logprobs
        function = partial(checkpoint, chunk_logprobs, use_reentrant=False)
    return torch.cat(list(map(function, hidden_states.split(chunk_size), labels.split(chunk_size))))


class FusedLinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits exist. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        chunk_logprobs: ChunkFunction,
        chunk_size: int,
        labels: torch.Tensor,
        token_weights: torch.Tensor | None,
        hidden_states: torch.Tensor,
        *parameters: torch.Tensor,
    ) -> torch.Tensor:
        weights = token_weights if parameters else None
        logprobs = []
        grad_hidden = []
        grad_parameters: list[torch.Tensor] = []
        for start in range(0, len(labels), chunk_size):
            chunk = slice(start, start + chunk_size)
            hidden_chunk = hidden_states[chunk].detach().requires_grad_()
            with torch.enable_grad():
                output = chunk_logprobs(hidden_chunk, labels[chunk])
            grad_output = torch.ones_like(output) if weights is None else weights[chunk]
            grad_chunk, *grad_head = torch.autograd.grad(
                output, [hidden_chunk, *parameters], grad_output, materialize_grads=True
            )
            logprobs.append(output.detach())
            grad_hidden.append(grad_chunk)
            grad_parameters = list(map(torch.Tensor.add_, grad_parameters, grad_head)) if start else grad_head
            del grad_head  # It is as large as the head, and would otherwise live while the next one is made.
        ctx.weights = weights
        ctx.gradients = [torch.cat(grad_hidden), *grad_parameters]
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        if ctx.weights is None:  # There is only the hidden states' gradient, whose rows each belong to one token.
            factor = grad_output[:, None]
        else:  # `grad_output` is a multiple of the weights, and this is that multiple.
            factor = (grad_output * ctx.weights).sum() / ctx.weights.square().sum().clamp(min=1e-30)
        return None, None, None, None, *(gradient.mul_(factor) for gradient in gradients)
