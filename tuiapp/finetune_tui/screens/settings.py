"""Changing one spec key."""

from typing import ClassVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from finetune_engine.errors import InputError
from finetune_engine.plan.options import Option
from finetune_engine.spec import KEYS
from finetune_tui.draft import Draft
from finetune_tui.text import literal

_ASKED_ON_OTHER_SCREENS = (
    "model",
    "data",
    "method",
    "system_prompt",
    "columns.prompt",
    "columns.response",
    "columns.text",
)
_FIRST = ("learning_rate", "epochs", "max_steps", "batch_size", "max_length", "lora.rank", "precision")


class SettingsDialog(ModalScreen[dict[str, str] | None]):
    """Returns the key with its new value, which is empty where the planner is to choose again."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Cancel"),
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
    ]

    field = getters.query_one(Input)
    choices = getters.query_one(OptionList)
    reason = getters.query_one("#reason", Static)

    def __init__(self, draft: Draft, option: Option | None) -> None:
        super().__init__()
        self._draft = draft
        self._values = (option.spec if option else draft.request()).by_key()
        self._reasons = option.choices if option else {}
        self._keys = [key for key in dict.fromkeys((*_FIRST, *KEYS)) if key not in _ASKED_ON_OTHER_SCREENS]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as frame:
            frame.border_title = "Settings"
            frame.border_subtitle = "↑↓ picks, Enter applies, Esc closes"
            choices = OptionList(*map(self._label, self._keys), compact=True)
            choices.can_focus = False
            yield choices
            yield Input(placeholder="Empty: the planner chooses")
            yield Static(id="reason")

    def action_move(self, by: int) -> None:
        self.choices.highlighted = ((self.choices.highlighted or 0) + by) % len(self._keys)

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        key = self._keys[event.option_index]
        self.field.border_title = key
        self.field.value = str(self._draft.settings.get(key, ""))
        self.field.select_all()
        self.reason.update(literal(self._reasons.get(key, ""), "dim"))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        change = {self._keys[self.choices.highlighted or 0]: event.value.strip()}
        try:
            self._draft.request(change)
        except InputError as error:
            self.reason.update(literal(error.cause, "red"))
        else:
            self.dismiss(change)

    def _label(self, key: str) -> Text:
        value = self._values[key]
        shown = ",".join(value) if isinstance(value, list) else "" if value is None else str(value)
        return Text.assemble(f"{key:26}", literal(shown), ("  set by you" * (key in self._draft.settings), "dim"))
