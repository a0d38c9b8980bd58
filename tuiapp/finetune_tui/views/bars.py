"""A horizontal bar. Unlike Rich's own, it shows its whole length where there is no colour."""

from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.text import Text


@dataclass(frozen=True)
class Bar:
    value: float
    total: float
    colour: str
    width: int | None = None
    """None takes all the room there is."""

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(4, self.width or options.max_width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(self.width or options.max_width, options.max_width)
        filled = min(width, max(self.value > 0, round(width * self.value / (self.total or 1))))
        yield Text.assemble(("█" * filled, self.colour), ("░" * (width - filled), "bright_black"))
