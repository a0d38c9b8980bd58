"""The guide's ways to a better model: correcting the data, training further, and comparing with another run."""

from pathlib import Path

from finetune_engine.contract.audit import Correction, CorrectionReport
from finetune_engine.contract.comparison import metric_label
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.worker.client import Worker
from finetune_tui.draft import Draft, comparable_runs, compare_runs, default_corrected_path
from finetune_tui.guide.dialogue import (
    ask,
    confirm,
    is_in_notebook,
    pick,
    progress_lines,
    retry_on_error,
    say,
    show_table,
)
from finetune_tui.views.audit import audit_summary, correction_lines, place_of
from finetune_tui.views.comparison import comparison_view


def audit(folder: RunFolder, worker: Worker) -> Draft | None:
    """Ask about each suspect row, and write the corrected data. Return the draft of a run on it, if one is wanted."""
    report = worker.audit(folder, None, None, progress_lines())
    say(audit_summary(report), *report.notices)
    corrections = []
    for suspect in report.suspects:
        say("", f"In {place_of(suspect)}: {suspect.prompt}")
        labels = {"keep": f"Keep: {suspect.reference}"}
        if suspect.is_suggestion_whole:
            labels["accept"] = f"Change to: {suspect.suggested}"
        choice = pick("Which", labels | {"type": "Type the reply", "drop": "Drop the row", "end": "End the list"})
        if choice == "end":
            break
        reply = ask("The reply", suspect.reference) if choice == "type" else suspect.suggested
        if choice != "keep":
            corrections.append(Correction(suspect=suspect, reply=None if choice == "drop" else reply))

    def write() -> CorrectionReport:
        out = ask("Write the corrected data to", default_corrected_path(folder))
        return worker.correct(folder, corrections, out, progress_lines())

    if not corrections:
        return None
    corrected = retry_on_error(write)
    say(*correction_lines(corrected))
    return Draft.with_corrected_data(folder, corrected) if confirm("Train a new model on it?", default=True) else None


def train_further(folder: RunFolder, data: str) -> Draft:
    draft = Draft.going_on_from(folder)
    draft.update({"data": data})
    return draft


def compare(folder: RunFolder, worker: Worker, other_run: str) -> None:
    if not other_run:
        if not (others := comparable_runs(folder)):
            say("No other run has a model yet. Use /audit or /train, and compare the two.")
            return
        other_run = pick("Which run", {str(other.path): other.path.name for other in others})
    report = compare_runs([folder, RunFolder.open(other_run)], worker, progress_lines())
    if is_in_notebook():
        show_table(comparison_view(report))
        return
    name, style = metric_label(report.metric)
    say(report.summary)
    for run in report.runs:
        say(f"  {Path(run.run).name}: {name.lower()} {'not finite' if run.score is None else format(run.score, style)}")
    for notice in report.notices:
        say(notice)
