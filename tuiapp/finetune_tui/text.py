"""Text from users, files and models, made safe to show: it is never read as markup or as terminal commands."""

from rich.text import Text

_C0 = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
_C1 = dict.fromkeys(range(0x80, 0xA0), "\ufffd")
_SURROGATES = dict.fromkeys(range(0xD800, 0xE000), "\ufffd")
_VISIBLE = _C0 | _C1 | _SURROGATES | {0x7F: "\u2421"}


def harmless(text: str) -> str:
    """Control characters become their visible symbols, so that an escape code reads as ␛[31m."""
    return text.translate(_VISIBLE)


def literal(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


def progress_text(name: str, fraction: float | None) -> str:
    return name if fraction is None else f"{name} {fraction:.0%}"
