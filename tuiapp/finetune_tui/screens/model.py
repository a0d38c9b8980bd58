"""Model: one from the catalogue, any Hub id, or a folder."""

from typing import ClassVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Label, OptionList

from finetune_engine.presets import catalogue, default_model
from finetune_engine.reports import ModelFacts, no_weights
from finetune_tui.draft import Draft
from finetune_tui.screens.data import DataScreen
from finetune_tui.screens.step import Step
from finetune_tui.widgets.field import Field


class ModelScreen(Step):
    STEP = "Model"
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", show=False, priority=True),
        Binding("down", "move(1)", "Pick from the list", key_display="↑↓", priority=True),
    ]

    field = getters.query_one(Input)
    choices = getters.query_one(OptionList)

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft, self._catalogue = draft, catalogue()

    def compose_body(self) -> ComposeResult:
        yield Label("Which model do you start from?", classes="heading")
        yield Field(self._draft.settings.get("model") or default_model(bool(self._draft.box.gpus)))
        yield Label("Type any Hub id or a folder, or pick one of these.", classes="hint")
        width = max(len(model.name) for model in self._catalogue)
        choices = OptionList(
            *(Text.assemble(f"{m.name:{width}} {m.size:>5}  ", (m.note, "dim")) for m in self._catalogue),
        )
        choices.can_focus = False
        yield choices

    def on_input_changed(self, event: Input.Changed) -> None:
        names = [model.name for model in self._catalogue]
        self.choices.highlighted = names.index(event.value) if event.value in names else None
        self._draft.update({"model": event.value.strip()})
        self.abandon_request()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._pick(event.option_index)

    def action_move(self, by: int) -> None:
        at = self.choices.highlighted
        self._pick(0 if at is None else (at + by) % len(self._catalogue))

    def on_input_submitted(self) -> None:
        self._draft.update({"model": self.field.value.strip()})
        if "model" in self._draft.settings and not self.is_waiting:
            self.ask(
                "Reading the model's config",
                lambda engine, progress: engine.model_facts(self._draft.request(), progress),
                self._accept,
            )

    def _pick(self, index: int) -> None:
        self.choices.highlighted = index
        self.field.value = self._catalogue[index].name
        self.field.select_all()

    def _accept(self, facts: ModelFacts) -> None:
        if facts.lacks_weights:
            self.show_error(no_weights(facts.name))
        else:
            self.app.push_screen(DataScreen(self._draft))
