"""Tokenised data on disk, written once and memory-mapped by every process that needs it.

Sequences are stored uncut, so that changing `max_length` or the split never tokenises again.
"""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel

from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import BadRow, Conversation, Document
from finetune_engine.data.render import Ids, Mask, Renderer, Tokens
from finetune_engine.data.scan import Item, Scan
from finetune_engine.util.progress import Progress

SEQUENCE = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i8"),
        ("trained", "<i8"),
        ("table", "<i4"),
        ("row", "<i8"),
        ("first_reply", "<i2"),
        ("prompt_hash", "<u8"),
        ("row_hash", "<u8"),
    ]
)

_BATCH_CHARS = 2**19
_BATCH_ROWS = 2048
_PREVIEW_SHARE = 16


class Summary(BaseModel):
    format: str
    columns: list[str]
    roles: dict[str, str]
    table_names: list[str]
    complete: bool
    rows_read: int
    dropped: list[tuple[int, int, str]]
    """Table, row and reason."""
    warnings: list[str]
    end_ids: list[int]


@dataclass(frozen=True)
class TokenStore:
    summary: Summary
    sequences: NDArray[Any]
    ids: Ids
    trained: Mask

    @classmethod
    def open(cls, folder: Path) -> Self:
        def mapped(name: str, dtype: Any) -> Any:
            path = folder / name
            return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)

        summary = Summary.model_validate_json((folder / "summary.json").read_bytes())
        return cls(summary, mapped("sequences", SEQUENCE), mapped("ids", np.uint32), mapped("trained", np.bool_))


def write_store(folder: Path, scan: Scan, renderer: Renderer, progress: Progress, seconds: float | None = None) -> None:
    """Render every row into `folder`; or, given `seconds`, those that can be done in that time."""
    deadline = None if seconds is None else time.monotonic() + seconds
    complete = True
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "trained").open("wb") as trained,
        (folder / "sequences").open("wb") as sequences,
    ):
        writer = _Writer(ids, trained, sequences)
        for batch in _batches(iter(scan), shrink=1 if deadline is None else _PREVIEW_SHARE):
            if deadline is not None and writer.rows_read and time.monotonic() > deadline:
                complete = False
                break
            rendered = iter(renderer.render([item for _, item in batch if not isinstance(item, BadRow)], scan.notes))
            for table, item in batch:
                writer.add(table, item, item if isinstance(item, BadRow) else next(rendered))
            progress("Tokenising", scan.progress())
        writer.finish_document()
    if scan.shape is None:
        raise InputError("The data is empty", " ".join(scan.notes.warnings()), "Choose a file that holds examples.")
    if scan.shape.format != "text" and not renderer.has_own_template:
        scan.notes.add("The model has no chat template, so it gets a plain one, which is saved with the result.")
    summary = Summary(
        format=scan.shape.format,
        columns=[_storable(column) for column in scan.columns],
        roles={role: _storable(column) for role, column in scan.shape.roles.items()},
        table_names=[_storable(name) for name in scan.table_names],
        complete=complete,
        rows_read=writer.rows_read,
        dropped=writer.dropped,
        warnings=[_storable(warning) for warning in scan.notes.warnings()],
        end_ids=sorted(writer.end_ids),
    )
    (folder / "summary.json").write_text(summary.model_dump_json(), encoding="utf-8")


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _batches(items: Iterator[tuple[int, Item]], shrink: int) -> Iterator[list[tuple[int, Item]]]:
    while True:
        batch, size = [], 0
        for table, item in itertools.islice(items, _BATCH_ROWS // shrink):
            batch.append((table, item))
            if isinstance(item, Document):
                size += len(item.text)
            elif isinstance(item, Conversation):  # Each reply renders its whole history.
                size += sum(len(message["content"]) for message in item.messages) * (len(item.messages) // 2)
            if size >= _BATCH_CHARS // shrink:
                break
        if not batch:
            return
        yield batch


class _Writer:
    def __init__(self, ids: IO[bytes], trained: IO[bytes], sequences: IO[bytes]) -> None:
        self._ids, self._trained, self._sequences = ids, trained, sequences
        self._position = 0
        self._document: tuple[int, int, int, xxhash.xxh3_64] | None = None
        self.rows_read = 0
        self.dropped: list[tuple[int, int, str]] = []
        self.end_ids: set[int] = set()

    def add(self, table: int, item: Item, rendered: list[Tokens] | BadRow) -> None:
        self.rows_read += not isinstance(item, Document) or item.opens
        if isinstance(rendered, BadRow):
            self.dropped.append((table, rendered.number, _storable(rendered.reason)))
        elif isinstance(item, Document):
            self._document = self._document or (self._position, table, item.number, xxhash.xxh3_64())
            self._document[3].update(item.text.encode())
            self._append(rendered[0])
            if item.closes:
                self.finish_document()
        elif isinstance(item, Conversation):
            prompt = next(message["content"] for message in item.messages if message["role"] == "user")
            prompt_hash = xxhash.xxh3_64_intdigest(" ".join(prompt.casefold().split()).encode())
            row_hash = xxhash.xxh3_64_intdigest(b"".join(tokens.ids.tobytes() for tokens in rendered))
            for tokens in rendered:
                sizes = (self._position, len(tokens.ids), np.count_nonzero(tokens.trained))
                self._index(*sizes, table, item.number, tokens.first_reply, prompt_hash, row_hash)
                self._append(tokens)
                self.end_ids.update(tokens.ids[reply_ends(tokens.trained) - 1].tolist())

    def finish_document(self) -> None:
        if self._document:
            start, table, row, digest = self._document
            length = self._position - start
            self._index(start, length, length - 1, table, row, 0, digest.intdigest(), digest.intdigest())
            self._document = None

    def _append(self, tokens: Tokens) -> None:
        self._ids.write(tokens.ids.tobytes())
        self._trained.write(tokens.trained.tobytes())
        self._position += len(tokens.ids)

    def _index(self, *fields: Any) -> None:
        self._sequences.write(np.array(fields, SEQUENCE).tobytes())


def reply_ends(trained: Mask) -> NDArray[np.intp]:
    """The position after each stretch of trained tokens."""
    return np.flatnonzero(trained & ~np.append(trained[1:], False)) + 1
