"""Text and Markdown files: one document each."""

from collections.abc import Iterator
from pathlib import Path

from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import Document, Table
from finetune_engine.data.sources.reading import Reading

_PIECE_CHARS = 2**15


def read_plain(path: Path, reading: Reading) -> Table:
    return Table(path.name, _pieces(path, reading))


def _pieces(path: Path, reading: Reading) -> Iterator[Document]:
    with reading.open_text(path) as file:
        held, opens = _checked(file.read(_PIECE_CHARS), path), True
        while following := _checked(file.read(_PIECE_CHARS), path):
            # Cut where a word ends, since no token spans that place.
            space = held.rfind("\n") if "\n" in held.strip() else held.rfind(" ")
            cut = len(held[:space].rstrip()) if space > 0 else 0
            cut = cut or len(held)
            yield Document(1, held[:cut], opens, closes=False)
            held, opens = held[cut:] + following, False
        if held.strip() or not opens:
            yield Document(1, held, opens)


def _checked(text: str, path: Path) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 30) : error.start]
        raise InputError(
            f"{path.name} is damaged", f"The bytes after {before!r} are not text.", "Save the file again as UTF-8."
        ) from None
    return text
