"""The update of adamw.h in PyTorch operations, noise included, for wherever that source cannot be built."""

from collections.abc import Sequence

import torch

from finetune_kernels.table import Layout, Slot

_PIECE = 2**22
"""Elements handled at a time, which bounds the temporary tensors."""


class PortableBatch:
    def __init__(self, layout: Layout, slots: Sequence[Slot]) -> None:
        self._slots = slots

    def sum_squares(self) -> torch.Tensor:
        pieces = (piece for slot in self._slots for piece in slot.gradient.view(-1).split(_PIECE))
        return torch.stack([piece.float().square().sum() for piece in pieces]).sum()

    def update(self, gradient_factor: torch.Tensor) -> None:
        for slot in self._slots:
            for start in range(0, slot.weight.numel(), _PIECE):
                _update_piece(slot, start, gradient_factor)


def _update_piece(slot: Slot, start: int, factor: torch.Tensor) -> None:
    weight, gradient, mean, square = (tensor.view(-1)[start : start + _PIECE] for tensor in slot[:4])
    settings, step = slot.settings, slot.steps_done + 1
    step_size = settings.learning_rate / -torch.expm1(step * settings.log_beta1)
    root_correction = 1 / torch.sqrt(-torch.expm1(step * settings.log_beta2))

    g, w, m, v = gradient.float() * factor, weight.float(), mean.float(), square.float()
    m = m + settings.mean_rate * (g - m)
    v = v + settings.square_rate * (g * g - v)
    decay = settings.learning_rate * settings.weight_decay
    w = w - (decay * w + step_size * m / (v.sqrt() * root_correction + settings.epsilon))

    if torch.bfloat16 in (weight.dtype, mean.dtype):
        key = _scramble(_scramble(step.int()) ^ _signed(slot.noise_salt))
        place = torch.arange(len(w), dtype=torch.int32, device=w.device) + _signed(slot.noise_offset + start)
        if weight.dtype == torch.bfloat16:
            w = _round(w, _scramble(key + place))
        if mean.dtype == torch.bfloat16:
            noise = _scramble(_scramble(key) + place)
            m, v = _round(m, noise), _round(v, noise >> 16)
    for target, value in ((weight, w), (mean, m), (square, v)):
        torch.where(factor.isnan(), target, value, out=target)


def _round(value: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    return ((value.view(torch.int32) + (noise & 0xFFFF)) & ~0xFFFF).view(torch.float32).bfloat16()


def _scramble(x: torch.Tensor) -> torch.Tensor:
    """In int32, whose products wrap as unsigned ones do. The masks undo the sign extension of its shifts."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _signed(0x846CA68B)
    return x ^ ((x >> 16) & 0xFFFF)


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
