"""The Model screen suggests three models for the job, and takes any other Hub id, folder or run."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Label, OptionList

from finetune_engine.commands.inputs import LogIn
from finetune_engine.contract.errors import FinetuneError, GatedModelError, RemoteCodeError
from finetune_engine.contract.presets import CatalogueModel, ListedModel, catalogue, default_model
from finetune_engine.contract.reports import ModelFacts
from finetune_engine.plan.catalogue import best_fit
from finetune_tui.dialogs.basic import ChoiceDialog, PromptDialog
from finetune_tui.draft import Draft, model_warning
from finetune_tui.screens.base import SetUpScreen
from finetune_tui.views.job import fit_mark, suggestion_lines
from finetune_tui.widgets.field import Completion, Field


class ModelScreen(SetUpScreen):
    """Reads the chosen model's config, and asks for a Hub token or for trust in its code if that is needed."""

    STEP = "Model"
    HELP = (
        "Training starts from a model that already knows language. A larger one learns a job better, and takes longer. "
        "Any text model that transformers supports will do. For labels, numbers and names, auto tries encoders: small "
        "models that read a text and write none, which are far quicker and usually more accurate. In the list of "
        "all models, the time is for two passes over "
        "1,000 short examples, and more than four hours counts as too slow."
    )
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", "Previous model", show=False, priority=True),
        Binding("down", "move(1)", "Pick", key_display="↑↓", priority=True, tooltip="Pick from the list"),
        Binding("f2", "toggle_all", "All models", tooltip="List all the models, or only the suggested ones"),
        Binding("f3", "hardware", "Machine", tooltip="See this machine, or plan for another"),
    ]

    field = getters.query_one(Input)
    choices = getters.query_one(OptionList)

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._machine = draft.machine
        self._suggestions = draft.suggested_models()
        self._shows_all = False
        self._listed: Sequence[ListedModel] = []

    @property
    def _recommended(self) -> str:
        return self._suggestions[0].model.name if self._suggestions else default_model(bool(self._machine.gpus))

    def compose_body(self) -> ComposeResult:
        yield Label("Which model should learn it?" if self._draft.last_source else "Which model?", classes="heading")
        names = [model.name for model in catalogue()]
        yield Field(self._draft.text("model") or self._recommended, suggester=Completion(names))
        yield Label("Enter takes it. Or pick another, or type a Hub id, a folder or a run.", classes="hint")
        choices = OptionList()
        choices.can_focus = False
        yield choices
        yield Label(id="note", classes="hint")

    def on_mount(self) -> None:
        self._list_models()

    def on_screen_resume(self) -> None:
        if self._draft.machine is not self._machine:
            follows_recommendation = self.field.value.strip() == self._recommended
            self._machine = self._draft.machine
            self._suggestions = self._draft.suggested_models()
            if follows_recommendation:  # Any other model is the user's own choice.
                self.field.value = self._recommended
                self.field.select_all()
            self._list_models()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "toggle_all" or bool(self._suggestions)

    def action_toggle_all(self) -> None:
        self._shows_all = not self._shows_all
        self._list_models()

    def action_hardware(self) -> None:
        self.app.open_step("hardware", self._draft)

    def _list_models(self) -> None:
        if self._suggestions and not self._shows_all:
            self._listed = [suggestion.model for suggestion in self._suggestions]
            self.choices.set_options(
                Text.assemble((f"{gives:13}", "bold"), f"{model.name}\n", (f"{'':13}{costs}", "dim"))
                for model, (gives, costs) in zip(self._listed, suggestion_lines(self._suggestions), strict=True)
            )
        else:
            self._listed = models = catalogue()
            self.choices.set_options(self._label(model, Text("")) for model in self._listed)
            self.call_after_refresh(self._mark_fits, models, 0)
        self._highlight(self.field.value)

    def _mark_fits(self, listed: list[CatalogueModel], index: int) -> None:
        """Mark whether one model fits, and schedule the next, so that keys are answered in between."""
        if listed is self._listed and index < len(listed) and self.is_attached:
            mark = fit_mark(best_fit(listed[index], self._machine))
            self.choices.replace_option_prompt_at_index(index, self._label(listed[index], mark))
            self.call_later(self._mark_fits, listed, index + 1)

    def _label(self, model: ListedModel, mark: Text) -> Text:
        name_columns = max(len(other.name) for other in self._listed)
        return Text.assemble(f"{model.name:{name_columns}} {model.size:>5}  ", mark)

    def _highlight(self, name: str) -> None:
        index = next((index for index, model in enumerate(self._listed) if model.name == name), None)
        self.choices.highlighted = index
        model = None if index is None else self._listed[index]
        self.query_one("#note", Label).update(f"{model.note}. Licence: {model.license}" if model else "")

    def on_input_changed(self, event: Input.Changed) -> None:
        self._highlight(event.value)
        self._draft.update({"model": event.value.strip()})
        self.abandon_request()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._pick(event.option_index)

    def action_move(self, offset: int) -> None:
        current = self.choices.highlighted
        self._pick(0 if current is None else (current + offset) % len(self._listed))

    def on_input_submitted(self) -> None:
        self._draft.update({"model": self.field.value.strip()})
        if "model" in self._draft.settings and not self.is_waiting:
            self.request(
                "Reading the model's config",
                self._draft.read_model,
                self._handle_facts,
                self._handle_error,
            )

    def _pick(self, index: int) -> None:
        self.choices.highlighted = index
        self.field.value = self._listed[index].name
        self.field.select_all()

    def _handle_facts(self, facts: ModelFacts) -> None:
        if warning := model_warning(facts):
            self.notify(warning, severity="warning")
        # Without any data, the model's config alone is planned.
        self.app.open_step("data" if self._draft.last_source else "plan", self._draft)

    def _handle_error(self, error: FinetuneError) -> None:
        def log_in(token: str) -> None:
            self.run_command(LogIn(token), lambda _: self.on_input_submitted())

        def trust(_: str) -> None:
            self._draft.update({"trust_remote_code": True})
            self.on_input_submitted()

        if isinstance(error, GatedModelError):
            question = (
                f"{error.cause} Accept it on the model's Hub page, and paste a read token. huggingface_hub stores it."
            )
            self.ask(PromptDialog(question, is_secret=True), log_in)
        elif isinstance(error, RemoteCodeError):
            self.ask(ChoiceDialog(error.cause, {"": "No, choose another", "yes": "Yes, I trust them"}), trust)
        else:
            self.show_error(error)
