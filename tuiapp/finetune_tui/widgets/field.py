"""These widgets name their Enter key in the footer."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input, OptionList


class Field(Input):
    """A line of input, which shows "Continue" in the footer."""

    # A screen's priority binding would do, but it overtakes the keys typed just before it.
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", "Continue")]


class Choices(OptionList):
    """A list of options, which shows "Continue" in the footer."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "select", "Continue")]
