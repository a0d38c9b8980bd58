"""The interface of a task, and the records that it reads and writes. `contract/tasks.py` registers each task."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from finetune_engine.contract.evaluation import Metric
from finetune_engine.contract.example import Example
from finetune_engine.contract.objectives import RewardInput
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.tasks import TASKS, TaskInfo
from finetune_engine.data.formats.fields import fill, places_in, template_of
from finetune_engine.data.records import Conversation, Message, RowError, Tools
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import EvalPrompt, Examples, split_before_last_reply
from finetune_engine.data.tokens.store import reply_ends
from finetune_engine.tasks.replies import Replies
from finetune_engine.util.disk import JsonRecord


class TaskFacts(JsonRecord):
    """Holds what `eval` and `predict` need to know of the training data. A run folder keeps it as task.json."""

    task: str
    roles: dict[str, str]
    """The training data's column for each role, such as the prompt."""
    longest_reply: int
    """The number of tokens in the longest reply."""
    label_tokens: list[tuple[str, list[int]]] = Field(default_factory=list)
    """Each label with its answer's tokens, up to the end token. A label that was spaced in two ways is listed twice."""
    label_names: list[str] = Field(default_factory=list)
    """The labels of a task whose replies list several."""
    commonest_reply: str = ""
    """The best answer of a model that ignores the prompt, where there is one right reply. For numbers, the median."""
    json_type: str = "object"
    """Whether an extractor's replies are of the JSON type "object" or "array"."""
    code_fence: str = ""
    """The opening of the Markdown code block around an extractor's replies, if they have one."""
    reasons: bool = False
    """Whether a classifier or an extractor reasons before it answers."""

    @property
    def info(self) -> TaskInfo:
        return TASKS[self.task]

    @property
    def reply_limit(self) -> int:
        """The number of tokens after which `predict` takes a reply for one that will never end."""
        return 2 * self.longest_reply + 64

    @property
    def labels(self) -> set[str]:
        return {label for label, _ in self.label_tokens}.union(self.label_names)

    @property
    def has_conversations(self) -> bool:
        """Whether the training rows could have earlier turns, and not only one message."""
        return "messages" in self.roles or "history" in self.roles

    def as_in_training(self, messages: list[Message]) -> list[Message]:
        """Return the messages with the last put into the run's prompt template, if that is made of one column.

        A message that already has the template's form is left as it is.
        """
        template = self.roles.get("prompt_template", "")
        if len(places_in(template)) != 1 or messages[-1]["role"] != "user":
            return messages
        text = messages[-1]["content"]
        before, *_, after = fill(template, lambda _: "\0").split("\0")
        if text.startswith(before) and text.rstrip().endswith(after.rstrip()):
            return messages
        return [*messages[:-1], messages[-1] | {"content": fill(template, lambda _: text)}]

    @property
    def pair_headings(self) -> list[str]:
        """What stands before each text of a prompt that is just two columns. Other prompts have none."""
        template = self.roles.get("prompt_template", "")
        places = places_in(template)
        is_pair = len(places) == 2 and template == template_of(places) and not self.info.tags_words
        return fill(template, lambda _: "\0").split("\0")[:2] if is_pair else []

    def encoder_input(self, prompt: str) -> str | tuple[str, str]:
        """Return a prompt as an encoder reads it. A pair may also be typed as two lines, or with a tab between."""
        if not (headings := self.pair_headings):
            return prompt
        before, between = (heading.rstrip(" ") for heading in headings)
        separator = next((one for one in (between, between.strip(), "\t", "\n") if one in prompt), None)
        if separator is None:
            raise RowError(
                f"is one text, and the model compares two. Write it as: {before} ONE {between.strip()} OTHER"
            )
        first, _, second = prompt.removeprefix(before).partition(separator)
        return first.strip(), second.strip()

    def following(self, earlier: "TaskFacts | None") -> "TaskFacts":
        """Return the facts of a model that was trained for the same task before, and so knows those labels too."""
        if earlier is None or earlier.task != self.task:
            return self
        label_tokens = self.label_tokens + [entry for entry in earlier.label_tokens if entry not in self.label_tokens]
        longest_reply = max(self.longest_reply, earlier.longest_reply)
        labels = {"label_tokens": label_tokens, "label_names": sorted({*self.label_names, *earlier.label_names})}
        return self.model_copy(update=labels | {"longest_reply": longest_reply})


class EvalCase(BaseModel):
    """An example that stands alone, without the file that it was read from."""

    row: int
    input_ids: list[int]
    labels: list[int]
    messages: list[Message] | None
    """The conversation up to the example's last reply, or None for plain text."""
    tools: Tools = None
    source: str | None = None
    """The name of the example's source, if the data has several."""
    row_hash: int
    window_hash: int
    """By these two, `TrainedRows` tells whether a run has trained on the example."""
    is_good: bool = True
    rejected: tuple[list[int], list[int]] | None = None
    """The `input_ids` and `labels` of a pair's second sequence."""
    reward_input: RewardInput | None = None

    @property
    def has_good_reply(self) -> bool:
        """Whether the case ends in a reply that a model should give, and not in a bad one or a placeholder."""
        return self.is_good and not (self.reward_input and self.reward_input.reference is None)

    def example(self) -> Example:
        return Example(np.array(self.input_ids, np.int64), np.array(self.labels, np.int64))

    def rejected_example(self) -> Example | None:
        return Example(np.array(self.rejected[0]), np.array(self.rejected[1])) if self.rejected else None

    def eval_prompt(self) -> EvalPrompt:
        return split_before_last_reply(self.example(), is_plain_text=self.messages is None)

    def up_to_last_tool_call(self) -> Self:
        """Return the case cut after the last of its trained replies that calls a tool, or whole if none does."""
        messages = self.messages or []
        replies = Conversation(self.row, messages).trained_replies()
        ends = reply_ends(np.array(self.labels) != IGNORE_INDEX)
        for index, end in zip(reversed(replies), reversed(ends), strict=False):
            if "tool_calls" in messages[index]:
                cut = {"input_ids": self.input_ids[:end], "labels": self.labels[:end]}
                return self.model_copy(update=cut | {"messages": messages[: index + 1]})
        return self


