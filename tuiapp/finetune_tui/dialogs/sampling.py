"""This dialog sets the chat's system prompt and sampling."""

from typing import ClassVar

from pydantic import ValidationError
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup
from textual.screen import ModalScreen
from textual.widgets import Input, Label, Static

from finetune_engine.contract.chat import Sampling
from finetune_tui.text import literal
from finetune_tui.widgets.field import LiteralInput

_FIELDS = {
    "system_prompt": ("System", "None"),
    "temperature": ("Temperature", "0 is greedy; 0.7 is lively"),
    "top_p": ("Top-p", "1 keeps every token"),
    "max_tokens": ("Max tokens", "1,024; for plain text, 128"),
}
"""The label and the placeholder of each field."""


class SamplingDialog(ModalScreen[Sampling | None]):
    """Returns the new sampling settings, or None after Esc."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(self, sampling: Sampling, trained_with: str | None) -> None:
        super().__init__()
        system_prompt = trained_with if sampling.system_prompt is None else sampling.system_prompt
        self._values = sampling.model_dump(exclude_defaults=True) | {"system_prompt": system_prompt or ""}

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as frame:
            frame.border_title = "Chat settings"
            frame.border_subtitle = "Tab moves, Enter applies, Esc cancels"
            for key, (label, hint) in _FIELDS.items():
                with HorizontalGroup(classes="field"):
                    yield Label(label)
                    yield LiteralInput(str(self._values.get(key, "")), hint, id=key, compact=True)
            yield Static(id="error")

    def on_input_submitted(self) -> None:
        given = {field.id: field.value for field in self.query(Input) if field.value or field.id == "system_prompt"}
        try:
            self.dismiss(Sampling.model_validate(given))
        except ValidationError as error:
            messages = (f"{_FIELDS[str(detail['loc'][0])][0]}: {detail['msg']}." for detail in error.errors())
            self.query_one("#error", Static).update(literal(" ".join(messages), "red"))
