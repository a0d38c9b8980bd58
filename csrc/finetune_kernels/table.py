"""What the optimizer hands to a backend, and the table in which compiled code receives it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

CHUNK = 8192
"""Elements in a piece of work. A multiple of 8, so that every chunk of an aligned tensor is aligned."""

TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16"}

ENTRY = np.dtype(
    [
        *((name, "u8") for name in ("weight", "gradient", "mean", "square", "steps_done")),
        *((name, "i8") for name in ("size", "first_chunk")),
        *((name, "u4") for name in ("noise_salt", "noise_offset")),
        ("settings", "f4", 7),
    ],
    align=True,
)
"""`Entry` in adamw.h."""


class Layout(NamedTuple):
    weight: torch.dtype
    gradient: torch.dtype
    moment: torch.dtype

    @property
    def name(self) -> str:
        return "_".join(TYPE_NAMES[dtype] for dtype in self)


LAYOUTS = [
    Layout(weight, gradient, moment)
    for weight in TYPE_NAMES
    for gradient in dict.fromkeys((weight, torch.float32))
    for moment in TYPE_NAMES
]


class Settings(NamedTuple):
    """In the order of `Entry`'s last fields."""

    learning_rate: float
    weight_decay: float
    epsilon: float
    mean_rate: float
    square_rate: float
    log_beta1: float
    log_beta2: float

    @classmethod
    def of(cls, learning_rate: float, betas: tuple[float, float], epsilon: float, weight_decay: float) -> "Settings":
        log1, log2 = (math.log(beta) if beta else -math.inf for beta in betas)
        return cls(learning_rate, weight_decay, epsilon, 1 - betas[0], 1 - betas[1], log1, log2)


class Slot(NamedTuple):
    """One parameter, or this rank's shard of it. Its tensors are contiguous, and not empty."""

    weight: torch.Tensor
    gradient: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor
    steps_done: torch.Tensor
    noise_salt: int
    noise_offset: int
    settings: Settings


class Batch(Protocol):
    """Slots of one layout on one device, ready for a step. Neither method waits for the device."""

    def sum_squares(self) -> torch.Tensor:
        """Of the gradients."""

    def update(self, gradient_factor: torch.Tensor) -> None:
        """Step with the gradients times this fp32 scalar. If it is NaN, nothing changes."""


Backend = Callable[[Layout, Sequence[Slot]], Batch]

Launch = Callable[[str, torch.Tensor, int, torch.Tensor, int], None]
"""Runs a compiled function by name, given the table, its length, the function's own tensor and the number of chunks."""


class CompiledBatch:
    def __init__(self, launch: Launch, layout: Layout, slots: Sequence[Slot]) -> None:
        self._launch, self._layout, self._slots = launch, layout, slots
        rows, self._chunks = [], 0
        for weight, gradient, mean, square, steps_done, salt, offset, settings in slots:
            addresses = (
                weight.data_ptr(),
                gradient.data_ptr(),
                mean.data_ptr(),
                square.data_ptr(),
                steps_done.data_ptr(),
            )
            rows.append((*addresses, size := weight.numel(), self._chunks, salt, offset, settings))
            self._chunks += -(-size // CHUNK)
        self._table = torch.from_numpy(np.array(rows, ENTRY).view(np.uint8))
        if slots[0].weight.is_cuda:  # From pinned memory, the copy joins the stream without waiting for it.
            self._table = self._table.pin_memory().to(slots[0].weight.device, non_blocking=True)

    def sum_squares(self) -> torch.Tensor:
        sums = self._table.new_empty(self._chunks, dtype=torch.float32)
        self._run(f"sum_squares_{TYPE_NAMES[self._layout.gradient]}", sums)
        return sums.sum(dtype=torch.float64).float()

    def update(self, gradient_factor: torch.Tensor) -> None:
        self._run(f"update_{self._layout.name}", gradient_factor)

    def _run(self, name: str, operand: torch.Tensor) -> None:
        self._launch(name, self._table, len(self._slots), operand, self._chunks)
