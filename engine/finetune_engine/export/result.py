"""What each format's exporter returns."""

from dataclasses import dataclass
from pathlib import Path

from finetune_engine.contract.export import ExportCheck


@dataclass(frozen=True)
class ExportResult:
    out: str
    """The path, or the URL on the Hub."""
    file_sizes: dict[str, int]
    check: ExportCheck
    notices: list[str]
    next_step: str


def files_in(folder: Path) -> dict[str, Path]:
    """Return every file under a folder, by its relative name."""
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def sizes_of(files: dict[str, Path]) -> dict[str, int]:
    return {name: path.stat().st_size for name, path in files.items()}
