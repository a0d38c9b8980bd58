"""The Data screen takes a file, and shows exactly what the model would learn from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup
from textual.widgets import Input, Label, Static

from finetune_engine.contract.errors import ColumnChoiceError, FinetuneError
from finetune_engine.contract.reports import DataReport, nothing_to_train_on
from finetune_tui.dialogs.data import answer_column_question, ask_for_file, ask_for_objective, change_columns
from finetune_tui.dialogs.settings import DATA_KEYS, SettingsDialog
from finetune_tui.screens.base import SetUpScreen
from finetune_tui.text import literal, rows_view
from finetune_tui.views.data import summary_rows
from finetune_tui.widgets.data_report import DataPages
from finetune_tui.widgets.field import Completion, Field

_EXAMPLES_TO_BROWSE = 50
_HELP = """\
Give your examples as they are: CSV, TSV, JSON, JSONL, Parquet, xlsx, text, PDF, Word, HTML, \
a folder of files, or a Hub dataset.

Pairs such as question and answer, chat messages, preferences and plain text are all recognised. \
You will see what is trained before anything starts. F6 then offers other ways to learn, such as from a reward."""


class DataScreen(SetUpScreen):
    """Reads the data on Enter, and goes on to the plan on the next Enter."""

    STEP = "Data"
    SETTINGS_KEY = "F3"
    HELP = (
        "This is exactly what the model will see. It learns to write the underlined text, and only reads the rest. "
        "A token is a word or a piece of one. If the examples look right, press Enter."
    )
    AUTO_FOCUS = "#path"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "next", "Continue"),
        Binding("ctrl+o", "browse", "Open", show=False, tooltip="Open a file"),
        Binding("f2", "columns", "Columns", tooltip="Choose the columns"),
        Binding("f3", "settings", "Settings", tooltip="Set the split, the sheet, the length limit and more"),
        Binding("f4", "add_source", "Add", tooltip="Mix another source with this one"),
        Binding("f5", "remove_source", "Remove", show=False, tooltip="Take the last source out of the mix"),
        Binding("f6", "objective", "Learn from replies, from preferences or from a reward", show=False),
    ]

    path = getters.query_one("#path", Input)
    system_prompt = getters.query_one("#system-prompt", Input)
    summary = getters.query_one("#summary", Static)
    pages = getters.query_one(DataPages)

    report: DataReport | None = None
    _continue_when_read = False

    def compose_body(self) -> ComposeResult:
        yield Label(classes="heading")
        yield Static(id="earlier-sources", classes="hint")
        with HorizontalGroup(classes="field"):
            yield Label("Data")
            yield Field(
                self._draft.text("data"),
                "A path (Ctrl+O opens a file), or a Hub dataset",
                id="path",
                compact=True,
                suggester=Completion(),
            )
        with HorizontalGroup(classes="field"):
            yield Label("System")
            hint = "Optional: a system prompt for training and chat"
            yield Field(self._draft.text("system_prompt"), hint, id="system-prompt", compact=True)
        yield Static(_HELP, id="help", classes="hint")
        yield Static(id="summary")
        yield DataPages()

    def on_mount(self) -> None:
        self._show_sources()
        if self._draft.last_source:
            self._read()

    def on_input_changed(self, event: Input.Changed) -> None:
        answers = {"data": self.path.value.strip(), "system_prompt": self.system_prompt.value}
        changed = {key: value for key, value in answers.items() if value != self._draft.text(key)}
        if changed:
            self._draft.update(changed)
            self.abandon_request()
            self._show(None)

    def on_input_submitted(self) -> None:
        self.action_next()

    def action_next(self) -> None:
        report = self.report
        if self.is_waiting:
            self._continue_when_read = report is not None
        elif report is None or not report.complete:
            self._read()
        elif not report.example_count:
            self.show_error(nothing_to_train_on(report.dropped))
        else:
            self._draft.sample_prompts = report.sample_prompts()
            self.app.open_step("plan", self._draft)

    def action_browse(self) -> None:
        def use(path: str) -> None:
            self.path.value = path
            self._apply({"data": path})

        ask_for_file(self.app, self.path.value, use)

    def action_columns(self) -> None:
        if report := self.report:
            source = report.sources[-1]
            change_columns(self.app, source.columns, source.roles, self._apply)

    def action_objective(self) -> None:
        def use(changes: Mapping[str, str | None]) -> None:
            with self.showing_errors():
                self._draft.request(changes)  # An invalid value raises here, and so is not kept.
                self._apply(changes)

        ask_for_objective(self.app, use)

    def action_add_source(self) -> None:
        self._draft.add_source()
        self._show_sources()
        self.path.focus()

    def action_remove_source(self) -> None:
        self._draft.remove_source()
        self._show_sources()
        self._read()

    def _show_sources(self) -> None:
        """Show the draft's sources: the last in the field, and those before it above."""
        self.abandon_request()
        earlier = self.query_one("#earlier-sources", Static)
        names = ", ".join(Path(source).name for source in self._draft.earlier_sources)
        earlier.update(literal(f"Mixed with {names}. F5 takes this source out."))
        earlier.display = bool(self._draft.earlier_sources)
        self.path.value = self._draft.last_source
        self._show(None)

    def action_settings(self) -> None:
        self.ask(SettingsDialog(self._draft, None, None, first=DATA_KEYS), self._apply)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("settings", "objective"):
            return bool(self._draft.last_source)
        if action == "remove_source":
            return bool(self._draft.earlier_sources)
        report = self.report
        if action == "add_source":
            return report is not None
        return action != "columns" or bool(report and report.sources[-1].columns and self._draft.last_source)

    def _apply(self, answers: Mapping[str, str | None]) -> None:
        self._draft.update(answers)
        self._show(None)
        self._read()

    def _read(self, preview: bool = True) -> None:
        """Ask for a preview of the first rows, which comes at once. `_handle_report` then asks for all of them."""
        if "data" in self._draft.settings:
            self.request(
                "Reading the data",
                lambda worker, progress: self._draft.read_data_and_choose_objective(
                    worker, progress, _EXAMPLES_TO_BROWSE, preview
                ),
                self._handle_report,
                self._handle_error,
            )

    def _handle_report(self, report: DataReport) -> None:
        if self.report is None:
            self.call_after_refresh(self.pages.focus)
        self._show(report)
        if not report.complete:
            self._read(preview=False)
        elif self._continue_when_read:
            self._continue_when_read = False
            self.action_next()

    def _handle_error(self, error: FinetuneError) -> None:
        self._show(None)
        self.path.focus()
        if isinstance(error, ColumnChoiceError):
            answer_column_question(self.app, error, self._apply)
        else:
            self.show_error(error)

    def _show(self, report: DataReport | None) -> None:
        self.report = report
        self.summary.display = self.pages.display = report is not None
        if report:
            self.summary.update(rows_view(summary_rows(report)))
            self.pages.show(report)
        else:
            self._continue_when_read = False
            self.pages.rewind()
        self.query_one(".heading", Label).update(
            "This is what the model will see. If it looks right, press Enter."
            if report
            else "Which examples should it learn from? Enter reads them."
        )
        self.query_one("#help").display = report is None
        self.refresh_bindings()
