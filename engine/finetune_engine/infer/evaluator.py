"""One model's scores and replies on a set of examples."""

import math
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.evaluation import Scores
from finetune_engine.contract.presets import general_text
from finetune_engine.data.examples import Examples
from finetune_engine.hardware.device import capabilities
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.batch import TokenizedExample
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.generate import generate_in_batches, max_context
from finetune_engine.model.probe import PROBE_TOKENS, Probe
from finetune_engine.model.score import mean_token_loss, score
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import ceil_div

MAX_LISTED_EXAMPLES = 200
_SHORT_REPLY_TOKENS = 32
_LONG_REPLIES_ON_A_CPU = 8
_LONG_REPLIES_ON_A_GPU = 64
_MAX_REPLY_TOKENS = 512
_GENERAL_TEXT_WINDOW = 512
_GENERATION_BUDGET_FACTOR = 8
"""Generation saves no activations, so it can hold this many times the tokens of a training micro-batch."""


class EvalResult(NamedTuple):
    scores: Scores
    losses: NDArray[np.float64]
    """The mean loss per token of each example. Shape [examples]."""
    replies: dict[int, list[int]]
    """The greedy replies that were generated, by example index."""


class Evaluator:
    """Scores every example by teacher forcing, and generates replies only for those that need one."""

    def __init__(self, models: RunModels, examples: Examples, progress: Progress) -> None:
        self._models = models
        self._examples = examples
        self._progress = progress
        self.prompts = [examples.eval_prompt(index) for index in range(len(examples))]
        self._is_chat = examples.store.summary.format != "text"
        usual_reply_tokens = np.quantile([len(prompt.reference_ids) for prompt in self.prompts], 0.9)
        self._has_short_replies = self._is_chat and bool(usual_reply_tokens <= _SHORT_REPLY_TOKENS)

    def run(self, base: bool, also_generate: Collection[int] | None = None) -> EvalResult:
        """Evaluate the base or the tuned model.

        Replies are generated for an even sample of the examples, and for those in `also_generate`. Without that, and if
        the replies are short, they are generated for the worst examples too.
        """
        name = "the base model" if base else "the tuned model"
        count = len(self._examples)
        with self._models.using(base) as model:
            examples = self._examples.tokenized(range(count))
            notices = Probe(model, self._models.spec, examples[0][0][-PROBE_TOKENS:]).choose_for_inference()
            self._models.notices += [notice for notice in notices if notice not in self._models.notices]
            on_progress = partial(self._progress, f"Scoring {name}")
            scores = score(model, self._models.spec, examples + self._general_examples(model), on_progress)
            losses = np.array([mean_token_loss([one]) for one in scores[:count]])

            exact: dict[int, bool | None] = {}
            if self._has_short_replies:
                exact = {index: self._is_exact_by_argmax(index, scores[index].argmax_ids) for index in range(count)}
            if also_generate is None:
                worst_first = sorted(exact, key=lambda index: (bool(exact[index]), -losses[index]))
                also_generate = worst_first[:MAX_LISTED_EXAMPLES]
            undecided = [index for index, is_exact in exact.items() if is_exact is None]
            sample = self._even_sample(model)
            replies = self._generate(model, {*sample, *also_generate, *undecided}, f"Asking {name}")

        matches = [self.is_exact(index, replies[index]) if index in replies else exact[index] for index in exact]
        stops = [replies[index][-1] in self._models.stop_ids for index in sample]
        summary = Scores(
            loss=_finite_or_none(mean_token_loss(scores[:count])),
            exact_match=sum(map(bool, matches)) / count if self._has_short_replies else None,
            stop_rate=sum(stops) / len(stops) if self._is_chat else None,
            general_loss=_finite_or_none(mean_token_loss(scores[count:])),
        )
        return EvalResult(summary, losses, replies)

    def reply_text(self, ids: list[int]) -> str:
        return self._models.renderer.reply_text(ids, self._models.stop_ids)

    def is_exact(self, index: int, reply_ids: list[int]) -> bool:
        """Return whether a reply stopped by itself and equals the reference, apart from white space at its ends."""
        reference = self.reply_text(self.prompts[index].reference_ids)
        return reply_ids[-1] in self._models.stop_ids and self.reply_text(reply_ids).strip() == reference.strip()

    def _general_examples(self, model: CausalLM) -> list[TokenizedExample]:
        """Return a page of ordinary prose in windows. A rise in its loss shows what the model has forgotten."""
        window = min(max_context(model), _GENERAL_TEXT_WINDOW)
        ids = np.array(self._models.renderer.text_ids(general_text()))
        windows = [ids[start : start + window] for start in range(0, len(ids) - 1, window)]
        return [(part, part) for part in windows]

    def _even_sample(self, model: CausalLM) -> range:
        """Return the examples that always get a reply, and from which the stop rate is taken."""
        size = MAX_LISTED_EXAMPLES
        if not self._has_short_replies:
            size = _LONG_REPLIES_ON_A_CPU if capabilities(model.device).is_cpu else _LONG_REPLIES_ON_A_GPU
        return range(0, len(self._examples), ceil_div(len(self._examples), size))

    def _is_exact_by_argmax(self, index: int, argmax_ids: list[int]) -> bool | None:
        """Return whether the greedy reply would be exact, or None if only generating it can tell.

        The greedy reply equals the argmax tokens up to and including the first that leaves the reference. From there it
        can be exact only if it spells the same text in other tokens.
        """
        reference_ids = self.prompts[index].reference_ids
        greedy_ids = []
        for predicted, expected in zip(argmax_ids[-len(reference_ids) :], reference_ids, strict=True):
            greedy_ids.append(predicted)
            if predicted in self._models.stop_ids:
                return self.is_exact(index, greedy_ids)
            if predicted != expected:
                break
        decode = partial(self._models.renderer.decode, skip_special=True)
        beginning = _without_spaces(decode(greedy_ids)).rstrip("\N{REPLACEMENT CHARACTER}")
        references = (
            self.reply_text(reference_ids),
            decode(reference_ids),
        )  # Without the template's framing, and with.
        return None if any(_without_spaces(text).startswith(beginning) for text in references) else False

    def _generate(self, model: CausalLM, indices: set[int], activity: str) -> dict[int, list[int]]:
        longest_reference = max(len(prompt.reference_ids) for prompt in self.prompts)
        return generate_in_batches(
            model,
            prompts={index: self.prompts[index].prompt_ids for index in indices},
            stop_ids=self._models.stop_ids,
            max_new_tokens=min(_MAX_REPLY_TOKENS, 2 * longest_reference + 4),
            token_budget=_GENERATION_BUDGET_FACTOR * self._models.spec.micro_batch_tokens,
            on_progress=partial(self._progress, activity),
        )


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _without_spaces(text: str) -> str:
    return "".join(text.split())
