"""The line that says what is being waited for."""

from textual.app import ComposeResult
from textual.containers import HorizontalGroup
from textual.widgets import Label, ProgressBar

from finetune_tui.text import literal, progress_text


class Activity(HorizontalGroup):
    def compose(self) -> ComposeResult:
        yield Label()
        yield ProgressBar(show_eta=False, show_percentage=False)

    def show(self, name: str, fraction: float | None) -> None:
        self.visible = True
        self.query_one(Label).update(literal(progress_text(name, fraction)))
        self.query_one(ProgressBar).update(total=None if fraction is None else 1, progress=fraction or 0)

    def clear(self) -> None:
        self.visible = False
        self.query_one(ProgressBar).update(total=1, progress=0)  # Stops the animation.
