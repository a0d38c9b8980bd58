"""What the wizard's screens share: their frame, going back, and slow work off the interface's thread."""

import threading
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import Screen
from textual.widgets import Footer

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.util.progress import Progress
from finetune_engine.worker.client import Worker
from finetune_tui.app import FinetuneApp
from finetune_tui.screens.dialogs import ErrorDialog
from finetune_tui.widgets.activity import Activity
from finetune_tui.widgets.step_bar import StepBar

Result = TypeVar("Result")


class Step(Screen[None]):
    STEP: ClassVar[str]
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "Back", tooltip="Back, which cancels what is being waited for")
    ]

    app = getters.app(FinetuneApp)
    _request: object | None = None

    def compose(self) -> ComposeResult:
        yield StepBar(self.STEP)
        with Vertical(id="body"):
            yield from self.compose_body()
        yield Activity()
        yield Footer(compact=True, show_command_palette=False)

    def compose_body(self) -> ComposeResult:
        raise NotImplementedError

    def action_back(self) -> None:
        self.abandon_request()
        if len(self.app.screen_stack) > 2:
            self.app.pop_screen()
        else:
            self.app.exit(0)

    @property
    def is_waiting(self) -> bool:
        return self._request is not None

    def ask(
        self,
        activity: str,
        work: Callable[[Worker, Progress], Result],
        on_result: Callable[[Result], object],
        on_error: Callable[[FinetuneError], object] | None = None,
    ) -> None:
        """Do `work` with the worker process. It replaces the request before it, whose outcome is dropped."""
        self.abandon_request()
        request = self._request = object()
        app, engine, line = self.app, self.app.engine(), self.query_one(Activity)

        def if_current(callback: Callable[..., object], *arguments: Any) -> None:
            if self._request is request and self.is_attached:
                callback(*arguments)

        def finish(callback: Callable[[Any], object], outcome: object) -> None:
            self._request = None
            line.clear()
            callback(outcome)

        def run() -> None:
            try:
                result = work(engine, lambda *update: app.deliver(if_current, line.show, *update))
            except FinetuneError as error:
                app.deliver(if_current, finish, on_error or self.show_error, error)
            except Exception as error:  # Nothing else would report it, and the screen would wait for ever.
                bug = FinetuneError.unexpected(error, "This is a bug in finetune-tui; please report it.")
                app.deliver(if_current, finish, on_error or self.show_error, bug)
            else:
                app.deliver(if_current, finish, on_result, result)

        line.show(activity, None)
        # A daemon, unlike Textual's thread workers, so that quitting never waits for it.
        threading.Thread(target=run, daemon=True).start()

    def abandon_request(self) -> None:
        if self.is_waiting:
            self._request = None
            self.app.cancel_request()
            self.query_one(Activity).clear()

    def show_error(self, error: FinetuneError) -> None:
        self.app.push_screen(ErrorDialog(error))
