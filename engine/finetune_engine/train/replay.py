"""Replay mixes the base model's own replies to general prompts into each step, so that the model forgets less.

The replies are sampled at a temperature of 1, and kept with their log-probabilities. From those, `RegularisedSft`
estimates how far the model has moved from its base.
"""

import contextlib
import time
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import replay_prompts
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import MAX_REPLAY_EXAMPLES, REPLAY_BATCH_SIZE, REPLAY_REPLY_TOKENS
from finetune_engine.contract.spec import Spec
from finetune_engine.data.examples import Examples
from finetune_engine.data.render import Renderer
from finetune_engine.data.shuffle import shuffled
from finetune_engine.hardware.device import release_cached_memory
from finetune_engine.model.batch import TokenizedExample
from finetune_engine.model.generate import generate, max_context
from finetune_engine.model.ops.linear_cross_entropy import label_logprobs
from finetune_engine.train.failures import is_out_of_memory
from finetune_engine.train.objectives.sft import RegularisedSft
from finetune_engine.train.stepper import StepInputs, Stepper
from finetune_engine.util.disk import replace_text

_SHARE_OF_TIME_BUDGET = 0.1
_PROMPT_STREAM = 2**32 - 4
"""`split.py` and `eval_set.py` have the streams above this one."""


class _Reply(NamedTuple):
    ids: list[int]
    logprobs: list[float]


class ReplayExample(BaseModel):
    """One line of replay.jsonl. The text is there for the user to read."""

    text: str
    prompt_ids: list[int]
    reply_ids: list[int]
    logprobs: list[float]
    """The base model's log-probability of each token of the reply."""

    def tokenized(self) -> TokenizedExample:
        labels = [IGNORE_INDEX] * len(self.prompt_ids) + self.reply_ids
        return np.array(self.prompt_ids + self.reply_ids, np.int64), np.array(labels, np.int64)


@dataclass(frozen=True)
class Replay:
    """The general examples of a run. They are used in turn, so a step's number fixes which it gets."""

    examples: list[ReplayExample]

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        """Return the run's saved examples, or None if it has none yet."""
        if not (path := folder.replay_file).exists():
            return None
        try:
            return cls([ReplayExample.model_validate_json(line) for line in path.read_bytes().splitlines()])
        except ValueError:
            raise InputError(f"{path} is damaged", "A line cannot be read.", "Delete it, and resume.") from None

    def added_to(self, own: StepInputs, spec: Spec, step: int) -> StepInputs:
        """Return a step's inputs: the data's own examples, and then its general ones."""
        if not self.examples:
            return own
        first, last = (spec.replay_examples(steps * spec.batch_size) for steps in (step - 1, step))
        general = [self.examples[index % len(self.examples)] for index in range(first, last)]
        constants = list(own.constants or map(RegularisedSft.own_constants, own.sequences))
        constants += [RegularisedSft.replayed_constants(one.logprobs) for one in general]
        return StepInputs(own.sequences + [one.tokenized() for one in general], constants)


