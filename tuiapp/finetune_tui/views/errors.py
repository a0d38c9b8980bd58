"""These views show an error: its title, its cause, and what to do next."""

import re

from rich.text import Text

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.spec import KEYS
from finetune_tui.text import literal

_UNMISTAKABLE_KEYS = [re.escape(key) for key in KEYS if "_" in key or "." in key]
_SETTING = re.compile(rf"--set |\b(\w+=\w|{'|'.join(_UNMISTAKABLE_KEYS)}|task unset)")


def error_view(error: FinetuneError) -> Text:
    return Text("\n").join([literal(error.title, "bold red"), literal(error.cause), literal(error.next_step, "bold")])


def in_wizard_terms(advice: str, settings_key: str) -> str:
    """Return advice that was written for the commands, so that it can be followed on a screen with this key."""
    if not _SETTING.search(advice):
        return advice
    reworded = advice.replace("--set ", "the setting ")
    return f"{reworded} {settings_key} opens the settings."
