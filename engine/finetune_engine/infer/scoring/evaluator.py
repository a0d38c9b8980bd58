"""One model's scores and replies on a set of examples."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from finetune_engine.contract.evaluation import Scores
from finetune_engine.contract.example import Example
from finetune_engine.contract.presets import general_text
from finetune_engine.hardware.device import capabilities
from finetune_engine.infer.answers import Answerer
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.scoring.eval_set import EvalSet
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.generate import max_context
from finetune_engine.model.score import ExampleScore, mean_token_loss
from finetune_engine.tasks.base import Answer

MAX_REPLY_TOKENS = 512
_GENERAL_TEXT_WINDOW = 512


@dataclass(frozen=True)
class SampleSizes:
    """How many examples each kind of score is taken on. Generation is what costs most, so it is done on a sample."""

    teacher_forced: int
    """For the loss and the exact match."""
    free_replies: int
    """For the scores of unconstrained replies, such as the stop rate and chrF."""
    task: int
    """For the task's own scores."""

    @classmethod
    def choose(cls, examples: EvalSet, model: CausalLM, answers_every_row: bool) -> "SampleSizes":
        count = len(examples)
        is_cpu = capabilities(model.device).is_cpu
        if examples.facts.info.has_labels:
            # Labelling a row costs less than taking its loss, which says little about a classifier. A free reply
            # costs most of all, since a base model writes on to the limit.
            replies = min(count, 32 if is_cpu or count > 1000 else 200)
            return cls(200 if count > 1000 else count, replies, count)
        if answers_every_row:
            replies = count
        elif examples.scorer:
            token_budget = 2**14 if is_cpu else 2**18
            replies = max(20, int(token_budget / examples.reference_lengths.mean()))
        elif examples.has_exact_match:
            replies = 200
        else:
            replies = 16 if is_cpu else 64
        return cls(count, min(count, replies), min(count, replies))


@dataclass
class ModelResult:
    """What has been found out about one model. Each mapping is by example index."""

    examples: EvalSet
    teacher_forced: dict[int, ExampleScore] = field(default_factory=dict)
    exact: dict[int, bool] = field(default_factory=dict)
    free_replies: dict[int, Answer] = field(default_factory=dict)
    answers: dict[int, Answer] = field(default_factory=dict)
    """The answers that `predict` would give: held to the labels or to JSON, if the task has those."""
    general_loss: float | None = None
    source_losses: dict[str, float | None] = field(default_factory=dict)

    def loss(self, index: int) -> float | None:
        one = self.teacher_forced.get(index)
        return finite_or_none(mean_token_loss([one])) if one else None

    def scores(self, sizes: SampleSizes, scored: Collection[int]) -> Scores:
        """Return all the scores, with the task's own taken on the examples in `scored`, which must be answered."""
        examples = self.examples
        loss = finite_or_none(mean_token_loss(list(self.teacher_forced.values())))
        exact_match = sum(self.exact.values()) / len(self.exact) if self.exact else None
        by_sample: list[tuple[int, dict[str, object]]] = [
            (sizes.teacher_forced, {"loss": loss, "exact_match": exact_match}),
            (sizes.free_replies, self._free_reply_scores(examples.sample(sizes.free_replies))),
        ]
        if examples.scorer:
            by_sample.append((len(scored), examples.scorer.scores({index: self.answers[index] for index in scored})))
        values = {name: value for _, scores in by_sample for name, value in scores.items()}
        sample_sizes = {name: size for size, scores in by_sample for name in scores if scores[name] is not None}
        sample_sizes["loss"] = sample_sizes["perplexity"] = sizes.teacher_forced
        sample_sizes |= {f"source_losses.{name}": len(cases) for name, cases in examples.by_source.items()}
        values["source_losses"] = self.source_losses
        return Scores.model_validate(values | {"general_loss": self.general_loss, "sample_sizes": sample_sizes})

    def _free_reply_scores(self, indices: Sequence[int]) -> dict[str, object]:
        examples = self.examples
        if not examples.facts.info.has_replies:
            return {"stop_rate": None}
        replies = [self.free_replies[index] for index in indices]
        scores: dict[str, object] = {"stop_rate": np.mean([reply.has_stopped for reply in replies])}
        if examples.scorer:
            scores |= examples.scorer.free_reply_scores(replies)
        else:
            scores["chrf"] = _chrf([examples.references[index] for index in indices], [one.text for one in replies])
        return scores


