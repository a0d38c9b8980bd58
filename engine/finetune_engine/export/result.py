"""The report that every export returns."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

Quantisation = Literal["f16", "q8_0"]


class ExportResult(BaseModel):
    """Says where an export went, what it consists of, and how to use it."""

    out: str
    """The path, or the URL on the Hub."""
    files: list[str]
    bytes: int
    notices: list[str]
    next_step: str

    @classmethod
    def of(cls, out: str, files: dict[str, Path], notices: list[str], next_step: str) -> Self:
        """Return the report for these files, which are given by their names in the export."""
        size = sum(path.stat().st_size for path in files.values())
        return cls(out=out, files=sorted(files), bytes=size, notices=notices, next_step=next_step)


def files_in(folder: Path) -> dict[str, Path]:
    """Return every file under a folder, by its relative name."""
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
