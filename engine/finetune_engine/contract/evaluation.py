"""Defines the report that compares a tuned model with its base."""

import math
from typing import Self

from pydantic import BaseModel, computed_field

from finetune_engine.contract.run_folder import NOTE_FILE, RunFolder

_CLEAR_CHANGE = 0.02
"""A smaller relative change in the loss counts as none."""
_FORGETTING = 0.15
"""A larger relative rise in the loss on general text is reported as forgetting."""
_MIN_STOP_RATE = 0.8


class Scores(BaseModel):
    """Holds one model's results on the evaluated rows."""

    loss: float | None
    exact_match: float | None
    """The share of replies that equal their reference. It is measured only where the replies are short."""
    stop_rate: float | None
    """The share of replies that end before the token limit."""
    general_loss: float | None
    """The loss on a fixed page of ordinary prose."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss) if self.loss is not None and self.loss < 700 else None


class EvalExample(BaseModel):
    """Holds one row, with the replies of the base model and the tuned model."""

    row: int
    prompt: str
    reference: str
    base: str
    tuned: str
    loss: float | None
    """The tuned model's loss on this row."""
    is_exact: bool


class EvalReport(BaseModel):
    """Compares a tuned model with its base on the same rows."""

    step: int
    data: str | None
    """The evaluated data, or None for the run's own held-out examples."""
    rows: int
    generated_rows: int
    """How many rows had replies generated: an even sample, and also the worst rows where replies are short."""
    base: Scores
    tuned: Scores
    examples: list[EvalExample]
    """The rows with generated replies, from worst to best."""
    notices: list[str]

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
    def summary(self) -> str:
        """Return one sentence that says whether the tuning helped."""
        base = self.base
        tuned = self.tuned
        if base.loss is None or tuned.loss is None or not math.isfinite(base.loss + tuned.loss):
            return "A loss is not finite, so the models cannot be compared."
        change = (tuned.loss - base.loss) / max(base.loss, 1e-9)
        direction = "better than" if change < 0 else "worse than"
        verdict = "much like" if abs(change) <= _CLEAR_CHANGE else direction
        if base.exact_match is not None and tuned.exact_match is not None:
            evidence = f"{tuned.exact_match:.0%} of its replies are exact, against {base.exact_match:.0%}"
        else:
            evidence = f"its loss is {tuned.loss:.2f}, against {base.loss:.2f}"
        caveats = []
        if tuned.stop_rate is not None and tuned.stop_rate < _MIN_STOP_RATE:
            caveats.append(f"only {tuned.stop_rate:.0%} of its replies stop in time")
        if base.general_loss and tuned.general_loss is None:
            caveats.append("its loss on general text is not finite")
        elif base.general_loss and tuned.general_loss and tuned.general_loss > base.general_loss * (1 + _FORGETTING):
            caveats.append(f"its loss on general text rose by {tuned.general_loss / base.general_loss - 1:.0%}")
        ending = f", but {' and '.join(caveats)}" if caveats else ", and it has forgotten little"
        return f"The tuned model is {verdict} its base on these examples: {evidence}{ending}."
