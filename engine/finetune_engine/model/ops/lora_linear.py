"""A LoRA layer that adds its update inside the matrix products, where peft casts, scales and adds in separate passes.

The reference is peft's own forward. peft still builds, names, merges and saves the layers.
"""

from types import MethodType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer


def set_fused_lora(model: torch.nn.Module, is_enabled: bool) -> None:
    """Give each of a model's LoRA layers the fused forward, or peft's own again."""
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        if isinstance(layer, LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit"):
            if is_enabled:
                layer.forward = MethodType(_forward, layer)
            elif getattr(layer.forward, "__func__", None) is _forward:
                del layer.forward


def _forward(layer: "LoraLayer", x: torch.Tensor) -> torch.Tensor:
    """Map [..., in_features] to [..., out_features]."""
    output: torch.Tensor
    if layer.disable_adapters or layer.merged:
        output = type(layer).forward(layer, x)
        return output
    base = layer.base_layer
    dropout = layer.lora_dropout["default"]
    scaling = layer.scaling["default"]
    lora_a = layer.lora_A["default"].weight
    lora_b = layer.lora_B["default"].weight
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    inputs = x.flatten(0, -2).to(dtype)
    if type(base) is torch.nn.Linear and base.weight.dtype == dtype and isinstance(dropout, torch.nn.Identity):
        arguments = (inputs, base.weight, base.bias, lora_a.to(dtype), lora_b.to(dtype), scaling)
        output = FusedLoraLinear.apply(*arguments)  # type: ignore[no-untyped-call]
    else:
        output = torch.addmm(base(inputs), dropout(inputs) @ lora_a.T, lora_b.T, alpha=scaling)
    return output.view(*x.shape[:-1], output.shape[-1])


class FusedLoraLinear(torch.autograd.Function):
    """Computes `x @ weight.T + bias + scaling * x @ lora_a.T @ lora_b.T`, with a frozen weight and bias.

    x is [tokens, in], weight is [out, in], lora_a is [rank, in], and lora_b is [out, rank].
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        lora_a: torch.Tensor,
        lora_b: torch.Tensor,
        scaling: float,
    ) -> torch.Tensor:
        xa = torch.mm(x, lora_a.T).mul_(scaling)  # [tokens, rank]
        ctx.save_for_backward(x, weight, lora_a, lora_b, xa)
        ctx.scaling = scaling
        return torch.nn.functional.linear(x, weight, bias).addmm_(xa, lora_b.T)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, lora_a, lora_b, xa = ctx.saved_tensors
        grad_xa = torch.mm(grad_output, lora_b).mul_(ctx.scaling)
        grad_input = torch.mm(grad_output, weight).addmm_(grad_xa, lora_a) if ctx.needs_input_grad[0] else None
        return grad_input, None, None, torch.mm(grad_xa.T, x), torch.mm(grad_output.T, xa), None
