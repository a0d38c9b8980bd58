"""These functions make text from users, files and models safe to show: never markup, never a terminal command."""

from rich.text import Text

from finetune_engine.util.text import escape_controls


def literal(text: str, style: str = "") -> Text:
    """Return the text as a Rich `Text`, in which neither markup nor escape codes act."""
    return Text(escape_controls(text), style)


def progress_text(name: str, fraction: float | None) -> str:
    return name if fraction is None else f"{name} {fraction:.0%}"
