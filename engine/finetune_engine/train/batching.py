"""Which examples make a step, and how they are spread over ranks and micro-batches. All pure functions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from finetune_engine.data.prefixes import in_prefix_order, shared_length
from finetune_engine.data.shuffle import shuffled
from finetune_engine.spec import SHARED_TOKENS_FOR_ONE, Spec

Numbers = NDArray[np.intp]
Shares = list[list[list[int]]]
"""For each rank, its micro-batches as positions among a step's examples."""

_SHORTEST_FIXED_LENGTH = 64


def step_examples(count: int, batch_size: int, seed: int, step: int) -> Numbers:
    """The examples of a step, counted from 1. An epoch holds each example once, so its last step may be smaller."""
    epoch, within = divmod(step - 1, -(-count // batch_size))
    return _epoch_order(count, seed, epoch)[within * batch_size : (within + 1) * batch_size]


@lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> Numbers:
    return shuffled(np.arange(count), seed, epoch)


def share_out(lengths: list[int], world_size: int, budget: int) -> Shares:
    """Padded, a micro-batch stays within `budget`, except that a longer example runs alone."""
    shares: Shares = []
    for own in _deal(lengths, world_size):
        share: list[list[int]] = []
        shares.append(share)
        for at in own:
            if share and (len(share[-1]) + 1) * lengths[share[-1][0]] <= budget:
                share[-1].append(at)
            else:
                share.append([at])
    return _evened(shares)


def share_out_packed(sequences: list[NDArray[np.int64]], world_size: int, budget: int) -> Shares:
    """Examples that open alike go side by side, and what they share counts little against the budget."""
    shares: Shares = []
    for own in _deal([len(ids) for ids in sequences], world_size):
        share: list[list[int]] = []
        shares.append(share)
        used = 0
        for at in (own[number] for number in in_prefix_order([sequences[at] for at in own])):
            shared = shared_length(sequences[share[-1][-1]], sequences[at]) if share else 0
            cost = len(sequences[at]) - shared + shared // SHARED_TOKENS_FOR_ONE
            if share and used + cost <= budget:
                share[-1].append(at)
                used += cost
            else:
                share.append([at])
                used = len(sequences[at])
    return _evened(shares)


def _deal(lengths: list[int], world_size: int) -> list[list[int]]:
    """For each rank, its examples from the longest down, with about equal token counts."""
    hands: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        rank = loads.index(min(loads))
        loads[rank] += lengths[at]
        hands[rank].append(at)
    return hands


def _evened(shares: Shares) -> Shares:
    """An empty micro-batch fills each gap, because a rank that ran fewer would leave the others waiting."""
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
