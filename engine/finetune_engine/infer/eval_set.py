"""The examples of one evaluation, with the scorer that suits them and the samples that its scores are taken on."""

from collections.abc import Sequence

import numpy as np

from finetune_engine.data.eval_cases import EvalCase
from finetune_engine.data.replies import ends_in_a_number
from finetune_engine.data.shuffle import shuffled
from finetune_engine.data.tasks import TaskFacts
from finetune_engine.data.tool_calls import ToolCallFormat, calls_in
from finetune_engine.infer.answers import Answer
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.scoring.base import Scorer
from finetune_engine.infer.scoring.chat import FinalNumberScorer, ToolCallScorer
from finetune_engine.infer.scoring.classification import ClassificationScorer
from finetune_engine.infer.scoring.extraction import ExtractionScorer

_SHORT_REPLY_TOKENS = 32
_MIN_TOOL_CALL_SHARE = 0.2
_MIN_FINAL_NUMBER_SHARE = 0.9
_SAMPLE_STREAM = 2**32 - 3
"""`split.py` has the two streams above this one."""


class EvalSet:
    def __init__(self, models: RunModels, facts: TaskFacts, cases: Sequence[EvalCase]) -> None:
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

        call_format = self._tool_call_format(models) if facts.task == "chat" else None
        self.asked = [case.up_to_last_tool_call() for case in cases] if call_format else cases
        """The cases up to the reply that the model is asked for."""
        self.prompts = [case.eval_prompt() for case in self.asked]
        self.references = [models.renderer.reply_text(one.reference_ids, models.stop_ids) for one in self.prompts]
        self.reference_lengths = np.array([len(prompt.reference_ids) for prompt in self.prompts])
        are_short = bool(np.quantile(self.reference_lengths, 0.9) <= _SHORT_REPLY_TOKENS)
        self.has_exact_match = are_short and facts.task != "text" and not call_format

        self.scorer: Scorer | None = None
        """Free text has none."""
        if call_format:
            calls = [calls_in(case.messages[-1]) if case.messages else [] for case in self.asked]
            self.scorer = ToolCallScorer(calls, call_format, models.renderer)
        elif facts.task == "classification":
            self.scorer = ClassificationScorer([reference.strip() for reference in self.references])
            self._note_unknown_labels()
        elif facts.task == "extraction":
            self.scorer = ExtractionScorer(self.references)
        elif facts.task == "chat" and np.mean(list(map(ends_in_a_number, self.references))) >= _MIN_FINAL_NUMBER_SHARE:
            self.scorer = FinalNumberScorer(self.references)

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

    def _tool_call_format(self, models: RunModels) -> ToolCallFormat | None:
        """Return the template's format of tool calls, if enough of the examples make one and it can be read."""
        with_calls = sum(any("tool_calls" in message for message in case.messages or ()) for case in self.cases)
        if with_calls < _MIN_TOOL_CALL_SHARE * len(self.cases):
            return None
        if (call_format := ToolCallFormat.of(models.renderer.template)) is None:
            self.notices.append("The chat template does not write tool calls as JSON, so they are scored as free text.")
        return call_format

    def _note_unknown_labels(self) -> None:
        known = {label for label, _ in self.facts.label_tokens}
        if unknown := sum(reference.strip() not in known for reference in self.references):
            self.notices.append(
                f"{unknown:,} of the references are labels that were not trained on, and count as wrong."
            )
