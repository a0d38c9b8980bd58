"""What an objective needs to compare a run with its base in its own terms, for `eval`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from finetune_engine.contract.evaluation import Baseline, Comparison, EvalExample, Scores
from finetune_engine.contract.example import Example
from finetune_engine.data.tokens.judged import Values
from finetune_engine.infer.answers import Answerer
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.scoring.evaluator import finite_or_none, general_examples
from finetune_engine.model.score import mean_token_loss
from finetune_engine.tasks.base import Answer, EvalCase, TaskFacts


class Findings(NamedTuple):
    base: Scores
    tuned: Scores
    comparison: Comparison | None
    examples: list[EvalExample]
    """From worst to best."""
    remarks: list[str]
    """Sentences that follow the verdict."""
    baselines: Sequence[Baseline] = ()
    base_name: str | None = None
    """The baseline that stands in for the base, if one does."""


class Outputs(NamedTuple):
    """What one model has given."""

    logprobs: Values
    """Shape [sequences]."""
    answers: list[Answer]
    general_loss: float | None

    def scores(self, rows: int, **own: float | None) -> Scores:
        """Return the objective's `own` scores, taken on this many rows, with those that every objective has."""
        replies: dict[str, object] = {"stop_rate": None}
        if self.answers:
            replies["stop_rate"] = np.mean([answer.has_stopped for answer in self.answers])
            replies["reply_tokens"] = np.mean([len(answer.reply_ids) for answer in self.answers])
        sizes = dict.fromkeys(own, rows) | dict.fromkeys(replies, len(self.answers))
        values = {"loss": None, "exact_match": None, "general_loss": self.general_loss, "sample_sizes": sizes}
        return Scores.model_validate(values | replies | own)


def run_both(
    models: RunModels, facts: TaskFacts, sequences: list[Example], asked: Sequence[EvalCase], max_new_tokens: int
) -> tuple[Outputs, Outputs]:
    """Have the base and the tuned model each score the sequences and answer the cases."""
    prompts = [case.eval_prompt().prompt_ids for case in asked]

    def run(is_base: bool) -> Outputs:
        name = "the base model" if is_base else "the tuned model"
        with models.using(base=is_base) as model:
            tokenized = sequences + general_examples(models, model)
            scores = models.score(model, tokenized, partial(models.progress, f"Scoring {name}"))
            answerer = Answerer(models, model, facts)
            on_progress = partial(models.progress, f"Asking {name}")
            answers = answerer.as_text(prompts, max_new_tokens, on_progress)
            if is_base:  # The limit suits the data's replies, and a base that reasons at length would never answer.
                answers = answerer.concluded(prompts, answers, max_new_tokens, on_progress)
        logprobs = -np.array([one.loss for one in scores[: len(sequences)]])
        return Outputs(logprobs, answers, finite_or_none(mean_token_loss(scores[len(sequences) :])))

    tuned = run(is_base=False)
    if models.spec.method == "full":
        models.unload()  # The base is a second copy of the model, and the two might not fit together.
    return run(is_base=True), tuned


def listed_example(
    models: RunModels, case: EvalCase, base: Answer, tuned: Answer, is_right: bool | None, loss: float | None = None
) -> EvalExample:
    prompt = case.eval_prompt()
    reference = models.renderer.reply_text(prompt.reference_ids, models.stop_ids) if case.has_good_reply else ""
    return EvalExample(
        row=case.row,
        prompt=models.renderer.last_message(prompt.prompt_ids),
        reference=reference,
        base=base.text,
        tuned=tuned.text,
        loss=loss,
        is_exact=case.has_good_reply and tuned.has_stopped and tuned.text.strip() == reference.strip(),
        is_right=is_right,
        confidence=tuned.confidence,
    )
