"""The guide asks for data, a model and a plan, follows the run, and ends in a chat."""

import getpass
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from finetune_engine.contract.errors import ColumnChoiceError, FinetuneError, GatedModelError, RemoteCodeError
from finetune_engine.contract.jobs import JOBS
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import KEYS, declared_key, parse_assignments
from finetune_engine.runs.history import past_runs
from finetune_engine.runs.state import RunState
from finetune_engine.worker.client import Worker
from finetune_tui.draft import NO_COLUMNS, Draft, job_settings, model_warning, start_run, train_command
from finetune_tui.guide.check import FailedRunError
from finetune_tui.guide.dialogue import ask, confirm, pick, pick_or_type, progress_lines, retry_on_error, say, show_rows
from finetune_tui.guide.result import use_the_model
from finetune_tui.views.catalogue import suggestion_lines
from finetune_tui.views.data import example_view, summary_rows
from finetune_tui.views.hardware import hardware_lines
from finetune_tui.views.job import REWARD_CHOICES, REWARD_QUESTIONS, job_rows
from finetune_tui.views.plan import option_line, review_rows

Watch = Callable[[RunState], None]
"""A function that shows a run until it is no longer running."""

_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".txt", ".pdf", ".docx")
_MAX_FILES_OFFERED = 15


def guide(watch: Watch, attached: Sequence[Path] = ()) -> RunFolder:
    """Lead the user through a new or an earlier run, and return its folder.

    `attached` are folders to search for data files, at any depth.
    """
    folder = _earlier_run()
    if folder is None:
        draft = Draft()
        say(*hardware_lines(draft.machine))
        with Worker() as worker:

            def choose() -> None:
                retry_on_error(lambda: _choose_job(draft, worker, attached))
                retry_on_error(lambda: _choose_model(draft, worker))
                _show_data(draft, worker)

            retry_on_error(choose)
            while (folder := _plan_and_start(draft, worker)) is None:
                pass
    state = RunState(folder)
    quoted_path = shlex.quote(str(folder.path))
    say(f"Run folder: {quoted_path}")
    try:
        watch(state)
    except KeyboardInterrupt:
        say(f"Training goes on. Start this again to come back to it, or end it with: finetune-tui stop {quoted_path}")
        return folder
    if failure := state.failure():
        raise FailedRunError(**failure.as_dict())
    if folder.model_dir.is_dir():
        use_the_model(folder, state.has_held_out)
    return folder


def _earlier_run() -> RunFolder | None:
    """Return the run that is training, or the last run if the user wants it, or None for a new run."""
    states = [RunState.read(folder) for folder in past_runs()[:10]]
    if live := next((state for state in states if state.status == "running"), None):
        say(f"{live.folder.path.name} is training.")
        return live.folder
    if not states:
        return None
    last = states[0]
    description = f"{last.folder.path.name}, which is {last.status}"
    labels = {"new": "Start a new run"}
    if last.status != "finished":
        labels["resume"] = f"Resume {description}"
    if last.status in ("finished", "stopped") and last.folder.model_dir.is_dir():
        labels["talk"] = f"Talk to {description}"
    if (choice := pick("What now", labels)) == "resume":
        with Worker() as worker:
            return start_run(last.folder, worker, progress_lines())
    return None if choice == "new" else last.folder


