"""These bars and sparklines show their whole length, and their parts, even where there is no colour."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.text import Text

_LEVELS = "▁▂▃▄▅▆▇█"


class Part(NamedTuple):
    """One section of a stacked bar."""

    value: float
    colour: str
    fill: str = "█"


@dataclass(frozen=True)
class StackedBar:
    """Draws parts end to end, as shares of `total`."""

    parts: Sequence[Part]
    total: float
    width: int | None = None
    """The width in columns. With None, the bar takes all the room there is."""

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(4, self.width or options.max_width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(self.width or options.max_width, options.max_width)
        bar = Text(no_wrap=True)
        so_far = 0.0
        for part in self.parts:
            so_far += part.value
            min_end = 1 if so_far > 0 else 0  # Anything above zero shows.
            end = min(width, max(min_end, round(width * so_far / (self.total or 1))))
            bar.append(part.fill * (end - len(bar)), part.colour)
        yield bar.append("░" * (width - len(bar)), "bright_black")


def bar(value: float, total: float, colour: str, width: int | None = None) -> StackedBar:
    return StackedBar([Part(value, colour)], total, width)


@dataclass(frozen=True)
class Sparkline:
    """Draws values on one line, from zero to `top`. Each column shows the highest of its values."""

    values: Sequence[float]
    top: float
    colour: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(4, options.max_width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        count = len(self.values)
        width = options.max_width
        line = ""
        for column in range(width):
            start = column * count // width
            end = max(start + 1, (column + 1) * count // width)
            height = max(self.values[start:end], default=0) / (self.top or 1)
            line += _LEVELS[max(0, min(len(_LEVELS) - 1, int(height * len(_LEVELS))))]
        yield Text(line, self.colour, no_wrap=True)
