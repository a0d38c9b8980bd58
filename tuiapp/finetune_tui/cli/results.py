"""The commands that test a run's model, and take it elsewhere."""

from typing import Annotated, Literal

import typer
from rich.rule import Rule

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.create import absolute
from finetune_engine.worker.client import Worker
from finetune_tui.cli import options
from finetune_tui.cli.output import print_json, progress_display, say, show
from finetune_tui.text import literal
from finetune_tui.views.evaluation import replies_view, scores_view

_SHOWN = 3


def evaluate(
    run: options.Run,
    data: Annotated[str | None, typer.Option(help="Examples to test on, in place of the held-out ones.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Test on a seeded sample of this many.")] = None,
    checkpoint: options.Checkpoint = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare the tuned model with its base."""
    folder = RunFolder.open(run)
    folder.require_model(checkpoint)
    with Worker() as worker, progress_display() as progress:
        outcome = worker.evaluate(folder, progress, None if data is None else absolute(data), rows, checkpoint)
    if as_json:
        print_json(outcome)
        return
    show(scores_view(outcome))
    for example in outcome.examples[:_SHOWN]:
        show(Rule(f"Among the worst: row {example.row}"), replies_view(example))


def export(
    run: options.Run,
    kind: Annotated[Literal["merged", "gguf", "hub"], typer.Option("--format", help="merged, gguf or hub.")],
    out: Annotated[str, typer.Option(help="A new folder, or for the Hub owner/name.")],
    quantisation: Annotated[Literal["f16", "q8_0"], typer.Option(help="Of a GGUF file: f16 or q8_0.")] = "f16",
    public: Annotated[bool, typer.Option("--public", help="Let everyone see the Hub model.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write the model for use elsewhere."""
    folder = RunFolder.open(run)
    folder.require_model()
    with Worker() as worker, progress_display() as progress:
        report = worker.export(folder, progress, format=kind, out=out, quantisation=quantisation, public=public)
    if as_json:
        print_json(report)
        return
    for notice in report["notices"]:
        say(f"Notice: {notice}")
    show(literal(f"Exported to {report['out']}. {report['next_step']}"), wrap=False)
