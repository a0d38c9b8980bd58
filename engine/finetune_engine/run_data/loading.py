"""Loads a run's tokenizer and its training and held-out examples, without the model's weights."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import OPTIONAL_COLUMNS, SOURCE_KEYS, Spec
from finetune_engine.contract.tasks import TASKS
from finetune_engine.data.rendering.plain import PlainRenderer
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.data.tokens.prepare import PreparedSource, RunData, prepare, prepare_eval_data
from finetune_engine.model.structure.facts import context_length, is_encoder, load_config
from finetune_engine.model.weights.files import fetch_config, fetch_tokenizer
from finetune_engine.run_data import split
from finetune_engine.run_data.held_out import held_out_before, is_saved_copy_of, saved_task_facts
from finetune_engine.run_data.trained_rows import TrainedRows
from finetune_engine.tasks import recognise_task
from finetune_engine.tasks.replies import Replies, labels_of
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural


def load_renderer(spec: Spec, progress: Progress) -> tuple[Renderer, int | None]:
    """Return the model's renderer, and its context length if its config states one."""
    if spec.is_encoder or is_encoder(config := load_config(spec, fetch_config(spec))):
        return PlainRenderer(spec), None
    renderer = Renderer.load(fetch_tokenizer(spec, progress).path, spec)
    renderer.embedding_rows = getattr(config.get_text_config(), "vocab_size", None)
    return renderer, context_length(config)


def load_data(spec: Spec, progress: Progress, folder: RunFolder | None = None) -> tuple[Renderer, RunData]:
    """Return the model's renderer, and the run's examples after sampling and the held-out split.

    Given the run's `folder`, no row is held out that one of its ancestors has trained on. Once the run has trained, it
    keeps its held-out rows, and its data stays readable, even if the reader has changed.
    """
    inherited_rows = (TrainedRows.read(folder.parent_dir) if folder else None) or TrainedRows()
    trained_run = folder if folder and folder.has_trained() else None
    renderer, model_limit = load_renderer(spec, progress)
    prepare_spec = partial(prepare, renderer=renderer, model_limit=model_limit, progress=progress)
    prepared = _prepare_as_trained(spec, trained_run, prepare_spec) if trained_run else prepare_spec(spec)
    prepared.require_examples()
    examples = split.sample(prepared.examples, spec.sampled_count(len(prepared.examples)), spec.seed)
    task = _task(prepared, is_plan_binding=not trained_run)
    if spec.eval_data is not None:
        return renderer, _with_eval_data(spec, prepared, examples, task, inherited_rows, progress)

    by_similarity = spec.eval_grouping == "similar"
    labels = labels_of(examples, renderer) if by_similarity and TASKS[task].has_labels else None
    groups = split.near_duplicate_groups(examples) if by_similarity else examples.index["group"]
    barred_groups = groups[inherited_rows.among(examples)]
    train, held_out = split.hold_out(examples, groups, spec.eval_fraction, spec.seed, labels, barred_groups)
    data = RunData(prepared, split.weighted(train, spec.data_weights, spec.seed), held_out, prepared, task, [])
    if trained_run and not is_saved_copy_of(trained_run, data):
        is_held = held_out_before(trained_run, examples, spec.source_names)
        if is_held is not None:
            train = split.weighted(examples.select(~is_held), spec.data_weights, spec.seed)
            data = replace(data, train=train, held_out=examples.select(is_held))
    if spec.eval_fraction and len(barred_groups):
        seen = plural(len(barred_groups), "example")
        data.notices.append(f"An earlier run has trained on {seen} of this data, so none of those is held out.")
    elif spec.eval_fraction and not len(data.held_out):
        data.notices.append("Nothing is held out: too few examples have a prompt of their own.")
    return renderer, data


def _with_eval_data(
    spec: Spec, prepared: PreparedSource, train: Examples, task: str, inherited_rows: TrainedRows, progress: Progress
) -> RunData:
    roles = train.store.summary.roles
    eval_data = prepare_eval_data(spec, prepared.renderer, prepared.max_length, progress, roles)
    trained_rows = inherited_rows + TrainedRows.of(train, train.select(np.empty(0, np.intp)))
    held_out = eval_data.examples.select(~trained_rows.among(eval_data.examples))
    notices = []
    if dropped := eval_data.dropped():
        notices.append(f"eval_data loses {plural(len(dropped), 'row')}; {dropped[0].place} {dropped[0].reason}.")
    if overlap := len(eval_data.examples) - len(held_out):
        notices.append(f"eval_data loses {plural(overlap, 'example')} whose prompt is also trained on.")
    return RunData(prepared, split.weighted(train, spec.data_weights, spec.seed), held_out, eval_data, task, notices)


def _prepare_as_trained(
    spec: Spec, folder: RunFolder, prepare_spec: Callable[[Spec], PreparedSource]
) -> PreparedSource:
    """Prepare the data with the columns that the run has recorded, if other ones or none would now be guessed."""
    facts = saved_task_facts(folder.held_out_dir) if len(spec.source_paths) == 1 else None
    try:
        prepared = prepare_spec(spec)
    except ColumnChoiceError as error:
        if facts:
            return prepare_spec(_with_columns(spec, facts.roles))
        named = "--set columns.prompt=NAME --set columns.response=NAME"
        next_step = f"Name them, as in `finetune-tui resume {folder.path} {named}`."
        raise InputError(error.title, error.cause, next_step) from None
    if facts and facts.roles != prepared.examples.store.summary.roles:
        with contextlib.suppress(InputError):  # The reader may no longer give those columns.
            return prepare_spec(_with_columns(spec, facts.roles))
    return prepared


def _with_columns(spec: Spec, roles: Mapping[str, str]) -> Spec:
    """Return the spec with these roles' columns and no optional others, apart from those that it names itself."""
    roles = dict.fromkeys(OPTIONAL_COLUMNS, "") | dict(roles)
    keys = {role if role in SOURCE_KEYS else f"columns.{role}": name for role, name in roles.items()}
    given = spec.by_key()
    return spec.replace({key: name for key, name in keys.items() if key in SOURCE_KEYS and given[key] is None})


def _task(prepared: PreparedSource, is_plan_binding: bool) -> str:
    """Return the spec's task. Unless the plan is binding, a planned one yields to data that does not suit it."""
    spec = prepared.spec
    replies = Replies.of(prepared.examples, prepared.renderer)
    try:
        return recognise_task(prepared.examples, replies, spec.requested_task)
    except InputError:
        if is_plan_binding or "task" in spec.set_by_user or not spec.objective_info.imitates_replies:
            raise
        return recognise_task(prepared.examples, replies, None)
