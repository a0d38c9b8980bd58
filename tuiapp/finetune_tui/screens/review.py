"""Review: the files and the command, before anything is written."""

import shlex
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, HorizontalGroup, VerticalScroll
from textual.widgets import Input, Label, Static

from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder, spec_to_yaml
from finetune_engine.plan.launch import Launch
from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan
from finetune_engine.runs import control
from finetune_engine.runs.create import check_trainable, create_run, default_folder
from finetune_engine.runs.launching import plan_launch, start_commands
from finetune_tui.draft import Draft
from finetune_tui.screens.step import Step
from finetune_tui.screens.training import TrainingScreen
from finetune_tui.text import literal
from finetune_tui.widgets.field import Field


class ReviewScreen(Step):
    STEP = "Review"
    AUTO_FOCUS = "#run-yaml"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "start", "Start training"),
        Binding("tab", "app.focus_next", "Next pane"),
    ]

    def __init__(self, draft: Draft, plan: Plan, option: Option) -> None:
        super().__init__()
        self._draft, self._plan, self._option = draft, plan, option
        self._default = default_folder(option.spec)

    @property
    def _folder(self) -> RunFolder:
        return RunFolder.at(self._draft.out) if self._draft.out else self._default

    def compose_body(self) -> ComposeResult:
        spec = self._option.spec
        with HorizontalGroup(classes="field"):
            yield Label("Folder")
            yield Field(self._draft.out or "", f"runs/{self._default.path.name}", compact=True)
        yield _pane("run.yaml", "run-yaml", _yaml(spec_to_yaml(spec, self._option.choices)))
        with Horizontal():
            yield _pane("accelerate.yaml", "accelerate-yaml", _yaml(self._launch().accelerate_yaml()))
            yield _pane("Launch command", "command", self._command())

    def on_input_changed(self, event: Input.Changed) -> None:
        self._draft.out = event.value.strip() or None
        self.query_one("#command Static", Static).update(self._command())

    def on_input_submitted(self) -> None:
        self.action_start()

    def action_start(self) -> None:
        folder = self._folder
        try:
            check_trainable(self._plan, self._option, self._draft.box)
            create_run(folder, self._plan, self._option, self._draft.box)
            control.start(folder, self._draft.box)
        except FinetuneError as error:
            self.show_error(error)
            return
        self._draft.out = None
        # Back from a started run leads home; the answers stay, ready for another run.
        app = self.app
        with app.batch_update():
            while len(app.screen_stack) > 2:
                app.pop_screen()
            app.push_screen(TrainingScreen(folder, sample_prompts=self._draft.sample_prompts))

    def _command(self) -> Text:
        others = [
            f"\n\nOn machine {n}: {line}" for n, line in enumerate(start_commands(self._folder, self._option.spec))
        ]
        return literal(shlex.join(self._launch().command()) + "".join(others[1:]))

    def _launch(self) -> Launch:
        return plan_launch(self._folder, self._option.spec, self._draft.box)


def _yaml(text: str) -> Text:
    highlighted = literal(text.rstrip())
    highlighted.highlight_regex(r"(?m)^ *[\w.]+:", "cyan")
    highlighted.highlight_regex(r"(?m)^#.*", "dim italic")
    return highlighted


def _pane(title: str, name: str, content: Text) -> VerticalScroll:
    pane = VerticalScroll(Static(content), id=name, classes="pane")
    pane.border_title = title
    return pane
