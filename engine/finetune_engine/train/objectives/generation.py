"""Has the model that is being trained write: samples for the monitor, and replies for replay and GRPO."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.contract.events import Sample
from finetune_engine.hardware.device import capabilities, release_cached_memory
from finetune_engine.infer.generation.engine import Engine, create_engine
from finetune_engine.model.base import DECODING_GRAPHS, ForwardMode
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.generate import generate, max_context
from finetune_engine.model.tuning.probe import PROBE_TOKENS
from finetune_engine.train.context import RunContext

_MAX_NEW_TOKENS = 96
_TOKENS_BEYOND_REFERENCE = 8
SHOWN_CHARACTERS = 400
_SHARE_OF_TRAINING_TIME = 0.03
_MIN_SECONDS = 3
"""A small model on a CPU then writes a sentence or two."""


class Generation:
    """Gives the engine behind `predict`. All ranks create it together, since it probes the KV cache."""

    def __init__(self, run: RunContext, some_prompt: list[int]) -> None:
        self.run = run
        model = run.model
        tokens = np.array(some_prompt[-PROBE_TOKENS:])
        probe = run.strategy.probe(model, run.spec, tokens, run.guard)
        with self._in_mode(ForwardMode(model.mode.path, model.mode.fused_lora)):
            run.reporter.notices(probe.check_generation())
            self._mode = model.mode
        if self._mode.decoding_graphs:
            run.guard.also_use(DECODING_GRAPHS)

    @contextlib.contextmanager
    def engine(self) -> Iterator[Engine]:
        """Yield an engine for this rank's requests."""
        model = self.run.model
        with (
            self._in_mode(self._mode),
            model.fused_lora.casting_once(),
            self.run.guard.watching(),
            contextlib.closing(create_engine(model)) as engine,
        ):
            yield engine
        release_cached_memory()  # The KV cache is gone, and the backward pass needs other sizes.

    @contextlib.contextmanager
    def _in_mode(self, mode: ForwardMode) -> Iterator[None]:
        """Run the model as for inference. Training's kernels have been checked only without a KV cache."""
        model = self.run.model
        training_mode = model.mode
        model.eval().set_forward_mode(mode)
        try:
            yield
        finally:
            model.train().set_forward_mode(training_mode)


class SampleWriter:
    """Writes replies to a few held-out prompts, in a small share of the time that training took since the last ones."""

    def __init__(self, run: RunContext) -> None:
        self.run = run
        self._held_out = run.data.held_out.select(run.data.held_out.of_sequences("is_good"))
        self._last_written_at = time.monotonic()
        self._has_failed = False

    def write(self, step: int) -> None:
        """Report this step's samples. Every rank generates the same ones, since under FSDP none can do so alone."""
        model, spec = self.run.model, self.run.spec
        # With fixed shapes, each new token is a shape to compile, which takes minutes.
        is_too_slow = capabilities(self.run.strategy.device).needs_fixed_shapes
        if self._has_failed or is_too_slow or not (spec.eval_samples and len(self._held_out)):
            return
        model.eval()
        try:
            samples = self._generate(model, spec.eval_samples, step)
        except Exception as error:  # A model may train although it cannot generate here.
            if spec.is_distributed:  # The ranks may no longer be in step.
                next_step = "Resume with --set eval_samples=0."
                raise FinetuneError("Writing sample replies failed", summarise(error), next_step) from error
            self._has_failed = True
            self.run.reporter.notice(f"There are no sample replies, since writing them failed: {summarise(error)}")
            return
        finally:
            model.train()
            self._last_written_at = time.monotonic()
        for sample in samples:
            self.run.reporter.emit(sample)

    def _generate(self, model: CausalLM, count: int, step: int) -> list[Sample]:
        renderer, stop_ids = self.run.renderer, self.run.stop_ids
        shorter_half = np.argsort(self._held_out.lengths, kind="stable")[: max(count, len(self._held_out) // 2)]
        evenly_spaced = shorter_half[:: max(1, len(shorter_half) // count)][:count]
        prompts = [self._held_out.eval_prompt(index) for index in evenly_spaced]
        max_new_tokens = min(
            _MAX_NEW_TOKENS,
            max_context(model) - max(len(prompt.prompt_ids) for prompt in prompts),
            _TOKENS_BEYOND_REFERENCE + max(len(prompt.reference_ids) for prompt in prompts),
        )
        now = time.monotonic()
        deadline = now + max(_MIN_SECONDS, (now - self._last_written_at) * _SHARE_OF_TRAINING_TIME)

        def should_stop(have_all_stopped: bool) -> bool:
            return self.run.strategy.any_rank(have_all_stopped or time.monotonic() > deadline)

        replies = generate(model, [prompt.prompt_ids for prompt in prompts], stop_ids, max_new_tokens, should_stop)
        return [
            sample_of(self.run, step, prompt_ids, renderer.reply_text(reference_ids, stop_ids), reply_ids)
            for (prompt_ids, reference_ids), reply_ids in zip(prompts, replies, strict=True)
        ]


def sample_of(run: RunContext, step: int, prompt_ids: list[int], reference: str, reply_ids: list[int]) -> Sample:
    """Return the event that shows a reply's answer or, if it did not get that far, its reasoning under that name."""
    reasoning, answer = run.renderer.reply_parts(reply_ids, run.stop_ids, prompt_ids)
    return Sample(
        step=step,
        prompt=run.renderer.last_message(prompt_ids)[-SHOWN_CHARACTERS:],
        reference=reference[:SHOWN_CHARACTERS],
        reply=answer if answer or not reasoning else f"(Reasoning) {reasoning}",
        stopped=reply_ids[-1] in run.stop_ids,
    )
