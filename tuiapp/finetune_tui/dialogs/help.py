"""The help dialog says what a screen is for, and lists its keys. The command palette offers the same actions."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group
from rich.table import Table
from textual.binding import ActiveBinding
from textual.screen import Screen


def actions_of(screen: Screen[Any]) -> Iterator[ActiveBinding]:
    """Yield each of a screen's actions once, leaving out those that every Textual input or list has."""
    seen = set()
    for active in screen.active_bindings.values():
        action = active.binding.action.removeprefix("app.")
        if _is_ours(active) and active.binding.description and action not in seen:
            seen.add(action)
            yield active


def _is_ours(active: ActiveBinding) -> bool:
    """Return whether one of this package's classes declares the binding."""
    our_classes = [cls for cls in type(active.node).__mro__ if cls.__module__.startswith("finetune_tui")]
    our_actions = {binding.action for cls in our_classes for binding in vars(cls).get("BINDINGS", ())}
    return active.binding.action in our_actions


def help_view(screen: Screen[Any]) -> Group:
    """Return a screen's help text, above a table of its keys."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for active in actions_of(screen):
        binding = active.binding
        table.add_row(binding.key_display or binding.key, binding.tooltip or binding.description)
    return Group(screen.HELP or "", "", table)
