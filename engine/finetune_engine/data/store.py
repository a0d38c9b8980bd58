"""A token store is tokenised data on disk, written once and memory-mapped by every process that needs it.

Sequences are stored uncut, so that changing `max_length` or the split never tokenises again.
"""

import fcntl
import itertools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import Spec
from finetune_engine.data.records import BadRow, Conversation, Document
from finetune_engine.data.render import Ids, Mask, Renderer, TokenSequence
from finetune_engine.data.scan import Scan, ScanItem
from finetune_engine.data.sources import Source
from finetune_engine.util.progress import Progress

SEQUENCE_DTYPE = np.dtype(
    [
        ("start", "<i8"),  # The offset of its first token in `TokenStore.ids`.
        ("length", "<i8"),
        ("trained", "<i8"),  # The number of tokens that count towards the loss.
        ("table", "<i4"),  # An index into `StoreSummary.table_names`.
        ("row", "<i8"),  # The row number that the user sees.
        ("first_reply", "<i2"),  # See `TokenSequence.first_reply`.
        ("prompt_hash", "<u8"),  # A hash of the first user message, ignoring case and spacing.
        ("row_hash", "<u8"),  # A hash of the whole row, which finds duplicates.
    ]
)
"""This record describes one stored sequence. A row gives several where the chat template rewrites earlier turns."""

_Scalar = TypeVar("_Scalar", bound=np.generic)

_BATCH_CHARS = 2**19
_BATCH_ROWS = 2048
_PREVIEW_BATCH_DIVISOR = 16
_PREVIEW_SECONDS = 0.4


class StoreSummary(BaseModel):
    """The summary records what was learnt about the data while it was tokenised."""

    format: str
    columns: list[str]
    roles: dict[str, str]
    table_names: list[str]
    complete: bool
    rows_read: int
    dropped: list[tuple[int, int, str]]
    """Each dropped row has its table's index, its row number and the reason."""
    warnings: list[str]
    end_ids: list[int]
    """The replies end with these tokens."""


@dataclass(frozen=True)
class TokenStore:
    """A store holds all of a source's sequences, end to end."""

    summary: StoreSummary
    sequences: NDArray[np.void]
    """Each sequence has one `SEQUENCE_DTYPE` record. Shape [sequences]."""
    ids: Ids
    """Each entry is a token id. Shape [tokens]."""
    trained: Mask
    """The loss mask is true for each token that counts towards the loss. Shape [tokens]."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        summary = StoreSummary.model_validate_json((folder / "summary.json").read_bytes())
        sequences = _map(folder / "sequences", SEQUENCE_DTYPE)
        ids = _map(folder / "ids", np.dtype(np.uint32))
        trained = _map(folder / "trained", np.dtype(np.bool_))
        return cls(summary, sequences, ids, trained)

    @property
    def is_plain_text(self) -> bool:
        return self.summary.format == "text"

    def row_keys(self) -> NDArray[np.int64]:
        """Return a key for each sequence's row that is unique across all tables. Shape [sequences]."""
        return np.asarray(self.sequences["table"].astype(np.int64) << 40 | self.sequences["row"])


def _map(path: Path, dtype: np.dtype[_Scalar]) -> NDArray[_Scalar]:
    """Memory-map a file under a shared lock, which tells `is_open` that it is in use.

    The mapping keeps a duplicate of the file descriptor, so the lock lasts as long as the array does.
    """
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        return np.memmap(file, dtype, "r")


def is_open(folder: Path) -> bool:
    """Return whether any live process, this one included, has the store in `folder` mapped."""
    for path in folder.glob("*"):
        with path.open("r+b") as file:  # NFS grants an exclusive lock only on a file that is open for writing.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def preview_store(source: Source, spec: Spec, renderer: Renderer, progress: Progress) -> TokenStore:
    """Return a temporary store of the source's first rows."""
    with tempfile.TemporaryDirectory() as folder:  # Mapped files outlive their names.
        write_store(Path(folder), source, spec, renderer, progress, preview=True)
        return TokenStore.open(Path(folder))


