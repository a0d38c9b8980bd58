"""Small modal screens: a text, an error, and a choice."""

from collections.abc import Mapping
from typing import ClassVar

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Label, OptionList, Static
from textual.widgets.option_list import Option

from finetune_engine.errors import FinetuneError
from finetune_tui.text import literal
from finetune_tui.views.errors import error_view


class TextDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,enter", "dismiss", "Close")]

    def __init__(self, content: RenderableType) -> None:
        super().__init__()
        self._content = content

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as frame:
            frame.border_subtitle = "Enter closes"
            yield Static(self._content)


class ErrorDialog(TextDialog):
    def __init__(self, error: FinetuneError) -> None:
        super().__init__(error_view(error))
        self.error = error


class ChoiceDialog(ModalScreen[str | None]):
    """Returns the key of the chosen label, or None after Esc."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(self, question: str, labels: Mapping[str, str]) -> None:
        super().__init__()
        self._question, self._labels = question, labels

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as frame:
            frame.border_subtitle = "Enter chooses, Esc cancels"
            yield Label(literal(self._question), classes="heading")
            yield OptionList(*(Option(literal(label)) for label in self._labels.values()), compact=True)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(list(self._labels)[event.option_index])
