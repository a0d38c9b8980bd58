"""Checkpoints: which there are, and what each must match. The `Updater` writes and reads their tensors."""

import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError

from finetune_engine.errors import FinetuneError, summarise
from finetune_engine.folder import RunFolder
from finetune_engine.train.optimizer import Updater
from finetune_engine.train.scaler import LossScaler
from finetune_engine.train.strategies.base import Strategy

_KEPT = 2


class Position(BaseModel):
    """With the spec, `step` fixes the schedule, the place in the data and every random draw."""

    step: int
    scaler: LossScaler
    learnt_from: dict[str, Any]
    """The data's fingerprint and the settings that must not change under a run."""


def save_checkpoint(folder: RunFolder, position: Position, updater: Updater, strategy: Strategy) -> Path:
    target = folder.checkpoints_dir / f"step-{position.step:08}"
    with strategy.written_together(target) as staged:
        updater.save(staged, strategy.shard)
        if strategy.rank == 0:
            (staged / "state.json").write_text(position.model_dump_json())
    for old in folder.checkpoints()[:-_KEPT] if strategy.rank == 0 else []:
        shutil.rmtree(old)
    return target


def load_checkpoint(folder: RunFolder, learnt_from: dict[str, Any], updater: Updater) -> Position | None:
    """Restore the last checkpoint, if there is one."""
    if not (saved := folder.checkpoints()):
        return None
    try:
        position = Position.model_validate_json((saved[-1] / "state.json").read_bytes())
        if changed := [key for key, value in position.learnt_from.items() if learnt_from.get(key) != value]:
            raise FinetuneError(
                "The run has changed since its checkpoint",
                f"These differ from what it was trained with: {', '.join(changed)}.",
                "Put them back as they were, or start a new run.",
            )
        updater.load(saved[-1])
    except (OSError, ValueError, SafetensorError) as error:
        next_step = "Delete that folder, and resume to go on from the checkpoint before it."
        raise FinetuneError(f"{saved[-1]} is damaged", summarise(error), next_step) from None
    return position