def _choose_job(draft: Draft, worker: Worker, attached: Sequence[Path]) -> None:
    """Ask for the data, say what job it looks like, and let the user choose another."""
    found = [*(path for root in attached for path in sorted(root.rglob("*"))), *sorted(Path().glob("*"))]
    files = [name for name in map(str, found) if name.lower().removesuffix(".gz").endswith(_DATA_SUFFIXES)]
    labels = {file: file for file in files[:_MAX_FILES_OFFERED]}
    or_a_setting = ", or KEY=VALUE for the last one" if "data" in draft.settings else ""
    answer = pick_or_type(f"Data (a number, path or Hub dataset{or_a_setting})", labels, "1" if len(files) == 1 else "")
    key, equals, value = answer.partition("=")
    changes = {key: value} if equals and declared_key(key) in KEYS else {"data": answer, **NO_COLUMNS}
    draft.data_request(changes)  # An invalid value raises here, and so is not kept.
    draft.update(changes)
    try:
        survey = draft.survey_data(worker, progress_lines())
    except ColumnChoiceError as error:
        prompt = pick("Which column holds the prompt", {name: name for name in (*error.prompts, *error.columns)})
        others = {name: name for name in (*error.responses, *error.columns) if name != prompt}
        reply = pick("Which holds the reply", {**others, "": f"None: train on {prompt} as plain text"})
        draft.update({"columns.prompt": prompt, "columns.response": reply} if reply else {"columns.text": prompt})
        survey = draft.survey_data(worker, progress_lines())
    show_rows(job_rows(survey))
    job = pick("Which job", {name: JOBS[name].title for name in (survey.job, *JOBS)})
    if job != survey.job or (job == "reward" and "reward" not in draft.settings):
        changes = _ask_for_reward() if job == "reward" else job_settings(job, survey)
        survey = draft.survey_data(worker, progress_lines(), changes)
        draft.update(changes)
    draft.survey = survey


def _ask_for_reward() -> dict[str, str | None]:
    reward = pick("When does a reply earn the reward", REWARD_CHOICES)
    return {"reward": reward + (ask(REWARD_QUESTIONS[reward]) if reward in REWARD_QUESTIONS else "")}


def _choose_model(draft: Draft, worker: Worker) -> None:
    suggestions = draft.suggested_models()
    labels = {
        suggestion.model.name: f"{gives}: {suggestion.model.name}, {costs}"
        for suggestion, (gives, costs) in zip(suggestions, suggestion_lines(suggestions), strict=True)
    }
    draft.update({"model": pick_or_type("Model (a number, Hub id, folder or run)", labels, "1" if labels else "")})
    while True:
        try:
            facts = draft.read_model(worker, progress_lines())
        except GatedModelError as error:
            say(str(error))
            worker.log_in(getpass.getpass("Hub token (not shown): "))
        except RemoteCodeError as error:
            if not confirm(f"{error.cause} Run it?", default=False):
                raise
            draft.update({"trust_remote_code": True})
        else:
            say(f"Licence: {facts.license or 'not stated'}")
            if warning := model_warning(facts):
                say(warning)
            return


def _show_data(draft: Draft, worker: Worker) -> None:
    report = draft.read_data_and_choose_objective(worker, progress_lines(), examples=1)
    report.require_examples()
    show_rows(summary_rows(report))
    first = example_view(report.examples[0], report.objective, brackets=True)
    say(*report.notices(), "The first example, with the part that is learnt in ⟦ ⟧:", first.plain)


def _plan_and_start(draft: Draft, worker: Worker) -> RunFolder | None:
    """Offer the options, and start the chosen one. Return None if the user must be asked again."""
    plan = draft.plan(worker, progress_lines())
    say("" if plan.recommended else str(plan.does_not_fit_error()))
    options = {option_line(plan, option): option for option in plan.options if option.goals}
    labels = {line: line for line in options}
    try:
        chosen = pick_or_type("Plan (a number, or a setting such as epochs=2)", labels, "1" if labels else "")
        if chosen not in labels:
            changes = parse_assignments([chosen])
            draft.plan(worker, progress_lines(), changes)  # An invalid value raises here, and so is not kept.
            draft.update(changes)
            return None
        option = options[chosen]
        show_rows([*review_rows(plan, option), ("Folder", str(draft.folder().path.parent))])
        say(*option.warnings, f"The same run as a command: {train_command(plan, option)}")
        if not confirm("Start training?", default=True):
            return None
        folder = draft.create(plan, option)
        start_run(folder, worker)
    except FinetuneError as error:
        say(str(error))
        return None
    return folder
