"""Writes files and folders atomically, so that they are whole or absent even after a power loss."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash


def staging_path(target: Path) -> Path:
    """Return where a file or folder is put together before it gets its name."""
    return target.with_name(f".{target.name}.partial")


def make_staging_dir(target: Path) -> Path:
    """Create and return an empty folder at `target`'s staging path."""
    staged = staging_path(target)
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    return staged


def rename_into_place(target: Path) -> None:
    """Give the staged folder its name, so that it is whole or absent even after a power loss."""
    staged = staging_path(target)
    replaced = target.with_name(f".{target.name}.replaced")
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
    staged = make_staging_dir(target)
    try:
        yield staged
        rename_into_place(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` if the block succeeds."""
    staged = staging_path(target)
    try:
        yield staged
        _sync(staged)
        staged.replace(target)
    finally:
        staged.unlink(missing_ok=True)


def replace_text(target: Path, text: str) -> None:
    """Replace a file's text atomically."""
    with atomic_file(target) as staged:
        staged.write_text(text, encoding="utf-8")


def remove_atomically(target: Path) -> None:
    """Remove a folder. It is renamed first, so that half of it is never mistaken for the whole."""
    if target.exists():
        renamed = staging_path(target)
        shutil.rmtree(renamed, ignore_errors=True)
        shutil.rmtree(target.rename(renamed))


def remove_leftovers(folder: Path) -> None:
    """Remove the staging folders that interrupted writes have left in `folder`."""
    for path in (*folder.glob(".*.partial"), *folder.glob(".*.replaced")):
        shutil.rmtree(path, ignore_errors=True)


def write_with_checksum(path: Path, parts: Iterable[bytes | memoryview]) -> str:
    """Write a file and sync it to disk. Return what `checksum` would, without reading it back."""
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:
        for part in parts:
            file.write(part)
            digest.update(part)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def checksum(path: Path) -> str:
    """Return a fast, non-cryptographic hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
