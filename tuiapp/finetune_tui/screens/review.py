"""The Review screen shows the files and the command of a run, before anything is written."""

import shlex
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, HorizontalGroup, VerticalScroll
from textual.widgets import Input, Label, Static

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec_file import spec_to_yaml
from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan
from finetune_engine.runs.launch import Launch, plan_launch, start_commands
from finetune_tui.dialogs.basic import TextDialog
from finetune_tui.draft import Draft, as_chosen, start_run, train_command
from finetune_tui.screens.base import WizardScreen
from finetune_tui.text import literal
from finetune_tui.widgets.field import Field


class ReviewScreen(WizardScreen):
    """Starts the run, or only saves it if it was planned for another machine."""

    STEP = "Review"
    HELP = "The files that will be written, and the command that repeats this run. Nothing has been written yet."
    AUTO_FOCUS = "#run-yaml"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "start", "Start training"),
        Binding("enter", "save", "Save the plan"),
        Binding("f2", "copy", "Copy the command"),
        Binding("tab", "app.focus_next", "Next pane"),
    ]

    def __init__(self, draft: Draft, plan: Plan, option: Option) -> None:
        super().__init__()
        self._draft = draft
        self._plan = plan
        self._option = option
        self._default_folder = draft.default_folder()

    @property
    def _folder(self) -> RunFolder:
        return RunFolder.at(self._draft.out) if self._draft.out else self._default_folder

    def compose_body(self) -> ComposeResult:
        with HorizontalGroup(classes="field"):
            yield Label("Folder")
            yield Field(self._draft.out or "", f"runs/{self._default_folder.path.name}", compact=True)
        with Horizontal(id="files"):
            run_yaml = spec_to_yaml(as_chosen(self._plan, self._option).spec, self._option.choices)
            yield _pane("run.yaml", "run-yaml", _highlight_yaml(run_yaml))
            yield _pane("accelerate.yaml", "accelerate-yaml", _highlight_yaml(self._launch().accelerate_yaml()))
        yield _pane("Commands", "command", self._commands_view())

    def on_input_changed(self, event: Input.Changed) -> None:
        self._draft.out = event.value.strip() or None
        self.query_one("#command Static", Static).update(self._commands_view())

    def on_input_submitted(self) -> None:
        if self._draft.machine.is_imagined:
            self.action_save()
        else:
            self.action_start()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != ("start" if self._draft.machine.is_imagined else "save")

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(train_command(self._plan, self._option))
        self.notify("Copied, if the terminal allows it.")

    def action_save(self) -> None:
        try:
            folder = self._draft.save(self._plan, self._option, self._folder)
        except FinetuneError as error:
            self.show_error(error)
        else:
            advice = (
                f"Saved. On that machine, with the same paths, run:\n{start_commands(folder, self._option.spec)[0]}"
            )
            self.app.push_screen(TextDialog(literal(advice)))

    def action_start(self) -> None:
        try:
            folder = self._draft.create(self._plan, self._option, self._folder)
            start_run(folder, self.app.worker())
        except FinetuneError as error:
            self.show_error(error)
        else:
            self.app.run_started(folder, self._draft.sample_prompts)

    def _commands_view(self) -> Text:
        lines = {
            "Repeat": train_command(self._plan, self._option),
            "Launch": shlex.join(self._launch().command()),
        }
        for rank, command in enumerate(start_commands(self._folder, self._option.spec)[1:], 1):
            lines[f"On machine {rank}"] = command
        return Text("\n").join(Text.assemble((f"{name}: ", "bold"), literal(line)) for name, line in lines.items())

    def _launch(self) -> Launch:
        return plan_launch(self._folder, self._option.spec, self._draft.machine)


def _highlight_yaml(text: str) -> Text:
    highlighted = literal(text.rstrip())
    highlighted.highlight_regex(r"(?m)^ *[\w.]+:", "cyan")
    highlighted.highlight_regex(r"(?m)^#.*", "dim italic")
    return highlighted


def _pane(title: str, name: str, content: Text) -> VerticalScroll:
    pane = VerticalScroll(Static(content), id=name, classes="pane")
    pane.border_title = title
    return pane
