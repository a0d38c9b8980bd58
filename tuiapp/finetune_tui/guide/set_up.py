"""The guide asks for data, a model and a plan, and starts the run."""

import getpass
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from finetune_engine.commands.inputs import LogIn
from finetune_engine.contract.errors import ColumnChoiceError, FinetuneError, GatedModelError, RemoteCodeError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import KEYS, declared_key, parse_assignments
from finetune_engine.contract.tasks import (
    jobs,
)
from finetune_engine.worker.client import Worker
from finetune_tui.draft import NO_COLUMNS, Draft, job_settings, model_warning, prompt_settings, start_run, train_command
from finetune_tui.guide.attached import find_data_files
from finetune_tui.guide.dialogue import ask, confirm, pick, pick_or_type, progress_lines, retry_on_error, say, show_rows
from finetune_tui.views.data import example_view, summary_rows
from finetune_tui.views.job import REWARD_CHOICES, REWARD_QUESTIONS, job_rows, suggestion_lines
from finetune_tui.views.plan import main_options, option_line, review_rows

_MAX_FILES_OFFERED = 15
_PLAN_QUESTION = "Plan (a number, a setting such as epochs=2, or +FILE to add data)"


def set_up_run(draft: Draft, attached: Sequence[Path]) -> RunFolder:
    """Ask for what the draft still lacks, and start its run. If its data cannot be used, ask for other data."""
    needs_data = "data" not in draft.settings
    needs_model = "model" not in draft.settings
    with Worker() as worker:
        while True:
            if needs_data or (needs_model and not _succeeds(lambda: _choose_job(draft, worker))):
                retry_on_error(lambda: _choose_data(draft, worker, attached))
            if needs_model or not _succeeds(lambda: _read_model(draft, worker)):
                retry_on_error(lambda: _choose_model(draft, worker))
            if _succeeds(lambda: _show_data(draft, worker)):
                break
            needs_data = True
        while (folder := _plan_and_start(draft, worker)) is None:
            pass
    return folder


def _succeeds(step: Callable[[], None]) -> bool:
    """Take a step with what the draft holds. If it fails, show the error, so that the user can be asked."""
    try:
        step()
    except FinetuneError as error:
        say(str(error))
        return False
    return True


def _choose_data(draft: Draft, worker: Worker, attached: Sequence[Path]) -> None:
    """Ask for the data, and then for its job."""
    files = list(map(str, find_data_files(attached)))
    labels = {file: file for file in files[:_MAX_FILES_OFFERED]}
    or_a_setting = ", or KEY=VALUE for the last one" if "data" in draft.settings else ""
    answer = pick_or_type(f"Data (a number, path or Hub dataset{or_a_setting})", labels, "1" if len(files) == 1 else "")
    key, equals, value = answer.partition("=")
    # Settings that were given before any data are meant for the first that is chosen.
    others = NO_COLUMNS if "data" in draft.settings else draft.settings
    changes = {key: value} if equals and declared_key(key) in KEYS else {"data": answer, **others}
    draft.request(changes)  # An invalid value raises here, and so is not kept.
    draft.update(changes)
    _choose_job(draft, worker)


def _choose_job(draft: Draft, worker: Worker) -> None:
    """Say what job the data looks like, and let the user choose another."""
    try:
        survey = draft.survey_data(worker, progress_lines())
    except ColumnChoiceError as error:
        draft.update(_ask_for_columns(error))
        survey = draft.survey_data(worker, progress_lines())
    show_rows(job_rows(survey))
    job = pick("Which job", {name: jobs()[name].title for name in (survey.job, *jobs())})
    if job != survey.job or (jobs()[job].needs_reward and "reward" not in draft.settings):
        changes = _ask_for_reward() if jobs()[job].needs_reward else job_settings(job, survey)
        survey = draft.survey_data(worker, progress_lines(), changes)
        draft.update(changes)
    draft.survey = survey


def _ask_for_columns(error: ColumnChoiceError) -> dict[str, str | None]:
    say(
        error.cause,
        "Answer with a number, or type several columns as a,b, a nested field as a.b, or a {column} template.",
    )
    prompt = pick_or_type(
        "Which column holds the prompt", {name: name for name in (*error.prompts, *error.columns)}, "1"
    )
    others = {name: name for name in (*error.responses, *error.columns) if name != prompt}
    reply = pick_or_type("Which holds the reply", {**others, "": f"None: train on {prompt} as plain text"}, "1")
    return prompt_settings(prompt, error.columns) | {"columns.response": reply} if reply else {"columns.text": prompt}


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
    _read_model(draft, worker)


def _read_model(draft: Draft, worker: Worker) -> None:
    """Read the model's config, and ask for a token or for consent if it needs one."""
    while True:
        try:
            facts = draft.read_model(worker, progress_lines())
        except GatedModelError as error:
            say(str(error))
            worker.run(LogIn(getpass.getpass("Hub token (not shown): ")))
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


def _add_source(draft: Draft, worker: Worker, data: str) -> None:
    """Mix another source with the draft's. One that cannot be used leaves the draft as it was."""
    mixed = replace(draft, settings=dict(draft.settings))
    mixed.add_source()
    mixed.update({"data": data or ask("Which file")})
    _show_data(mixed, worker)
    draft.settings = mixed.settings
    draft.earlier_sources = mixed.earlier_sources


def _plan_and_start(draft: Draft, worker: Worker) -> RunFolder | None:
    """Offer the options, and start the chosen one. Return None if the user must be asked again."""
    plan = draft.plan(worker, progress_lines())
    say("" if plan.recommended else str(plan.does_not_fit_error()))
    options = {option_line(plan, option): option for option in main_options(plan) if option.fits}
    labels = {line: line for line in options}
    try:
        chosen = pick_or_type(_PLAN_QUESTION, labels, "1" if labels else "")
        if chosen.startswith("+"):
            _add_source(draft, worker, chosen.removeprefix("+").strip())
            return None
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
