"""Training: a run as it goes, or as it went. All of it is read from the run folder."""

from collections.abc import Sequence
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from finetune_engine import events
from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.runs import control
from finetune_engine.runs.state import RunState
from finetune_engine.units import format_bytes, plural
from finetune_tui.screens.chat import ChatScreen
from finetune_tui.screens.dialogs import ChoiceDialog, TextDialog
from finetune_tui.screens.step import Step
from finetune_tui.text import literal
from finetune_tui.views.bars import Bar
from finetune_tui.views.data import notices_view
from finetune_tui.views.runs import pace, status_view, steps_done
from finetune_tui.widgets.activity import Activity
from finetune_tui.widgets.log_tail import LogTail
from finetune_tui.widgets.loss_chart import LossChart

_POLL_SECONDS = 0.5
_INTERRUPTED = 130


class TrainingScreen(Step):
    STEP = "Train"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "chat", "Chat"),
        Binding("s", "stop", "Stop"),
        Binding("r", "resume", "Resume"),
        Binding("n", "notices", "Notices"),
        Binding("l", "toggle_log", "Log"),
        Binding("ctrl+c", "interrupt", show=False),
    ]

    def __init__(self, folder: RunFolder, exit_at_end: bool = False, sample_prompts: Sequence[str] = ()) -> None:
        """`exit_at_end` is for the `train` command, which ends when its run does."""
        super().__init__()
        self.state = RunState(folder)
        self._exit_at_end, self._sample_prompts = exit_at_end, sample_prompts
        self._drawn_status: str | None = None
        self._exit_status = 0

    def compose_body(self) -> ComposeResult:
        yield Static(id="headline")
        yield Static(id="gauges")
        yield LossChart()
        yield LogTail(self.state.folder.log_file)

    def on_mount(self) -> None:
        self.call_after_refresh(self._poll)
        self.set_interval(_POLL_SECONDS, self._poll)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        status = self.state.status
        return {
            "chat": status != "running" and self.state.folder.model_dir.is_dir(),
            "stop": status == "running",
            "resume": status not in ("running", "finished"),
            "notices": bool(self.state.notices),
        }.get(action, True)

    def action_chat(self) -> None:
        self.app.push_screen(ChatScreen(self.state.folder, sample_prompts=self._sample_prompts))

    def action_stop(self) -> None:
        labels = {"go on": "Keep training", "stop": "Save and stop; the run can be resumed"}
        self.app.push_screen(
            ChoiceDialog("Stop this run?", labels), lambda answer: self._stop() if answer == "stop" else None
        )

    def action_interrupt(self) -> None:
        if not self._exit_at_end:
            self.app.action_help_quit()
        elif self._exit_status:
            self.app.exit(self._exit_status)
        else:
            self._exit_status = _INTERRUPTED
            self._stop()

    def action_resume(self) -> None:
        try:
            control.start(self.state.folder, detect())
        except FinetuneError as error:
            self.show_error(error)
        self._poll()

    def action_notices(self) -> None:
        self.app.push_screen(TextDialog(notices_view(self.state.notices)))

    def action_toggle_log(self) -> None:
        self.toggle_class("log-only")

    def _stop(self) -> None:
        self.state.folder.request_stop()
        self._draw()

    def _poll(self) -> None:
        state, new = self.state, self.state.refresh()
        self.query_one(LogTail).catch_up()
        if self._drawn_status is None or any(isinstance(e, events.Start | events.Step | events.Eval) for e in new):
            self.query_one(LossChart).show(state)
        if new or state.status != self._drawn_status:
            self._draw()
        if state.status != self._drawn_status:
            self._drawn_status = state.status
            if self._exit_at_end and state.status != "running":
                self.app.exit(self._exit_status)
            elif failure := state.failure():
                self.show_error(failure)

    def _draw(self) -> None:
        state, activity = self.state, self.query_one(Activity)
        is_running = state.status == "running"
        if is_running and state.folder.stop_requested():
            activity.show("Stopping after this step", None)
        elif is_running and state.phase:
            activity.show(state.phase.name, state.phase.fraction)
        else:
            activity.clear()
        parts = [status_view(state), literal(state.folder.path.name)]
        if self.check_action("chat", ()):
            parts.insert(1, Text("Enter opens the chat", "bold"))
        if state.notices:
            parts.insert(-1, Text(plural(len(state.notices), "notice"), "yellow"))
        self.query_one("#headline", Static).update(Text(" · ").join(parts))
        self.query_one("#gauges", Static).update(_gauges(state))
        self.refresh_bindings()


def _gauges(state: RunState) -> Table:
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(no_wrap=True, max_width=22)
    table.add_column(ratio=1)
    table.add_column(no_wrap=True, width=40)
    total = state.start.total_steps if state.start else 1
    table.add_row("Steps", Bar(state.step, total, "cyan"), " · ".join([steps_done(state), *pace(state)]))
    for device in state.memory:
        amount = f"{format_bytes(device.used_bytes)} of {format_bytes(device.capacity_bytes)}"
        table.add_row(literal(device.name), Bar(device.used_bytes, device.capacity_bytes, "magenta"), amount)
    return table
