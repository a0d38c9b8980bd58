"""LoRA's sum inside the matrix products, where peft makes separate passes to cast, scale and add."""

from typing import Any

import torch


def fuse_adapters(model: torch.nn.Module) -> None:
    """peft still builds, names and saves the layers. Only their forward is replaced."""
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        if isinstance(layer, LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit"):
            layer.forward = _forward.__get__(layer)


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    base, dropout, scaling = layer.base_layer, layer.lora_dropout["default"], layer.scaling["default"]
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    rows, down, up = x.flatten(0, -2).to(dtype), layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if type(base) is torch.nn.Linear and base.weight.dtype == dtype and isinstance(dropout, torch.nn.Identity):
        result = _Adapted.apply(rows, base.weight, base.bias, down.to(dtype), up.to(dtype), scaling)  # type: ignore[no-untyped-call]
    else:
        result = torch.addmm(base(rows), dropout(rows) @ down.T, up.T, alpha=scaling)
    return result.view(*x.shape[:-1], result.shape[-1])  # type: ignore[no-any-return]


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scaling: float,
    ) -> torch.Tensor:
        narrow = torch.mm(rows, down.T).mul_(scaling)
        context.save_for_backward(rows, weight, down, up, narrow)
        context.scaling = scaling
        return torch.nn.functional.linear(rows, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(context: Any, of_result: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight, down, up, narrow = context.saved_tensors
        of_narrow = torch.mm(of_result, up).mul_(context.scaling)
        of_rows = torch.mm(of_result, weight).addmm_(of_narrow, down) if context.needs_input_grad[0] else None
        return of_rows, None, None, torch.mm(of_narrow.T, rows), torch.mm(of_result.T, narrow), None
