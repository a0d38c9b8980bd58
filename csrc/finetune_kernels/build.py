"""Where the kernel's sources are, and the cache of what is compiled from them."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

SOURCE_DIR = Path(__file__).parent


class BuildError(Exception):
    """The kernel cannot be compiled or loaded here. The message says why."""


def cached_build(cache_dir: Path, name: str, build_options: object, build: Callable[[Path], object]) -> Path:
    """Return the file that `build` writes, which is made only once for these sources and these options."""
    sources = [path.read_bytes() for path in sorted(SOURCE_DIR.glob("adamw.*"))]
    digest = hashlib.sha256(repr((sources, build_options)).encode()).hexdigest()[:20]
    target = cache_dir / f"{digest}-{name}"
    if not target.exists():
        cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_dir) as scratch:  # Ranks may race; each renames a finished file.
            build(Path(scratch, name))
            Path(scratch, name).replace(target)
    return target
