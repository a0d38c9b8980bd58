"""The Textual application: the stack of screens, and the worker process that they share."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from rich.text import Text
from rich.traceback import Traceback
from textual.app import App
from textual.binding import Binding, BindingType
from textual.screen import Screen

from finetune_engine.errors import redact

if TYPE_CHECKING:
    from finetune_engine.runs.client import Worker


class FinetuneApp(App[int]):
    TITLE = "finetune-tui"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+q", "quit", "Quit", priority=True)]

    def __init__(self, first_screen: Callable[[], Screen[None]] | None = None) -> None:
        """With no `first_screen`, this is the wizard."""
        super().__init__()
        self._first_screen = first_screen
        self._engine: Worker | None = None

    def on_mount(self) -> None:
        from finetune_tui.screens.home import HomeScreen

        self.push_screen((self._first_screen or HomeScreen)())
        if self._first_screen is None:  # Its imports take seconds, which pass while the first screens are read.
            self.call_after_refresh(self.engine)

    def on_unmount(self) -> None:
        self.release_engine()

    def run_to_status(self) -> int:
        try:
            return self.run() or self.return_code or 0
        finally:
            self.release_engine()

    def engine(self) -> "Worker":
        """The worker process, started again if it has ended."""
        from finetune_engine.runs.client import Worker

        if self._engine is None or not self._engine.is_alive:
            self.release_engine()
            self._engine = Worker()
        return self._engine

    def cancel_request(self) -> None:
        if self._engine:
            self._engine.cancel()

    def release_engine(self) -> None:
        """End the worker process, which frees all that it holds on a GPU."""
        if self._engine:
            self._engine.close()
            self._engine = None

    def deliver(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Have the interface run `callback`, from any thread and without waiting for it."""
        with contextlib.suppress(RuntimeError):  # The application has closed.
            self.call_later(callback, *arguments)

    def _fatal_error(self) -> None:
        # Textual's own report prints local variables, which could hold a token.
        with self.console.capture() as report:
            self.console.print(Traceback(show_locals=False))
        self._exit_renderables.append(Text.from_ansi(redact(report.get())))
        self._close_messages_no_wait()
