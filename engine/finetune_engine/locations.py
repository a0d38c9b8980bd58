"""Where finetune-tui keeps its own files. `FINETUNE_HOME` moves them all."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """Holds only what can be rebuilt, so it may be deleted whenever no run is live."""
    home = os.environ.get("FINETUNE_HOME")
    return Path(home, "cache") if home else platformdirs.user_cache_path("finetune-tui")


def state_dir() -> Path:
    home = os.environ.get("FINETUNE_HOME")
    return Path(home, "state") if home else platformdirs.user_state_path("finetune-tui")


def expand_home(path: str | Path) -> Path:
    """Unlike pathlib's, this leaves "~name" alone where there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
