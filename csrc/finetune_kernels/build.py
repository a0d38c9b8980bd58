"""The sources, and the cache of what is built from them."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

SOURCES = Path(__file__).parent


class BuildError(Exception):
    """This backend is not available here, for the reason given."""


def cached(folder: Path, name: str, recipe: object, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes, made once for these sources and this `recipe` of compiler and options."""
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("adamw.*"))]
    target = folder / f"{hashlib.sha256(repr((sources, recipe)).encode()).hexdigest()[:20]}-{name}"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Ranks may race; each publishes a whole file.
            build(Path(scratch, name))
            Path(scratch, name).replace(target)
    return target
