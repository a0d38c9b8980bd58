"""Defines the report that compares a tuned model with its base."""

import math
from typing import Literal, Self

from pydantic import BaseModel, computed_field

from finetune_engine.contract.run_folder import NOTE_FILE, RunFolder

Metric = Literal[
    "accuracy",
    "macro_f1",
    "spearman",
    "span_f1",
    "mean_field_accuracy",
    "call_accuracy",
    "final_number_accuracy",
    "ranking_accuracy",
    "preference_accuracy",
    "reward",
    "stop_rate",
    "exact_match",
    "loss",
]
"""The scores that can decide a verdict. Each is a field of `Scores`."""
Verdict = Literal["better", "same", "worse"]


class ClassScore(BaseModel):
    label: str
    support: int
    """The number of rows whose reference is this label."""
    precision: float
    recall: float


class Confusion(BaseModel):
    """Counts the rows of one label that were given another."""

    label: str
    predicted: str
    count: int


class ConfidenceThreshold(BaseModel):
    """Gives the accuracy of the predictions that have at least this confidence."""

    confidence: float
    rows: int
    accuracy: float | None


class Unattended(BaseModel):
    """Says how many rows could go unchecked, if those must have this accuracy."""

    accuracy: float
    share: float
    confidence: float | None
    """The least confidence that a row then needs, or None if no rows reach the accuracy."""


class Baseline(BaseModel):
    """Holds the main score of a simple rule, on the same rows as the model's."""

    name: str
    score: float
    interval: tuple[float, float] | None
    is_as_good: bool
    """Whether the tuned model fails to beat it by more than the noise, in a paired test."""


class Scores(BaseModel):
    """Holds one model's results. A share runs from 0 to 1, and a score that does not apply to the task is None."""

    loss: float | None = None
    exact_match: float | None = None
    """The share of replies that equal their reference. It is measured only where the replies are short."""
    stop_rate: float | None = None
    """The share of replies that end before the token limit."""
    general_loss: float | None = None
    """The loss on a fixed page of ordinary prose."""

    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    """The 95% Wilson interval."""
    macro_f1: float | None = None
    per_class: list[ClassScore] | None = None
    confusions: list[Confusion] | None = None
    """The commonest confusion comes first."""
    by_confidence: list[ConfidenceThreshold] | None = None
    unattended: list[Unattended] | None = None
    calibration_error: float | None = None
    """The expected calibration error (ECE), over ten bins of equal width."""
    invented_labels: float | None = None
    """The share of unconstrained replies, as an export gives them in another program, that are none of the labels."""

    micro_f1: float | None = None
    span_f1: float | None = None
    """The micro-F1 of entities, each of which must have just the right extent and type."""
    spearman: float | None = None
    pearson: float | None = None
    mean_absolute_error: float | None = None

    json_valid: float | None = None
    field_accuracy: dict[str, float] | None = None
    field_rows: dict[str, int] | None = None
    """For each field, the number of rows in which the reference or the reply has it."""
    mean_field_accuracy: float | None = None

    function_accuracy: float | None = None
    call_accuracy: float | None = None
    final_number_accuracy: float | None = None
    chrf: float | None = None
    """It runs from 0 to 100."""

    ranking_accuracy: float | None = None
    """How often the better reply has the higher mean log-probability."""
    ranking_margin: float | None = None
    """By how much, on average."""
    preference_accuracy: float | None = None
    """How often training has raised the better reply's likelihood more than the worse one's. The base has none."""
    preference_margin: float | None = None
    """By how much, in log-probability times beta."""
    reward: float | None = None
    reply_tokens: float | None = None

    source_losses: dict[str, float | None] = {}
    """Where the data has several sources, the loss on each one's held-out examples."""

    sample_sizes: dict[str, int] = {}
    """The number of examples that each score was measured on, by the score's name."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss) if self.loss is not None and self.loss < 700 else None


class Comparison(BaseModel):
    """Holds the paired test of the task's main score, over the examples that both models were scored on."""

    metric: Metric
    rows: int
    base: float
    tuned: float
    interval: tuple[float, float] | None = None
    """The 95% interval of the tuned model's score on these rows. A loss and a reward have none."""
    p_value: float
    verdict: Verdict
    too_few_rows: bool
    """Whether a verdict of "same" means only that a large difference could have gone unseen."""

    def interval_of(self, tuned: Scores) -> tuple[float, float] | None:
        """Return the 95% interval of the tuned model's score on all its rows, which may be more than the base's."""
        return self.interval if self.rows == tuned.sample_sizes[self.metric] else tuned.accuracy_interval


class EvalExample(BaseModel):
    """Holds one row, with the replies of the base model and the tuned model."""

    row: int
    prompt: str
    reference: str
    base: str
    tuned: str
    loss: float | None
    """The tuned model's loss on this row, if it was measured."""
    is_exact: bool
    is_right: bool | None = None
    """Whether the reply is right by the task's own score. Free text has none."""
    confidence: float | None = None


class EvalReport(BaseModel):
    """Compares a tuned model with its base on the same rows."""

    step: int
    data: str | None
    """The evaluated data, or None for the run's own held-out examples."""
    task: str | None = None
    rows: int
    generated_rows: int
    """How many rows the tuned model answered."""
    base_name: str = "Base"
    """An encoder answers nothing before it is trained, so a baseline stands in for its base."""
    base: Scores
    tuned: Scores
    baselines: list[Baseline] = []
    comparison: Comparison | None = None
    """It is None if a loss is not finite, and in a report of format version 1."""
    examples: list[EvalExample]
    """Some of the answered rows, from worst to best."""
    notices: list[str]
    summary: str
    """Says whether the tuning helped, by the task's main score, and what it has cost."""

    @classmethod
    def saved_in(cls, folder: RunFolder) -> Self | None:
        """Return the last evaluation of the run's result, or None if there is none or the run has since gone on."""
        try:
            is_fresh = folder.eval_file.stat().st_mtime >= (folder.model_dir / NOTE_FILE).stat().st_mtime
            return cls.model_validate_json(folder.eval_file.read_bytes()) if is_fresh else None
        except (OSError, ValueError):
            return None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict | None:
        return self.comparison.verdict if self.comparison else None