@dataclass
class ReplayWriter:
    """Has the base model write a run's general examples. All ranks write the same, as under FSDP they must."""

    stepper: Stepper
    renderer: Renderer
    train: Examples
    deadline: float

    def write(self, total_steps: int) -> Replay | None:
        """Write the examples, and save them in the run's folder. Return None if the run was asked to stop.

        There are enough for the whole run where possible, since a few would hold the model only at their own tokens.
        """
        spec = self.stepper.spec
        strategy = self.stepper.strategy
        reporter = self.stepper.reporter
        wanted = spec.replay_examples(total_steps * spec.batch_size)
        prompts = self._prompts(min(max(1, wanted), MAX_REPLAY_EXAMPLES))
        if spec.parent and spec.method == "full":
            reporter.notice("The earlier run's model writes the general examples, as the first base is not loaded.")
        if not prompts:
            reporter.notice("Nothing is replayed, since no general prompt fits max_length.")
        stop_at = time.time() + (self.deadline - time.time()) * _SHARE_OF_TIME_BUDGET
        replies: dict[int, _Reply] = {}
        batch_size = REPLAY_BATCH_SIZE
        # Prompts of like length go together, since a batch is padded to its longest.
        waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]), reverse=True)
        while waiting and not (replies and strategy.any_rank(time.time() > stop_at)):
            if self.stepper.is_asked_to_stop():
                return None
            batch = waiting[:batch_size]
            try:
                done = len(replies) / len(prompts)
                replies.update(zip(batch, self._sample({index: prompts[index] for index in batch}, done), strict=True))
                waiting = waiting[len(batch) :]
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or len(batch) == 1 or spec.is_distributed:
                    raise
            batch_size = len(batch) // 2
            release_cached_memory()
        examples = [
            ReplayExample(
                text=self.renderer.decode(prompts[index] + reply.ids),
                prompt_ids=prompts[index],
                reply_ids=reply.ids,
                logprobs=reply.logprobs,
            )
            for index, reply in sorted(strategy.all_gather(replies)[0].items())
        ]
        if strategy.rank == 0:
            replace_text(reporter.folder.replay_file, "".join(f"{one.model_dump_json()}\n" for one in examples))
        return Replay(examples)

    @property
    def _max_length(self) -> int:
        """A planned `max_length` only fits the data, so it does not limit the general examples."""
        spec = self.stepper.spec
        if spec.max_length and "max_length" in spec.set_by_user:
            return spec.max_length
        return max_context(self.stepper.model)

    def _prompts(self, count: int) -> list[list[int]]:
        """Return seeded questions and document openings in turn. A base that does not chat gets only the openings."""
        spec = self.stepper.spec
        general = replay_prompts()
        questions, openings = (
            iter([texts[index] for index in shuffled(np.arange(len(texts)), spec.seed, _PROMPT_STREAM)] * count)
            for texts in (general.questions, general.openings)
        )
        base_chats = self.renderer.base_chats(self.train.store.summary.end_ids)
        prompts = [
            self.renderer.prompt_ids([{"role": "user", "content": next(questions)}], system_prompt="")
            if base_chats and index % 2 == 0
            else self.renderer.text_ids(next(openings))
            for index in range(count)
        ]
        return [prompt for prompt in prompts if len(prompt) < self._max_length]

    def _sample(self, prompts: dict[int, list[int]], done: float) -> list[_Reply]:
        """Return a reply to each prompt. Its random numbers follow from its index, and not from its batch."""
        spec = self.stepper.spec
        model = self.stepper.model
        reply_tokens = int(np.clip(self.train.index["trained"].mean(), *REPLAY_REPLY_TOKENS))
        limits = [min(reply_tokens, self._max_length - len(prompt)) for prompt in prompts.values()]
        generators = [np.random.default_rng([spec.seed, index]) for index in prompts]
        logprobs: list[torch.Tensor] = []

        def choose_tokens(logits: torch.Tensor) -> list[int]:
            """Sample from the logits [rows, vocab], without the ids that only pad the vocabulary."""
            cumulative = logits[:, : len(self.renderer.tokenizer)].float().softmax(-1).cumsum(-1)
            draws = cumulative.new_tensor([[generator.random()] for generator in generators]) * cumulative[:, -1:]
            chosen = torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1).flatten()
            logprobs.append(label_logprobs(logits, chosen))
            return chosen.tolist()

        def should_stop(have_all_stopped: bool) -> bool:
            self.stepper.reporter.progress("Writing general examples, against forgetting", done)
            return self.stepper.strategy.any_rank(have_all_stopped)

        model.eval()
        try:
            with model.model.disable_adapter() if spec.parent and model.has_adapter else contextlib.nullcontext():
                stop_ids = self.renderer.stop_ids
                replies = generate(model, list(prompts.values()), stop_ids, max(limits), should_stop, choose_tokens)
        finally:
            model.train()
        kept = [reply[:limit] for reply, limit in zip(replies, limits, strict=True)]
        by_row = torch.stack(logprobs, dim=1).double().round(decimals=6).tolist()
        return [_Reply(ids, row[: len(ids)]) for ids, row in zip(kept, by_row, strict=True)]
