"""This module reads a text or Markdown file as one document."""

from collections.abc import Iterator
from pathlib import Path

from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import Document, Table
from finetune_engine.data.sources.reading import ReadContext

_PIECE_CHARS = 2**15


def read_plain(path: Path, context: ReadContext) -> Table:
    return Table(path.name, _pieces(path, context))


def _pieces(path: Path, context: ReadContext) -> Iterator[Document]:
    """Yield the document in pieces, so that a large file is never in memory at once."""
    with context.open_text(path) as file:
        pending = _require_decoded(file.read(_PIECE_CHARS), path)
        is_first = True
        while following := _require_decoded(file.read(_PIECE_CHARS), path):
            # Cut where a word ends, since no token spans that place.
            space = pending.rfind("\n") if "\n" in pending.strip() else pending.rfind(" ")
            cut = len(pending[:space].rstrip()) if space > 0 else 0
            cut = cut or len(pending)
            yield Document(1, pending[:cut], is_first, is_last=False)
            pending = pending[cut:] + following
            is_first = False
        if pending.strip() or not is_first:
            yield Document(1, pending, is_first)


def _require_decoded(text: str, path: Path) -> str:
    """Return the text, or raise an error if some of its bytes could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 30) : error.start]
        raise InputError(
            f"{path.name} is damaged", f"The bytes after {before!r} are not text.", "Save the file again as UTF-8."
        ) from None
    return text
