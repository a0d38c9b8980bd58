"""All that a run must remember besides its tensors, and the check that it resumes on what it started with."""

import math
from pathlib import Path
from typing import Self

from pydantic import BaseModel, JsonValue

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import LEARNING_KEYS, Precision, Spec
from finetune_engine.data.prepare import RunData
from finetune_engine.model.files import fetch_config, fingerprint

_STATE_FILE = "state.json"
_INITIAL_LOSS_SCALE = 2.0**14
_SCALE_GROWTH_INTERVAL = 200


class LossScaler(BaseModel):
    """Scales the loss so that small fp16 gradients do not vanish.

    Unlike with torch's `GradScaler`, a step that overflows is done again, so fp16 trains on the same steps as fp32.
    """

    enabled: bool
    scale: float = 1
    good_steps: int = 0

    @classmethod
    def for_precision(cls, precision: Precision) -> Self:
        return cls(enabled=True, scale=_INITIAL_LOSS_SCALE) if precision == "fp16" else cls(enabled=False)

    def back_off(self) -> bool:
        """Halve the scale after an overflow. Return False if it cannot go any lower."""
        if self.scale <= 1:
            return False
        self.scale /= 2
        self.good_steps = 0
        return True

    def record_success(self) -> None:
        self.good_steps += 1
        if self.enabled and self.good_steps % _SCALE_GROWTH_INTERVAL == 0:
            self.scale *= 2


class TrainState(BaseModel):
    """How far a run has come. With the spec, `step` fixes the schedule, the place in the data and every random draw."""

    step: int = 0
    skipped_steps: int = 0
    """The steps that changed nothing, because their gradients were not finite."""
    skipped_in_a_row: int = 0
    scaler: LossScaler
    held_out_losses: dict[int, float] = {}
    """The finite held-out losses so far, by step."""
    learnt_from: dict[str, JsonValue]
    """The fingerprints of the data and the base model, and the settings that must not change under a run."""
    checksums: dict[str, str] = {}
    """In a checkpoint, the checksum of each of its other files."""

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        """Return a checkpoint's state, or None if that is missing or damaged."""
        try:
            return cls.model_validate_json((checkpoint / _STATE_FILE).read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, checkpoint: Path) -> None:
        (checkpoint / _STATE_FILE).write_text(self.model_dump_json())

    @property
    def best_step(self) -> int:
        """The trained step with the lowest held-out loss, or 0 until there is one."""
        trained_steps = (step for step in self.held_out_losses if step)
        return min(trained_steps, key=self.held_out_losses.__getitem__, default=0)

    def record_step(self, grad_norm: float) -> None:
        self.step += 1
        if math.isfinite(grad_norm):
            self.skipped_in_a_row = 0
        else:
            self.skipped_steps += 1
            self.skipped_in_a_row += 1

    def should_stop_early(self, patience: int | None) -> bool:
        """Return whether `patience` evaluations have passed without a new best."""
        if patience is None:
            return False
        best_step = self.best_step
        return sum(step > best_step for step in self.held_out_losses) >= patience


def learnt_from(spec: Spec, data: RunData) -> dict[str, JsonValue]:
    """Return what decides a run's result, under the names by which an error would refer to it."""
    sources: dict[str, JsonValue] = {"the data": data.fingerprint, "the base model": fingerprint(fetch_config(spec))}
    if spec.early_stopping:  # The held-out data then decides when the run ends, and what its result is.
        sources["the held-out data"] = data.held_out_fingerprint
    settings = spec.by_key()
    return sources | {key: settings[key] for key in LEARNING_KEYS}


def check_unchanged(folder: RunFolder, current: dict[str, JsonValue]) -> None:
    """Refuse to resume a run if anything that `learnt_from` lists has changed since its last checkpoint."""
    saved = next(filter(None, map(TrainState.read, reversed(folder.checkpoints()))), None)
    if saved and (changed := [key for key, value in saved.learnt_from.items() if current.get(key) != value]):
        raise InputError(
            "The run has changed since its checkpoint",
            f"These differ from what it was trained with: {', '.join(changed)}.",
            "Put them back as they were, or start a new run.",
        )
