"""This module opens files for the readers. It handles compression and encoding, and tracks how much has been read."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TextIO, cast

import chardet

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.data.records import WarningLog

MAX_ROW_CHARS = 16 * 2**20
"""The limit is far above real use, and makes a malformed file fail quickly."""

_DETECTED_BYTES = 2**24
_ESCAPE_ENCODINGS = ("utf-7", "hz")
"""Ordinary ASCII text can pass for these, and nobody saves data in them."""
_SET_ENCODING = "name its encoding, as in --set encoding=cp1252"


@dataclass
class ReadContext:
    """A reader takes its options from here, and reports its warnings and progress here, during one pass."""

    config: str | None = None
    header: bool | None = None
    encoding: str | None = None
    """The encoding that the user named. Without one, each file's is detected."""
    warnings: WarningLog = field(default_factory=WarningLog)
    keeps_every_row: bool = False
    """Whether blank rows between others are yielded too, as `predict` needs."""
    fraction: float | None = None
    """Readers that count rows set this to the fraction of the current table that they have read."""
    encodings: dict[Path, str] = field(default_factory=dict)
    """The encoding in which each text file was read."""
    _file: IO[bytes] | None = None
    _file_bytes: int = 1

    def progress(self) -> float | None:
        """Return the fraction of the current table that has been read, or None if that is unknown."""
        if self._file and not self._file.closed:
            return self._file.tell() / self._file_bytes
        return self.fraction

    @contextmanager
    def open_binary(self, path: Path) -> Iterator[IO[bytes]]:
        """Open a file, and decompress it if it is gzipped."""
        try:
            with path.open("rb") as raw:
                self._file = raw
                self._file_bytes = max(1, path.stat().st_size)
                yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise unreadable(path, error) from None

    @contextmanager
    def open_text(self, path: Path) -> Iterator[TextIO]:
        """Open a text file with universal newlines. Bytes that do not decode raise an error that names their line."""
        with self.open_binary(path) as binary:
            if path not in self.encodings:
                self.encodings[path] = self.encoding or self._detect_encoding(path, binary)
            encoding = self.encodings[path]
            binary.seek(0)
            with io.TextIOWrapper(binary, "utf-8-sig" if encoding == "utf-8" else encoding) as text:
                try:
                    yield text
                except UnicodeDecodeError:
                    cause = f"Line {_first_undecodable_line(binary, encoding):,} has bytes that are not {encoding}."
                    raise InputError(f"Cannot decode {path.name}", cause, f"Mend it, or {_SET_ENCODING}.") from None

    def _detect_encoding(self, path: Path, binary: IO[bytes]) -> str:
        sample = binary.read(_DETECTED_BYTES).replace(b"\x1b[", b" [")  # chardet takes colour codes for binary data.
        name = chardet.detect(sample, max_bytes=_DETECTED_BYTES, exclude_encodings=_ESCAPE_ENCODINGS)["encoding"]
        if name is None:
            next_step = f"Save the examples as CSV, JSONL, Parquet or xlsx. If it is text, {_SET_ENCODING}."
            raise InputError(f"{path.name} is not a text file", "Its bytes look binary.", next_step)
        encoding = codecs.lookup(name).name
        if encoding in ("ascii", "utf-8-sig"):
            return "utf-8"
        if not encoding.startswith("utf"):
            self.warnings.add(f"{path.name} was read as {encoding}. If letters look wrong, add --set encoding=NAME.")
        return encoding


def _first_undecodable_line(binary: IO[bytes], encoding: str) -> int:
    binary.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        while block := binary.read(2**16):
            line += decoder.decode(block).count("\n")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return line


def bounded_lines(text: TextIO, name: str) -> Iterator[str]:
    """Yield the lines, and raise an error at one that is too long, without reading all of it."""
    number = 0
    while line := text.readline(MAX_ROW_CHARS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARS:
            raise row_too_large(name, number)
        yield line


def row_too_large(name: str, row: int, alternative: str = "") -> InputError:
    return InputError(
        "A row is too large",
        f"Row {row} of {name} is over {MAX_ROW_CHARS // 2**20} million characters{alternative}.",
        "Save the data with one example a line (JSONL), or as a .txt file if it is one long text.",
    )


def unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {path.name}", summarise(error), "Check that the file is whole and readable.")
