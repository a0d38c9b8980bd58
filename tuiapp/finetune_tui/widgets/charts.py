"""These charts plot a run's figures against the step."""

from collections.abc import Sequence

from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from finetune_engine.contract.events import format_number
from finetune_engine.runs.state import RunState
from finetune_tui.views.curves import (
    Curve,
    accuracy_curves,
    curve_of,
    held_out_curve,
    main_figure,
    needs_log_scale,
    step_ticks,
    value_ticks,
)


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
        last_step: int,
        lines: Sequence[tuple[Curve, str]],
        dots: Sequence[tuple[Curve, str]] = (),
        is_logarithmic: bool = False,
    ) -> None:
        self.clear()
        self.set_y_formatter(_PowersOfTen() if is_logarithmic else NumericAxisFormatter())
        if is_logarithmic:
            lines, dots = ([(curve.logarithmic(), style) for curve, style in some] for some in (lines, dots))
        self.set_xlimits(0, max(1, last_step))
        # The plot's own ticks crowd a small chart.
        self.set_xticks(step_ticks(max(1, last_step), max(1, (self.size.width - self.margin_left) // 9)))
        max_intervals = max(1, min(5, (self.size.height - 3) // 2))
        ticks = value_ticks([curve for curve, _ in (*lines, *dots)], max_intervals, is_logarithmic)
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
        name, line, dots = accuracy_curves(state)
        latest = (dots if len(dots.steps) else line).values[-1:]
        self.display = bool(len(latest))
        if self.display:
            self.border_title = f"{name} [$text-success]{latest[0]:.0%}[/]"
            last_step = state.start.total_steps if state.start else state.step
            self.draw(last_step, [(line, "green" if line is dots else "cyan")], [(dots, "green")])
