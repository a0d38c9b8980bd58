"""The output head and the loss, on trained tokens only and in chunks, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.sizes import logits_at_once
from finetune_engine.hardware.device import capabilities


def finish_logits(config: Any, logits: torch.Tensor) -> torch.Tensor:
    """What an architecture does to its head's output. `check` compares this with what the model really does."""
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORE_INDEX, reduction="sum")


def chunked_loss(head: torch.nn.Module, config: Any, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    def loss_of(rows: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return summed_cross_entropy(finish_logits(config, head(rows)), wanted)

    size = max(1, logits_at_once(capabilities(hidden.device).is_cpu) // config.vocab_size)
    if len(hidden) <= size or not hidden.requires_grad:
        return torch.stack(list(map(loss_of, hidden.split(size), targets.split(size)))).sum()
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    loss: torch.Tensor = _GradientsAtOnce.apply(loss_of, size, targets, hidden, *trained)  # type: ignore[no-untyped-call]
    return loss


class _GradientsAtOnce(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits exist, so nothing is kept for backward or computed twice."""

    @staticmethod
    def forward(
        context: Any,
        loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        size: int,
        targets: torch.Tensor,
        hidden: torch.Tensor,
        *parameters: torch.Tensor,
    ) -> torch.Tensor:
        losses, of_rows, of_parameters = [], [], list[torch.Tensor]()
        for chunk, wanted in zip(hidden.split(size), targets.split(size), strict=True):
            with torch.enable_grad():
                loss = loss_of(rows := chunk.detach().requires_grad_(), wanted)
            of_chunk, *of_head = torch.autograd.grad(loss, [rows, *parameters], materialize_grads=True)
            losses.append(loss.detach())
            of_rows.append(of_chunk)
            of_parameters = list(map(torch.Tensor.add_, of_parameters, of_head)) or of_head
            del of_head  # As large as the head, and it would outlive the making of the next.
        context.gradients = [torch.cat(of_rows), *of_parameters]
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, None, *(gradient.mul_(factor) for gradient in gradients)
