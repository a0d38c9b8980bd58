"""Limits on input, far above real use. They turn a wrong or hostile file into a quick refusal."""

from finetune_engine.contract.errors import InputError

MAX_ROW_CHARS = 16 * 2**20
MAX_NESTING = 64
MAX_MESSAGES = 2000


def row_too_large(name: str, row: int) -> InputError:
    return InputError(
        "A row is too large",
        f"Row {row} of {name} is over {MAX_ROW_CHARS // 2**20} million characters.",
        "Save the data with one example a line (JSONL), or as a .txt file if it is one long text.",
    )


def nested_too_deeply(name: str, row: int) -> InputError:
    return InputError(
        "A row is nested too deeply",
        f"Row {row} of {name} has more than {MAX_NESTING} levels of lists and objects.",
        "Remove or flatten that row.",
    )
