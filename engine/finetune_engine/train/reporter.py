"""The engine's voice: events for front ends, and the same facts as lines in the log."""

from finetune_engine import events
from finetune_engine.folder import RunFolder
from finetune_engine.protocol import throttled


class Reporter:
    def __init__(self, folder: RunFolder, is_silent: bool = False) -> None:
        """Every rank but the first is silent."""
        self._folder, self._is_silent = folder, is_silent
        self._noticed: set[str] = set()
        self.progress = throttled(lambda name, fraction: self.emit(events.Phase(name=name, fraction=fraction)), 0.5)

    def emit(self, event: events.Event) -> None:
        if self._is_silent:
            return
        self._folder.emit(event)
        if line := events.describe(event):
            print(line, flush=True)

    def notice(self, message: str) -> None:
        """Each is given once."""
        if message not in self._noticed:
            self._noticed.add(message)
            self.emit(events.Notice(message=message))
