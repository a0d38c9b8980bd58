"""Says whether a suggested model suits the machine."""

from rich.text import Text

from finetune_engine.plan.catalogue import Fit
from finetune_engine.plan.timing import likely_range
from finetune_engine.util.units import format_time_range


def fit_mark(fit: Fit | None) -> Text:
    if fit is None:
        return Text("does not fit", "red")
    time = format_time_range(*likely_range(fit.seconds))
    return Text(f"too slow, {time}", "yellow") if fit.is_too_slow else Text(f"✓ {fit.name}, {time}", "green")
