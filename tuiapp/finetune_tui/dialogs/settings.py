"""This dialog changes any number of spec keys, and previews what that does to the plan."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option as ListItem

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import KEY_INFO, KEYS, declared_key
from finetune_engine.plan.recommend import Plan
from finetune_engine.plan.search.options import Option
from finetune_tui.draft import NO_COLUMNS, Draft, as_text, can_be_empty
from finetune_tui.text import literal
from finetune_tui.views.plan import option_view
from finetune_tui.widgets.field import LiteralInput

Changes = dict[str, str | None]

DATA_KEYS = [key for key, info in KEY_INFO.items() if info.on_data_screen]
_ASKED_ON_OTHER_SCREENS = ("model", "parent", "data", "sources.*", "system_prompt", *NO_COLUMNS)
_MOST_USED = ("learning_rate", "epochs", "max_steps", "batch_size", "max_length", "method", "lora.rank", "precision")


class SettingsDialog(ModalScreen[Changes]):
    """Stays open until Esc, and then returns all the changes for `Draft.update`. The keys in `first` head the list."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "close", "Done"),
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
        self._changes: Changes = {}
        self._groups = {"Common": list(first)}
        for key in (*KEYS, *(key for key in draft.settings if key.startswith("template_kwargs."))):
            if key not in (*first, *_ASKED_ON_OTHER_SCREENS):
                self._groups.setdefault(KEY_INFO[declared_key(key)].group, []).append(key)
        self._keys = [key for keys in self._groups.values() for key in keys]
        self._key = self._keys[0]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as frame:
            frame.border_title = "Settings"
            frame.border_subtitle = "↑↓ picks, Enter sets it, Esc when you are done"
            choices = OptionList(compact=True)
            choices.can_focus = False
            yield choices
            yield LiteralInput()
            yield Static(id="reason")
            yield Static(id="preview")

    def on_mount(self) -> None:
        self._list_keys()

    def action_close(self) -> None:
        self.dismiss(self._changes)

    def action_move(self, offset: int) -> None:
        key = self._keys[(self._keys.index(self._key) + offset) % len(self._keys)]
        self.choices.highlighted = self.choices.get_option_index(key)
        self._edit(key)

    def action_reset(self) -> None:
        self._accept({self._key: None})

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._edit(event.option_id or self._key)

    def on_input_changed(self) -> None:
        self._preview(self._typed_change())

    def on_input_submitted(self) -> None:
        self._accept(self._typed_change())

    def _typed_change(self) -> Changes:
        value = self.field.value.strip()
        if not self._key.endswith("*"):
            return {self._key: value}
        name, _, given = value.partition("=")
        return {self._key.removesuffix("*") + (name.strip() or "*"): given.strip()}

    def _accept(self, change: Changes) -> None:
        if self._preview(change):
            self._changes |= change
            self._option = self._option_after({})
            self._list_keys()

    def _list_keys(self) -> None:
        values = self._option.spec.by_key() if self._option else {}
        items = []
        for group, keys in self._groups.items():
            items.append(ListItem(Text(group, "bold"), disabled=True))
            items += [ListItem(self._label(key, values.get(key)), key) for key in keys]
        self.choices.set_options(items)
        self.choices.highlighted = self.choices.get_option_index(self._key)
        self._edit(self._key)

    def _edit(self, key: str) -> None:
        self._key = key
        self.field.border_title = key
        self.field.placeholder = "Empty: none. Ctrl+R: automatic" if can_be_empty(key) else "Empty: chosen for you"
        if key.endswith("*"):
            self.field.placeholder = "NAME=VALUE"
        self.field.value = self._own_value(key)
        self.field.select_all()
        self._preview(self._typed_change())

    def _preview(self, change: Changes) -> bool:
        """Show the plan as a change would make it. If the change is invalid, say why instead, and return False."""
        try:
            option = self._option_after(change)
        except InputError as error:
            self.reason.update(literal(error.cause, "red"))
            return False
        why = f" Chosen for you: {option.choices[self._key]}" if option and self._key in option.choices else ""
        self.reason.update(Text.assemble(KEY_INFO[declared_key(self._key)].help.replace("`", ""), literal(why, "dim")))
        if self._plan and option:
            self.query_one("#preview", Static).update(option_view(self._plan, option, is_brief=True))
        return True

    def _option_after(self, change: Changes) -> Option | None:
        """Check all the changes with this one. Those that need the data read again show only once this has closed."""
        changes = self._changes | change
        self._draft.request(changes)
        if not (self._plan and self._option):
            return None
        at_once = {key: value for key, value in changes.items() if not KEY_INFO[declared_key(key)].needs_reread}
        try:
            plan = self._draft.replan(self._plan, at_once) or self._plan
        except InputError:
            if at_once == changes:
                raise
            return self._option  # A key such as beta may make sense only beside one that is still waiting.
        return plan.counterpart(self._option)

    def _own_value(self, key: str) -> str:
        return self._changes.get(key, self._draft.text(key)) or ""

    def _label(self, key: str, planned: object) -> Text:
        own = self._own_value(key)
        return Text.assemble(f" {key:26}", literal(own or as_text(planned)), ("  set by you" if own else "", "dim"))
