"""A KV cache with one slot for each token, which any number of sequences may share.

A sequence is a list of slots, from which packed attention gathers its keys and values. So a shared prefix is stored
once, and a finished sequence frees its slots without moving the others. The reference is the model's own forward on
the whole sequence.
"""

import numpy as np
import torch
from numpy.typing import NDArray

Slots = NDArray[np.int64]

_GROWTH_FACTOR = 1.5


class KvCache:
    """Hands out slots, and counts the sequences that use each. It grows as it is filled."""

    def __init__(self) -> None:
        self._reference_counts = np.zeros(0, np.int64)
        self._pools: list[torch.Tensor] = []
        """The keys and then the values of each attention call of a pass. Each is [slots, kv_heads, head_dim]."""

    @property
    def used_slots(self) -> int:
        return int(np.count_nonzero(self._reference_counts))

    @property
    def bytes_per_slot(self) -> int:
        """It is 0 until the first pass has shown the model's shapes."""
        return sum(pool[0].nbytes for pool in self._pools)

    def allocate(self, count: int) -> Slots:
        """Return `count` unused slots, which now have one user."""
        if (needed := self.used_slots + count) > len(self._reference_counts):
            extra = int(needed * _GROWTH_FACTOR) - len(self._reference_counts)
            self._reference_counts = np.pad(self._reference_counts, (0, extra))
        slots = np.flatnonzero(self._reference_counts == 0)[:count]
        self.retain(slots)
        return slots

    def retain(self, slots: Slots) -> None:
        self._reference_counts[slots] += 1

    def release(self, slots: Slots) -> None:
        self._reference_counts[slots] -= 1

    def write(self, pool_index: int, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Store `states` [1, kv_heads, tokens, head_dim], and return the pool as [1, kv_heads, slots, head_dim]."""
        by_token = states[0].transpose(0, 1)
        if pool_index == len(self._pools):
            self._pools.append(by_token.new_empty(1, *by_token.shape[1:]))
        pool = self._pools[pool_index]
        if len(pool) < len(self._reference_counts):
            grown = pool.new_empty(len(self._reference_counts), *pool.shape[1:])
            grown[: len(pool)] = pool
            pool = self._pools[pool_index] = grown
        return pool.index_copy_(0, slots, by_token).transpose(0, 1)[None]


class CacheWriter:
    """Stores one pass's keys and values. Layers are told apart by the order in which they attend."""

    def __init__(self, cache: KvCache, slots: torch.Tensor) -> None:
        """`slots` has the slot of each token in the packed row. Shape [tokens]."""
        self._cache = cache
        self._slots = slots
        self._next_pool = 0

    def store(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Store the row's keys and values, and return all of this layer's. See `KvCache.write` for the shapes."""
        first = self._next_pool
        self._next_pool += 2
        return self._cache.write(first, self._slots, key), self._cache.write(first + 1, self._slots, value)
