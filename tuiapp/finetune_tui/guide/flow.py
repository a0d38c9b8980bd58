"""From the first question to a chat."""

import getpass
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from finetune_engine.contract.errors import ColumnChoiceError, FinetuneError, GatedModelError, RemoteCodeError
from finetune_engine.contract.presets import catalogue, default_model
from finetune_engine.contract.reports import no_weights
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import KEYS, parse_assignments
from finetune_engine.hardware import detect
from finetune_engine.plan.catalogue import best_fit
from finetune_engine.runs import control
from finetune_engine.runs.conversation import Conversation
from finetune_engine.runs.history import past_runs
from finetune_engine.runs.state import RunState
from finetune_engine.worker.client import Worker
from finetune_tui.draft import NO_COLUMNS, Draft
from finetune_tui.guide.check import FailedRunError
from finetune_tui.guide.dialogue import ask, confirm, pick, pick_or_type, progress_lines, say
from finetune_tui.views.data import example_view, summary_rows
from finetune_tui.views.hardware import hardware_lines
from finetune_tui.views.plan import option_line, settings_rows

Watch = Callable[[RunState], None]
"""Shows a run until it is no longer running."""

_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".txt")
_MOST_FILES_OFFERED = 15


def guide(watch: Watch, attached: Sequence[Path] = ()) -> RunFolder:
    """`attached` are folders to look for data in, at any depth."""
    folder = _earlier_run()
    if folder is None:
        draft = Draft()
        say(*hardware_lines(draft.machine))
        with Worker() as worker:
            _until_it_works(lambda: _choose_model(draft, worker))
            _until_it_works(lambda: _choose_data(draft, worker, attached))
            while (folder := _plan_and_start(draft, worker)) is None:
                pass
    state, place = RunState(folder), shlex.quote(str(folder.path))
    say(f"Run folder: {place}")
    try:
        watch(state)
    except KeyboardInterrupt:
        say(f"Training goes on. Start this again to come back to it, or end it with: finetune-tui stop {place}")
        return folder
    if failure := state.failure():
        raise FailedRunError(**failure.as_dict())
    if folder.model_dir.is_dir():
        _try_the_model(folder, state.has_held_out)
    return folder


def _earlier_run() -> RunFolder | None:
    states = [RunState.read(folder) for folder in past_runs()[:10]]
    if live := next((state for state in states if state.status == "running"), None):
        say(f"{live.folder.path.name} is training.")
        return live.folder
    if not states:
        return None
    last = states[0]
    which, labels = f"{last.folder.path.name}, which is {last.status}", {"new": "Start a new run"}
    if last.status != "finished":
        labels["resume"] = f"Resume {which}"
    if last.status in ("finished", "stopped") and last.folder.model_dir.is_dir():
        labels["talk"] = f"Talk to {which}"
    if (choice := pick("What now", labels)) == "resume":
        with Worker() as worker:
            control.resume(last.folder, detect(), worker, progress_lines())
    return None if choice == "new" else last.folder


def _until_it_works(step: Callable[[], None]) -> None:
    while True:
        try:
            return step()
        except FinetuneError as error:
            say(str(error))


def _choose_model(draft: Draft, worker: Worker) -> None:
    labels = {
        m.name: f"{m.name}, {m.size}: {best_fit(m, draft.machine) or 'does not fit'}. {m.note}." for m in catalogue()
    }
    draft.update(
        {"model": pick_or_type("Model (a number, Hub id or folder)", labels, default_model(bool(draft.machine.gpus)))}
    )
    while True:
        try:
            facts = worker.model_facts(draft.request(), progress_lines())
        except GatedModelError as error:
            say(str(error))
            worker.log_in(getpass.getpass("Hub token (not shown): "))
        except RemoteCodeError as error:
            if not confirm(f"{error.cause} Run it?", default=False):
                raise
            draft.update({"trust_remote_code": True})
        else:
            if facts.lacks_weights:
                raise no_weights(facts.name)
            return say(f"Licence: {facts.license or 'not stated'}")


def _choose_data(draft: Draft, worker: Worker, attached: Sequence[Path]) -> None:
    found = [*(path for root in attached for path in sorted(root.rglob("*"))), *sorted(Path().glob("*"))]
    files = [name for name in map(str, found) if name.lower().removesuffix(".gz").endswith(_DATA_SUFFIXES)]
    labels = {file: file for file in files[:_MOST_FILES_OFFERED]}
    or_a_setting = ", or KEY=VALUE for the last one" * ("data" in draft.settings)
    answer = pick_or_type(f"Data (a number, path or Hub dataset{or_a_setting})", labels, "1" * (len(files) == 1))
    key, equals, value = answer.partition("=")
    changes = {key: value} if equals and key in KEYS else {"data": answer, **NO_COLUMNS}
    draft.request(changes)  # So that a refused value is not kept.
    draft.update(changes)
    try:
        report = worker.inspect(draft.request(), 1, progress_lines())
    except ColumnChoiceError as error:
        prompt = pick("Which column holds the prompt", {name: name for name in (*error.prompts, *error.columns)})
        others = {name: name for name in (*error.responses, *error.columns) if name != prompt}
        reply = pick("Which holds the reply", {**others, "": f"None: train on {prompt} as plain text"})
        draft.update({"columns.prompt": prompt, "columns.response": reply} if reply else {"columns.text": prompt})
        report = worker.inspect(draft.request(), 1, progress_lines())
    report.require_examples()
    say(*(f"{name}: {value}" for name, value in summary_rows(report)), *report.notices())
    say("The first example, with its trained part in ⟦ ⟧:", example_view(report.examples[0], brackets=True).plain)


def _plan_and_start(draft: Draft, worker: Worker) -> RunFolder | None:
    """None after a change of settings."""
    plan = draft.plan(worker, progress_lines())
    say(
        *(option_line(plan, option) for option in plan.options if not option.fits),
        "" if plan.recommended else str(plan.misfit()),
    )
    labels = {number: option_line(plan, option) for number, option in enumerate(plan.options) if option.fits}
    try:
        if (chosen := pick("Plan", {**labels, -1: "Change a setting"})) < 0:
            changes = parse_assignments([ask("KEY=VALUE, such as epochs=2")])
            draft.plan(worker, progress_lines(), changes)  # So that a refused value is not kept.
            draft.update(changes)
            return None
        option = plan.options[chosen]
        say(*(f"{name}: {value}" for name, value in settings_rows(plan, option)), *option.warnings)
        say(f"The same run as a command: {draft.command(plan, option)}")
        return draft.start(plan, option) if confirm("Start training?", default=True) else None
    except FinetuneError as error:
        say(str(error))
        return None


def _try_the_model(folder: RunFolder, has_held_out: bool) -> None:
    conversation, pieces = Conversation(), list[str]()

    def write(text: str) -> None:
        pieces.append(text)
        say(text, end="")

    with Worker() as worker:
        if has_held_out and confirm("Compare it with its base model on the held-out examples?", default=True):
            say(worker.evaluate(folder, progress_lines()).summary)
        worker.load_chat(folder, progress=progress_lines())
        while prompt := ask("You (an empty line ends the chat)"):
            pieces.clear()
            try:
                say("Model: ", end="")
                say("", *worker.reply(conversation.asking(prompt, "tuned"), write).notices)
                conversation.add(prompt, {"tuned": "".join(pieces)})
            except FinetuneError as error:
                say(str(error))
