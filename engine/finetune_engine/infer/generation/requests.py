"""A request is a prompt, with the rule by which its reply's tokens are chosen."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection

import torch

from finetune_engine.contract.chat import Sampling
from finetune_engine.infer.generation.json_grammar import JsonMatcher

GREEDY = Sampling()


class Request(ABC):
    """The prompt and `max_new_tokens` more must fit the model's context."""

    def __init__(self, prompt_ids: list[int], max_new_tokens: int) -> None:
        self.prompt_ids = prompt_ids
        self.max_new_tokens = max_new_tokens
        self.reply_ids: list[int] = []
        self.is_finished = False
        """Any thread may set it to cancel the request, which then leaves the batch before the next pass."""

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.reply_ids

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + self.max_new_tokens

    @abstractmethod
    def advance(self, logits: torch.Tensor) -> None:
        """Add one or more tokens to the reply, or finish it, given the next token's logits [vocab]."""


class TextRequest(Request):
    """Generates until a stop token, the end of the JSON value that `matcher` asks for, or the token limit."""

    def __init__(
        self,
        prompt_ids: list[int],
        max_new_tokens: int,
        stop_ids: Collection[int],
        sampling: Sampling = GREEDY,
        matcher: JsonMatcher | None = None,
    ) -> None:
        super().__init__(prompt_ids, max_new_tokens)
        self._stop_ids = stop_ids
        self._sampling = sampling
        self._matcher = matcher
        self._random = random.Random(sampling.seed)
        self.has_stopped = False
        """Whether the reply came to its own end, and was not cut off."""
        self.on_token: Callable[[int], None] | None = None
        """It is called with each new token, after `is_finished` has been set for the last one."""

    def advance(self, logits: torch.Tensor) -> None:
        logits = self._with_penalties(logits)
        token = self._choose(self._matcher.constrain(logits) if self._matcher else logits)
        self.reply_ids.append(token)
        if self._matcher:
            self._matcher.consume(token)
        self.has_stopped = self._matcher.is_complete if self._matcher else token in self._stop_ids
        if self.has_stopped or token in self._stop_ids or len(self.reply_ids) >= self.max_new_tokens:
            self.is_finished = True
        if self.on_token:
            self.on_token(token)

    def _with_penalties(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if not (self.reply_ids and (sampling.frequency_penalty or sampling.presence_penalty)):
            return logits
        counts = Counter(self.reply_ids)
        penalties = [sampling.presence_penalty + sampling.frequency_penalty * count for count in counts.values()]
        tokens = torch.tensor(list(counts), device=logits.device)
        return logits.index_add(0, tokens, logits.new_tensor(penalties), alpha=-1)

    def _choose(self, logits: torch.Tensor) -> int:
        """Return the argmax, or a sample from the likeliest tokens whose probabilities add up to `top_p`."""
        if not self._sampling.temperature:
            return int(logits.argmax())
        temperature = max(self._sampling.temperature, 1e-6)  # A smaller one would overflow.
        probabilities = (logits / temperature).softmax(0)
        if self._sampling.top_p == 1:  # Sorting the vocabulary would take most of a small model's time.
            cumulative = probabilities.cumsum(0)
            # The threshold is above zero and at most the total, so the token that it finds has some probability.
            drawn = torch.searchsorted(cumulative, cumulative[-1] * (1 - self._random.random()))
            return int(drawn.clamp(max=len(logits) - 1))
        probabilities, tokens = probabilities.sort(descending=True)
        cumulative = probabilities.cumsum(0)
        nucleus_size = int(((cumulative - probabilities < self._sampling.top_p) & (probabilities > 0)).sum())
        last = max(nucleus_size, 1) - 1
        drawn = torch.searchsorted(cumulative, cumulative[last] * self._random.random())
        return int(tokens[drawn.clamp(max=last)])
