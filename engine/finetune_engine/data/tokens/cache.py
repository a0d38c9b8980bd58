"""The token cache keeps tokenised data between runs, and evicts what has not been used for long.

Each entry is a `TokenStore` folder that is named by its key. Beside it lies a lock file, which is held while the entry
is written, opened or evicted, and whose modification time is the entry's last use.
"""

import contextlib
import fcntl
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from finetune_engine.contract.spec import Spec
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.sources import Source
from finetune_engine.data.tokens.store import TokenStore, is_open, write_store
from finetune_engine.hardware.installation import installed_version
from finetune_engine.util.disk import atomic_dir, remove_atomically, staging_path
from finetune_engine.util.locations import cache_dir
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import GIB

_MAX_IDLE_SECONDS = 30 * 24 * 3600
_MAX_CACHE_BYTES = 10 * GIB
_EVICTION_INTERVAL_SECONDS = 600
_LIBRARIES = (
    *("transformers", "tokenizers", "jinja2", "chardet", "openpyxl", "pyarrow", "datasets"),
    *("beautifulsoup4", "lxml", "mammoth", "mathml-to-latex", "officemath2latex", "markdownify", "pypdf"),
)


def cached_store(sources: Sequence[Source], spec: Spec, renderer: Renderer, progress: Progress) -> TokenStore:
    """Return the sources' tokens from the cache, after tokenising them if they are not there."""
    reading = [(own.data_config, own.columns, own.prompt_template, own.encoding) for own in spec.split_by_source()]
    settings = (
        reading,
        spec.system_prompt,
        renderer.has_own_template,
        spec.objective,
        spec.reward,
        spec.reads_annotations,
    )
    key = repr((CODE_VERSION, [source.fingerprint() for source in sources], renderer.fingerprint(), settings))
    entry = cache_dir() / "tokens" / xxhash.xxh3_128_hexdigest(key.encode())
    entry.parent.mkdir(parents=True, exist_ok=True)
    with _locked(entry, wait=True):  # One process tokenises; the others wait, and then map its files.
        entry.with_suffix(".lock").touch()
        if not entry.exists():
            _evict_old_entries(entry.parent)
            with atomic_dir(entry) as staged:
                write_store(staged, sources, spec, renderer, progress)
        return TokenStore.open(entry)


@contextlib.contextmanager
def _locked(entry: Path, *, wait: bool) -> Iterator[None]:
    """Hold the entry's lock. Without `wait`, raise BlockingIOError if it is taken."""
    path = entry.with_suffix(".lock")
    while True:
        with path.open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            # An eviction may have deleted the file during the wait, and a lock on a deleted file excludes nobody.
            if os.fstat(lock.fileno()).st_nlink:
                yield
                return


def _evict_old_entries(root: Path) -> None:
    """Delete the entries that have been idle too long, and the least recently used ones beyond the size limit."""
    stamp = root / "last-eviction"
    if stamp.exists() and abs(time.time() - stamp.stat().st_mtime) < _EVICTION_INTERVAL_SECONDS:
        return  # Measuring every entry costs more than tokenising a small file.
    stamp.touch()
    entries = []
    for lock in root.glob("*.lock"):
        entry = lock.with_suffix("")
        with contextlib.suppress(OSError):  # Another process may be evicting it.
            size = sum(file.stat().st_size for file in entry.glob("*"))
            entries.append((lock.stat().st_mtime, size, entry))
    total_bytes = sum(size for _, size, _ in entries)
    for last_use, size, entry in sorted(entries):
        is_stale = time.time() - last_use > _MAX_IDLE_SECONDS
        if (is_stale or total_bytes > _MAX_CACHE_BYTES) and _evict(entry):
            total_bytes -= size


def _evict(entry: Path) -> bool:
    """Delete an entry unless a process is writing it or has it open, and return whether it was deleted."""
    try:
        with _locked(entry, wait=False):
            if is_open(entry):
                return False
            remove_atomically(entry)
            shutil.rmtree(staging_path(entry), ignore_errors=True)  # A writer that was killed leaves this behind.
            entry.with_suffix(".lock").unlink()
    except OSError:  # The entry is locked or is not ours to delete. Neither is a reason to stop a run.
        return False
    return True


def code_version(package: Path) -> str:
    """Return a hash of the package's source, and of the versions of Python and of the libraries under it."""
    digest = xxhash.xxh3_128(repr((sys.version_info[:2], list(map(installed_version, _LIBRARIES)))).encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


CODE_VERSION = code_version(Path(__file__).parents[1])
"""It is taken at import, so that a process that outlives an upgrade never stores tokens under the new version."""
