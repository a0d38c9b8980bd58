"""Which examples make a step, and how they are spread over ranks and micro-batches. All pure functions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from finetune_engine.data.examples import Examples
from finetune_engine.data.shuffle import shuffled
from finetune_engine.reports import UNTRAINED
from finetune_engine.spec import Spec

Numbers = NDArray[np.intp]

_SHORTEST_FIXED_LENGTH = 64


def step_examples(count: int, batch_size: int, seed: int, step: int) -> Numbers:
    """The examples of a step, counted from 1. An epoch holds each example once, so its last step may be smaller."""
    epoch, within = divmod(step - 1, -(-count // batch_size))
    return _epoch_order(count, seed, epoch)[within * batch_size : (within + 1) * batch_size]


@lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> Numbers:
    return shuffled(np.arange(count), seed, epoch)


def share_out(lengths: list[int], world_size: int, budget: int) -> list[list[list[int]]]:
    """For each rank, its micro-batches as positions in `lengths`.

    Ranks get about equal token counts, and exactly equal numbers of micro-batches: an empty one fills each gap,
    because a rank that ran fewer would leave the others waiting. Padded, a micro-batch stays within `budget`, except
    that a longer example runs alone.
    """
    shares: list[list[list[int]]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        rank = loads.index(min(loads))
        loads[rank] += lengths[at]
        share = shares[rank]
        if share and (len(share[-1]) + 1) * lengths[share[-1][0]] <= budget:
            share[-1].append(at)
        else:
            share.append([at])
    most = max(map(len, shares))
    return [share + [[] for _ in range(most - len(share))] for share in shares]


@dataclass(frozen=True)
class FixedShapes:
    """For a device that compiles each new shape: lengths are powers of two, and each length has one number of rows."""

    max_length: int
    budget: int
    max_rows: int

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls(spec.max_length or 2**31, spec.micro_batch_tokens, spec.batch_size)

    def length_for(self, length: int) -> int:
        return min(max(_SHORTEST_FIXED_LENGTH, 1 << (length - 1).bit_length()), self.max_length)

    def shape_for(self, length: int) -> tuple[int, int]:
        length = self.length_for(length)
        return max(1, min(self.budget // length, self.max_rows)), length


@dataclass(frozen=True)
class MicroBatch:
    """Examples padded on the right. `targets` holds, at each position, the next token if that is trained."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    targets: torch.Tensor
    has_fixed_shape: bool

    @classmethod
    def of(cls, examples: Examples, numbers: Numbers, device: torch.device, shapes: FixedShapes | None = None) -> Self:
        """With no numbers, a filler that runs the model and weighs nothing."""
        rows = [examples.tokens(number) for number in numbers]
        longest = max((len(ids) for ids, _ in rows), default=2)
        shape = shapes.shape_for(longest) if shapes else (max(1, len(rows)), longest)
        input_ids, mask, targets = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, UNTRAINED)
        mask[:, 0] = 1  # Attention over nothing at all is not a number.
        for row, (ids, labels) in enumerate(rows):
            input_ids[row, : len(ids)] = ids
            mask[row, : len(ids)] = 1
            targets[row, : len(ids) - 1] = labels[1:]
        on_device = [torch.from_numpy(array).to(device) for array in (input_ids, mask, targets)]
        return cls(on_device[0], on_device[1], on_device[2], shapes is not None)
