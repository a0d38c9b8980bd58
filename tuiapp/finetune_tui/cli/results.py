"""These commands use a run's model. Each turns its options into a `Command`, and prints the report."""

import signal
import sys
from functools import partial
from typing import Annotated

import typer

from finetune_engine.commands.audit import Audit
from finetune_engine.commands.chat import Chat, LoadChat
from finetune_engine.commands.compare import Compare
from finetune_engine.commands.evaluate import Evaluate
from finetune_engine.commands.export import Export
from finetune_engine.commands.predict import Predict
from finetune_engine.commands.serve import DEFAULT_HOST, DEFAULT_PORT, Serve, StopServer
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.export import DEFAULT_CHECK_SECONDS, ExportFormat, Quantisation
from finetune_engine.util.units import escape_controls
from finetune_engine.worker.client import Worker
from finetune_tui.cli import options
from finetune_tui.cli.output import print_report, progress_display, require_screen, run_command, say, say_notices
from finetune_tui.views.evaluation import evaluation_view
from finetune_tui.views.reports import audit_view, comparison_view, export_view, prediction_view, server_view

_SUSPECTS_SHOWN = 20


def chat(
    run: options.Run,
    prompt: Annotated[str | None, typer.Option(help="Print one greedy reply to this, and nothing else.")] = None,
    base: Annotated[bool, typer.Option("--base", help="Use the model as it was before training.")] = False,
    checkpoint: options.Checkpoint = None,
    assignments: options.TaskAndLocations = None,
) -> None:
    """Talk to a run's model."""
    folder, task = options.open_run_with_task(run, assignments)
    folder.require_model(checkpoint)
    if prompt is None:
        require_screen("The chat screen", "Add --prompt TEXT for one reply.")
        from finetune_tui.app import FinetuneApp
        from finetune_tui.screens.chat import ChatScreen

        raise typer.Exit(FinetuneApp(lambda: ChatScreen(folder, base, checkpoint, task=task)).run_and_get_exit_code())
    if not prompt.strip():
        raise InputError("The prompt is empty", "There is nothing to reply to.", "Give --prompt some text.")

    def write(text: str) -> None:
        # A pipe gets the reply exactly as it was written; a terminal must not obey it.
        print(escape_controls(text) if sys.stdout.isatty() else text, end="", flush=True)

    with Worker() as worker:
        worker.run(LoadChat(folder, base, checkpoint, task))
        reply = worker.run(Chat([{"role": "user", "content": prompt}], base), on_text=write)
    print()
    for remark in reply.remarks:
        say(remark)
    say_notices(reply)


def evaluate(
    run: options.Run,
    data: Annotated[str | None, typer.Option(help="Examples to test on, in place of the held-out ones.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Test on a seeded sample of this many rows.")] = None,
    mistakes: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the wrong rows to this new file, to correct and train on.")
    ] = None,
    assignments: options.UsageAssignments = None,
    checkpoint: options.Checkpoint = None,
    as_json: options.AsJson = False,
) -> None:
    """Score the tuned model on its task, and compare it with its base."""
    folder, settings = options.open_run_with_settings(run, assignments)
    run_command(Evaluate(folder, data, rows, checkpoint, mistakes, settings), evaluation_view, as_json)


def export(
    run: options.Run,
    kind: Annotated[
        ExportFormat, typer.Option("--format", help="The format: merged, gguf, onnx (for an encoder) or hub.")
    ],
    out: Annotated[str, typer.Option(help="A new folder, or the owner/name of a Hub model.")],
    quantisation: Annotated[
        Quantisation,
        typer.Option(
            "--quantisation",
            "--quantization",
            case_sensitive=False,
            help="A GGUF file's weights: f16, q8_0, q6_k, q5_k_m, q4_k_m or q4_0.",
        ),
    ] = "f16",
    system_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A GGUF file's system prompt, in place of the run's.")
    ] = None,
    check_seconds: Annotated[
        float, typer.Option(min=0, help="The time for comparing the export with the run. 0 leaves that out.")
    ] = DEFAULT_CHECK_SECONDS,
    public: Annotated[bool, typer.Option("--public", help="Let everyone see the Hub model.")] = False,
    assignments: options.Locations = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the model for use elsewhere, and check that it does what the run does."""
    folder = options.open_run(run, assignments)
    command = Export(folder, kind, out, quantisation, public, system_prompt, check_seconds)
    if bad_result := run_command(command, export_view, as_json).bad_result():
        raise typer.Exit(bad_result.exit_status)


def audit(
    run: options.Run,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Also write the list to this new file.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="List this many rows, in place of a tenth of them.")] = None,
    assignments: options.Locations = None,
    as_json: options.AsJson = False,
) -> None:
    """List the rows of a run's data that are likeliest to be wrong."""
    limit = rows or _SUSPECTS_SHOWN
    command = Audit(options.open_run(run, assignments), rows, out)
    report = run_command(command, partial(audit_view, limit=limit), as_json)
    if limit < len(report.suspects) and out is None and not as_json:
        say(f"These are the first {limit}. Add --out FILE for them all, or correct them in the wizard.")


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Two or more run folders.")],
    data: Annotated[str | None, typer.Option(help="Examples to compare on, in place of the held-out ones.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Compare on a seeded sample of this many rows.")] = None,
    assignments: options.Locations = None,
    as_json: options.AsJson = False,
) -> None:
    """Rank runs on the same rows, none of which any of them trained on."""
    folders = [options.open_run(run, assignments) for run in runs]
    run_command(Compare(folders, data, rows), comparison_view, as_json)


def predict(
    run: options.Run,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A table of prompts: a file, a folder or a Hub dataset.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="A new .csv, .tsv, .jsonl, .parquet or .xlsx file.")],
    prompt_column: options.PromptColumn = None,
    assignments: options.UsageAssignments = None,
    checkpoint: options.Checkpoint = None,
    as_json: options.AsJson = False,
) -> None:
    """Answer every row of a table. After an interruption, the same command goes on where it was."""
    folder, settings = options.open_run_with_settings(run, assignments)
    try:
        run_command(Predict(folder, data, out, prompt_column, settings, checkpoint), prediction_view, as_json)
    except KeyboardInterrupt:
        say("Interrupted. Run the same command again to go on from here.")
        raise


def serve(
    run: options.Run,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = DEFAULT_HOST,
    port: Annotated[int, typer.Option(min=0, max=2**16 - 1, help="The port. 0 takes any free one.")] = DEFAULT_PORT,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="FINETUNE_API_KEY", help="The key that clients must send. FINETUNE_API_KEY sets it too."),
    ] = None,
    checkpoint: options.Checkpoint = None,
    assignments: options.TaskAndLocations = None,
    as_json: options.AsJson = False,
) -> None:
    """Serve the model with OpenAI's API, until Ctrl-C."""
    folder, task = options.open_run_with_task(run, assignments)
    command = Serve(folder, host, port, api_key, checkpoint, task)
    command.check()
    with Worker() as worker:
        with progress_display() as progress:
            report = worker.run(command, progress)
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # A service manager stops it as Ctrl-C does.
            print_report(report, lambda report: server_view(report).append("\nCtrl-C stops it."), as_json)
            raise worker.wait_for_exit()
        except KeyboardInterrupt:
            worker.run(StopServer())
            say("The server has stopped.")
