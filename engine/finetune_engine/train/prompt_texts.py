"""Finds each prompt's own text, to drop some of its tokens (Iyyer et al. 2015) or to take a loss on them.

A classifier that sees its few examples many times would otherwise tell them apart by single words. What all prompts
begin and end with is left alone, such as the chat template and an instruction.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.spec import Spec
from finetune_engine.data.examples import Examples
from finetune_engine.data.shuffle import uniform
from finetune_engine.model.batch import TokenizedExample
from finetune_engine.model.prefixes import TokenIds, common_prefix_length
from finetune_engine.train.objectives.sft import RegularisedSft
from finetune_engine.train.stepper import StepInputs

_EXAMPLES_COMPARED = 1000
_SHORTEST_TEXT = 4
"""A text of fewer tokens than this stays whole, since it has none to spare."""


@dataclass(frozen=True)
class PromptTexts:
    """A text lies between the prefix and the suffix that all prompts share. A prompt ends at its first reply."""

    prefix_length: int
    suffix_length: int

    @classmethod
    def for_examples(cls, examples: Examples) -> Self:
        spread = np.linspace(0, len(examples) - 1, min(len(examples), _EXAMPLES_COMPARED), dtype=np.intp)
        prompts = [ids[: _prompt_length(labels)] for ids, labels in examples.tokenized(spread)]
        return cls(
            prefix_length=min(common_prefix_length(prompts[0], prompt) for prompt in prompts),
            suffix_length=min(common_prefix_length(prompts[0][::-1], prompt[::-1]) for prompt in prompts),
        )

    def with_dropout(self, examples: list[TokenizedExample], spec: Spec, step: int) -> list[TokenizedExample]:
        """Return a step's examples without their dropped tokens. Those follow from the seed and the step alone."""
        lengths = [len(ids) for ids, _ in examples]
        draws = np.split(uniform(sum(lengths), spec.seed, step), np.cumsum(lengths)[:-1])
        shortened = []
        for (ids, labels), own_draws in zip(examples, draws, strict=True):
            text = self._text(labels)
            is_kept = np.ones(len(ids), bool)
            is_text_kept = own_draws[text] >= spec.prompt_dropout
            if len(is_text_kept) >= _SHORTEST_TEXT and is_text_kept.any():
                is_kept[text] = is_text_kept
            shortened.append((ids[is_kept], labels[is_kept]))
        return shortened

    def with_loss(self, examples: list[TokenizedExample]) -> StepInputs:
        """Return the examples with labels on their texts too, but for the first token, which nothing foretells."""
        sequences = []
        constants = []
        for ids, labels in examples:
            text = self._text(labels)
            predicted = slice(text.start + 1, text.stop)
            all_labels = labels.copy()
            all_labels[predicted] = ids[predicted]
            sequences.append((ids, all_labels))
            constants.append(RegularisedSft.own_constants((ids, all_labels), prompt_tokens=len(ids[predicted])))
        return StepInputs(sequences, constants)

    def _text(self, labels: TokenIds) -> slice:
        return slice(self.prefix_length, max(0, _prompt_length(labels) - self.suffix_length))


def _prompt_length(labels: TokenIds) -> int:
    return int(np.argmax(labels != IGNORE_INDEX))
