"""A run remembers which rows it has trained on, as hashes, so that no later run or comparison is scored on them.

A conversation is known by the letters and digits of its first prompt, whatever the file and the tokenizer. A document
is known by its text, and counts as trained on as a whole, apart from the very windows that the run held out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from finetune_engine.data.shuffle import splitmix64
from finetune_engine.data.tokens.examples import Examples

Hashes = NDArray[np.uint64]

_FILE = "trained-rows.npz"


class _OneRun(NamedTuple):
    rows: Hashes
    held_out_windows: Hashes


def row_hashes(examples: Examples) -> Hashes:
    """Return the hash of each example's prompt or document. Shape [examples]."""
    return examples.of_sequences("letters_hash")


def window_hashes(examples: Examples) -> Hashes:
    """Return the hash of each example's place in its document. Shape [examples]."""
    return splitmix64(examples.index["group"] + examples.lengths.astype(np.uint64))


@dataclass(frozen=True)
class TrainedRows:
    """The rows that any of some runs has trained on."""

    runs: tuple[_OneRun, ...] = ()

    @classmethod
    def of(cls, train: Examples, held_out: Examples) -> Self:
        windows = held_out.select(held_out.of_sequences("is_text"))
        return cls((_OneRun(np.unique(row_hashes(train)), window_hashes(windows)),))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the rows that were saved in a folder, or None if none were."""
        if not (folder / _FILE).exists():
            return None
        with np.load(folder / _FILE) as file:
            arrays = [file[name] for name in file.files]
        return cls(tuple(map(_OneRun, arrays[::2], arrays[1::2])))

    def write(self, folder: Path) -> None:
        np.savez(folder / _FILE, *(array for run in self.runs for array in run))

    def __add__(self, other: "TrainedRows") -> "TrainedRows":
        return TrainedRows(self.runs + other.runs)

    def without(self, rows: Sequence[int]) -> "TrainedRows":
        removed = np.array(rows, np.uint64)
        return TrainedRows(tuple(run._replace(rows=np.setdiff1d(run.rows, removed)) for run in self.runs))

    def has(self, rows: Hashes, windows: Hashes) -> NDArray[np.bool_]:
        """Return whether each example was trained on, given its two hashes. All three shapes are [examples]."""
        is_trained = np.zeros(len(rows), np.bool_)
        for run in self.runs:
            is_trained |= np.isin(rows, run.rows) & ~np.isin(windows, run.held_out_windows)
        return is_trained

    def among(self, examples: Examples) -> NDArray[np.bool_]:
        """Return whether each example was trained on. Shape [examples]."""
        return self.has(row_hashes(examples), window_hashes(examples))