class Evaluator:
    """Runs one model on the examples, and keeps its results. No example is run twice in the same way."""

    def __init__(self, models: RunModels, model: CausalLM, examples: EvalSet, name: str, is_base: bool = False) -> None:
        self._models = models
        self._model = model
        self._examples = examples
        self._name = name
        self._is_base = is_base
        self._on_progress = partial(models.progress, f"Asking {name}")
        longest = int(examples.reference_lengths.max())
        # A reply that is to be judged right or wrong must have room to be as long as its reference.
        self._max_new_tokens = min(2 * longest + 4, MAX_REPLY_TOKENS + (longest if examples.scorer else 0))
        self.answerer = Answerer(models, model, examples.facts)
        if examples.facts.info.has_labels:  # Its confidences are the model's own, unless it is then calibrated.
            self.answerer.temperature = 1.0
        self.result = ModelResult(examples)

    def measure(self, sizes: SampleSizes) -> None:
        """Take the loss and the exact match, and generate the sample of unconstrained replies."""
        examples = self._examples
        result = self.result
        indices = examples.sample(sizes.teacher_forced)
        tokenized = [examples.cases[index].example() for index in indices] + general_examples(self._models, self._model)
        scores = self.score(tokenized)
        result.teacher_forced = dict(zip(indices, scores, strict=False))
        result.general_loss = finite_or_none(mean_token_loss(scores[len(indices) :]))
        known = {id(examples.cases[index]): one for index, one in result.teacher_forced.items()}
        for name, cases in examples.by_source.items():
            unscored = [case.example() for case in cases if id(case) not in known]
            own = [known[id(case)] for case in cases if id(case) in known] + (self.score(unscored) if unscored else [])
            result.source_losses[name] = finite_or_none(mean_token_loss(own))

        exact = {index: self._is_exact_by_argmax(index) for index in indices} if examples.has_exact_match else {}
        undecided = [index for index, is_exact in exact.items() if is_exact is None]
        self._generate([*examples.sample(sizes.free_replies), *undecided])
        result.exact = {
            index: examples.is_exact(index, reply) if (reply := result.free_replies.get(index)) else bool(is_exact)
            for index, is_exact in exact.items()
        }

    def score(self, tokenized: list[Example]) -> list[ExampleScore]:
        """Return the teacher-forced loss and predictions of any examples."""
        return self._models.score(self._model, tokenized, partial(self._models.progress, f"Scoring {self._name}"))

    def answer(self, indices: Iterable[int]) -> None:
        """Answer these examples as `predict` would."""
        answers = self.result.answers
        missing = sorted(set(indices) - answers.keys())
        if self._examples.facts.info.has_labels:
            labels = self.answerer.answer(self._prompts(missing), self._on_progress)
            answers.update(zip(missing, labels, strict=True))
            return
        self._generate(missing)
        for index in missing:
            reply = self.result.free_replies[index]
            text = self.answerer.task.tidied(self._examples.facts, self._examples.texts[index], reply.text)
            answers[index] = reply._replace(text=text)
        if self.answerer.is_held:
            invalid = [index for index in missing if not self._is_as_if_held(answers[index])]
            constrained = self.answerer.as_json(self._prompts(invalid), self._max_new_tokens, self._on_progress)
            answers.update(zip(invalid, constrained, strict=True))

    def _is_as_if_held(self, answer: Answer) -> bool:
        """Return whether holding the model to JSON would have left this free reply as it is."""
        facts = self._examples.facts
        return self.answerer.task.is_well_formed(facts, answer.text) and bool(answer.reasoning) == facts.reasons

    def _generate(self, indices: Iterable[int]) -> None:
        missing = sorted(set(indices) - self.result.free_replies.keys())
        prompts = self._prompts(missing)
        replies = self.answerer.as_text(prompts, self._max_new_tokens, self._on_progress)
        if self._is_base:  # The limit suits the data's replies, and a base that reasons at length would never answer.
            replies = self.answerer.concluded(prompts, replies, self._max_new_tokens, self._on_progress)
        self.result.free_replies.update(zip(missing, replies, strict=True))

    def _prompts(self, indices: Sequence[int]) -> list[list[int]]:
        return [self._examples.prompts[index].prompt_ids for index in indices]

    def _is_exact_by_argmax(self, index: int) -> bool | None:
        """Return whether the greedy reply would be exact, or None if only generating it can tell.

        The greedy reply equals the argmax tokens up to and including the first that leaves the reference. From there it
        can be exact only if it is still reasoning, or spells the same text in other tokens.
        """
        renderer = self._models.renderer
        stop_ids = self._models.stop_ids
        prompt_ids, reference_ids = self._examples.prompts[index]
        argmax_ids = self.result.teacher_forced[index].argmax_ids
        greedy_ids = []
        for predicted, expected in zip(argmax_ids[-len(reference_ids) :], reference_ids, strict=True):
            greedy_ids.append(predicted)
            if predicted in stop_ids or predicted != expected:
                break
        text = renderer.reply_text(greedy_ids, stop_ids, prompt_ids)
        if greedy_ids[-1] in stop_ids:
            return self._examples.is_exact(index, Answer(text, True))
        beginning = _without_spaces(text).rstrip("\N{REPLACEMENT CHARACTER}")
        return None if _without_spaces(self._examples.references[index]).startswith(beginning) else False


def general_examples(models: RunModels, model: CausalLM) -> list[Example]:
    """Return a page of ordinary prose in windows. A rise in its loss shows what the model has forgotten."""
    window = min(max_context(model), _GENERAL_TEXT_WINDOW)
    ids = np.array(models.renderer.text_ids(general_text()))
    return [Example.of_text(ids[start : start + window]) for start in range(0, len(ids) - 1, window)]


def _chrf(references: Sequence[str], replies: Sequence[str]) -> float:
    """Return the corpus-level chrF, an F-score over character n-grams that runs from 0 to 100."""
    from sacrebleu.metrics import CHRF

    return float(CHRF().corpus_score(replies, [references]).score)


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _without_spaces(text: str) -> str:
    return "".join(text.split())
