"""What flows from a source to the renderer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from finetune_engine.util.units import plural

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Row:
    number: int
    cells: dict[str, Any]


@dataclass(frozen=True, slots=True)
class BadRow:
    number: int
    reason: str


@dataclass(frozen=True, slots=True)
class Document:
    """Plain text. A long file arrives in several pieces, of which the first opens it and the last closes it."""

    number: int
    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages in transformers' form. A reply with `"weight": 0` is context only."""

    number: int
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def trained_replies(self) -> list[int]:
        return [i for i, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight", 1)]


@dataclass(frozen=True)
class Table:
    """One file, sheet or split."""

    name: str
    rows: Iterator[Row | BadRow | Document]
    headerless: bool = False


class RowError(Exception):
    """This row cannot be used, for the reason given; the others can."""


@dataclass
class Notes:
    """Warnings gathered while reading, each said once."""

    _general: dict[str, None] = field(default_factory=dict)
    _counts: dict[str, int] = field(default_factory=dict)
    _first_rows: dict[str, list[int]] = field(default_factory=dict)
    _last_row: dict[str, int] = field(default_factory=dict)

    def add(self, warning: str) -> None:
        self._general[warning] = None

    def count(self, warning: str, row: int) -> None:
        """Note that `warning` holds for this row."""
        if self._last_row.get(warning) != row:
            self._last_row[warning] = row
            self._counts[warning] = self._counts.get(warning, 0) + 1
            if len(rows := self._first_rows.setdefault(warning, [])) < 5:
                rows.append(row)

    def warnings(self) -> list[str]:
        counted = [about_rows(text, count, self._first_rows[text]) for text, count in self._counts.items()]
        return [*self._general, *counted]


def about_rows(warning: str, count: int, first_rows: list[int]) -> str:
    listed = ", ".join(map(str, first_rows)) + ", …" * (count > len(first_rows))
    return f"{warning} ({plural(count, 'row')}: {listed})."
