"""This module reads a table whose rows are to be answered: it has prompts, and need not have replies."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.contract.spec import Columns, Spec
from finetune_engine.data import names
from finetune_engine.data.columns import TableColumns, join_names
from finetune_engine.data.formats import REPLY_ROLES, DatasetFormat
from finetune_engine.data.records import BadRow, Conversation, Document, Row, RowError, Table, WarningLog
from finetune_engine.data.sources import Source
from finetune_engine.data.sources.reading import ReadContext

_SAMPLE_ROWS = 200
_INPUT_ROLES = ("prompt", "messages", "text")
_OPTIONAL_ROLES = {"system": names.SYSTEM, "tools": names.TOOLS, "template_kwargs": names.TEMPLATE_KWARGS}


@dataclass(frozen=True)
class PromptTable:
    """Every row of a source, with those that training would skip. It can be read any number of times."""

    source: Source
    spec: Spec
    """Its `columns` and `data_config` describe this source, and not the training data."""
    trained_roles: dict[str, str]
    """The training data's column for each role."""

    def rows(self, warnings: WarningLog) -> Iterator[tuple[dict[str, object], Conversation | BadRow]]:
        """Yield each row's cells, with the conversation to answer or the reason why there is none."""
        spec = self.spec
        context = ReadContext(spec.data_config, spec.columns.header, spec.encoding, warnings, keeps_every_row=True)
        for table in self.source.tables(context):
            rows = _table_rows(table)
            sample = list(itertools.islice(rows, _SAMPLE_ROWS))
            columns = TableColumns([Row(row.number, row.cells) for row in sample])
            roles = _choose_roles(columns, self.spec.columns, self.trained_roles, warnings) if sample else {}
            dataset_format = DatasetFormat("prompts", roles, json_roles=self._json_roles(roles))
            for row in itertools.chain(sample, rows):
                yield row.cells, row if isinstance(row, BadRow) else self._conversation(row, dataset_format)

    def _json_roles(self, roles: dict[str, str]) -> frozenset[str]:
        """Return the roles whose column the user has named, now or for training."""
        named = {"prompt": self.spec.columns.prompt, "context": self.spec.columns.context}
        return frozenset(role for role in named if named[role] or roles.get(role) == self.trained_roles.get(role))

    def _conversation(self, row: Row, dataset_format: DatasetFormat) -> Conversation | BadRow:
        try:
            return dataset_format.prompt_of(row)
        except RowError as error:
            return BadRow(row.number, str(error))


def _table_rows(table: Table) -> Iterator[Row | BadRow]:
    for row in table.rows:
        if isinstance(row, Document):
            next_step = "Save it as a CSV file with a header, and one prompt in each row."
            raise InputError(f"{table.name} is not a table", "It is read as one long text.", next_step)
        yield row


def _choose_roles(
    columns: TableColumns, requested: Columns, trained_roles: dict[str, str], warnings: WarningLog
) -> dict[str, str]:
    """Return the columns that make up the prompt: those that the user names, or else those that training used."""
    by_name = {names.normalise(column): column for column in columns.all}
    as_trained = {
        role: by_name[names.normalise(column)]
        for role, column in trained_roles.items()
        if role not in REPLY_ROLES and names.normalise(column) in by_name
    }
    prompt = next((as_trained[role] for role in _INPUT_ROLES if role in as_trained), None)
    if requested.prompt:
        prompt = columns.find(requested.prompt)
    elif prompt is None:
        prompt = _guess_prompt_column(columns, trained_roles)
        warnings.add(f"The prompts are taken from '{prompt}'. --prompt-column chooses another column.")
    roles = {role: found[0] for role, known in _OPTIONAL_ROLES.items() if (found := columns.named(known))}
    roles |= {role: column for role, column in as_trained.items() if role not in _INPUT_ROLES}
    if requested.context:
        roles["context"] = columns.find(requested.context)
    elif requested.context == "":
        roles.pop("context", None)
    for role in trained_roles.keys() - roles.keys() - {*_INPUT_ROLES, *REPLY_ROLES, "template_kwargs"}:
        warnings.add(f"The model was trained with the column '{trained_roles[role]}', which this data lacks.")
    return {"prompt": prompt} | {role: column for role, column in roles.items() if column != prompt}


def _guess_prompt_column(columns: TableColumns, trained_roles: dict[str, str]) -> str:
    content = [column for column in columns.all if not names.is_among(column, names.METADATA)]
    for candidates in (content, *map(columns.named, (names.PROMPT, names.CONVERSATION, names.TEXT | names.CONTEXT))):
        if len(candidates) == 1:
            return candidates[0]
    trained = [trained_roles[role] for role in _INPUT_ROLES if role in trained_roles]
    raise ColumnChoiceError(
        "Which column holds the prompts?",
        f"The model was trained on {join_names(trained)}, and this data has {join_names(columns.all)}.",
        "Name one with --prompt-column.",
        columns.all,
        prompts=content,
        responses=[],
    )
