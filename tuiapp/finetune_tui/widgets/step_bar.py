"""Where the user is in the wizard."""

from textual.content import Content
from textual.widgets import Static

STEPS = ("Hardware", "Model", "Data", "Plan", "Review", "Train", "Result", "Chat")


class StepBar(Static):
    def __init__(self, current: str) -> None:
        at = STEPS.index(current)
        styles = ["$text-success"] * at + ["bold reverse $text-primary"] + ["$text-muted"] * (len(STEPS) - at - 1)
        names = [Content.styled(f" {name} ", style) for name, style in zip(STEPS, styles, strict=True)]
        super().__init__(Content.styled("›", "$text-muted").join(names))
