"""An input completes a path or a name as it is typed, and the right arrow key accepts that."""

import contextlib
import itertools
import os
from collections.abc import Sequence

from textual.suggester import Suggester

from finetune_engine.util.locations import expand_home

_MAX_ENTRIES = 5000


class Completion(Suggester):
    """Suggests one of `names`, or else a file or a folder."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        super().__init__(use_cache=False, case_sensitive=True)
        self._names = names

    async def get_suggestion(self, value: str) -> str | None:
        if name := next((name for name in self._names if name.startswith(value)), None):
            return name
        folder, slash, start = value.rpartition("/")
        with contextlib.suppress(OSError, ValueError), os.scandir(expand_home(folder + slash or ".")) as entries:
            found = sorted(
                f"{entry.name}/" if entry.is_dir() else entry.name
                for entry in itertools.islice(entries, _MAX_ENTRIES)
                if entry.name.startswith(start) and entry.name.isprintable() and (start or entry.name[0] != ".")
            )
            return folder + slash + found[0] if found else None
        return None
