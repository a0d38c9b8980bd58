"""The Model screen takes a model from the catalogue, any Hub id, or a folder."""

from typing import ClassVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Label, OptionList

from finetune_engine.contract.errors import FinetuneError, GatedModelError, RemoteCodeError
from finetune_engine.contract.presets import CatalogueModel, catalogue, default_model
from finetune_engine.contract.reports import ModelFacts
from finetune_engine.plan.catalogue import best_fit
from finetune_tui.dialogs.basic import ChoiceDialog, PromptDialog
from finetune_tui.draft import Draft, model_warning
from finetune_tui.screens.base import WizardScreen
from finetune_tui.views.catalogue import fit_mark
from finetune_tui.widgets.completion import Completion
from finetune_tui.widgets.field import Field


class ModelScreen(WizardScreen):
    """Reads the chosen model's config, and asks for a Hub token or for trust in its code if that is needed."""

    STEP = "Model"
    HELP = (
        "Use any causal language model that transformers supports. "
        "The list shows the most thorough method that fits this machine, with examples of 2,048 tokens, "
        "and how long it would take for two epochs of 1,000 short examples. More than four hours is too slow."
    )
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", "Previous model", show=False, priority=True),
        Binding("down", "move(1)", "Pick from the list", key_display="↑↓", priority=True),
    ]

    field = getters.query_one(Input)
    choices = getters.query_one(OptionList)

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft = draft
        self._catalogue = catalogue()

    def compose_body(self) -> ComposeResult:
        yield Label("Which model do you start from?", classes="heading")
        chosen = self._draft.text("model") or default_model(bool(self._draft.machine.gpus))
        yield Field(chosen, suggester=Completion([model.name for model in self._catalogue]))
        yield Label("Type a Hub id, a folder or an earlier run, or pick one of these.", classes="hint")
        choices = OptionList(*(self._label(model, Text("")) for model in self._catalogue))
        choices.can_focus = False
        yield choices
        yield Label(id="note", classes="hint")

    def on_mount(self) -> None:
        self.call_after_refresh(self._mark_fits, 0)

    def _mark_fits(self, index: int) -> None:
        """Mark whether one model fits, and schedule the next, so that keys are answered in between."""
        if index < len(self._catalogue) and self.is_attached:
            model = self._catalogue[index]
            mark = fit_mark(best_fit(model, self._draft.machine))
            self.choices.replace_option_prompt_at_index(index, self._label(model, mark))
            self.call_later(self._mark_fits, index + 1)

    def _label(self, model: CatalogueModel, mark: Text) -> Text:
        name_columns = max(len(other.name) for other in self._catalogue)
        return Text.assemble(f"{model.name:{name_columns}} {model.size:>5}  ", mark)

    def on_input_changed(self, event: Input.Changed) -> None:
        names = [model.name for model in self._catalogue]
        index = names.index(event.value) if event.value in names else None
        self.choices.highlighted = index
        self.query_one("#note", Label).update("" if index is None else self._catalogue[index].note)
        self._draft.update({"model": event.value.strip()})
        self.abandon_request()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._pick(event.option_index)

    def action_move(self, offset: int) -> None:
        current = self.choices.highlighted
        self._pick(0 if current is None else (current + offset) % len(self._catalogue))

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
        self.field.value = self._catalogue[index].name
        self.field.select_all()

    def _handle_facts(self, facts: ModelFacts) -> None:
        if warning := model_warning(facts):
            self.notify(warning, severity="warning")
        self.app.model_chosen(self._draft)

    def _handle_error(self, error: FinetuneError) -> None:
        def log_in(token: str | None) -> None:
            if token:
                self.request(
                    "Checking the token", lambda worker, _: worker.log_in(token), lambda _: self.on_input_submitted()
                )

        def trust(answer: str | None) -> None:
            if answer:
                self._draft.update({"trust_remote_code": True})
                self.on_input_submitted()

        if isinstance(error, GatedModelError):
            question = (
                f"{error.cause} Accept it on the model's Hub page, and paste a read token. huggingface_hub stores it."
            )
            self.app.push_screen(PromptDialog(question, is_secret=True), log_in)
        elif isinstance(error, RemoteCodeError):
            self.app.push_screen(
                ChoiceDialog(error.cause, {"": "No, choose another", "yes": "Yes, I trust them"}), trust
            )
        else:
            self.show_error(error)
