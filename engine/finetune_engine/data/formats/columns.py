"""Describes a table's columns by their names and their content, and finds those that a user names."""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from typing import Self

from finetune_engine.contract.errors import InputError
from finetune_engine.data import names
from finetune_engine.data.cells import is_blank, parse_json
from finetune_engine.data.formats.fields import cell_at, nested_field
from finetune_engine.data.formats.messages import holds_messages
from finetune_engine.data.records import Row
from finetune_engine.util.units import join_words

SAMPLE_ROWS = 200
"""What a table's columns mean is judged from this many of its first rows."""

_ID_OR_DATE = re.compile(
    r"[0-9a-f-]{16,}|\d{9,}(\.\d+)?|https?://\S+|(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4})([T ][\d:.+\-Z APM]+)?",
    re.IGNORECASE,
)
_SQL = re.compile(r"\s*(select\s.+\sfrom\s|with\s+\w+\s+as\s*\(|insert\s+into\s|update\s+\w+\s+set\s)", re.I | re.S)
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|(\S+ )?\S+\.(png|jpe?g|gif|webp|bmp|tiff?|heic|wav|mp3|flac|ogg|m4a|mp4|mov|avi|webm)"
    r"(\?\S*)?$",
    re.IGNORECASE,
)
UNSPACED_LETTERS = "\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff"
"""Thai, Japanese and Chinese put no spaces between their words."""
_UNSPACED_SENTENCE = re.compile(f"[{UNSPACED_LETTERS}]{{8}}")
_FLAGS = ("0", "1", "0.0", "1.0", "true", "false")
_MIN_MATCHING_SHARE = 0.8
_MIN_ROWS_TO_COMPARE = 4


class MissingColumnError(InputError):
    """A column that the user named is not in the table."""


