"""This view shows what each precision costs in accuracy and in speed."""

from rich.console import Group
from rich.table import Table

from finetune_engine.contract.precision import PrecisionReport
from finetune_tui.text import literal


def precision_view(report: PrecisionReport) -> Group:
    table = Table(box=None, pad_edge=False)
    table.add_column()
    for heading in ("Loss", "Gradient error", "Overflow", "Tokens/s", "Updates lost*"):
        table.add_column(heading, justify="right")
    for trial in report.trials:
        if trial.loss is None:
            table.add_row(trial.precision, "", "" if trial.fits else "does not fit", "yes" if trial.overflows else "")
            continue
        error = "reference" if trial.precision == report.reference else f"{trial.gradient_error:.2%}"
        speed = f"{trial.tokens_per_second:,.0f}"
        lost = f"{trial.lost_updates:.0%}"
        table.add_row(trial.precision, f"{trial.loss:.4f}", error, "no", speed, lost)
    return Group(
        literal(f"{report.tokens:,} of your own tokens, on {report.device}", "bold"),
        "",
        table,
        literal("* If the trained weights were stored in this precision, with round-to-nearest.", "dim"),
        "",
        literal(report.verdict),
    )
