"""Files and folders that are whole or absent, even after a power loss."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash


def staging_path(target: Path) -> Path:
    """Where a folder is put together before `publish` gives it its name."""
    return target.with_name(f".{target.name}.partial")


def publish(target: Path) -> None:
    """Give the staged folder its name, so that it is whole or absent even after a power loss."""
    staged, replaced = staging_path(target), target.with_name(f".{target.name}.replaced")
    for path in (*staged.rglob("*"), staged):
        _sync(path)
    shutil.rmtree(replaced, ignore_errors=True)
    if target.exists():
        target.rename(replaced)
    staged.rename(target)
    _sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)


@contextlib.contextmanager
def atomic_dir(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` if the block succeeds."""
    staged = staging_path(target)
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        yield staged
        publish(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(target: Path, text: str) -> None:
    staged = staging_path(target)
    staged.write_text(text, encoding="utf-8")
    _sync(staged)
    staged.replace(target)


def remove_atomically(target: Path) -> None:
    """It loses its name first, so that half of it is never taken for all."""
    if target.exists():
        shutil.rmtree(doomed := staging_path(target), ignore_errors=True)
        shutil.rmtree(target.rename(doomed))


def remove_leftovers(folder: Path) -> None:
    """Of writes that were cut short."""
    for path in (*folder.glob(".*.partial"), *folder.glob(".*.replaced")):
        shutil.rmtree(path, ignore_errors=True)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
