"""This module loads a run's tokenizer and its training and held-out examples, without the model's weights."""

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data import split
from finetune_engine.data.mixing import weighted
from finetune_engine.data.prepare import RunData, prepare, prepare_eval_data
from finetune_engine.data.render import Renderer
from finetune_engine.data.tasks import labels_of, recognise_task
from finetune_engine.data.trained_rows import TrainedRows
from finetune_engine.model.facts import context_length, load_config
from finetune_engine.model.files import fetch_tokenizer
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural


def load_renderer(spec: Spec, progress: Progress) -> tuple[Renderer, int | None]:
    """Return the model's renderer, and its context length if its config states one."""
    files = fetch_tokenizer(spec, progress)
    config = load_config(spec, files)
    renderer = Renderer.load(files.path, spec)
    renderer.embedding_rows = getattr(config.get_text_config(), "vocab_size", None)
    return renderer, context_length(config)


def load_data(spec: Spec, progress: Progress, folder: RunFolder | None = None) -> tuple[Renderer, RunData]:
    """Return the model's renderer, and the run's examples after sampling and the held-out split.

    Given the run's `folder`, no row is held out that one of its ancestors has trained on.
    """
    inherited_rows = (TrainedRows.read(folder.parent_dir) if folder else None) or TrainedRows()
    renderer, model_limit = load_renderer(spec, progress)
    prepared = prepare(spec, renderer, model_limit, progress)
    prepared.require_examples()
    examples = split.sample(prepared.examples, spec.sampled_count(len(prepared.examples)), spec.seed)
    task = recognise_task(prepared.examples, renderer, spec.requested_task)
    notices = []
    if spec.eval_data is None:
        # A run of format version 1 names no task, and so keeps the split that it was trained with.
        labels = labels_of(examples, renderer) if spec.task == "classification" else None
        groups = split.near_duplicate_groups(examples) if spec.task else examples.index["group"]
        barred_groups = groups[inherited_rows.among(examples)]
        train, held_out = split.hold_out(examples, groups, spec.eval_fraction, spec.seed, labels, barred_groups)
        eval_data = prepared
        if spec.eval_fraction and len(barred_groups):
            seen = plural(len(barred_groups), "example")
            notices.append(f"An earlier run has trained on {seen} of this data, so none of those is held out.")
        elif spec.eval_fraction and not len(held_out):
            notices.append("Nothing is held out: too few examples have a prompt of their own.")
    else:
        eval_data = prepare_eval_data(spec, renderer, prepared.max_length, progress)
        train = examples
        held_out = split.without_prompts_of(eval_data.examples, train)
        held_out = held_out.select(~inherited_rows.among(held_out))
        if dropped := eval_data.dropped():
            notices.append(f"eval_data loses {plural(len(dropped), 'row')}; {dropped[0].place} {dropped[0].reason}.")
        if overlap := len(eval_data.examples) - len(held_out):
            notices.append(f"eval_data loses {plural(overlap, 'example')} whose prompt is also trained on.")
    return renderer, RunData(
        prepared, weighted(train, spec.data_weights, spec.seed), held_out, eval_data, task, notices
    )
