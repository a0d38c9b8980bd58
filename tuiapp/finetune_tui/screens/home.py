"""The Home screen offers a new run, the demo, the recipes and past runs.

The home screen is the first frame, so the engine's modules are imported only once it is drawn.
"""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual import getters, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import Screen
from textual.widgets import Footer, Label, OptionList
from textual.widgets.option_list import Option

from finetune_tui.base_app import BaseApp
from finetune_tui.colours import RUN_COLOURS
from finetune_tui.text import literal
from finetune_tui.widgets.field import Choices

if TYPE_CHECKING:
    from finetune_engine.runs.state import RunState
    from finetune_tui.draft import Draft

_ACTIONS = {
    "new": ("New run", "Train a model on your own examples"),
    "demo": ("Demo", "Teach a small model about an imaginary island"),
    "recipe": ("Recipe", "Start from a set-up for a known model and machine"),
}
_MAX_LISTED_RUNS = 30
_REFRESH_SECONDS = 3


class HomeScreen(Screen[None]):
    """Lists the actions and then the past runs. The id of a run's option is its index in `_runs`."""

    HELP = "Start a run, or open a past one to watch, resume, test or export it."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("c", "clone", "Clone", tooltip="Start a new run from this one's settings"),
        Binding("space", "mark", "Mark", tooltip="Mark a run to compare"),
        Binding("v", "compare", "Compare", tooltip="Score the marked runs on the same rows"),
        Binding("q", "app.quit", "Quit"),
    ]

    app = getters.app(BaseApp)

    def __init__(self) -> None:
        super().__init__()
        self._drafts: dict[str, Draft] = {}
        self._runs: list[RunState] = []
        self._marked: set[Path] = set()

    def compose(self) -> ComposeResult:
        with Vertical(id="body"):
            yield Label("finetune-tui", id="name")
            yield Label("Teach a language model a job, from a file of examples.", classes="hint")
            yield Choices(*self._action_options())
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_SECONDS, self._refresh_if_training)

    def _refresh_if_training(self) -> None:
        if self.is_current and any(run.status == "running" for run in self._runs):
            self._read_runs()

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self._read_runs)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        from finetune_engine.contract.presets import recipes
        from finetune_tui.dialogs.basic import ChoiceDialog

        key = event.option_id or ""
        if key == "recipe":
            labels = {name: f"{name:21}{recipe.about}" for name, recipe in recipes().items()}
            self.app.push_screen(ChoiceDialog("Which recipe? Its model and data can be changed.", labels), self._begin)
        elif key in _ACTIONS:
            self._begin(key)
        else:
            self.app.open_run(self._runs[int(key)].folder)

    def on_option_list_option_highlighted(self) -> None:
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_on_a_run = self._highlighted_run() is not None
        return {"clone": is_on_a_run, "mark": is_on_a_run, "compare": len(self._marked_runs()) > 1}.get(action, True)

    def action_clone(self) -> None:
        from finetune_engine.contract.errors import FinetuneError, UntrustedCodeError
        from finetune_tui.dialogs.basic import ErrorDialog, ask_about_code
        from finetune_tui.draft import Draft

        try:
            if run := self._highlighted_run():
                self.app.open_step("model", Draft.cloned_from(run.folder))  # A clone is planned for this machine.
        except UntrustedCodeError as error:
            ask_about_code(self.app, error, lambda is_allowed: self.action_clone() if is_allowed else None)
        except FinetuneError as error:
            self.app.push_screen(ErrorDialog(error))

    def action_mark(self) -> None:
        if run := self._highlighted_run():
            if len(marked := self._marked ^ {run.folder.path}) > len(RUN_COLOURS):
                self.notify(f"A chart holds {len(RUN_COLOURS)} runs at most.")
            else:
                self._marked = marked
                self._list_runs(self._runs)

    def action_compare(self) -> None:
        self.app.open_comparison(self._marked_runs())

    def _marked_runs(self) -> "list[RunState]":
        return [run for run in self._runs if run.folder.path in self._marked]

    def _highlighted_run(self) -> "RunState | None":
        option = self.query_one(Choices).highlighted_option if self._runs else None
        return self._runs[int(option.id)] if option and option.id and option.id.isdecimal() else None

    def _begin(self, key: str | None) -> None:
        """Open the draft for "new", "demo" or a recipe's name. Each of them keeps its own answers."""
        from finetune_engine.contract.presets import demo_settings, recipes
        from finetune_tui.draft import Draft

        if key:
            if key not in self._drafts:
                recipe = recipes().get(key)
                self._drafts[key] = (
                    Draft.from_recipe(recipe) if recipe else Draft(dict(demo_settings()) if key == "demo" else {})
                )
            self.app.open_step("model" if key in recipes() else "job", self._drafts[key])

    @work(thread=True, exclusive=True)
    def _read_runs(self) -> None:
        from finetune_engine.runs.history import past_runs
        from finetune_engine.runs.state import RunState

        self.app.call_later(self._list_runs, [RunState.read(folder) for folder in past_runs()[:_MAX_LISTED_RUNS]])

    def _list_runs(self, runs: "list[RunState]") -> None:
        """List the runs. The first time, highlight one that is training, so that Enter goes back to it."""
        if not self.query(OptionList):  # The app has closed while the runs were read.
            return
        from finetune_tui.views.runs import score_text, status_view, steps_done

        if not (runs or self._runs):
            return
        live = [index for index, state in enumerate(runs) if state.status == "running" and not self._runs]
        self._runs = runs
        options = self._action_options()
        options.append(Option(Text("\nPast runs", "bold"), disabled=True))
        for index, state in enumerate(runs):
            status = status_view(state)
            status.align("left", 10)
            label = Text.assemble(
                "● " if state.folder.path in self._marked else "",
                status,
                literal(state.folder.path.name),
                (f"  {score_text(state) or steps_done(state)}", "dim"),
            )
            options.append(Option(label, str(index)))
        choices = self.query_one(OptionList)
        first_run_option = len(_ACTIONS) + 1  # After the heading.
        highlighted = first_run_option + live[0] if live else choices.highlighted or 0
        choices.set_options(options).highlighted = min(highlighted, len(options) - 1)
        self.refresh_bindings()

    def _action_options(self) -> list[Option]:
        return [Option(Text.assemble((f"{name:10}", "bold"), about), key) for key, (name, about) in _ACTIONS.items()]
