"""A micro-batch as tensors: padded rows, or one packed row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.hardware.device import capabilities
from finetune_engine.model.prefixes import shared_prefix_length

Row = tuple[NDArray[np.int64], NDArray[np.int64]]
"""An example's ids and labels."""

FILLER: Row = (np.zeros(2, np.int64), np.full(2, IGNORE_INDEX))
"""It runs the model and weighs nothing."""

_MAX_BUCKET_WASTE = 1.25
_FREE_AREA = {"cpu": 2**11, "cuda": 2**19}
"""Attention over this many pairs of tokens costs about as much as one more call."""


class _Path(NamedTuple):
    """Where an example's tokens lie in the pack. The first `shared` of them are an earlier example's."""

    places: NDArray[np.int64]
    shared: int

    @property
    def skipped(self) -> int:
        """Asking again for a short prefix's attention is cheaper than the mask that leaving it out would need."""
        return self.shared if 2 * self.shared > len(self.places) else 0


class Bucket(NamedTuple):
    """Examples of like length, which attend in one call. They are padded on the right, for attention only."""

    rows: int
    queries: int
    keys: int
    query_positions: torch.Tensor | None
    """Within each example; None where its queries start at its first token."""


class Pack:
    """How attention finds each example in the packed row."""

    def __init__(self, paths: list[_Path], size: int, device: torch.device) -> None:
        self.buckets: list[Bucket] = []
        self.masks: dict[Any, torch.Tensor] = {}
        """Kept by the attention function, so that the layers share them."""
        queries, keys, results, done = [], [], np.empty(size, np.int64), 0
        free_area = _FREE_AREA.get(capabilities(device).kind, 0)
        for group in _group([path for path in paths if path.shared < len(path.places)], free_area):
            width, height = _extent(group)
            positions = [np.minimum(np.arange(height) + path.skipped, len(path.places) - 1) for path in group]
            for path, at in zip(group, positions, strict=True):
                queries.append(path.places[at])
                keys.append(path.places[np.minimum(np.arange(width), len(path.places) - 1)])
                results[path.places[path.shared :]] = done + np.arange(path.shared, len(path.places)) - path.skipped
                done += height
            starts_late = _send(np.stack(positions), device) if group[0].skipped else None
            self.buckets.append(Bucket(len(group), height, width, starts_late))
        self.query_places, self.key_places = _send(np.concatenate(queries), device), _send(np.concatenate(keys), device)
        self.result_places = _send(results, device)


def _extent(group: list[_Path]) -> tuple[int, int]:
    return max(len(path.places) for path in group), max(len(path.places) - path.skipped for path in group)


def _group(paths: list[_Path], free_area: int) -> list[list[_Path]]:
    groups: list[list[_Path]] = []
    needed = 0
    for path in sorted(paths, key=lambda path: (path.skipped > 0, path.skipped - len(path.places))):
        area = len(path.places) * (len(path.places) - path.skipped)
        if groups and bool(groups[-1][0].skipped) == bool(path.skipped):
            width, height = _extent(grown := [*groups[-1], path])
            if len(grown) * width * height <= (needed + area) * _MAX_BUCKET_WASTE + free_area:
                groups[-1], needed = grown, needed + area
                continue
        groups.append([path])
        needed = area
    return groups


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    places: torch.Tensor
    """The positions, counted through all rows, whose next token is trained."""
    targets: torch.Tensor
    """Those next tokens."""
    position_ids: torch.Tensor | None = None
    pack: Pack | None = None

    @classmethod
    def padded(cls, rows: Sequence[Row], device: torch.device, fixed_shape: tuple[int, int] | None = None) -> Self:
        """With a `fixed_shape`, every position is a place, and the untrained ones have the target -100."""
        shape = fixed_shape or (len(rows), max(len(ids) for ids, _ in rows))
        input_ids, mask, targets = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, IGNORE_INDEX)
        mask[:, 0] = 1  # Attention over nothing at all is not a number.
        for row, (ids, labels) in enumerate(rows):
            input_ids[row, : len(ids)] = ids
            mask[row, : len(ids)] = 1
            targets[row, : len(ids) - 1] = labels[1:]
        places = np.arange(targets.size) if fixed_shape else np.flatnonzero(targets != IGNORE_INDEX)
        return cls(
            _send(input_ids, device), _send(mask, device), _send(places, device), _send(targets.flat[places], device)
        )

    @classmethod
    def packed(cls, rows: Sequence[Row], device: torch.device) -> Self:
        """Each example adds the tokens that follow what it shares with the one before it."""
        paths, tokens, positions, places, targets = [_Path(np.empty(0, np.int64), 0)], [], [], [], []
        before, size = np.empty(0, np.int64), 0
        for whole, labels in rows:
            ids = whole[:-1]  # The last token predicts nothing.
            shared = shared_prefix_length(before, ids)
            paths.append(
                _Path(np.concatenate([paths[-1].places[:shared], size + np.arange(len(ids) - shared)]), shared)
            )
            tokens.append(ids[shared:])
            positions.append(np.arange(shared, len(ids)))
            trained = labels[1:] != IGNORE_INDEX
            places.append(paths[-1].places[trained])
            targets.append(labels[1:][trained])
            before, size = ids, size + len(ids) - shared
        input_ids, position_ids = (_send(np.concatenate(parts)[None], device) for parts in (tokens, positions))
        at, wanted = (_send(np.concatenate(parts), device) for parts in (places, targets))
        # Without a mask, transformers would look for packed examples by itself, and wait for the device to do so.
        return cls(input_ids, torch.ones_like(input_ids), at, wanted, position_ids, Pack(paths, size, device))


def _send(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
