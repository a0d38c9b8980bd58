"""Reads a table whose rows are to be answered: it has prompts, and need not have replies."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.contract.spec import Spec
from finetune_engine.data import names
from finetune_engine.data.formats.columns import SAMPLE_ROWS, TableColumns, join_names
from finetune_engine.data.formats.dataset_format import REPLY_ROLES, DatasetFormat
from finetune_engine.data.formats.fields import cell_at, places_in, with_places
from finetune_engine.data.formats.recognition import named_format
from finetune_engine.data.formats.trained_columns import BESIDE_THE_PROMPT, lacking_columns, template_for
from finetune_engine.data.records import BadRow, Conversation, Document, Row, RowError, Table, WarningLog
from finetune_engine.data.sources import Source
from finetune_engine.data.sources.reading import ReadContext

_INPUT_ROLES = ("prompt", "messages", "text")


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
            sample = list(itertools.islice(rows, SAMPLE_ROWS))
            if not sample:
                continue
            columns = TableColumns([Row(row.number, row.cells) for row in sample])
            dataset_format = _format_as_trained(columns, spec, self.trained_roles, warnings)
            absent = {column for column in dataset_format.columns if not columns.by_name(column)}
            for row in itertools.chain(sample, rows):
                absent = {column for column in absent if cell_at(row.cells, column) is None}
                yield row.cells, row if isinstance(row, BadRow) else self._conversation(row, dataset_format)
            if lacking := [column for column in dataset_format.input_columns if column in absent]:
                raise _lacks_inputs(dataset_format.input_columns, lacking)
            found = {role: column for role, column in dataset_format.roles.items() if column not in absent}
            if "context" not in found and spec.columns.context is None:
                _require_optional_context(self.trained_roles)
            for notice in lacking_columns(self.trained_roles, found):
                warnings.add(notice)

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


def _format_as_trained(
    columns: TableColumns, spec: Spec, trained_roles: dict[str, str], warnings: WarningLog
) -> DatasetFormat:
    """Return the columns that make up the prompt: those that the user names, or else those that training used."""
    template = template_for(spec, columns, trained_roles)
    named = named_format(columns, spec.replace({"prompt_template": None}))
    roles = {role: column for role, column in named.roles.items() if role not in REPLY_ROLES}
    if template:
        look_up = columns.look_up if spec.prompt_template else columns.by_name
        places = {place: look_up(place) or place for place in places_in(template)}
        if not any(map(look_up, places)):
            raise _lacks_inputs(list(places), list(places))
        roles |= {"prompt": ",".join(places.values()), "prompt_template": with_places(template, places)}
    elif "prompt" not in roles:
        trained = (columns.by_name(trained_roles[role]) for role in _INPUT_ROLES if role in trained_roles)
        if not (prompt := next(filter(None, trained), None)):
            prompt = _guess_prompt_column(columns, trained_roles)
            warnings.add(f"The prompts are taken from '{prompt}'. --prompt-column chooses another column.")
        roles["prompt"] = prompt
    taken = DatasetFormat("prompts", roles).columns
    for role in BESIDE_THE_PROMPT:
        if role in trained_roles and getattr(spec.columns, role, None) is None:
            column = columns.by_name(trained_roles[role]) or trained_roles[role]
            roles |= {} if column in taken else {role: column}
    if "tokens" in trained_roles:
        roles["tokens"] = roles["prompt"]
    if variables := columns.named(names.TEMPLATE_KWARGS):
        roles["template_kwargs"] = variables[0]
    # A list or an object is written as JSON only where the user has named its column, now or for training.
    as_before = {role for role in roles if names.normalise(roles[role]) == names.normalise(trained_roles.get(role, ""))}
    return DatasetFormat("prompts", roles, named.json_roles | as_before)


def _require_optional_context(trained_roles: dict[str, str]) -> None:
    """Raise an error if training's prompts had a context. Only an instruction, as in Alpaca, can stand without it."""
    if "context" in trained_roles and names.normalise(trained_roles.get("prompt", "")) != "instruction":
        raise InputError(
            "The data lacks a column of the prompt",
            f"The model was trained with '{trained_roles['context']}' after each prompt, and this data has none.",
            "Add it, or name another with --set columns.context=NAME. To do without, set that key to nothing.",
        )


def _lacks_inputs(inputs: list[str], lacking: list[str]) -> InputError:
    return InputError(
        "The data lacks a column of the prompt",
        f"The prompt is made of {join_names(inputs)}, and this data has no {join_names(lacking, 'or')}.",
        "Add what is missing, or name a column for each of them, in that order, with --prompt-column.",
    )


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