class Answer(NamedTuple):
    text: str
    """The answer alone. It is empty if the reply was cut off in its reasoning."""
    has_stopped: bool
    """Whether the reply came to its own end, and was not cut off."""
    confidence: float | None = None
    """The probability that a label, or a whole record, is right."""
    reply_ids: Sequence[int] = ()
    reasoning: str = ""


Answers = Mapping[int, Answer]
"""Answers by their example's index."""


@dataclass(frozen=True)
class Pooled:
    """Holds the rows' statistics for a score that is not a mean over rows, such as F1."""

    statistics: NDArray[Any]
    score: Callable[[NDArray[Any]], float]

    def mean(self, rows: NDArray[np.intp] | slice = slice(None)) -> float:
        """Return the score of these rows, under the name by which an array of row scores gives it."""
        return self.score(self.statistics[rows])

    def __len__(self) -> int:
        return len(self.statistics)


Sample = NDArray[np.float64] | Pooled
"""All that a model's main score on some rows is made from. An array has each row's own score."""


class Scorer(ABC):
    """It is made with the references of all the examples, of which any may then be answered."""

    metric: ClassVar[Metric]
    """The task's main score, where higher is better."""
    allows_exact_match = True
    """Whether it means anything that a reply's text equals its reference."""

    @abstractmethod
    def row_score(self, index: int, answer: Answer) -> float:
        """Return how right one answer is, from 0 to 1."""

    def statistics(self, answers: Answers) -> NDArray[Any]:
        """Return what the main score needs of each row. Shape [rows], if that score is their mean, or [rows, ...]."""
        return np.array([self.row_score(*item) for item in answers.items()], np.float64)

    def main_score(self, statistics: NDArray[Any]) -> float:
        """Return the main score of any rows, which may repeat."""
        return float(statistics.mean())

    def sample(self, answers: Answers) -> Sample:
        statistics = self.statistics(answers)
        return statistics if statistics.ndim == 1 else Pooled(statistics, self.main_score)

    def rank(self, index: int, answer: Answer) -> tuple[float, float]:
        """Return a key that puts the worst answers first. Of wrong ones, those are the most confident."""
        row_score, confidence = self.row_score(index, answer), answer.confidence or 0
        return row_score, confidence if row_score == 1 else -confidence

    def scores(self, answers: Answers) -> dict[str, object]:
        """Return the task's scores, under the names of the fields of `Scores`."""
        return {self.metric: self.main_score(self.statistics(answers))}

    def free_reply_scores(self, replies: Sequence[Answer]) -> dict[str, object]:
        """Return the scores of replies that were held to no labels or schema, as an export would give them."""
        return {}


class Task:
    """Knows how a kind of reply is recognised, held to its form, and scored. This class itself is for plain text."""

    tidies_replies = False
    """Whether a language model's reply is known only once it is whole, and `tidied` has made a valid answer of it."""

    def recognises(self, replies: Replies) -> bool:
        """Return whether the replies suggest this task. Where they suggest none, the task is chat."""
        return False

    def doubts(self, replies: Replies) -> list[str]:
        """Return warnings if replies come close to being for this task."""
        return []

    def warnings(self, examples: Examples, replies: Replies, earlier: TaskFacts | None) -> Iterator[str]:
        """Yield what would keep a model from learning the task. `earlier` is of the run that this one goes on from."""
        yield from ()

    def gather_facts(self, facts: TaskFacts, train: Examples, renderer: Renderer) -> None:
        """Add to the facts what the task needs to know of its training data later."""

    def label_counts(self, replies: Replies) -> Counter[str] | None:
        """Return how often each label occurs, if the task has labels."""
        return None

    def tidied(self, facts: TaskFacts, text: str, reply: str) -> str:
        """Return what is valid in any reply to this text, in the one form that the task's answers have."""
        return reply

    def prediction(self, text: str, reply: str) -> str | float:
        """Return an answer to this text as users are given it."""
        return reply

    def json_schema(self, facts: TaskFacts) -> Mapping[str, object] | None:
        """Return the schema that replies are held to, if there is one."""
        return None

    def is_well_formed(self, facts: TaskFacts, reply: str) -> bool:
        """Return whether a free reply already has the form that the task would hold it to."""
        return False

    def is_right(self, reference: str, reply: str) -> bool:
        """Return whether a reply is wholly right, which is what its confidence is the probability of."""
        return reply == reference

    def questions(self, cases: Sequence[EvalCase], renderer: Renderer) -> Sequence[EvalCase]:
        """Return the cases, each up to the reply that the model is asked for."""
        return cases

    def scorer(
        self, facts: TaskFacts, cases: Sequence[EvalCase], references: list[str], renderer: Renderer, notices: list[str]
    ) -> Scorer | None:
        """Return the scorer of those questions, or None if no reply can be called right. It may add to `notices`."""
        return None
