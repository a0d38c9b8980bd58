"""The wizard's lines of input, which show text only as text, and its lists. They name their Enter key in the footer."""

from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.widgets import Input, OptionList

from finetune_engine.util.text import escape_controls


class LiteralInput(Input):
    """Shows a control character as a symbol, where Textual would send it to the terminal. The value is unchanged."""

    @property
    def _value(self) -> Text:
        text = super()._value
        if not self.password:
            text.plain = escape_controls(self.value)
        return text


class Field(LiteralInput):
    """A line of input, which shows "Continue" in the footer."""

    # A screen's priority binding would do, but it overtakes the keys typed just before it.
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", "Continue")]


class Choices(OptionList):
    """A list of options, which shows "Continue" in the footer."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "select", "Continue")]
