"""Which examples make a step, and how they are spread over ranks and micro-batches. All pure functions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.sizes import SHARED_TOKENS_FOR_ONE
from finetune_engine.contract.spec import Spec
from finetune_engine.data.shuffle import shuffled
from finetune_engine.model.prefixes import prefix_order, shared_prefix_length

Numbers = NDArray[np.intp]
Shares = list[list[list[int]]]
"""For each rank, its micro-batches as positions among a step's examples."""

_SHORTEST_FIXED_LENGTH = 64
_SHARING_GIVEN_UP = 32
"""To fill a gap in another pack, an example may forgo sharing up to one part in this many of the budget."""


def step_indices(count: int, batch_size: int, seed: int, step: int) -> Numbers:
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
    hands = _deal([len(ids) for ids in sequences], world_size)
    return _evened(
        [_pack(sequences, [own[n] for n in prefix_order([sequences[at] for at in own])], budget) for own in hands]
    )


def _pack(sequences: list[NDArray[np.int64]], order: list[int], budget: int) -> list[list[int]]:
    """Of the packs with room, an example joins the one where it shares most, and of those the fullest."""
    packs: list[list[int]] = []
    used, shared = np.empty(0, np.int64), np.empty(0, np.int64)
    for before, at in zip([None, *order], order, strict=False):
        length, most = (
            len(sequences[at]),
            0 if before is None else shared_prefix_length(sequences[before], sequences[at]),
        )
        shared = np.minimum(shared, most)  # With each pack's last example, since they come in order.
        totals = used + length - shared + shared // SHARED_TOKENS_FOR_ONE
        can_take = (totals <= budget) & (shared >= most - budget // _SHARING_GIVEN_UP)
        if can_take.any():
            number = int(np.where(can_take, used + shared * budget, -1).argmax())
            packs[number].append(at)
            used[number], shared[number] = totals[number], length
        else:
            packs.append([at])
            used, shared = np.append(used, length), np.append(shared, length)
    return packs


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
