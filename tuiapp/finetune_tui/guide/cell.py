"""This module runs the guide in a notebook, with the platform's token, data and disk, and a monitor in the cell."""

import contextlib
import importlib
import os
import tempfile
import time
from pathlib import Path

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.hardware.platforms import detect_platform
from finetune_engine.runs.state import RunState
from finetune_engine.util.locations import model_cache_dir
from finetune_tui.guide.check import FailedRunError, offer_full_check
from finetune_tui.guide.dialogue import say
from finetune_tui.guide.flow import guide
from finetune_tui.guide.monitor import monitor_html

_KAGGLE_INPUT = Path("/kaggle/input")


def notebook() -> str | None:
    """Guide a run from a notebook cell, or come back to the one that is training. Return its folder."""
    configure_for_platform()
    try:
        return str(guide(_watch, [_KAGGLE_INPUT]).path)
    except FinetuneError as error:  # A traceback would bury it.
        say(error.title, error.cause, error.next_step)
        if isinstance(error, FailedRunError):
            offer_full_check()
        return None


def configure_for_platform() -> None:
    """Pass on the notebook's Hub token, and keep the model cache out of a folder with a quota.

    Only the notebook's own kernel can read its secrets, so the token is handed on through the environment.
    """
    if "HF_TOKEN" not in os.environ and (token := _stored_token()):
        os.environ["HF_TOKEN"] = token
    platform = detect_platform()
    if platform and platform.quota_bytes and not platform.deletes(model_cache_dir()):
        os.environ["HF_HUB_CACHE"] = str(Path(tempfile.gettempdir(), "huggingface-hub"))


def _stored_token() -> str | None:
    # Each raises errors of its own where there is no such secret, or no permission to read it.
    with contextlib.suppress(Exception):
        return str(importlib.import_module("kaggle_secrets").UserSecretsClient().get_secret("HF_TOKEN"))
    with contextlib.suppress(Exception):
        return str(importlib.import_module("google.colab.userdata").get("HF_TOKEN"))
    return None


def _watch(state: RunState) -> None:
    from IPython.display import HTML, display

    state.refresh()
    shown = display(HTML(monitor_html(state)), display_id=True)
    while state.status == "running":
        time.sleep(1)
        if state.refresh() or state.status != "running":
            shown.update(HTML(monitor_html(state)))
