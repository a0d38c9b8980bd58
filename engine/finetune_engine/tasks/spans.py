"""A tagger marks the names, or other labelled spans, in each text."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from finetune_engine.data.annotations import Span, as_reply, is_mention, mentions_of, spans_in
from finetune_engine.data.formats.columns import UNSPACED_LETTERS
from finetune_engine.data.json_replies import json_in
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.model.encoder.standalone import Floats, Head, Text, words_in
from finetune_engine.tasks.base import Scorer, TaskFacts
from finetune_engine.tasks.heads import SoftmaxTask
from finetune_engine.tasks.replies import Replies
from finetune_engine.tasks.set_scorer import SetScorer
from finetune_engine.util.units import plural

_WORD_PATTERNS = (
    r"""(?<!\S)[("“](?=\w)|\w[\w-]+(?=(?:['’]s)?[.,!?;:)"”]*(?!\S))|\S+""",
    rf"[{UNSPACED_LETTERS}]|[^\W{UNSPACED_LETTERS}]+|\S",
)
"""The first cuts at spaces, and parts a word from the punctuation around it. The second cuts at every sign."""
_MIN_LOCATED_SHARE = 0.98


class Spans(SoftmaxTask):
    tidies_replies = True

    def recognises(self, replies: Replies) -> bool:
        """A list of `{"text", "label"}` whose texts are not in the prompts is for an extractor."""
        lists = [items for reply in replies.sample if isinstance(items := json_in(reply), list)]
        mentions = [item for items in lists for item in items]
        if len(lists) < len(replies.sample) or not (mentions and all(map(is_mention, mentions))):
            return False
        located = sum(map(len, map(spans_in, replies.read_sample_prompts(), replies.sample)))
        return located >= _MIN_LOCATED_SHARE * len(mentions)

    def label_counts(self, replies: Replies) -> Counter[str]:
        return Counter(label for reply in replies.texts for label, _ in _mentions(reply))

    def warnings(self, examples: Examples, replies: Replies, earlier: TaskFacts | None) -> Iterator[str]:
        spans = map(spans_in, replies.read_sample_prompts(), replies.sample)
        if count := sum(any(one.end > other.start for one, other in pairwise(own)) for own in spans):
            yield f"Spans overlap in {plural(count, 'sampled row')}. An encoder learns only the longer of two such."

    def gather_facts(self, facts: TaskFacts, train: Examples, renderer: Renderer) -> None:
        facts.label_names = sorted(self.label_counts(Replies.of(train, renderer)))

    def tidied(self, facts: TaskFacts, text: str, reply: str) -> str:
        return as_reply(mentions_of(text, (span for span in spans_in(text, reply) if span.label in facts.label_names)))

    def prediction(self, text: str, reply: str) -> str | float:
        return as_reply([span._asdict() | {"text": text[span.start : span.end]} for span in spans_in(text, reply)])

    def is_right(self, reference: str, reply: str) -> bool:
        return set(_mentions(reference)) == set(_mentions(reply))

    def scorer_of(self, facts: TaskFacts, references: Sequence[str]) -> Scorer:
        return SpanScorer(references, facts.labels)

    def new_head(self, facts: TaskFacts, texts: Sequence[Text], references: Sequence[str]) -> Head:
        def count_of_aligned_spans(pattern: str) -> int:
            count = 0
            for text, reference in zip(map(str, texts), references, strict=True):
                edges = {edge for word in words_in(text, pattern) for edge in word}
                count += sum(edges.issuperset(span[:2]) for span in spans_in(text, reference))
            return count

        coarse, fine = map(count_of_aligned_spans, _WORD_PATTERNS)
        tags = ["O", *(f"{prefix}-{label}" for label in sorted(facts.labels) for prefix in "BI")]
        return Head("spans", tags, word_pattern=_WORD_PATTERNS[coarse < _MIN_LOCATED_SHARE * fine])

    def targets(self, head: Head, texts: Sequence[Text], references: Sequence[str]) -> Floats:
        indices = {tag: index for index, tag in enumerate(head.labels)}
        targets: list[int] = []
        for text, reference in zip(map(str, texts), references, strict=True):
            words = words_in(text, head.word_pattern)
            tags = [0] * len(words)
            for start, end, label in sorted(spans_in(text, reference), key=lambda span: span.start - span.end):
                first = bisect_right(words, start, key=lambda word: word[1])
                last = bisect_left(words, end, key=lambda word: word[0])
                if f"B-{label}" in indices and first < last and not any(tags[first:last]):
                    tags[first:last] = [indices[f"B-{label}"], *[indices[f"I-{label}"]] * (last - first - 1)]
            targets += tags
        return np.array(targets, np.float32)[:, None]

    def baseline_features(self, head: Head, train: Sequence[Text], test: Sequence[Text]) -> tuple[Any, Any]:
        """A word is described by itself, its shape, its ends and its neighbours."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        def described(texts: Sequence[Text]) -> Iterator[list[str]]:
            for text in map(str, texts):
                words = ["", *re.findall(head.word_pattern, text), ""]
                for before, word, after in zip(words, words[1:], words[2:], strict=False):
                    terms = [before.lower(), word.lower(), after.lower(), word[:3], word[-3:]]
                    terms += [str(one[:1].isupper()) for one in (before, word, after)]
                    yield [f"{kind} {term}" for kind, term in enumerate(terms)]

        vectorizer = TfidfVectorizer(analyzer=list)
        return vectorizer.fit_transform(described(train)), vectorizer.transform(described(test))

    def reply_of(self, text: Text, prediction: Any) -> str:
        return as_reply(mentions_of(str(text), (Span(one["start"], one["end"], one["label"]) for one in prediction)))


class SpanScorer(SetScorer):
    metric = "span_f1"

    def items(self, reply: str) -> Iterable[tuple[str, object]]:
        return _mentions(reply)

    def main_score(self, statistics: Any) -> float:
        return self.micro_f1(statistics)


def _mentions(reply: str) -> list[tuple[str, object]]:
    """Return each mention's label, with its text and which occurrence of that it is, as `spans_in` counts them."""
    items: Any = json_in(reply)
    found: list[tuple[str, object]] = []
    for item in filter(is_mention, items if isinstance(items, list) else ()):
        occurrence = item.get("occurrence", 1)
        while (item["label"], (item["text"], occurrence)) in found:
            occurrence += 1
        found.append((item["label"], (item["text"], occurrence)))
    return found
