"""This view shows an error: its title, its cause, and what to do next."""

from rich.text import Text

from finetune_engine.contract.errors import FinetuneError
from finetune_tui.text import literal


def error_view(error: FinetuneError) -> Text:
    return Text("\n").join([literal(error.title, "bold red"), literal(error.cause), literal(error.next_step, "bold")])
