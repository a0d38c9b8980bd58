"""The engine's voice: events for front ends, the same facts as lines in the log, and figures for trackers."""

import contextlib
from collections.abc import Iterator

from finetune_engine.contract import events
from finetune_engine.contract.errors import redact, summarise
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.train.trackers import OPENERS, Tracker, figures_in
from finetune_engine.util.progress import throttled


class Reporter:
    def __init__(self, folder: RunFolder, is_silent: bool = False) -> None:
        """Every rank but the first is silent."""
        self._folder, self._is_silent = folder, is_silent
        self._noticed: set[str] = set()
        self._trackers: dict[str, Tracker] = {}
        self.progress = throttled(lambda name, fraction: self.emit(events.Phase(name=name, fraction=fraction)), 0.5)

    def emit(self, event: events.Event) -> None:
        if self._is_silent:
            return
        self._folder.emit(event)
        if line := events.describe(event):
            print(line, flush=True)
        if isinstance(event, events.Step | events.Eval):
            for name, tracker in list(self._trackers.items()):
                with self._never_failing(name):
                    tracker.log(event.step, figures_in(event))

    def notice(self, message: str) -> None:
        """Each is given once."""
        if message not in self._noticed:
            self._noticed.add(message)
            self.emit(events.Notice(message=redact(message)))

    @contextlib.contextmanager
    def tracking(self, spec: Spec) -> Iterator[None]:
        for name in () if self._is_silent else spec.report_to:
            with self._never_failing(name):
                self._trackers[name] = OPENERS[name](self._folder, spec)
        try:
            yield
        finally:
            for opened, tracker in list(self._trackers.items()):
                with self._never_failing(opened):
                    tracker.close()

    @contextlib.contextmanager
    def _never_failing(self, tracker: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A lost connection must not cost a run.
            self._trackers.pop(tracker, None)
            self.notice(f"Reporting to {tracker} has ended, and training goes on: {summarise(error)}")
