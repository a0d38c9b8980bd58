"""These charts plot a run's figures against the step."""

import math
from collections.abc import Sequence

import numpy as np
from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from finetune_engine.contract.events import format_number
from finetune_engine.runs.state import RunState
from finetune_tui.views.curves import Curve, curve_of, held_out_curve, latest_metrics, main_figure, needs_log_scale

_PREFERENCE = "preference_accuracy"


class _PowersOfTen(NumericAxisFormatter):
    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [f"{10.0**tick:g}" for tick in ticks]


class Chart(PlotWidget, can_focus=False):
    """Draws curves as lines or dots, on axes that include zero or on a logarithmic one."""

    def __init__(self, title: str, id: str | None = None) -> None:
        super().__init__(allow_pan_and_zoom=False, id=id)
        self.border_title = title

    def on_mount(self) -> None:
        self.margin_top = 0
        self.margin_bottom = 1
        self.margin_left = 8

    def draw(
        self,
        last_step: float,
        lines: Sequence[tuple[Curve, str]],
        dots: Sequence[tuple[Curve, str]] = (),
        is_logarithmic: bool = False,
    ) -> None:
        self.clear()
        self.set_y_formatter(_PowersOfTen() if is_logarithmic else NumericAxisFormatter())
        if is_logarithmic:
            lines, dots = ([(curve.logarithmic(), style) for curve, style in some] for some in (lines, dots))
        self.set_xlimits(0, max(1, last_step))
        # The plot's own ticks crowd a low chart.
        values = np.concatenate([curve.values for curve, _ in (*lines, *dots)])
        max_intervals = max(1, min(5, (self.size.height - 3) // 2))
        if is_logarithmic:
            ticks = _ticks(math.floor(values.min()), math.ceil(values.max()), max_intervals, least_spacing=1)
        else:
            ticks = _ticks(values.min(initial=0), values.max(initial=0) if values.any() else 1, max_intervals)
        self.set_ylimits(ticks[0], ticks[-1])
        self.set_yticks(ticks)
        for curve, style in lines:
            if len(curve.steps):
                self.plot(*curve, line_style=style, hires_mode=HiResMode.BRAILLE)
        for curve, style in dots:
            if len(curve.steps):
                self.scatter(*curve, marker="●", marker_style=style)


class LossChart(Chart):
    """Draws the training and held-out losses, with the latest of each in its title. For GRPO, it draws the reward."""

    def show(self, state: RunState, is_smoothed: bool) -> None:
        figure = main_figure(state)
        raw = curve_of(state.steps, figure)
        title = [figure.capitalize()]
        if step := state.last_step:
            title.append(f"[$text-primary]{format_number(step.metrics.get(figure, step.loss))}[/]")
        if is_smoothed:
            title.append("(line smoothed)")
        if held_out := state.last_eval:
            title.append(f"· held-out [$text-warning]● {format_number(held_out.metrics.get(figure, held_out.loss))}[/]")
        if state.skipped_steps:  # The plot would leave these out without a word.
            title.append(f"· [$text-error]{state.skipped_steps} not finite[/]")
        line = raw.smoothed() if is_smoothed else raw
        dots = held_out_curve(state)
        is_logarithmic = figure == "loss" and needs_log_scale(line, dots)
        self.border_title = " ".join(title) + " · log scale" * is_logarithmic
        last_step = state.start.total_steps if state.start else max(10, state.step)
        self.draw(last_step, [(line, "cyan")], [(dots, "yellow")], is_logarithmic)


class AccuracyChart(Chart):
    """Draws the held-out accuracy, and a preference's in training too. It is hidden for a task that has none."""

    def show(self, state: RunState) -> None:
        has_preferences = _PREFERENCE in latest_metrics(state)
        dots = curve_of(state.evals, _PREFERENCE if has_preferences else "accuracy")
        line = curve_of(state.steps, _PREFERENCE).smoothed() if has_preferences else dots
        latest = (dots if len(dots.steps) else line).values[-1:]
        self.display = bool(len(latest))
        if self.display:
            name = "Preference accuracy" if has_preferences else "Held-out accuracy"
            self.border_title = f"{name} [$text-success]{latest[0]:.0%}[/]"
            last_step = state.start.total_steps if state.start else state.step
            self.draw(last_step, [(line, "cyan" if has_preferences else "green")], [(dots, "green")])


def _ticks(lowest: float, highest: float, max_intervals: int, least_spacing: float = 0) -> list[float]:
    """Return round, evenly spaced values that reach from `lowest` to `highest`, or just past them."""
    span = highest - lowest
    magnitude = 10.0 ** math.floor(math.log10(span / max_intervals))
    spacing = next(magnitude * factor for factor in (1, 2, 3, 5, 10, 20) if span <= max_intervals * magnitude * factor)
    spacing = max(spacing, least_spacing)
    return [spacing * index for index in range(math.floor(lowest / spacing), math.ceil(highest / spacing) + 1)]
