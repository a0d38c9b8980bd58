"""The Result screen shows whether training worked, and puts the model to work."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from finetune_engine.commands import AnyReport, Command
from finetune_engine.commands.evaluate import Evaluate
from finetune_engine.commands.predict import Predict
from finetune_engine.commands.serve import DEFAULT_PORT, Serve, StopServer
from finetune_engine.contract.errors import ColumnChoiceError, FinetuneError, InputError
from finetune_engine.contract.evaluation import EvalReport
from finetune_engine.contract.inference import ServerReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.state import RunState
from finetune_tui.dialogs.basic import ChoiceDialog, PromptDialog, TextDialog
from finetune_tui.draft import Draft, comparable_runs, default_predictions_path, export_choices, export_command
from finetune_tui.screens.base import OnError, WizardScreen
from finetune_tui.text import literal
from finetune_tui.views.reports import export_view, prediction_view, server_view, with_notices
from finetune_tui.widgets.eval_report import EvalPages
from finetune_tui.widgets.field import Completion

_MAX_EVAL_ROWS = 1000
_NEXT_STEPS = """\
[b]Use it    [/]  [$text-accent]⏎[/] chat  [$text-accent]l[/] label a file  [$text-accent]s[/] serve it to an app  \
[$text-accent]x[/] export
[b]Improve it[/]  [$text-accent]a[/] fix the data  [$text-accent]t[/] train further  [$text-accent]v[/] compare  \
[$text-accent]d[/] test on a file"""


class ResultScreen(WizardScreen):
    """Compares the tuned model with its base, and evaluates it first if no report is saved."""

    STEP = "Result"
    HELP = (
        "Your model beside its base, which is the model before training, on examples that neither has seen. Recall is "
        "the share of a class's rows that got their label, and precision the share of the rows with that label that "
        "deserved it. Macro-F1 combines the two, with every class counting equally.\n\n"
        "Loss and perplexity say how surprised a model is by the right replies, so lower is better. A higher loss on "
        "general text is forgetting. The calibration error is how far the confidences are from the true accuracy."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "chat", "Chat with the model", show=False),
        Binding("l", "predict", "Answer every row of a file", show=False),
        Binding("s", "serve", "Serve the model with OpenAI's API", show=False),
        Binding("x", "export", "Export the model for another program", show=False),
        Binding("a", "audit", "Find and correct the wrong rows of the data", show=False),
        Binding("t", "train_further", "Train this model further, on new data", show=False),
        Binding("v", "compare", "Compare it with another run, on the same rows", show=False),
        Binding("d", "other_data", "Test it on other data", show=False),
    ]

    pages = getters.query_one(EvalPages)

    def __init__(self, folder: RunFolder, has_held_out: bool, prompts: Sequence[str] = ()) -> None:
        super().__init__()
        self._folder = folder
        self._has_held_out = has_held_out
        self._prompts = prompts
        self._is_writing = False
        self.report = EvalReport.saved_in(folder)

    def compose_body(self) -> ComposeResult:
        yield Static(id="summary")
        yield EvalPages()
        yield Static(_NEXT_STEPS, id="next-steps")

    def on_mount(self) -> None:
        self._draw()
        if self._has_held_out and self.report is None:
            self._evaluate(None)

    def on_unmount(self) -> None:
        self.app.close_worker()

    def action_chat(self) -> None:
        if self._make_way():
            self.app.open_chat(self._folder, self._prompts)

    def action_audit(self) -> None:
        if self._make_way():
            self.app.open_audit(self._folder)

    def action_train_further(self) -> None:
        if self._make_way():
            self.app.open_step("data", Draft.going_on_from(self._folder))

    def action_compare(self) -> None:
        def compare(path: str) -> None:
            if self._make_way():
                self.app.open_comparison([RunState.read(folder) for folder in (self._folder, RunFolder.at(path))])

        if others := comparable_runs(self._folder):
            labels = {str(folder.path): folder.path.name for folder in others}
            self.ask(ChoiceDialog("Compare it with which run?", labels), compare)
        else:
            self.notify("No other run has a model yet. Fix the data or train further, and compare the two.")

    def action_predict(self) -> None:
        def ask_where(data: str) -> None:
            dialog = PromptDialog("Write the predictions to which file?", default_predictions_path(data))
            self.ask(dialog, partial(self._predict, data))

        self.ask(PromptDialog("Which file should it label?", suggester=Completion()), ask_where)

    def action_serve(self) -> None:
        self.ask(PromptDialog("Serve it on which port of this machine?", str(DEFAULT_PORT)), self._serve)

    def action_other_data(self) -> None:
        self.ask(PromptDialog("Which examples should it be tested on?", suggester=Completion()), self._evaluate)

    def action_export(self) -> None:
        def ask_where(choice: str) -> None:
            if choice == "hub":
                dialog = PromptDialog("To which owner/name?")
            else:
                dialog = PromptDialog("To which folder?", str(self._folder.path / choice.rpartition(" ")[2]))
            self.ask(dialog, lambda out: self._write_file(export_command(self._folder, choice, out), export_view))

        self.ask(ChoiceDialog("Export it as what?", export_choices(self._folder)), ask_where)

    def _make_way(self) -> bool:
        """Free the worker for another screen and return True, unless it is writing a file."""
        if self._is_writing and self.is_waiting:
            self.notify("A file is still being written. Esc cancels it.")
            return False
        self.abandon_request()
        self._draw()
        return True

    def _predict(self, data: str, out: str, prompt_column: str | None = None) -> None:
        def ask_for_column(error: FinetuneError) -> None:
            if isinstance(error, ColumnChoiceError):
                dialog = ChoiceDialog(error.title, {name: name for name in error.columns})
                self.ask(dialog, partial(self._predict, data, out))
            else:
                self.show_error(error)

        self._write_file(Predict(self._folder, data, out, prompt_column), prediction_view, ask_for_column)

    def _write_file(
        self, command: Command[AnyReport], view: Callable[[AnyReport], Text], on_error: OnError | None = None
    ) -> None:
        def show_report(report: AnyReport) -> None:
            self.app.push_screen(TextDialog(with_notices(view(report), report)))

        self._is_writing = True
        self.run_command(command, show_report, on_error)

    def _serve(self, port: str) -> None:
        def show_report(report: ServerReport) -> None:
            command = shlex.join(["finetune-tui", "serve", str(self._folder.path)])
            advice = literal(f"\nTo serve without the wizard: {command}")
            dialog = TextDialog(Group(with_notices(server_view(report), report), advice))
            dialog.hint = "Enter stops the server"
            self.app.push_screen(dialog, lambda _: self.run_command(StopServer(), lambda _: None))

        if not (port.isdecimal() and int(port) < 2**16):
            raise InputError("Not a port", f"'{port}' is not from 0 to 65535.", "Give such a number.")
        self._is_writing = False
        self.run_command(Serve(self._folder, port=int(port)), show_report)

    def _evaluate(self, data: str | None) -> None:
        def accept(report: EvalReport) -> None:
            self.report = report
            self._draw()

        self._is_writing = False
        self.run_command(Evaluate(self._folder, data, _MAX_EVAL_ROWS), accept)
        self._draw()

    def _draw(self) -> None:
        summary = self.query_one("#summary", Static)
        self.pages.display = self.report is not None
        if self.report is None:
            idle = "It has not been tested." if self._has_held_out else "There were too few examples to hold any out."
            waiting = "Your model is being scored on examples that it has not seen."
            summary.update(waiting if self.is_waiting else idle)
            return
        summary.update(literal(self.report.summary, "bold"))
        self.pages.show(self.report)
        self.pages.focus()
