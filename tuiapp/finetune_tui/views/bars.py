"""Bars and sparklines. They show their whole length, and their parts, where there is no colour."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.text import Text

_LEVELS = "▁▂▃▄▅▆▇█"


class Part(NamedTuple):
    value: float
    colour: str
    fill: str = "█"


@dataclass(frozen=True)
class StackedBar:
    parts: Sequence[Part]
    total: float
    width: int | None = None
    """None takes all the room there is."""

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(4, self.width or options.max_width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, bar, so_far = min(self.width or options.max_width, options.max_width), Text(no_wrap=True), 0.0
        for part in self.parts:
            so_far += part.value
            end = min(width, max(so_far > 0, round(width * so_far / (self.total or 1))))
            bar.append(part.fill * (end - len(bar)), part.colour)
        yield bar.append("░" * (width - len(bar)), "bright_black")


def bar(value: float, total: float, colour: str, width: int | None = None) -> StackedBar:
    return StackedBar([Part(value, colour)], total, width)


@dataclass(frozen=True)
class Sparkline:
    values: Sequence[float]
    top: float
    colour: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(4, options.max_width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        count, width = len(self.values), options.max_width
        columns = [
            self.values[n * count // width : max(n * count // width + 1, (n + 1) * count // width)]
            for n in range(width)
        ]
        heights = (max(column, default=0) / (self.top or 1) for column in columns)
        yield Text("".join(_LEVELS[max(0, min(7, int(height * 8)))] for height in heights), self.colour, no_wrap=True)
