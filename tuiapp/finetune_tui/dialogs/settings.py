"""This dialog changes one spec key, and previews what that does to the plan."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import KEY_INFO, KEYS, declared_key
from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan
from finetune_tui.draft import NO_COLUMNS, Draft, as_text, can_be_empty
from finetune_tui.text import literal
from finetune_tui.views.plan import option_view

_ASKED_ON_OTHER_SCREENS = ("model", "data", "sources.*", "system_prompt", *NO_COLUMNS)
_MOST_USED = ("learning_rate", "epochs", "max_steps", "batch_size", "max_length", "method", "lora.rank", "precision")


class SettingsDialog(ModalScreen[dict[str, str | None] | None]):
    """Returns a change for `Draft.update`, or None after Esc. The keys in `first` head the list."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Cancel"),
        Binding("ctrl+r", "reset", show=False),
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
    ]

    field = getters.query_one(Input)
    choices = getters.query_one(OptionList)
    reason = getters.query_one("#reason", Static)

    def __init__(
        self, draft: Draft, plan: Plan | None, option: Option | None, first: Sequence[str] = _MOST_USED
    ) -> None:
        super().__init__()
        self._draft = draft
        self._plan = plan
        self._option = option
        self._values = (option.spec if option else draft.request()).by_key()
        self._reasons = option.choices if option else {}
        variables = [key for key in draft.settings if key.startswith("template_kwargs.")]
        self._keys = [key for key in dict.fromkeys((*first, *KEYS, *variables)) if key not in _ASKED_ON_OTHER_SCREENS]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as frame:
            frame.border_title = "Settings"
            frame.border_subtitle = "↑↓ picks, Enter applies, Esc closes"
            choices = OptionList(*map(self._label, self._keys), compact=True)
            choices.can_focus = False
            yield choices
            yield Input()
            yield Static(id="reason")
            yield Static(id="preview")

    def action_move(self, offset: int) -> None:
        self.choices.highlighted = ((self.choices.highlighted or 0) + offset) % len(self._keys)

    def action_reset(self) -> None:
        self.dismiss({self._highlighted_key: None})

    @property
    def _highlighted_key(self) -> str:
        return self._keys[self.choices.highlighted or 0]

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        key = self._keys[event.option_index]
        self.field.border_title = key
        self.field.placeholder = "Empty: none. Ctrl+R: automatic" if can_be_empty(key) else "Empty: the planner chooses"
        if key.endswith("*"):
            self.field.placeholder = "NAME=VALUE"
        self.field.value = self._draft.text(key)
        self.field.select_all()
        self._preview()

    def on_input_changed(self) -> None:
        self._preview()

    def on_input_submitted(self) -> None:
        if change := self._preview():
            self.dismiss(change)

    def _preview(self) -> dict[str, str | None] | None:
        """Show the plan as the typed value would make it, and return the change. If it is invalid, say why instead."""
        key = self._highlighted_key
        value = self.field.value.strip()
        change: dict[str, str | None] = {key: value}
        if key.endswith("*"):
            name, _, given = value.partition("=")
            change = {key.removesuffix("*") + (name.strip() or "*"): given.strip()}
        try:
            self._draft.request(change)
            plan = self._plan and (self._draft.replan(self._plan, change) or self._plan)
        except InputError as error:
            self.reason.update(literal(error.cause, "red"))
            return None
        why = f" Chosen for you: {self._reasons[key]}" if key in self._reasons and not value else ""
        self.reason.update(Text.assemble(KEY_INFO[declared_key(key)].help.replace("`", ""), literal(why, "dim")))
        if plan and self._option:
            self.query_one("#preview", Static).update(option_view(plan, plan.counterpart(self._option), is_brief=True))
        return change

    def _label(self, key: str) -> Text:
        shown = as_text(self._values.get(key)) if self._option or key in self._draft.settings else ""
        shown = shown or self._draft.text(key)  # A key may be set for the last of several sources alone.
        note = "  set by you" if key in self._draft.settings or self._draft.text(key) else ""
        return Text.assemble(f"{key:26}", literal(shown), (note, "dim"))
