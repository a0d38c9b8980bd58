"""The update of adamw.h as PyTorch operations, with the same stochastic rounding, for when no kernel can be built."""

from collections.abc import Sequence

import torch

from finetune_kernels.table import DtypeLayout, ParameterState

_SLICE_SIZE = 2**22
"""The elements that are handled at a time, which bounds the size of the temporary tensors."""


class PortableTensorGroup:
    """A `TensorGroup` that runs on any device."""

    def __init__(self, layout: DtypeLayout, parameters: Sequence[ParameterState]) -> None:
        self._parameters = parameters

    def sum_squares(self) -> torch.Tensor:
        sums = []
        for parameter in self._parameters:
            sums += [part.float().square().sum() for part in parameter.gradient.view(-1).split(_SLICE_SIZE)]
        return torch.stack(sums).sum()

    def update(self, grad_scale: torch.Tensor) -> None:
        for parameter in self._parameters:
            for start in range(0, parameter.weight.numel(), _SLICE_SIZE):
                _update_slice(parameter, start, grad_scale)


def _update_slice(parameter: ParameterState, start: int, grad_scale: torch.Tensor) -> None:
    """Update the slice at `start` in place. `g`, `m` and `v` are as in the Adam paper, and `w` is the weight."""
    tensors = (parameter.weight, parameter.gradient, parameter.exp_avg, parameter.exp_avg_sq)
    weight, gradient, exp_avg, exp_avg_sq = (tensor.view(-1)[start : start + _SLICE_SIZE] for tensor in tensors)
    settings = parameter.hyperparameters
    step = parameter.steps_done + 1
    step_size = settings.learning_rate / -torch.expm1(step * settings.log_beta1)
    rsqrt_bias_correction2 = 1 / torch.sqrt(-torch.expm1(step * settings.log_beta2))
    decay = settings.learning_rate * settings.weight_decay

    g = gradient.float() * grad_scale
    m = exp_avg.float()
    m = m + settings.one_minus_beta1 * (g - m)
    v = exp_avg_sq.float()
    v = v + settings.one_minus_beta2 * (g * g - v)
    w = weight.float()
    w = w - (decay * w + step_size * m / (v.sqrt() * rsqrt_bias_correction2 + settings.epsilon))

    if torch.bfloat16 in (weight.dtype, exp_avg.dtype):
        key = _hash32(_hash32(step.int()) ^ _as_int32(parameter.noise_seed))
        indices = torch.arange(len(w), dtype=torch.int32, device=w.device) + _as_int32(parameter.noise_offset + start)
        if weight.dtype == torch.bfloat16:
            w = _round_stochastically(w, _hash32(key + indices))
        if exp_avg.dtype == torch.bfloat16:
            noise = _hash32(_hash32(key) + indices)
            m = _round_stochastically(m, noise)
            v = _round_stochastically(v, noise >> 16)
    for target, value in ((weight, w), (exp_avg, m), (exp_avg_sq, v)):
        torch.where(grad_scale.isnan(), target, value, out=target)


def _round_stochastically(value: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Round fp32 values to bf16, by adding the low 16 bits of the int32 `noise` to the bits that are cut off."""
    return ((value.view(torch.int32) + (noise & 0xFFFF)) & ~0xFFFF).view(torch.float32).bfloat16()


def _hash32(x: torch.Tensor) -> torch.Tensor:
    """Return adamw.h's `hash32` of each int32. Products wrap as unsigned ones do, and the masks undo sign extension."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _as_int32(0x846CA68B)
    return x ^ ((x >> 16) & 0xFFFF)


def _as_int32(value: int) -> int:
    """Return the signed 32-bit integer that has the same low 32 bits."""
    return (value + 2**31) % 2**32 - 2**31
