"""This module describes a table's columns by their names and their content, and suggests which to train on."""

import re
import shlex
from collections.abc import Callable

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.data import names
from finetune_engine.data.cells import is_blank
from finetune_engine.data.messages import holds_messages
from finetune_engine.data.records import Row

_ID_OR_DATE = re.compile(
    r"[0-9a-f-]{16,}|\d{9,}(\.\d+)?|https?://\S+|(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4})([T ][\d:.+\-Z APM]+)?",
    re.IGNORECASE,
)
_SQL = re.compile(r"\s*(select\s.+\sfrom\s|with\s+\w+\s+as\s*\(|insert\s+into\s|update\s+\w+\s+set\s)", re.I | re.S)
_MIN_MATCHING_SHARE = 0.8


class MissingColumnError(InputError):
    """A column that the user named is not in the table."""


class TableColumns:
    """A table's columns are known by their names, and by their values in a sample of the rows."""

    def __init__(self, sample: list[Row]) -> None:
        by_name: dict[str, str] = {}
        self.values: dict[str, list[object]] = {}
        """The values of each column that are not blank."""
        for row in sample:
            for column, value in row.cells.items():
                values = self.values.setdefault(by_name.setdefault(names.normalise(column), column), [])
                if not is_blank(value):
                    values.append(value)
        self.all = list(self.values)
        self.first_values = {column: next(iter(values), None) for column, values in self.values.items()}

    def named(self, known: frozenset[str]) -> list[str]:
        """Return the columns that have one of these names."""
        return [column for column in self.all if names.is_among(column, known)]

    def mentioning(self, known: frozenset[str]) -> list[str]:
        """Return the trainable columns whose name has one of these as a word."""
        return [column for column in self.all if names.mentions(column, known) and self.is_trainable(column)]

    def find(self, wanted: str) -> str:
        """Return the column that the user means by this name, or by this position counted from 1."""
        for column in self.all:
            if names.normalise(column) == names.normalise(wanted):
                return column
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.all):
            return self.all[int(wanted) - 1]
        raise MissingColumnError(
            "No such column", f"There is no column '{wanted}'; there are {join_names(self.all)}.", "Name one of those."
        )

    def is_nested(self, column: str) -> bool:
        """Return whether a column holds lists or objects that are not chat messages."""
        value = self.first_values[column]
        return isinstance(value, dict | list) and not holds_messages([value] if isinstance(value, dict) else value)

    def is_trainable(self, column: str) -> bool:
        """Return whether a column could be a prompt or a reply. Ids, dates, rejected replies and structures cannot."""
        last_word = "".join(names.words_of(column)[-1:])
        describes_the_row = (
            last_word == "at"  # As in "created_at".
            or names.is_among(last_word, names.ID_WORDS)
            or names.is_among(column, names.METADATA - {"title", "source"})
            or self._mostly(column, lambda text: _ID_OR_DATE.fullmatch(text.strip()))
            or self._counts_the_rows(column)
        )
        is_unfit = self.is_nested(column) or names.mentions(column, names.BAD_REPLY_WORDS)
        return bool(self.values[column]) and not describes_the_row and not is_unfit

    def holds_sql(self, column: str) -> bool:
        return self._mostly(column, lambda text: _SQL.match(text[:2000]))

    def holds_questions(self, column: str) -> bool:
        return self._mostly(column, lambda text: text.rstrip().endswith(("?", "？")))

    def holds_sentences(self, column: str) -> bool:
        return self._mostly(column, lambda text: len(text.split(maxsplit=3)) > 3)

    def _mostly(self, column: str, test: Callable[[str], object]) -> bool:
        values = self.values[column]
        return bool(values) and sum(bool(test(str(value))) for value in values) >= _MIN_MATCHING_SHARE * len(values)

    def _counts_the_rows(self, column: str) -> bool:
        """Return whether a column's values are whole numbers that rise from row to row, after any common prefix."""
        matches = [re.fullmatch(r"([^\d\s]*)(\d{1,18})", str(value)) for value in self.values[column]]
        numbers = [int(match[2]) for match in matches if match]
        return len(numbers) == len(matches) > 2 and numbers == sorted(set(numbers))


def column_choice_error(columns: TableColumns, prompts: list[str], responses: list[str]) -> ColumnChoiceError:
    """Return the error that asks for the columns. `prompts` and `responses` are those that their names suggest."""
    if len(columns.all) == 1:
        cause = f"There is only the column {join_names(columns.all)}, and pairs need two."
        next_step = f"Add the other column, or train on plain text with --text-column {shlex.quote(columns.all[0])}."
        next_step += " Prompts alone can be trained with a reward, by objective=grpo."
        return ColumnChoiceError("A column is missing", cause, next_step, columns.all, [], [])
    prompts, responses = _guess_by_content(columns, prompts, responses)
    pair = next(((prompt, reply) for prompt in prompts for reply in responses if prompt != reply), None)
    if pair:
        cause = f"The prompt could be {join_names(prompts, 'or')}, and the reply {join_names(responses, 'or')}."
        flags = f"as in --prompt-column {shlex.quote(pair[0])} --response-column {shlex.quote(pair[1])}"
    else:
        cause = f"The columns are {join_names(columns.all)}, and no two of them are plainly a prompt and its reply."
        flags = "with --prompt-column and --response-column"
    next_step = f"Name them, {flags}. For plain text, use --text-column."
    return ColumnChoiceError(
        "Which columns hold the prompt and the reply?", cause, next_step, columns.all, prompts, responses
    )


def _guess_by_content(columns: TableColumns, prompts: list[str], responses: list[str]) -> tuple[list[str], list[str]]:
    """Fill in the role for which the names suggest no column, where the content points to one."""
    trainable = [column for column in columns.all if columns.is_trainable(column)]
    unnamed = [column for column in trainable if column not in (*prompts, *responses)]
    if not prompts:
        questions = [column for column in unnamed if columns.holds_questions(column)]
        sentences = [column for column in unnamed if columns.holds_sentences(column)]
        if not responses and len(unnamed) == 2 and len(questions) != 1 and len(sentences) != 1:
            return unnamed, unnamed
        prompts = next((found for found in (questions, sentences, unnamed) if len(found) == 1), [])
    if not responses:
        others = [column for column in trainable if [column] != prompts[:1]]
        sentences = [column for column in others if columns.holds_sentences(column)]
        responses = next((found for found in (others, sentences) if len(found) == 1), [])
    return prompts, responses


def join_names(columns: list[str], conjunction: str = "and") -> str:
    """Return the column names as a phrase, such as "'a', 'b' and 'c'"."""
    quoted = [f"'{column[:60]}'" for column in columns[:20]] or ["none"]
    return quoted[0] if len(quoted) == 1 else f"{', '.join(quoted[:-1])} {conjunction} {quoted[-1]}"
