"""This module runs the guide in a notebook, with the platform's token, data and disk, and a monitor in the cell."""

import contextlib
import html
import importlib
import os
import tempfile
import time
from pathlib import Path

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.events import format_metrics, format_number
from finetune_engine.hardware.platforms import detect_platform
from finetune_engine.runs.state import RunState
from finetune_engine.util.locations import model_cache_dir
from finetune_engine.util.text import escape_controls
from finetune_tui.guide.check import FailedRunError, offer_full_check
from finetune_tui.guide.dialogue import say
from finetune_tui.guide.flow import guide
from finetune_tui.views.curves import Curve, held_out_curve, latest_metrics, main_figure, training_curve
from finetune_tui.views.runs import memory_text, speed_and_eta, steps_done

_KAGGLE_INPUT = Path("/kaggle/input")
_WIDTH = 640
_HEIGHT = 180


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


def monitor_html(state: RunState) -> str:
    """Return a run's progress, loss chart, memory, sample replies and notices as HTML."""

    def escaped(line: str) -> str:
        return html.escape(escape_controls(line))

    latest = {"loss": state.last_step, "held-out": state.last_eval} if main_figure(state) == "loss" else {}
    losses = [f"{name} {format_number(event.loss)}" for name, event in latest.items() if event]
    losses.append(format_metrics(latest_metrics(state)))
    headline = [state.phase.name if state.phase and state.status == "running" else state.status, steps_done(state)]
    parts = [f"<b>{escaped(' · '.join(filter(None, [*headline, *losses, *speed_and_eta(state)])))}</b>", _chart(state)]
    for device in state.memory:
        meter = f'<meter value="{device.used_bytes}" max="{device.capacity_bytes}" style="width:14em"></meter>'
        parts.append(f"{meter} {escaped(device.name)}: {memory_text(state, device)}")
    parts += [escaped(f"{sample.prompt} → {sample.reply} (reference: {sample.reference})") for sample in state.samples]
    parts += [escaped(f"! {notice}") for notice in state.notices[-5:]]
    # Without these classes, a notebook would typeset whatever stands between two dollar signs.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "".join(f"<div>{part}</div>" for part in parts) + "</div>"


def _chart(state: RunState) -> str:
    """Return the loss or the reward as a line, and its held-out values as dots, in an SVG image."""
    training = training_curve(state)
    held_out = held_out_curve(state)
    highest = max(training.values.max(initial=0), held_out.values.max(initial=0)) or 1
    lowest = min(training.values.min(initial=0), held_out.values.min(initial=0))
    last_step = state.start.total_steps if state.start else 1

    def pixels(curve: Curve) -> list[tuple[float, float]]:
        # The margins are 40 pixels on the left, for the labels, and 10 on the other sides.
        x = 40 + curve.steps / last_step * (_WIDTH - 50)
        y = 10 + (highest - curve.values) / (highest - lowest) * (_HEIGHT - 20)
        return list(zip(x, y, strict=True))

    line = " ".join(f"{x:.0f},{y:.0f}" for x, y in pixels(training))
    dots = "".join(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="darkorange"/>' for x, y in pixels(held_out))
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="{main_figure(state).capitalize()}" '
        'font-size="12" fill="currentColor">'
        f'<text y="14">{highest:.2f}</text><text y="{_HEIGHT - 8}">{lowest:.2g}</text>'
        f'<path d="M40 10V{_HEIGHT - 10}H{_WIDTH - 10}" fill="none" stroke="grey"/>'
        f'<polyline points="{line}" fill="none" stroke="steelblue" stroke-width="2"/>{dots}</svg>'
    )
