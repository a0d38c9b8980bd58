"""This module reads a single cell's value: as text, as JSON, or as true or false."""

import json
import math

from finetune_engine.data.records import RowError

_FLAGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad"), False),
}


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str:
    """Return a cell as text. Lists and objects become JSON, which is what a model is then taught to write."""
    if isinstance(value, bytes):
        raise RowError("holds binary data")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def parse_json(value: object) -> object:
    """Return the list or object that a cell stores as JSON text, as in a CSV file. Any other cell is unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_flag(value: object) -> bool | None:
    """Return the truth value that a cell spells, or None if it spells neither."""
    return _FLAGS.get(str(value).strip().lower())
