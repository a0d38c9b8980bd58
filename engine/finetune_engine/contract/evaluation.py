"""Did it work? A base model against its tuned self, and the one sentence that sums it up."""

import math
from typing import Self

from pydantic import BaseModel, computed_field

from finetune_engine.contract.run_folder import NOTE_FILE, RunFolder

_CLEAR_CHANGE = 0.02
_FORGETTING = 0.15


class Scores(BaseModel):
    loss: float | None
    exact_match: float | None
    """Where the replies are short."""
    stop_rate: float | None
    general_loss: float | None
    """On a fixed page of ordinary prose."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss) if self.loss is not None and self.loss < 700 else None


class EvalExample(BaseModel):
    row: int
    prompt: str
    reference: str
    base: str
    tuned: str
    loss: float | None
    """The tuned model's."""
    is_exact: bool


class EvalReport(BaseModel):
    step: int
    data: str | None
    """None for the run's own held-out examples."""
    rows: int
    generated_rows: int
    """Those whose replies were written out: an even sample, and where replies are short the worst too."""
    base: Scores
    tuned: Scores
    examples: list[EvalExample]
    """The worst first."""
    notices: list[str]

    @classmethod
    def saved_in(cls, folder: RunFolder) -> Self | None:
        """The last evaluation of the run's result, unless the run has since gone on."""
        try:
            is_fresh = folder.eval_file.stat().st_mtime >= (folder.model_dir / NOTE_FILE).stat().st_mtime
            return cls.model_validate_json(folder.eval_file.read_bytes()) if is_fresh else None
        except (OSError, ValueError):
            return None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        base, tuned = self.base, self.tuned
        if base.loss is None or tuned.loss is None or not math.isfinite(base.loss + tuned.loss):
            return "A loss is not finite, so the models cannot be compared."
        change = (tuned.loss - base.loss) / max(base.loss, 1e-9)
        verdict = "better than" if change < -_CLEAR_CHANGE else "worse than" if change > _CLEAR_CHANGE else "much like"
        if base.exact_match is not None and tuned.exact_match is not None:
            evidence = f"{tuned.exact_match:.0%} of its replies are exact, against {base.exact_match:.0%}"
        else:
            evidence = f"its loss is {tuned.loss:.2f}, against {base.loss:.2f}"
        caveats = []
        if tuned.stop_rate is not None and tuned.stop_rate < 0.8:
            caveats.append(f"only {tuned.stop_rate:.0%} of its replies stop in time")
        if base.general_loss and tuned.general_loss is None:
            caveats.append("its loss on general text is not finite")
        elif base.general_loss and tuned.general_loss and tuned.general_loss > base.general_loss * (1 + _FORGETTING):
            caveats.append(f"its loss on general text rose by {tuned.general_loss / base.general_loss - 1:.0%}")
        ending = f", but {' and '.join(caveats)}" if caveats else ", and it has forgotten little"
        return f"The tuned model is {verdict} its base on these examples: {evidence}{ending}."
