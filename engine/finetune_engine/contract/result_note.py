"""Defines the note that a run leaves beside the weights, in `model/` and in each checkpoint."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from finetune_engine.contract.run_folder import NOTE_FILE, RunFolder


class ResultNote(BaseModel):
    """Says at which step the weights were saved, and what they were trained from."""

    step: int
    data_format: str
    end_ids: list[int] = []
    """The tokens that the trained replies end with."""
    is_final: bool = False
    base_fingerprint: str | None = None
    data_fingerprint: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / NOTE_FILE).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / NOTE_FILE).write_text(self.model_dump_json(indent=2) + "\n")

    def outdated_in(self, folder: RunFolder) -> list[str]:
        """Return a notice if the run went on after this result was written, and has not finished since."""
        latest = max((int(path.name.removeprefix("step-")) for path in folder.checkpoints()), default=0)
        if self.is_final or latest <= self.step:
            return []
        return [f"This is the model of step {self.step}, and the run has a later checkpoint, {latest}."]
