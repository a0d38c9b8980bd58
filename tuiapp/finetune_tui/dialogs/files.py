"""Asks for a file in a browser of folders."""

from collections.abc import Callable

from textual.app import App

from finetune_engine.util.locations import expand_home


def ask_for_file(app: App[int], typed: str, on_answer: Callable[[str], None]) -> None:
    """Start in the folder of what has been typed. After Esc, `on_answer` is not called."""
    from textual_fspicker import FileOpen

    beside = expand_home(typed).parent
    dialog = FileOpen(beside if beside.is_dir() else ".", "Choose a data file")
    app.push_screen(dialog, lambda path: on_answer(str(path)) if path else None)
