"""Two dialogs ask which columns to train on."""

from collections.abc import Callable, Sequence

from textual.app import App

from finetune_tui.dialogs.basic import ChoiceDialog
from finetune_tui.draft import NO_COLUMNS

ColumnKeys = dict[str, str | None]

_PLAIN_TEXT = ""
"""The key of the choice to train on plain text. No column has this name."""


def ask_for_columns(
    app: App[int],
    columns: Sequence[str],
    likely_prompts: Sequence[str],
    likely_responses: Sequence[str],
    on_answer: Callable[[ColumnKeys], object],
) -> None:
    """Ask for the prompt's column and then the reply's, and pass the spec keys to `on_answer`.

    The likely columns are listed first. After Esc, `on_answer` is not called.
    """

    def labels(first: Sequence[str], without: str | None = None) -> dict[str, str]:
        return {column: column for column in (*first, *columns) if column != without}

    def use_text(column: str | None) -> None:
        if column is not None:
            on_answer(NO_COLUMNS | {"columns.text": column})

    def use_prompt(prompt: str | None) -> None:
        def use_response(response: str | None) -> None:
            if response is not None:
                on_answer(NO_COLUMNS | {"columns.prompt": prompt, "columns.response": response})

        if prompt == _PLAIN_TEXT:
            app.push_screen(ChoiceDialog("Which column holds the text?", labels((), without=prompt)), use_text)
        elif prompt is not None:
            responses = labels(likely_responses, without=prompt)
            app.push_screen(ChoiceDialog("Which column holds the reply to learn?", responses), use_response)

    prompts = labels(likely_prompts) if len(columns) > 1 else {}
    prompts[_PLAIN_TEXT] = "(None: train on plain text)"
    app.push_screen(ChoiceDialog("Which column holds the prompt?", prompts), use_prompt)
