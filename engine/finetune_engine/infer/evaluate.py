"""The `eval` command: a run's tuned model against its base, on examples that it was not trained on."""

import contextlib

from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.evaluation import EvalExample, EvalReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data import split
from finetune_engine.data.examples import Examples
from finetune_engine.data.loading import load_data
from finetune_engine.data.prepare import prepare_eval_data
from finetune_engine.infer.evaluator import MAX_LISTED_EXAMPLES, Evaluator
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.card import write_card
from finetune_engine.util.disk import replace_text
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural

_DEFAULT_MAX_LENGTH = 2048


def evaluate(
    folder: RunFolder, data: str | None, max_rows: int | None, checkpoint: str | None, progress: Progress
) -> EvalReport:
    """Evaluate on `data`, or else on the held-out examples. A result's report is saved, also in its model card."""
    models = RunModels(folder, checkpoint, progress)
    notices: list[str] = []
    if data is None:
        examples = _held_out_examples(models, progress)
    else:
        examples, notices = _examples_in(data, models, progress)
    if max_rows and max_rows < len(examples):
        notices.append(f"This is a seeded sample of {max_rows:,} of the {len(examples):,} examples.")
        examples = split.sample(examples, max_rows, models.spec.seed)

    evaluator = Evaluator(models, examples, progress)
    tuned = evaluator.run(base=False)
    if models.spec.method == "full":
        models.unload()  # The base is a second copy of the model, and the two might not fit together.
    base = evaluator.run(base=True, also_generate=tuned.replies)

    row_numbers = examples.store.sequences["row"][examples.index["sequence"]]
    answered = [
        EvalExample(
            row=int(row_numbers[index]),
            prompt=models.renderer.last_message(evaluator.prompts[index].prompt_ids),
            reference=evaluator.reply_text(evaluator.prompts[index].reference_ids),
            base=evaluator.reply_text(base.replies[index]),
            tuned=evaluator.reply_text(reply_ids),
            loss=tuned.losses[index],
            is_exact=evaluator.is_exact(index, reply_ids),
        )
        for index, reply_ids in sorted(tuned.replies.items())
    ]
    worst_first = sorted(answered, key=lambda example: (example.is_exact, -(example.loss or 0)))
    report = EvalReport(
        step=models.note.step,
        data=data,
        rows=len(examples),
        generated_rows=len(answered),
        base=base.scores,
        tuned=tuned.scores,
        examples=worst_first[:MAX_LISTED_EXAMPLES],
        notices=notices + models.notices,
    )
    if checkpoint is None:
        with contextlib.suppress(OSError):  # A run on read-only storage can be evaluated all the same.
            replace_text(folder.eval_file, report.model_dump_json())
            write_card(folder, folder.model_dir, "result")
    return report


def _held_out_examples(models: RunModels, progress: Progress) -> Examples:
    _, run_data = load_data(models.spec, progress)
    if models.note.data_fingerprint not in (None, run_data.fingerprint):
        cause = f"{models.spec.data} is no longer what was trained on, so which examples were held out is not known."
        raise InputError("The data has changed", cause, "Put it back as it was, or test on a file with --data.")
    if not len(run_data.held_out):
        raise InputError("Nothing was held out", "This run trained on all its examples.", "Give some with --data.")
    return run_data.held_out


def _examples_in(data: str, models: RunModels, progress: Progress) -> tuple[Examples, list[str]]:
    """Return the examples in the user's test data, with notices of rows that are unusable or were trained on."""
    spec = models.spec
    eval_spec = spec if data == spec.eval_data else spec.replace({"eval_data": data, "eval_split": None})
    prepared = prepare_eval_data(eval_spec, models.renderer, spec.max_length or _DEFAULT_MAX_LENGTH, progress)
    notices = []
    if dropped := prepared.dropped():
        notices.append(f"{plural(len(dropped), 'row')} could not be used; {dropped[0].place} {dropped[0].reason}.")
    with contextlib.suppress(FinetuneError):  # The training data may be gone by now.
        _, run_data = load_data(spec, progress)
        unseen = split.without_prompts_of(prepared.examples, run_data.train)
        if seen := len(prepared.examples) - len(unseen):
            notices.append(f"The prompts of {plural(seen, 'example')} were trained on, which flatters the result.")
    return prepared.examples, notices
