"""A run's base against its tuned model, on examples that it was not trained on."""

import contextlib

from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.evaluation import EvalExample, EvalReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data import split
from finetune_engine.data.examples import Examples
from finetune_engine.data.loading import load_data
from finetune_engine.data.prepare import prepare_eval_data
from finetune_engine.infer.evaluator import MOST_LISTED, Exam
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.card import write_card
from finetune_engine.util.disk import replace_text
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural


def evaluate(
    folder: RunFolder, data: str | None, most_rows: int | None, checkpoint: str | None, progress: Progress
) -> EvalReport:
    models = RunModels(folder, checkpoint, progress)
    examples, notices = _examples(models, data, progress)
    if most_rows and most_rows < len(examples):
        notices.append(f"This is a seeded sample of {most_rows:,} of the {len(examples):,} examples.")
        examples = split.sample(examples, most_rows, models.spec.seed)
    exam = Exam.of(models, examples, progress)
    tuned = exam.sit(base=False)
    if models.spec.method == "full":
        models.unload()
    base = exam.sit(base=True, listed=tuned.replies)

    rows = examples.store.sequences["row"][examples.index["sequence"]]
    answered = [
        EvalExample(
            row=int(rows[number]),
            prompt=models.renderer.last_message(exam.questions[number].prompt),
            reference=exam.text(exam.questions[number].reference),
            base=exam.text(base.replies[number]),
            tuned=exam.text(reply),
            loss=tuned.losses[number],
            is_exact=exam.is_exact(number, reply),
        )
        for number, reply in sorted(tuned.replies.items())
    ]
    outcome = EvalReport(
        step=models.note.step,
        data=data,
        rows=len(examples),
        generated_rows=len(answered),
        base=base.scores,
        tuned=tuned.scores,
        examples=sorted(answered, key=lambda one: (one.is_exact, -(one.loss or 0)))[:MOST_LISTED],
        notices=notices + models.notices,
    )
    if checkpoint is None:
        with contextlib.suppress(OSError):  # A run on read-only storage can be evaluated all the same.
            replace_text(folder.eval_file, outcome.model_dump_json())
            write_card(folder, folder.model_dir, "result")
    return outcome


def _examples(models: RunModels, data: str | None, progress: Progress) -> tuple[Examples, list[str]]:
    spec = models.spec
    if data is None:
        own = load_data(spec, progress)[1]
        if models.note.data_fingerprint not in (None, own.fingerprint):
            cause = f"{spec.data} is no longer what was trained on, so which examples were held out is not known."
            raise InputError("The data has changed", cause, "Put it back as it was, or test on a file with --data.")
        if not len(own.held_out):
            raise InputError("Nothing was held out", "This run trained on all its examples.", "Give some with --data.")
        return own.held_out, []
    settings = spec.replace({"eval_data": data} | ({} if data == spec.eval_data else {"eval_split": None}))
    given, notices = prepare_eval_data(settings, models.renderer, spec.max_length or 2048, progress), []
    if dropped := given.dropped():
        notices.append(f"{plural(len(dropped), 'row')} could not be used; {dropped[0].place} {dropped[0].reason}.")
    with contextlib.suppress(FinetuneError):  # The training data may be gone by now.
        unseen = split.without_prompts_of(given.examples, load_data(spec, progress)[1].train)
        if seen := len(given.examples) - len(unseen):
            notices.append(f"The prompts of {plural(seen, 'example')} were trained on, which flatters the result.")
    return given.examples, notices
