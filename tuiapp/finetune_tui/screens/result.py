"""The Result screen shows whether training worked, and exports the model."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from finetune_engine.contract.evaluation import EvalReport
from finetune_engine.contract.reports import ExportReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_tui.dialogs.basic import ChoiceDialog, PromptDialog, TextDialog
from finetune_tui.draft import evaluate_run
from finetune_tui.screens.base import WizardScreen
from finetune_tui.text import literal
from finetune_tui.views.evaluation import replies_view, scores_view
from finetune_tui.widgets.completion import Completion

_MAX_EVAL_ROWS = 200
_EXPORTS = {
    "merged": "Merged: one model for transformers or vLLM",
    "gguf f16": "GGUF in f16, for llama.cpp and Ollama",
    "gguf q8_0": "GGUF in q8_0, at half the size",
    "hub": "The Hugging Face Hub, as a private model",
}


class ResultScreen(WizardScreen):
    """Compares the tuned model with its base, and evaluates it first if no report is saved."""

    STEP = "Result"
    HELP = (
        "The base model and yours, on examples that were not trained on. A higher loss on general text is forgetting."
    )
    AUTO_FOCUS = "#example"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "chat", "Chat"),
        Binding("left", "browse(-1)", "Previous example", show=False, priority=True),
        Binding("right", "browse(1)", "Examples", key_display="←→", priority=True, tooltip="Next example"),
        Binding("d", "other_data", "Test data", tooltip="Evaluate on other data"),
        Binding("x", "export", "Export"),
    ]

    pane = getters.query_one("#example", VerticalScroll)

    def __init__(self, folder: RunFolder, has_held_out: bool, prompts: Sequence[str] = ()) -> None:
        super().__init__()
        self._folder = folder
        self._has_held_out = has_held_out
        self._prompts = prompts
        self._example_index = 0
        self._is_exporting = False
        self.report = EvalReport.saved_in(folder)

    def compose_body(self) -> ComposeResult:
        yield Static(id="scores")
        yield VerticalScroll(Static(), id="example", classes="pane")

    def on_mount(self) -> None:
        self._draw()
        if self._has_held_out and self.report is None:
            self._evaluate(None)

    def on_unmount(self) -> None:
        self.app.close_worker()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "browse" or self.report is not None

    def action_chat(self) -> None:
        if self._is_exporting and self.is_waiting:
            self.notify("The export is still being written. Esc cancels it.")
            return
        self.abandon_request()
        self._draw()
        self.app.open_chat(self._folder, self._prompts)

    def action_browse(self, offset: int) -> None:
        self._example_index += offset
        self._draw()

    def action_other_data(self) -> None:
        dialog = PromptDialog("Which examples should it be tested on?", suggester=Completion())
        self.app.push_screen(dialog, lambda data: self._evaluate(data) if data else None)

    def action_export(self) -> None:
        def ask_where(choice: str | None) -> None:
            if choice:
                kind, _, quantisation = choice.partition(" ")
                options = {"format": kind, "quantisation": quantisation or "f16"}
                if kind == "hub":
                    dialog = PromptDialog("To which owner/name?")
                else:
                    dialog = PromptDialog("To which folder?", str(self._folder.path / (quantisation or kind)))
                self.app.push_screen(dialog, lambda out: self._export(options | {"out": out}) if out else None)

        self.app.push_screen(ChoiceDialog("Export it as what?", _EXPORTS), ask_where)

    def _export(self, options: dict[str, str]) -> None:
        def show_report(report: ExportReport) -> None:
            lines = [literal(f"Exported to {report['out']}", "bold green"), literal(report["next_step"])]
            lines += [literal(notice, "yellow") for notice in report["notices"]]
            self.app.push_screen(TextDialog(Text("\n").join(lines)))

        self._is_exporting = True
        self.request(
            "Exporting", lambda worker, progress: worker.export(self._folder, progress, **options), show_report
        )

    def _evaluate(self, data: str | None) -> None:
        def accept(report: EvalReport) -> None:
            self.report = report
            self._example_index = 0
            self._draw()

        self._is_exporting = False
        self.request(
            "Evaluating",
            lambda worker, progress: evaluate_run(self._folder, worker, progress, data, _MAX_EVAL_ROWS),
            accept,
        )
        self._draw()

    def _draw(self) -> None:
        report = self.report
        scores = self.query_one("#scores", Static)
        self.pane.display = bool(report and report.examples)
        self.refresh_bindings()
        if report is None:
            idle = "It has not been tested." if self._has_held_out else "There were too few examples to hold any out."
            waiting = "The base model and yours are answering the held-out examples."
            scores.update(f"{waiting if self.is_waiting else idle}\n\nEnter opens the chat, and d tests it on a file.")
            return
        scores.update(scores_view(report))
        if report.examples:
            index = self._example_index % len(report.examples)
            example = report.examples[index]
            self.pane.border_title = f"Worst first: {index + 1} of {len(report.examples)} · row {example.row}"
            self.pane.query_one(Static).update(replies_view(example))
            self.pane.scroll_home(animate=False)
            self.pane.focus()
