"""The examples of one evaluation, with the scorer that suits them and the samples that its scores are taken on."""

from collections.abc import Sequence

import numpy as np

from finetune_engine.data.shuffle import shuffled
from finetune_engine.infer.open_run import OpenRun
from finetune_engine.tasks import task_named
from finetune_engine.tasks.base import Answer, EvalCase, TaskFacts

_SHORT_REPLY_TOKENS = 32
_SAMPLE_STREAM = 2**32 - 3
"""`split.py` has the two streams above this one."""


class EvalSet:
    def __init__(self, models: OpenRun, facts: TaskFacts, cases: Sequence[EvalCase]) -> None:
        self.facts = facts
        self.notices: list[str] = []
        self.by_source: dict[str, list[EvalCase]] = {}
        """The cases of each source, if the data has several."""
        for case in cases:
            if case.source:
                self.by_source.setdefault(case.source, []).append(case)
        if 0 < len(with_replies := [case for case in cases if case.messages]) < len(cases):
            self.notices.append("Plain text has no replies to score, so it counts only in its own source's loss.")
            cases = with_replies
        self.cases = cases
        self._order = shuffled(np.arange(len(cases)), models.spec.seed, _SAMPLE_STREAM).tolist()

        task = task_named(facts.task)
        self.asked = task.questions(cases, models.renderer)
        """The cases up to the reply that the model is asked for."""
        self.prompts = [case.eval_prompt() for case in self.asked]
        self.texts = [case.messages[-2]["content"] if case.messages else "" for case in self.asked]
        """The last message before each reply."""
        self.references = [models.renderer.reply_text(one.reference_ids, models.stop_ids) for one in self.prompts]
        self.reference_lengths = np.array([len(prompt.reference_ids) for prompt in self.prompts])
        self.scorer = task.scorer(facts, self.asked, self.references, models.renderer, self.notices)
        """Free text has none."""
        are_short = bool(np.quantile(self.reference_lengths, 0.9) <= _SHORT_REPLY_TOKENS)
        allows_exact_match = self.scorer.allows_exact_match if self.scorer else facts.info.has_replies
        self.has_exact_match = are_short and allows_exact_match

    def __len__(self) -> int:
        return len(self.cases)

    def sample(self, size: int) -> list[int]:
        """Return the indices of a seeded sample, which is part of every larger one."""
        return sorted(self._order[:size])

    def is_exact(self, index: int, answer: Answer) -> bool:
        """Return whether a reply stopped by itself and equals the reference, apart from white space at its ends."""
        return answer.has_stopped and answer.text.strip() == self.references[index].strip()

    def row_score(self, index: int, answer: Answer) -> float:
        """Return how right a reply is, from 0 to 1. Free text is right only if it is exact."""
        return float(self.scorer.row_score(index, answer) if self.scorer else self.is_exact(index, answer))
