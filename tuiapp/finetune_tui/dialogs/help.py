"""Help: what a screen is for, and its keys. The command palette offers the same actions."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group
from rich.table import Table
from textual.binding import ActiveBinding
from textual.screen import Screen


def actions_of(screen: Screen[Any]) -> Iterator[ActiveBinding]:
    """The product's own, without those that any input or list has."""
    seen = set()
    for active in screen.active_bindings.values():
        declared = [cls for cls in type(active.node).__mro__ if cls.__module__.startswith("finetune_tui")]
        is_ours = any(b.action == active.binding.action for cls in declared for b in vars(cls).get("BINDINGS", ()))
        action = active.binding.action.removeprefix("app.")
        if is_ours and active.binding.description and action not in seen:
            seen.add(action)
            yield active


def help_view(screen: Screen[Any]) -> Group:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for active in actions_of(screen):
        binding = active.binding
        table.add_row(binding.key_display or binding.key, binding.tooltip or binding.description)
    return Group(screen.HELP or "", "", table)