def write_store(
    folder: Path, source: Source, spec: Spec, renderer: Renderer, progress: Progress, *, preview: bool = False
) -> None:
    """Tokenise every row into `folder`. A preview stops after a fraction of a second."""
    scan = Scan(source, spec, preview)
    deadline = time.monotonic() + _PREVIEW_SECONDS
    complete = True
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "trained").open("wb") as trained,
        (folder / "sequences").open("wb") as sequences,
    ):
        writer = _Writer(ids, trained, sequences)
        for batch in _batches(iter(scan), divisor=_PREVIEW_BATCH_DIVISOR if preview else 1):
            if preview and writer.rows_read and time.monotonic() > deadline:
                complete = False
                break
            rendered = iter(renderer.render([item for _, item in batch if not isinstance(item, BadRow)], scan.warnings))
            for table, item in batch:
                writer.add(table, item, item if isinstance(item, BadRow) else next(rendered))
            progress("Tokenising", scan.progress())
        writer.finish_document()
    if scan.format is None:
        raise InputError("The data is empty", " ".join(scan.warnings.messages()), "Choose a file that holds examples.")
    if scan.format.name != "text" and not renderer.has_own_template:
        scan.warnings.add("The model has no chat template, so it gets a plain one, which is saved with the result.")
    summary = StoreSummary(
        format=scan.format.name,
        columns=[_without_surrogates(column) for column in scan.columns],
        roles={role: _without_surrogates(column) for role, column in scan.format.roles.items()},
        table_names=[_without_surrogates(name) for name in scan.table_names],
        complete=complete,
        rows_read=writer.rows_read,
        dropped=writer.dropped,
        warnings=[_without_surrogates(warning) for warning in scan.warnings.messages()],
        end_ids=sorted(writer.end_ids),
    )
    (folder / "summary.json").write_text(summary.model_dump_json(), encoding="utf-8")


def _without_surrogates(text: str) -> str:
    """Replace the lone surrogates that undecodable bytes leave, since JSON cannot hold them."""
    return text.encode(errors="replace").decode()


def _batches(items: Iterator[tuple[int, ScanItem]], divisor: int) -> Iterator[list[tuple[int, ScanItem]]]:
    """Yield batches to tokenise together, within the limits on rows and characters divided by `divisor`."""
    while True:
        batch = []
        characters = 0
        for table, item in itertools.islice(items, _BATCH_ROWS // divisor):
            batch.append((table, item))
            if isinstance(item, Document):
                characters += len(item.text)
            elif isinstance(item, Conversation):  # Each reply renders its whole history.
                characters += sum(len(message["content"]) for message in item.messages) * (len(item.messages) // 2)
            if characters >= _BATCH_CHARS // divisor:
                break
        if not batch:
            return
        yield batch


@dataclass(frozen=True)
class _OpenDocument:
    """A document stays open while its pieces are still arriving."""

    start: int
    table: int
    row: int
    digest: xxhash.xxh3_64


class _Writer:
    """The writer appends rendered rows to a store's three files, and counts what the summary needs."""

    def __init__(self, ids: IO[bytes], trained: IO[bytes], sequences: IO[bytes]) -> None:
        self._ids = ids
        self._trained = trained
        self._sequences = sequences
        self._token_count = 0
        self._document: _OpenDocument | None = None
        self.rows_read = 0
        self.dropped: list[tuple[int, int, str]] = []
        self.end_ids: set[int] = set()

    def add(self, table: int, item: ScanItem, rendered: list[TokenSequence] | BadRow) -> None:
        if not isinstance(item, Document) or item.is_first:
            self.rows_read += 1
        if isinstance(rendered, BadRow):
            self.dropped.append((table, rendered.number, _without_surrogates(rendered.reason)))
        elif isinstance(item, Document):
            self._document = self._document or _OpenDocument(self._token_count, table, item.number, xxhash.xxh3_64())
            self._document.digest.update(item.text.encode())
            self._write_tokens(rendered[0])
            if item.is_last:
                self.finish_document()
        elif isinstance(item, Conversation):
            prompt = next(message["content"] for message in item.messages if message["role"] == "user")
            prompt_hash = xxhash.xxh3_64_intdigest(" ".join(prompt.casefold().split()).encode())
            row_hash = xxhash.xxh3_64_intdigest(b"".join(tokens.ids.tobytes() for tokens in rendered))
            for tokens in rendered:
                extent = (self._token_count, len(tokens.ids), int(np.count_nonzero(tokens.trained)))
                self._write_record(*extent, table, item.number, tokens.first_reply, prompt_hash, row_hash)
                self._write_tokens(tokens)
                self.end_ids.update(tokens.ids[reply_ends(tokens.trained) - 1].tolist())

    def finish_document(self) -> None:
        if document := self._document:
            length = self._token_count - document.start
            digest = document.digest.intdigest()
            self._write_record(document.start, length, length - 1, document.table, document.row, 0, digest, digest)
            self._document = None

    def _write_tokens(self, tokens: TokenSequence) -> None:
        self._ids.write(tokens.ids.tobytes())
        self._trained.write(tokens.trained.tobytes())
        self._token_count += len(tokens.ids)

    def _write_record(self, *fields: int) -> None:
        """Write one sequence's record, given its fields in the order of `SEQUENCE_DTYPE`."""
        self._sequences.write(np.array(fields, SEQUENCE_DTYPE).tobytes())


def reply_ends(trained: Mask) -> NDArray[np.intp]:
    """Return the index after each run of trained tokens. Shape [tokens] gives shape [replies]."""
    return np.flatnonzero(trained & ~np.append(trained[1:], False)) + 1