class TableColumns:
    """A table's columns are known by their names, and by their values in a sample of the rows."""

    def __init__(self, sample: list[Row]) -> None:
        self.rows: list[Row] = []
        self.all: list[str] = []
        self.values: dict[str, list[object]] = {}
        """The values that are not blank, of each column and of each nested field that has been found."""
        self._by_name: dict[str, str] = {}
        for row in sample:
            self.add(row)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        for column, value in row.cells.items():
            # Rows may spell one column differently, but "C" and "C++" in the same row are two.
            if self._by_name.setdefault(names.normalise(column), column) in row.cells and column not in self.values:
                self.all.append(column)
                self.values[column] = []
            if not is_blank(value):
                self.values[self._spelling(column)].append(value)

    def _spelling(self, column: str) -> str:
        """Return the name under which a column is known here."""
        return column if column in self.values else self._by_name.get(names.normalise(column), column)

    def starting_in(self, row: Row) -> list[str]:
        """Return the columns that this row fills, and that none of the sample's does."""
        return [one for one, cell in row.cells.items() if not (self.values.get(self._spelling(one)) or is_blank(cell))]

    def without(self, taken: Collection[str]) -> Self:
        """Return a view of the columns that have no role yet."""
        view = copy.copy(self)
        view.all = [column for column in self.all if column not in map(self._spelling, taken)]
        return view

    def first_value(self, column: str) -> object:
        return next(iter(self.values[column]), None)

    def named(self, known: frozenset[str]) -> list[str]:
        """Return the columns that have one of these names."""
        return [column for column in self.all if names.is_among(column, known)]

    def mentioning(self, known: frozenset[str]) -> list[str]:
        """Return the trainable columns whose name has one of these as a word."""
        return [column for column in self.all if names.mentions(column, known) and self.is_trainable(column)]

    def nested_named(self, known: frozenset[str]) -> list[str]:
        """Return the fields that have one of these names, in the columns that hold objects."""
        fields = (field for column in self.all for field in self._fields_of(column))
        words = known - {"q", "a"}
        return [field for field in fields if names.is_among(field.rpartition(".")[2], words) and self.look_up(field)]

    def find(self, wanted: str) -> str:
        """Return the column that the user means by this name or this position from 1, or the field `column.key`."""
        if (column := self.look_up(wanted)) is None:
            fields = [field for column in self.all for field in self._fields_of(column)] if "." in wanted else []
            cause = f"There is no column '{wanted.strip()}'; there are {join_names(fields + self.all)}."
            raise MissingColumnError("No such column", cause, "Name one of those.")
        return column

    def find_several(self, wanted: str) -> dict[str, str]:
        """Return the columns of a list, by the names that it gives them. A comma may also be part of a name."""
        pieces = wanted.split(",")
        most_pieces = 1 + max((column.count(",") for column in self.all), default=0)
        found = {}
        while pieces:
            counts = range(min(most_pieces, len(pieces)), 1, -1)
            count = next((count for count in counts if self.look_up(",".join(pieces[:count]))), 1)
            name, pieces = ",".join(pieces[:count]).strip(), pieces[count:]
            column = self.find(name)
            found[column if name.isdecimal() else name] = column
        return found

    def look_up(self, wanted: str) -> str | None:
        """Return what `find` does, or None if there is no such column."""
        wanted = wanted.strip()
        if wanted in self.all:
            return wanted
        if values := [value for row in self.rows if not is_blank(value := nested_field(row.cells, wanted))]:
            self.values[wanted] = values
            return wanted
        if (column := self._by_name.get(names.normalise(wanted))) and column.count(",") >= wanted.count(","):
            return column
        return self.all[int(wanted) - 1] if wanted.isdecimal() and 1 <= int(wanted) <= len(self.all) else None

    def by_name(self, wanted: str) -> str | None:
        """Return what `look_up` does, but never by position: a table without a header has numbers as its names."""
        return None if wanted.isdecimal() and wanted not in self.all else self.look_up(wanted)

    def left_out(self, used: Collection[str], among: list[str] | None = None) -> Iterator[str]:
        """Yield the columns that have values and no role. Of one with a field in use, yield its other fields."""
        paths = [list(map(names.normalise, name.split("."))) for name in used]
        for column in self.all if among is None else among:
            path = list(map(names.normalise, column.split(".")))
            if column in map(self._spelling, used):
                continue
            if any(len(other) > len(path) and other[: len(path)] == path for other in paths):
                yield from self.left_out(used, list(filter(self.look_up, self._fields_of(column))))
            elif self.values[column]:
                yield column

    def _fields_of(self, column: str) -> list[str]:
        value = parse_json(self.first_value(column))
        return [f"{column}.{key}" for key in value] if isinstance(value, dict) else []

    def is_nested(self, column: str) -> bool:
        """Return whether a column holds lists or objects that are not chat messages."""
        value = self.first_value(column)
        return isinstance(value, dict | list) and not holds_messages([value] if isinstance(value, dict) else value)

    def identifies_rows(self, column: str) -> bool:
        """Return whether a column holds ids, dates or addresses, from which nothing can be learnt."""
        return (
            names.is_among(column, names.IDENTIFIERS)
            or self._mostly(column, lambda text: _ID_OR_DATE.fullmatch(text.strip()))
            or self._counts_the_rows(column)
            or (column.startswith(("Unnamed", "__")) and self._mostly(column, str.isdecimal))  # pandas' index.
        )

    def is_trainable(self, column: str) -> bool:
        """Return whether a column could be a prompt or a reply. Ids, dates, rejected replies and structures cannot."""
        last_word = "".join(names.words_of(column)[-1:])
        describes_the_row = (
            last_word == "at"  # As in "created_at".
            or names.is_among(last_word, names.ID_WORDS)
            or names.is_among(column, names.METADATA - {"title", "source"})
            or self.identifies_rows(column)
        )
        is_unfit = self.is_nested(column) or self.holds_media(column) or names.mentions(column, names.BAD_REPLY_WORDS)
        return bool(self.values[column]) and not describes_the_row and not is_unfit

    def holds_media(self, column: str) -> bool:
        """Return whether a column holds pictures, sound or video, or the paths of their files."""
        value = self.first_value(column)
        if isinstance(value, dict):  # As the `datasets` library stores them.
            return value.keys() == {"bytes", "path"}
        return self._mostly(column, lambda text: _MEDIA_FILE.match(text.strip("[]'\" ")[:2000]))

    def holds_sql(self, column: str) -> bool:
        return self._mostly(column, lambda text: _SQL.match(text[:2000]))

    def holds_questions(self, column: str) -> bool:
        return self._mostly(column, lambda text: text.rstrip().endswith(("?", "？")))

    def holds_sentences(self, column: str) -> bool:
        return self._mostly(column, _is_sentence)

    def holds_words(self, column: str) -> bool:
        """Return whether a column's cells are as short as labels and numbers are."""
        return self._mostly(column, lambda text: not _is_sentence(text))

    def holds_flags(self, column: str) -> bool:
        return bool(self.values[column]) and all(str(value).strip().lower() in _FLAGS for value in self.values[column])

    def marks_a_label(self, column: str) -> bool:
        """Return whether a column holds flags, apart from a few cells that are no numbers, such as "N/A"."""
        others = [text for value in self.values[column] if (text := str(value).strip().lower()) not in _FLAGS]
        return self._mostly(column, lambda text: text.strip().lower() in _FLAGS) and not any(map(str.isdecimal, others))

    def is_filled(self, column: str) -> bool:
        return len(self.values[column]) >= _MIN_MATCHING_SHARE * len(self.rows)

    def repeats(self, column: str) -> bool:
        """Return whether a column has few different values, as one of labels has."""
        values = self.values[column]
        return len(values) >= _MIN_ROWS_TO_COMPARE and 2 * len(set(map(str, values))) <= len(values)

    def varies(self, column: str) -> bool:
        """Return whether most of a column's values differ. A few rows show neither this nor that they repeat."""
        return len(self.values[column]) >= _MIN_ROWS_TO_COMPARE and not self.repeats(column)

    def quotes(self, column: str, other: str) -> bool:
        """Return whether a column's cells mostly contain those of another."""
        count = sum(str(cell_at(row.cells, other)) in str(cell_at(row.cells, column)) for row in self.rows)
        return count >= _MIN_MATCHING_SHARE * len(self.rows)

    def _mostly(self, column: str, test: Callable[[str], object]) -> bool:
        values = self.values[column]
        return bool(values) and sum(bool(test(str(value))) for value in values) >= _MIN_MATCHING_SHARE * len(values)

    def _counts_the_rows(self, column: str) -> bool:
        """Return whether a column's values are whole numbers that rise from row to row, after any common prefix."""
        matches = [re.fullmatch(r"([^\d\s]*)(\d{1,18})", str(value)) for value in self.values[column]]
        numbers = [int(match[2]) for match in matches if match]
        return len(numbers) == len(matches) > 2 and numbers == sorted(set(numbers))


def _is_sentence(text: str) -> bool:
    return (
        len(text.split(maxsplit=3)) > 3 or (" " in text and text.endswith(".")) or bool(_UNSPACED_SENTENCE.search(text))
    )


def join_names(columns: list[str], conjunction: str = "and") -> str:
    """Return the column names as a phrase, such as "'a', 'b' and 'c'"."""
    quoted = [f"'{column[:60]}'" for column in columns[:20]] or ["none"]
    if len(columns) > len(quoted):
        quoted.append(f"{len(columns) - len(quoted):,} more")
    return join_words(quoted, conjunction)
