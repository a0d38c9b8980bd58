"""These themes say what the named colours of the views become on a dark or a light background."""

from rich.segment import Segment
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.color import Color
from textual.filter import LineFilter


def _theme(background: str, foreground: str, grey: str, *red_to_cyan: str) -> TerminalTheme:
    """Return a theme from hex codes. `red_to_cyan` are the six ANSI colours: red, green, yellow, blue and so on."""
    back = Color.parse(background).rgb
    fore = Color.parse(foreground).rgb
    colours = [Color.parse(code).rgb for code in red_to_cyan]
    return TerminalTheme(back, fore, normal=[back, *colours, fore], bright=[Color.parse(grey).rgb, *colours, fore])


DARK = _theme("#121212", "#e0e0e0", "#5c6370", "#f0717a", "#8ccf7e", "#e9b65c", "#5c9cf5", "#b98ae8", "#56c7d6")
LIGHT = _theme("#e0e0e0", "#1f1f1f", "#8a8f98", "#b3202c", "#1c6b2a", "#8a5300", "#1a55b8", "#7138a8", "#00687a")

RUN_COLOURS = ("cyan", "yellow", "magenta", "green", "red")
"""The colours that tell runs apart when they are compared on one chart."""


class AlwaysStyled(LineFilter):
    """Gives every segment a style.

    Textual's filter for NO_COLOR crashes on a segment with no style, which a chart has until it is laid out.
    """

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(text, style or Style(), control) for text, style, control in segments]
