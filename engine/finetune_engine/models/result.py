"""The note that a run leaves beside the weights, in `model/` and in each checkpoint."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

_FILE = "finetune.json"


class ResultNote(BaseModel):
    step: int
    data_format: str
    end_ids: list[int] = []
    """The tokens that the trained replies end with."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _FILE).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.model_dump_json(indent=2) + "\n")
