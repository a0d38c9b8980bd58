"""Hardware: what this box has."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Label, Static

from finetune_engine.hardware import detect
from finetune_tui.draft import Draft
from finetune_tui.screens.model import ModelScreen
from finetune_tui.screens.step import Step
from finetune_tui.views.hardware import hardware_view


class HardwareScreen(Step):
    STEP = "Hardware"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "next", "Continue"),
        Binding("r", "detect", "Look again"),
    ]

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft = draft

    def compose_body(self) -> ComposeResult:
        yield Label("This box", classes="heading")
        yield VerticalScroll(Static(id="hardware"))

    def on_mount(self) -> None:
        self.action_detect()

    def action_detect(self) -> None:
        self._draft.box = detect()
        self.query_one("#hardware", Static).update(hardware_view(self._draft.box))

    def action_next(self) -> None:
        self.app.push_screen(ModelScreen(self._draft))
