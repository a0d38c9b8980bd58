"""The guide's ways to a better model: correcting the data, and comparing with another run."""

from finetune_engine.contract.audit import Correction
from finetune_engine.contract.comparison import metric_label
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.worker.client import Worker
from finetune_tui.draft import compare_runs, default_corrected_path
from finetune_tui.guide.dialogue import ask, pick, progress_lines, retry_on_error, say
from finetune_tui.views.audit import audit_summary, correction_lines, place_of


def audit(folder: RunFolder, worker: Worker) -> None:
    """Ask about each suspect row until the user has had enough, and write the corrected data."""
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

    def write() -> None:
        out = ask("Write the corrected data to", default_corrected_path(folder))
        say(*correction_lines(worker.correct(folder, corrections, out, progress_lines())), "Start a new run on it.")

    if corrections:
        retry_on_error(write)


def compare(folder: RunFolder, worker: Worker, other_run: str) -> None:
    report = compare_runs([folder, RunFolder.open(other_run)], worker, progress_lines())
    name, style = metric_label(report.metric)
    say(report.summary)
    for run in report.runs:
        say(f"  {run.run}: {name.lower()} {'not finite' if run.score is None else format(run.score, style)}")
    for notice in report.notices:
        say(notice)
