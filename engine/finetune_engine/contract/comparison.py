"""Defines what `compare` reports, and the score that the list of runs shows for each."""

import contextlib
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, JsonValue

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.evaluation import Metric
from finetune_engine.contract.run_folder import ModelMetadata, RunFolder
from finetune_engine.contract.score_labels import SCORE_LABELS
from finetune_engine.contract.spec import KEY_INFO, declared_key
from finetune_engine.util.disk import replace_text
from finetune_engine.util.units import plural

RankingMetric = Metric | Literal["bits_per_byte"]
"""Losses compare only under one tokenizer, so models with different ones are ranked by bits per byte of text."""
_INCIDENTAL_KEYS = ("revision", "data_revision", "eval_revision", "template_date", "max_length")
"""The planner fills these in anew for each run, so a difference in them is listed only if a user set it."""


def metric_label(metric: RankingMetric) -> tuple[str, str]:
    """Return a metric's name and its number format."""
    return ("Bits per byte", ".3f") if metric == "bits_per_byte" else SCORE_LABELS[metric]


class RankedRun(BaseModel):
    run: str
    score: float | None
    """It is None if a loss is not finite."""
    interval: tuple[float, float] | None
    """The 95% interval of the score."""
    is_behind: bool
    """Whether the first run is better by more than the noise, in a paired test."""
    settings: dict[str, JsonValue]
    """The run's value of each setting in which the runs differ."""


class CompareReport(BaseModel):
    """Ranks runs on the same rows, none of which any of them has trained on."""

    metric: RankingMetric
    rows: int
    runs: list[RankedRun]
    """The best comes first."""
    summary: str
    notices: list[str]


class RunScore(BaseModel):
    """The score of a run's result in the latest `compare` or `eval`."""

    step: int
    metric: RankingMetric
    score: float
    interval: tuple[float, float] | None
    rows: int

    @classmethod
    def saved_in(cls, folder: RunFolder) -> Self | None:
        """Return the saved score, or None if there is none or the run has since gone on."""
        try:
            saved = cls.model_validate_json(folder.score_file.read_bytes())
            return saved if saved.step == ModelMetadata.read(folder.model_dir).step else None
        except (OSError, ValueError, InputError):
            return None

    def save(self, folder: RunFolder) -> None:
        with contextlib.suppress(OSError):  # A run on read-only storage can be scored all the same.
            replace_text(folder.score_file, self.model_dump_json())

    def describe(self) -> str:
        name, style = metric_label(self.metric)
        margin = f" ±{(self.interval[1] - self.interval[0]) / 2:{style}}" if self.interval else ""
        return f"{name.lower()} {self.score:{style}}{margin} on {plural(self.rows, 'row')}"


def differing_settings(folders: Sequence[RunFolder]) -> list[dict[str, JsonValue]]:
    """Return each run's values of the keys that differ, of those that can change what is learnt or that a user set."""
    specs = [folder.read_spec() for folder in folders]
    settings = [spec.by_key() for spec in specs]
    set_by_users = {key for spec in specs for key in spec.set_by_user}
    keys = [
        key
        for key in dict.fromkeys(key for own in settings for key in own)
        if key in set_by_users or not (KEY_INFO[declared_key(key)].on_resume == "changeable" or key in _INCIDENTAL_KEYS)
        if any(own.get(key) != settings[0].get(key) for own in settings)
    ]
    return [{key: own.get(key) for key in keys} for own in settings]
