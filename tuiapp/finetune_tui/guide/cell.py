"""This module runs the guide in a notebook, with the platform's data and disk, and a monitor in the cell."""

import os
import tempfile
import time
from pathlib import Path

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.hardware.platforms import detect_platform
from finetune_engine.runs.state import RunState
from finetune_engine.util.locations import kaggle_inputs_dir, model_cache_dir
from finetune_tui.draft import Draft, Settings
from finetune_tui.guide.dialogue import is_in_notebook, is_unattended, say
from finetune_tui.guide.flow import FailedRunError, guide, offer_full_check
from finetune_tui.guide.monitor import monitor_html
from finetune_tui.guide.unattended import train_unattended


def guide_in_cell(settings: Settings, unattended: bool | None) -> str | None:
    """Lead a run from a notebook cell, or come back to an earlier one. Return its folder."""
    move_model_cache()
    if is_unattended() if unattended is None else unattended:
        return _train_and_draw(settings)
    try:
        Draft(dict(settings)).request()  # No question could mend a mistyped setting.
        return str(guide(_watch, [kaggle_inputs_dir()], settings).path)
    except FinetuneError as error:  # A traceback would bury it.
        say(error.title, error.cause, error.next_step)
        if isinstance(error, FailedRunError):
            offer_full_check()
        return None


def move_model_cache() -> None:
    """Keep the model cache out of a folder with a quota."""
    platform = detect_platform()
    if platform and platform.quota_bytes and not platform.deletes(model_cache_dir()):
        os.environ["HF_HUB_CACHE"] = str(Path(tempfile.gettempdir(), "huggingface-hub"))


def _train_and_draw(settings: Settings) -> str:
    """Train with no questions, and draw the charts once at the end. An error fails the cell, and so the notebook."""
    try:
        state = train_unattended(Draft(dict(settings)), [kaggle_inputs_dir()])
        if is_in_notebook():
            from IPython.display import HTML, display

            display(HTML(monitor_html(state)))
        if bad_result := state.bad_result():
            raise bad_result
    except FinetuneError as error:
        say("", error.title, error.cause, error.next_step)
        raise error.with_traceback(None) from None
    return str(state.folder.path)


def _watch(state: RunState) -> None:
    from IPython.display import HTML, display

    state.refresh()
    shown = display(HTML(monitor_html(state)), display_id=True)
    while state.status == "running":
        time.sleep(1)
        if state.refresh() or state.status != "running":
            shown.update(HTML(monitor_html(state)))
