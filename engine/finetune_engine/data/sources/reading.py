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

import charset_normalizer

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.data.records import WarningLog

MAX_ROW_CHARS = 16 * 2**20
"""The limit is far above real use, and makes a malformed file fail quickly."""

_BLOCK = 2**16
_PREVIEW_BLOCKS = 64
_BOMS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_BINARY_CONTROLS = frozenset(map(chr, (*range(7), *range(14, 26))))


@dataclass
class ReadContext:
    """A reader takes its options from here, and reports its warnings and progress here, during one pass."""

    config: str | None = None
    header: bool | None = None
    preview: bool = False
    warnings: WarningLog = field(default_factory=WarningLog)
    keeps_every_row: bool = False
    """Whether blank rows between others are yielded too, as `predict` needs."""
    fraction: float | None = None
    """Readers that count rows set this to the fraction of the current table that they have read."""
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
        """Open a text file with universal newlines.

        Undecodable bytes become lone surrogates, so that only their rows are lost.
        """
        with self.open_binary(path) as binary:
            encoding = self._encoding(path, binary)
            binary.seek(0)
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as text:
                head = text.read(_BLOCK)
                if sum(char in _BINARY_CONTROLS for char in head) > len(head) / 50:
                    raise _not_text(path)
                text.seek(0)
                yield text

    def _encoding(self, path: Path, binary: IO[bytes]) -> str:
        """Return the encoding that the file's byte order mark or its content indicates."""
        sample = binary.read(_BLOCK)
        for mark, encoding in _BOMS:
            if sample.startswith(mark):
                return encoding
        if sample.count(0) > len(sample) / 4:
            return "utf-16-le" if sample[1::2].count(0) > sample[::2].count(0) else "utf-16-be"
        # ASCII says nothing about the encoding, and the first accent may come late.
        blocks = 0
        while sample and sample.isascii() and not (self.preview and blocks > _PREVIEW_BLOCKS):
            sample = binary.read(_BLOCK)
            blocks += 1
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample + binary.readline(_BLOCK))
        # Other encodings almost never form valid UTF-8, so a few bad bytes among good ones are damage.
        if 2 * text.count("\ufffd") <= sum(not char.isascii() for char in text):
            return "utf-8"
        if not charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=0.5).best():
            raise _not_text(path)
        self.warnings.add(
            f"{path.name} is not UTF-8 and was read as Windows-1252. If accents look wrong, save it as UTF-8."
        )
        return "cp1252"


def bounded_lines(text: TextIO, name: str) -> Iterator[str]:
    """Yield the lines, and raise an error at one that is too long, without reading all of it."""
    number = 0
    while line := text.readline(MAX_ROW_CHARS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARS:
            raise row_too_large(name, number)
        yield line


def row_too_large(name: str, row: int) -> InputError:
    return InputError(
        "A row is too large",
        f"Row {row} of {name} is over {MAX_ROW_CHARS // 2**20} million characters.",
        "Save the data with one example a line (JSONL), or as a .txt file if it is one long text.",
    )


def unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {path.name}", summarise(error), "Check that the file is whole and readable.")


def _not_text(path: Path) -> InputError:
    return InputError(
        f"{path.name} is not a text file",
        "Its bytes are binary, or text in an encoding other than UTF-8, UTF-16 and Windows-1252.",
        "Save the examples as UTF-8 CSV or JSONL, or as Parquet or xlsx.",
    )
