"""A line of input and a list, whose Enter key is named in the footer."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input, OptionList


class Field(Input):
    # A screen's priority binding would do, but it overtakes the keys typed just before it.
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", "Continue")]


class Choices(OptionList):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "select", "Continue")]
