"""Temperature scaling, which makes a classifier's confidence match how often it is right on the held-out examples."""

import contextlib
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from finetune_engine.infer.generation.labels import LabelRequest
from finetune_engine.infer.run_models import RunModels
from finetune_engine.util.disk import replace_text

MAX_CALIBRATION_ROWS = 1000
_MIN_ROWS = 20
_TEMPERATURES = np.geomspace(0.25, 8, 101)
_PRIOR_DEVIATION = 0.5
"""The logarithm of the temperature has a normal prior, so that a few rows without a mistake do not give certainty."""


class Calibration(BaseModel):
    temperature: float
    rows: int
    model: str
    """The `identity` of the weights that it was fitted to."""

    @classmethod
    def fit(cls, models: RunModels, requests: Sequence[LabelRequest], references: Sequence[str]) -> Self:
        """Find the temperature under which the predictions' outcomes, right or wrong, are likeliest, and save it."""
        is_right = np.array([request.label == label for request, label in zip(requests, references, strict=True)])

        def penalised_loss(temperature: float) -> float:
            confidences = np.array([request.confidence(temperature) for request in requests])
            likelihoods = np.where(is_right, confidences, 1 - confidences).clip(min=1e-6)
            return float(-np.log(likelihoods).sum() + (np.log(temperature) / _PRIOR_DEVIATION) ** 2 / 2)

        temperature = min(_TEMPERATURES.tolist(), key=penalised_loss) if len(requests) >= _MIN_ROWS else 1
        calibration = cls(temperature=temperature, rows=len(requests), model=models.identity)
        if models.is_result:
            with contextlib.suppress(OSError):  # A run on read-only storage is calibrated again next time.
                replace_text(models.folder.calibration_file, calibration.model_dump_json())
        return calibration

    @classmethod
    def saved(cls, models: RunModels) -> Self | None:
        """Return the calibration that was fitted to these same weights, if there is one."""
        try:
            calibration = cls.model_validate_json(models.folder.calibration_file.read_bytes())
        except (OSError, ValueError):
            return None
        return calibration if calibration.model == models.identity else None

    def notices(self) -> list[str]:
        if self.rows >= _MIN_ROWS:
            return []
        return [
            f"The confidences are not calibrated: that takes {_MIN_ROWS} held-out examples, and there are {self.rows}."
        ]
