"""The Training screen is the monitor. All that it shows is read from the run folder."""

import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Log, Static

from finetune_engine.contract import events
from finetune_engine.contract.errors import INTERRUPTED, FinetuneError, redact
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs import control
from finetune_engine.runs.state import RunState
from finetune_engine.util.units import escape_controls, plural
from finetune_tui.dialogs.basic import ChoiceDialog, FailedRunDialog, TextDialog
from finetune_tui.draft import start_run
from finetune_tui.screens.base import Activity, WizardScreen
from finetune_tui.text import literal
from finetune_tui.views.curves import curve_of, latest_metrics
from finetune_tui.views.data import notices_view
from finetune_tui.views.monitor import (
    candidates_view,
    devices_view,
    kernels_view,
    metrics_view,
    progress_view,
    samples_view,
    trends_view,
    trials_view,
)
from finetune_tui.views.runs import status_view
from finetune_tui.widgets.charts import AccuracyChart, Chart, LossChart

_POLL_SECONDS = 1
_CHART_SECONDS = 5
"""The charts are redrawn this seldom when only steps have arrived, since drawing slows training on a CPU."""
_LINES_BESIDE_DEVICES = 20
"""The kernels get a line only if the devices leave this many. Otherwise the loss chart would be too low to read."""
_MAX_BYTES_AT_ONCE = 2**16
_STYLE_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class TrainingScreen(WizardScreen):
    """Polls a run's events, and draws its progress, losses, memory, sample replies and log."""

    STEP = "Train"
    HELP = (
        "Loss is how wrong the model still is, so it should fall. The line is for the examples that it trains on, and "
        "the dots for held-out ones that it never sees. Small rises are noise; a notice says if it really gets worse. "
        "You need do nothing until it ends, and leaving never stops a run.\n\n"
        "The learning rate is the size of each step, and falls as the run ends. The gradient norm is how strongly the "
        "examples pull on the model. A checkpoint is a saved state that the run can go on from."
    )
    AUTO_FOCUS = "#samples"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "result", "Result"),
        Binding("s", "stop", "Stop"),
        Binding("w", "save", "Save now", tooltip="Save a checkpoint now"),
        Binding("r", "resume", "Resume"),
        Binding("c", "chat", "Chat"),
        Binding("n", "notices", "Notices", tooltip="Show the notices"),
        Binding("l", "toggle_log", "Log", tooltip="Show or hide the log"),
        Binding(
            "d", "check_machine", "Check this machine", tooltip="After a failure, check this machine with a tiny model"
        ),
        Binding("e", "samples", "Read the sample replies in full", show=False),
        Binding("k", "kernels", "Show the speed-ups (kernels) in use", show=False),
        Binding("t", "trials", "Show the trials of the learning rate", show=False),
        Binding("m", "toggle_smoothing", "Turn smoothing on or off", show=False),
        Binding("ctrl+c", "interrupt", show=False),
    ]

    def __init__(self, folder: RunFolder, exit_at_end: bool = False, prompts: Sequence[str] = ()) -> None:
        """Monitor a run. `exit_at_end` is for the `train` command, which ends when its run does."""
        super().__init__()
        self.state = RunState(folder)
        self._exit_at_end = exit_at_end
        self._prompts = prompts
        self._drawn_status: str | None = None
        self._charted_step = 0
        self._charted_at = 0.0
        self._exit_status = 0
        self._is_smoothed = True
        self._tries_candidates = False
        with contextlib.suppress(FinetuneError):  # A run whose run.yaml is damaged can still be watched.
            self._tries_candidates = folder.read_spec().is_encoder

    def compose_body(self) -> ComposeResult:
        yield Static(id="headline")
        yield Static(id="progress")
        with Horizontal(id="charts"):
            yield LossChart("Loss")
            yield AccuracyChart("Held-out accuracy")
            with Vertical(id="side-charts"):
                yield Chart("Learning rate", id="learning_rate")
                yield Chart("Gradient norm", id="grad_norm")
        yield Static(id="metrics")
        yield Static(id="trends")
        yield Static(id="kernels")
        yield Static(id="devices")
        with Horizontal(id="panes"):
            yield VerticalScroll(Static(), id="samples", classes="pane")
            yield LogTail(self.state.folder.log_file)

    def on_mount(self) -> None:
        self.app.watched_runs.add(self.state.folder)
        self.call_after_refresh(self._poll)
        self.set_interval(_POLL_SECONDS, self._poll)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw_all)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        status = self.state.status
        folder = self.state.folder
        return {
            "result": status != "running" and folder.model_dir.is_dir(),
            "chat": status != "running" and bool(folder.model_dir.is_dir() or folder.usable_checkpoints()),
            "stop": status == "running",
            "save": status == "running",
            "resume": status not in ("running", "finished"),
            "check_machine": status in ("failed", "dead"),
            "notices": bool(self.state.notices),
            "kernels": self.state.kernels is not None,
            "samples": bool(self.state.samples),
            "trials": bool(self.state.trials),
        }.get(action, True)

    def action_result(self) -> None:
        self.app.open_result(self.state, self._prompts)

    def action_chat(self) -> None:
        folder = self.state.folder
        checkpoint = None if folder.model_dir.is_dir() else folder.usable_checkpoints()[0]
        self.app.open_chat(folder, self._prompts, checkpoint)

    def action_stop(self) -> None:
        labels = {"": "Keep training", "stop": "Save and stop; the run can be resumed"}
        if self.state.folder.stop_requested():
            labels["kill"] = "End it by force, without saving"
        self.ask(ChoiceDialog("Stop this run?", labels), lambda how: self._stop(by_force=how == "kill"))

    def action_save(self) -> None:
        self.state.folder.request("save")
        self._draw_figures()

    def action_interrupt(self) -> None:
        """Under the `train` command, stop the run on the first Ctrl+C, and exit on the second."""
        if not self._exit_at_end:
            self.app.action_help_quit()
        elif self._exit_status:
            self.app.exit(self._exit_status)
        else:
            self._exit_status = INTERRUPTED
            self._stop(by_force=False)

    def action_resume(self) -> None:
        def started(training_in: RunFolder) -> None:
            self.app.close_worker()
            if training_in == folder:
                self._poll()
            else:
                self.app.run_started(training_in, self._prompts)

        folder = self.state.folder
        self.request("Resuming", lambda worker, progress: start_run(folder, worker, progress), started)

    def action_notices(self) -> None:
        self.app.push_screen(TextDialog(notices_view(self.state.notices)))

    def action_samples(self) -> None:
        self.app.push_screen(TextDialog(samples_view(self.state)))

    def action_kernels(self) -> None:
        self.app.push_screen(TextDialog(kernels_view(self.state.kernels or [])))

    def action_trials(self) -> None:
        self.app.push_screen(TextDialog(trials_view(self.state.trials)))

    def action_toggle_log(self) -> None:
        self.toggle_class("log-only")
        (self.query_one(LogTail) if self.has_class("log-only") else self.query_one("#samples")).focus()

    def action_toggle_smoothing(self) -> None:
        self._is_smoothed = not self._is_smoothed
        self._draw_all()

    def action_check_machine(self) -> None:
        self.app.open_full_check()

    def _stop(self, by_force: bool) -> None:
        if self.state.folder.is_live():
            control.stop(self.state.folder, by_force)
        self._draw_figures()

    def _poll(self) -> None:
        """Read the new events, redraw what they change, and react when the run ends."""
        state = self.state
        new_events = self.state.refresh()
        self.query_one(LogTail).catch_up()
        has_news = any(
            isinstance(event, events.Trial | events.Candidate | events.Start | events.Eval | events.Sample)
            for event in new_events
        )
        is_due = state.step != self._charted_step and time.monotonic() - self._charted_at >= _CHART_SECONDS
        if has_news or is_due or state.status != self._drawn_status:
            self._draw_all()
        elif new_events:
            self._draw_figures()
        if state.status != self._drawn_status:
            self._drawn_status = state.status
            self.refresh_bindings()
            if self._exit_at_end and state.status != "running":
                self.app.exit(self._exit_status)
            elif failure := state.failure():
                self.ask(FailedRunDialog(failure), lambda action: self.call_next(self.run_action, action))
            elif state.status == "finished" and state.outcome and state.outcome.warning:
                self.app.push_screen(TextDialog(literal(state.outcome.warning, "yellow")))
        elif any(isinstance(event, events.Notice) for event in new_events):
            self.refresh_bindings()

    def _draw_all(self) -> None:
        state = self.state
        self._charted_step = state.step
        self._charted_at = time.monotonic()
        self.query_one(LossChart).show(state, self._is_smoothed)
        self.query_one(AccuracyChart).show(state)
        if self.has_class("wide"):
            for chart in self.query("#side-charts Chart").results(Chart):
                last = state.start.total_steps if state.start else state.step
                chart.draw(last, [(curve_of(state.steps, chart.id or ""), "blue")])
        else:
            self.query_one("#trends", Static).update(trends_view(state), layout=False)
        shows_trials = bool(state.trials) and not state.samples
        self.set_class(not (state.evals or shows_trials or self._tries_candidates), "no-samples")
        self.set_class(self._tries_candidates and not state.start, "no-steps")
        title, pane = (
            ("Trials", trials_view(state.trials)) if shows_trials else ("Samples (e enlarges)", samples_view(state))
        )
        if self._tries_candidates:
            title, pane = "Candidates", candidates_view(state.candidates)
        self.query_one("#samples").border_title = title
        self.query_one("#samples Static", Static).update(pane)
        self._draw_figures()

    def _draw_figures(self) -> None:
        """Redraw the parts that are cheap to draw: the activity, the headline, the progress and the devices."""
        state = self.state
        folder = state.folder
        activity = self.query_one(Activity)
        is_running = state.status == "running"
        if is_running and (folder.stop_requested() or folder.has_request("save")):
            activity.show(f"{'Stopping' if folder.stop_requested() else 'Saving'} after this step", None)
        elif is_running and state.phase:
            activity.show(state.phase.name, state.phase.fraction)
        elif not self.is_waiting:
            activity.clear()
        parts = [status_view(state), literal(folder.path.name)]
        if self.check_action("result", ()):
            parts.insert(1, Text("Enter shows the result", "bold"))
        elif self.check_action("resume", ()):
            parts.insert(1, Text("r resumes it", "bold"))
        elif is_running and not state.notices:  # A notice needs the room.
            parts.insert(1, Text("wait, or come back later"))
        if state.notices:
            parts.append(
                literal(f"{plural(len(state.notices), 'notice')}: {state.notices[-1]}".replace("\n", " "), "yellow")
            )
        if state.silence_notice:
            parts.insert(1, Text("the engine has fallen silent", "bold red"))
        self.query_one("#headline", Static).update(Text(" · ").join(parts), layout=False)
        self.query_one("#progress", Static).update(progress_view(state), layout=False)
        metrics = self.query_one("#metrics", Static)
        metrics.display = bool(latest_metrics(state))
        metrics.update(metrics_view(state), layout=False)
        kernels = self.query_one("#kernels", Static)
        has_room = self.size.height - len(state.memory) - metrics.display >= _LINES_BESIDE_DEVICES
        kernels.display = has_room and state.kernels is not None
        kernels.update(kernels_view(state.kernels or []), layout=False)
        devices = self.query_one("#devices", Static)
        height_changes = devices.size.height != len(state.memory) + 1  # A line for each device, and one for the host.
        devices.update(devices_view(state, self.has_class("wide")), layout=height_changes)


class LogTail(Log):
    """Follows a log file, with secrets hidden and escape codes removed."""

    def __init__(self, path: Path) -> None:
        super().__init__(max_lines=1000, auto_scroll=False)
        self._path = path
        self._read_to = 0
        self.border_title = "Log"

    def on_mount(self) -> None:
        self.anchor()  # `auto_scroll` loses the end for good when the pane is resized.

    def catch_up(self) -> None:
        """Show the lines written since the last call; or only the last of them, after a flood."""
        try:
            with self._path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                start = file.seek(max(self._read_to, size - _MAX_BYTES_AT_ONCE))
                whole_lines = file.read(_MAX_BYTES_AT_ONCE).rpartition(b"\n")[0]
        except OSError:
            return
        if whole_lines:
            self._read_to = start + len(whole_lines) + 1
            lines = _STYLE_CODE.sub("", redact(whole_lines.decode(errors="replace"))).split("\n")
            # A progress bar redraws its line after each carriage return.
            self.write_lines(escape_controls(line.rstrip("\r").rpartition("\r")[2]) for line in lines)
