"""Training and held-out loss."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from textual_plot import HiResMode, PlotWidget

from finetune_engine.events import Eval, Step, format_number
from finetune_engine.runs.state import RunState

_MAX_POINTS = 400


class LossChart(PlotWidget, can_focus=False):
    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)
        self.border_title = "Loss"

    def on_mount(self) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, 7

    def show(self, state: RunState) -> None:
        steps, losses = _points(state.steps)
        held_out_steps, held_out = _points(state.evals)
        title = ["Loss", *([f"[cyan]{format_number(state.last_step.loss)}[/]"] if state.last_step else [])]
        if state.last_eval:
            title.append(f"· held-out [yellow]● {format_number(state.last_eval.loss)}[/]")
        # The plot would leave these out without a word.
        if skipped := sum(step.loss is None for step in state.steps.values()):
            title.append(f"· [red]{skipped} not finite[/]")
        self.border_title = " ".join(title)
        self.clear()
        self.set_xlimits(0, state.start.total_steps if state.start else 10)
        # The plot's own ticks crowd a low chart.
        ticks = _ticks(max(losses.max(initial=0), held_out.max(initial=0)) or 1)
        self.set_ylimits(0, ticks[-1])
        self.set_yticks(ticks)
        if len(steps):
            self.plot(steps, losses, line_style="cyan", hires_mode=HiResMode.BRAILLE)
        if len(held_out):
            self.scatter(held_out_steps, held_out, marker="●", marker_style="yellow")


def _points(events: Mapping[int, Step] | Mapping[int, Eval]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Neighbours are averaged once there are more than a terminal can draw."""
    points = np.array([(step, event.loss) for step, event in events.items() if event.loss is not None]).reshape(-1, 2)
    if len(points) > _MAX_POINTS:
        points = np.array([group.mean(axis=0) for group in np.array_split(points, _MAX_POINTS)])
    return points[:, 0], points[:, 1]


def _ticks(highest: float) -> list[float]:
    """At most five round steps from zero to `highest` or just past it."""
    magnitude = 10.0 ** math.floor(math.log10(highest / 5))
    size = next(magnitude * factor for factor in (1, 2, 5, 10) if highest <= 5 * magnitude * factor)
    return [size * number for number in range(math.ceil(highest / size) + 1)]
