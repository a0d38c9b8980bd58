"""The commands that find what is wrong, or what a setting costs."""

import typer

from finetune_engine.folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.runs.client import Worker
from finetune_engine.runs.doctor import examine
from finetune_tui.cli import options
from finetune_tui.cli.output import print_json, progress_display, show
from finetune_tui.views.hardware import findings_view
from finetune_tui.views.precision import precision_view

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def doctor(context: typer.Context, as_json: options.AsJson = False) -> None:
    """Check this box, and say how to mend what is amiss. Exits with 1 if something would stop a run."""
    if context.invoked_subcommand:
        return
    with Worker() as worker, progress_display() as progress:
        progress("Trying the libraries", None)
        findings = examine(detect(), worker)
    is_ready = all(finding.status != "problem" for finding in findings)
    if as_json:
        print_json({"ok": is_ready, "findings": findings})
    else:
        show(findings_view(findings))
    raise typer.Exit(0 if is_ready else 1)


@app.command()
def precision(run: options.Run, as_json: options.AsJson = False) -> None:
    """Compare the precisions on a few of a run's own batches. The run need not have started."""
    spec = RunFolder.open(run).read_spec()
    with Worker() as worker, progress_display() as progress:
        report = worker.compare_precisions(spec, progress)
    if as_json:
        print_json(report)
    else:
        show(precision_view(report))
