"""These widgets frame each screen: the step bar above it, and the activity line below it."""

from textual.app import ComposeResult
from textual.containers import HorizontalGroup
from textual.content import Content
from textual.widgets import Label, ProgressBar, Static

from finetune_tui.text import literal, progress_text

_STEPS = ("Job", "Model", "Data", "Plan", "Review", "Train", "Result", "Chat")


class Activity(HorizontalGroup):
    """Says what is being waited for, with a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        # They are kept, since a request may end while the app closes, when a query no longer finds them.
        self._label = Label()
        self._bar = ProgressBar(show_eta=False, show_percentage=False)

    def compose(self) -> ComposeResult:
        yield self._label
        yield self._bar

    def show(self, name: str, fraction: float | None) -> None:
        self.visible = True
        self._label.update(literal(progress_text(name, fraction)))
        self._bar.update(total=None if fraction is None else 1, progress=fraction or 0)

    def clear(self) -> None:
        self.visible = False
        self._bar.update(total=1, progress=0)  # Stops the animation.


class StepBar(Static):
    """Names the wizard's steps, and highlights the current one."""

    def __init__(self, current: str) -> None:
        names = []
        for index, name in enumerate(_STEPS):
            if name == current:
                style = "bold reverse $text-primary"
            else:
                style = "$text-success" if index < _STEPS.index(current) else "$text-muted"
            names.append(Content.styled(f" {name} ", style))
        super().__init__(Content.styled("›", "$text-muted").join(names))
