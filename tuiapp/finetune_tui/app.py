"""The Textual application: the stack of screens, and the worker process that they share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from rich.text import Text
from rich.traceback import Traceback
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.screen import ModalScreen, Screen

from finetune_engine.contract.errors import redact
from finetune_tui.colours import DARK, LIGHT, AlwaysStyled

if TYPE_CHECKING:
    from finetune_engine.contract.run_folder import RunFolder
    from finetune_engine.worker.client import Worker


class FinetuneApp(App[int]):
    TITLE = "finetune-tui"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f1", "help", "Help", priority=True),
        Binding("ctrl+p", "command_palette", "Search the commands", show=False, priority=True),
        Binding("f9", "toggle_theme", "Light or dark", show=False, priority=True),
        Binding("ctrl+q", "quit", "Quit", show=False, priority=True),
    ]
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (120, "wide")]  # noqa: RUF012 - Textual declares it so

    def __init__(self, first_screen: Callable[[], Screen[None]] | None = None) -> None:
        """With no `first_screen`, this is the wizard."""
        super().__init__()
        self._first_screen = first_screen
        self._engine: Worker | None = None
        self.ansi_theme_dark, self.ansi_theme_light = DARK, LIGHT
        self._no_colour_guard = [AlwaysStyled()] if self.no_color else []
        self._is_quitting = False
        self.watched: set[RunFolder] = set()

    def on_mount(self) -> None:
        from finetune_tui.screens.home import HomeScreen

        self.push_screen((self._first_screen or HomeScreen)())
        if self._first_screen is None:  # Its imports take seconds, which pass while the first screens are read.
            self.call_after_refresh(self.engine)

    def on_unmount(self) -> None:
        self.release_engine()

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*self._no_colour_guard, *super().get_line_filters()]

    def action_help(self) -> None:
        from finetune_tui.screens.dialogs import TextDialog
        from finetune_tui.screens.help import help_view

        if not isinstance(self.screen, ModalScreen):
            self.push_screen(TextDialog(help_view(self.screen)))

    def action_toggle_theme(self) -> None:
        self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    async def action_quit(self) -> None:
        """Asks what is to become of a run that is training; asked twice, it leaves the run alone."""
        from finetune_tui.screens.dialogs import ChoiceDialog

        def leave(answer: str | None) -> None:
            self._is_quitting = False
            for folder in live if answer == "stop" else []:
                folder.request_stop()
            if answer:
                self.exit(0)

        if self._is_quitting or not (live := [folder for folder in self.watched if folder.is_live()]):
            self.exit(0)
            return
        self._is_quitting = True
        labels = {
            "leave": "Leave it running; finetune-tui finds it again",
            "stop": "Save and stop it",
            "": "Do not quit",
        }
        self.push_screen(ChoiceDialog(f"{', '.join(folder.path.name for folder in live)} is training.", labels), leave)

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        from finetune_tui.screens.help import actions_of

        for node, binding, *_ in actions_of(screen):
            if binding.action != "command_palette":
                run = partial(self.run_action, binding.action, node)
                keys = f"Key: {binding.key_display or binding.key}"
                yield SystemCommand(binding.description, ". ".join(filter(None, (binding.tooltip, keys))), run)

    def run_to_status(self) -> int:
        try:
            return self.run() or self.return_code or 0
        finally:
            self.release_engine()

    def engine(self) -> "Worker":
        """The worker process, started again if it has ended."""
        from finetune_engine.worker.client import Worker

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
