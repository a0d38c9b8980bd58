"""Where a model's weights go when it is loaded, and in which form."""

from dataclasses import dataclass
from typing import Self

import torch

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.spec import Precision, Quant, Spec
from finetune_engine.hardware.device import capabilities

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

_USABLE_SHARE = 0.85
"""For inference, the weights may take this share of a GPU's free memory. The rest is for the KV cache."""
_BITS_PER_STORED_BYTE = 7.5
"""A quantised weight takes a little more than its bits, for the scales."""


@dataclass(frozen=True)
class Placement:
    device: torch.device | None
    """With None, the weights stay as they are stored, mapped from their files. All ranks then share their pages."""
    dtype: torch.dtype = torch.float32
    """The dtype in which the base model's weights are held."""
    compute_dtype: torch.dtype = torch.float32
    quantization: Quant | None = None
    is_spread: bool = False
    """Whether the layers are spread over all GPUs, which only inference may do."""

    @classmethod
    def for_training(cls, spec: Spec, device: torch.device | None) -> Self:
        # DeepSpeed keeps fp32 master weights of its own.
        needs_fp32_weights = spec.method == "full" and not spec.has_bf16_weights and spec.strategy != "zero2"
        compute_dtype = DTYPES[spec.precision]
        quantization = spec.quant if spec.method == "qlora" else None
        return cls(device, torch.float32 if needs_fp32_weights else compute_dtype, compute_dtype, quantization)

    @classmethod
    def as_trained(cls, spec: Spec, device: torch.device) -> Self:
        """Return the placement for inference in the run's precision, or in fp32 on a CPU, where 16 bits are slow."""
        dtype = torch.float32 if capabilities(device).is_cpu else DTYPES[spec.precision]
        return cls(device, dtype, dtype, spec.quant if spec.method == "qlora" else None)

    def fitted_to(self, free_bytes: list[int], model: ModelFacts, may_quantise: bool) -> "Placement":
        """Return this placement if the GPUs can hold it, and otherwise one in 4 bits. It is spread only if need be."""
        usable = [free * _USABLE_SHARE for free in free_bytes]
        quantization = self.quantization
        if self._weight_bytes(model, quantization) > sum(usable) and may_quantise:
            quantization = (quantization or Quant()).model_copy(update={"bits": 4})
        is_spread = len(usable) > 1 and self._weight_bytes(model, quantization) > max(usable)
        return Placement(self.device, self.dtype, self.compute_dtype, quantization, is_spread)

    def _weight_bytes(self, model: ModelFacts, quantization: Quant | None) -> float:
        if quantization is None:
            return model.parameters * self.dtype.itemsize
        quantised = sum(g.inputs * g.outputs * g.count for g in model.linears if g.can_be_quantised)
        quantised_bytes = quantised * quantization.bits / _BITS_PER_STORED_BYTE
        return quantised_bytes + (model.parameters - quantised) * self.dtype.itemsize


MEMORY_MAPPED = Placement(device=None)
"""Unquantised weights, which cost nothing until they are read."""
