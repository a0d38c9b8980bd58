"""This module reads a text or Markdown file as one document."""

from collections.abc import Iterator
from pathlib import Path

from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import Document, Table
from finetune_engine.data.sources.reading import Reading

_PIECE_CHARS = 2**15


def read_plain(path: Path, reading: Reading) -> Table:
    return Table(path.name, _pieces(path, reading))


def _pieces(path: Path, reading: Reading) -> Iterator[Document]:
    """Yield the document in pieces, so that a large file is never in memory at once."""
    with reading.open_text(path) as file:
        pending = _checked(file.read(_PIECE_CHARS), path)
        opens = True
        while following := _checked(file.read(_PIECE_CHARS), path):
            # Cut where a word ends, since no token spans that place.
            space = pending.rfind("\n") if "\n" in pending.strip() else pending.rfind(" ")
            cut = len(pending[:space].rstrip()) if space > 0 else 0
            cut = cut or len(pending)
            yield Document(1, pending[:cut], opens, closes=False)
            pending = pending[cut:] + following
            opens = False
        if pending.strip() or not opens:
            yield Document(1, pending, opens)


def _checked(text: str, path: Path) -> str:
    """Return the text, or raise an error if some of its bytes could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 30) : error.start]
        raise InputError(
            f"{path.name} is damaged", f"The bytes after {before!r} are not text.", "Save the file again as UTF-8."
        ) from None
    return text
