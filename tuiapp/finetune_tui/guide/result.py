"""The guide's last part scores the trained model, puts it to work, and leads on to a better one."""

from collections.abc import Callable
from functools import partial

from finetune_engine.commands.audit import Audit, Correct
from finetune_engine.commands.chat import Chat, LoadChat
from finetune_engine.commands.compare import Compare
from finetune_engine.commands.evaluate import Evaluate
from finetune_engine.commands.predict import Predict
from finetune_engine.commands.serve import Serve, StopServer
from finetune_engine.contract.errors import ColumnChoiceError, FinetuneError
from finetune_engine.contract.export import ExportReport
from finetune_engine.contract.inference import Correction, CorrectionReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.conversation import ChatHistory
from finetune_engine.worker.client import Worker
from finetune_tui.draft import (
    Draft,
    comparable_runs,
    default_corrected_path,
    default_predictions_path,
    export_choices,
    export_command,
)
from finetune_tui.guide.dialogue import (
    ask,
    asking_about_code,
    confirm,
    is_in_notebook,
    pick,
    progress_lines,
    retry_on_error,
    say,
    show_report,
)
from finetune_tui.views.evaluation import evaluation_view, plain_evaluation_view
from finetune_tui.views.reports import (
    audit_summary,
    comparison_view,
    correction_view,
    export_view,
    place_of,
    prediction_view,
    server_view,
)

_NEXT_STEPS = (
    "To use it: type a message, /predict FILE to label a file, /export FOLDER, or /serve it to an app.",
    "To improve it: /audit to fix the data, /train FILE to train further, /compare with another run, or /eval FILE.",
)


def use_the_model(folder: RunFolder, has_held_out: bool) -> Draft | None:
    """Offer an evaluation, and then take messages and commands. Return the next run's draft, if one asks for a run.

    Otherwise, raise `BadResultError` at the end if the last export did not pass its check.
    """
    exports: list[ExportReport] = []
    commands: dict[str, Callable[[Worker, str], Draft | None]] = {
        "/predict": lambda worker, file: _predict(folder, worker, file or ask("Which file should it label")),
        "/eval": lambda worker, file: _evaluate(folder, worker, file or ask("Which file should it be tested on")),
        "/export": lambda worker, out: exports.append(_export(folder, worker, out or ask("To which folder"))),
        "/serve": lambda worker, _: _serve(folder, worker),
        "/audit": lambda worker, _: _audit(folder, worker),
        "/train": lambda _, file: Draft.going_on_from(folder, file),
        "/compare": lambda worker, run: _compare(folder, worker, run),
    }
    conversation = ChatHistory()
    is_chat_loaded = False
    with Worker() as worker:
        if has_held_out and confirm("Compare it with its base model on the held-out examples?", default=True):
            asking_about_code(lambda: _evaluate(folder, worker, None))
        say(*_NEXT_STEPS)
        while line := ask("You (an empty line ends the chat)"):
            word, _, argument = line.partition(" ")
            try:
                if command := commands.get(word):
                    is_chat_loaded = False  # Every command frees the chat's model.
                    if draft := asking_about_code(partial(command, worker, argument.strip())):
                        return draft
                    continue
                if not is_chat_loaded:
                    asking_about_code(lambda: worker.run(LoadChat(folder), progress_lines()))
                    is_chat_loaded = True
                _reply(worker, conversation, line)
            except FinetuneError as error:
                say(str(error))
    if exports and (bad_result := exports[-1].bad_result()):
        raise bad_result
    return None


def _reply(worker: Worker, conversation: ChatHistory, prompt: str) -> None:
    pieces: list[str] = []

    def write(text: str) -> None:
        pieces.append(text)
        say(text, end="")

    say("Model: ", end="")
    reply = worker.run(Chat(conversation.messages_for(prompt, "tuned")), on_text=write)
    say("", *reply.remarks, *reply.notices)
    conversation.add(prompt, {"tuned": "".join(pieces)})


def _evaluate(folder: RunFolder, worker: Worker, data: str | None) -> None:
    report = worker.run(Evaluate(folder, data or None), progress_lines())
    show_report(report, evaluation_view if is_in_notebook() else plain_evaluation_view)


def _serve(folder: RunFolder, worker: Worker) -> None:
    show_report(worker.run(Serve(folder), progress_lines()), server_view)
    try:
        ask("Enter stops the server")
    finally:
        worker.run(StopServer())


def _export(folder: RunFolder, worker: Worker, out: str) -> ExportReport:
    labels = {choice: label for choice, label in export_choices(folder).items() if choice != "hub"}
    report = worker.run(export_command(folder, pick("As what", labels), out), progress_lines())
    show_report(report, export_view)
    return report


def _predict(folder: RunFolder, worker: Worker, data: str) -> None:
    out = ask("Write the predictions to", default_predictions_path(data))
    try:
        report = worker.run(Predict(folder, data, out), progress_lines())
    except ColumnChoiceError as error:
        column = pick("Which column holds the prompts", {name: name for name in error.columns})
        report = worker.run(Predict(folder, data, out, column), progress_lines())
    show_report(report, prediction_view)


def _audit(folder: RunFolder, worker: Worker) -> Draft | None:
    """Ask about each suspect row, and write the corrected data. Return the draft of a run on it, if one is wanted."""
    report = worker.run(Audit(folder), progress_lines())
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
        return worker.run(Correct(folder, corrections, out), progress_lines())

    if not corrections:
        return None
    corrected = retry_on_error(write)
    show_report(corrected, correction_view)
    return Draft.with_corrected_data(folder, corrected) if confirm("Train a new model on it?", default=True) else None


def _compare(folder: RunFolder, worker: Worker, other_run: str) -> None:
    if not other_run:
        if not (others := comparable_runs(folder)):
            say("No other run has a model yet. Use /audit or /train, and compare the two.")
            return
        other_run = pick("Which run", {str(other.path): other.path.name for other in others})
    show_report(worker.run(Compare([folder, RunFolder.open(other_run)]), progress_lines()), comparison_view)
