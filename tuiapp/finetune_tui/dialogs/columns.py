"""The question of which columns to train on."""

from collections.abc import Callable, Sequence

from textual.app import App

from finetune_tui.dialogs.basic import ChoiceDialog
from finetune_tui.draft import NO_COLUMNS

ColumnKeys = dict[str, str | None]

_PLAIN_TEXT = ""
"""No column has this name."""


def ask_for_columns(
    app: App[int],
    columns: Sequence[str],
    likely: tuple[Sequence[str], Sequence[str]],
    on_answer: Callable[[ColumnKeys], object],
) -> None:
    """Ask for the prompt and then the reply. The `likely` columns for each are listed first."""

    def listed(first: Sequence[str], without: str | None = None) -> dict[str, str]:
        return {column: column for column in (*first, *columns) if column != without}

    def ask_last(prompt: str | None) -> None:
        if prompt is None:
            return
        is_text = prompt == _PLAIN_TEXT

        def answer(column: str | None) -> None:
            if column is not None:
                pair = {"columns.prompt": prompt, "columns.response": column}
                on_answer(NO_COLUMNS | ({"columns.text": column} if is_text else pair))

        question = "Which column holds the text?" if is_text else "Which column holds the reply to learn?"
        app.push_screen(ChoiceDialog(question, listed(() if is_text else likely[1], without=prompt)), answer)

    prompts = (listed(likely[0]) if len(columns) > 1 else {}) | {_PLAIN_TEXT: "(None: train on plain text)"}
    app.push_screen(ChoiceDialog("Which column holds the prompt?", prompts), ask_last)
