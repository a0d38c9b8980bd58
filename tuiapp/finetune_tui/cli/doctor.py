"""The commands that find what is wrong, or what a setting costs."""

import typer

from finetune_engine.folder import RunFolder
from finetune_engine.runs.client import Worker
from finetune_tui.cli import options
from finetune_tui.cli.output import print_json, progress_display, show
from finetune_tui.views.precision import precision_view

app = typer.Typer(help="Measure what a setting costs.", rich_markup_mode=None)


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
