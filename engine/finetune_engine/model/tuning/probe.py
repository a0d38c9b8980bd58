"""The start-up probe, which compares the faster forward modes with the model's own forward on the real device.

It runs a few dozen tokens. Whatever disagrees, or fails, is switched off with a notice, so that no architecture and no
library version trains wrongly.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Protocol, TypeVar

import numpy as np
import torch

from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.contract.example import Example, TokenIds
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.spec import ForwardPath, Spec
from finetune_engine.hardware.device import capabilities, forbidding_waits, synchronize
from finetune_engine.model.base import (
    CHUNKED_LOSS,
    DECODING_GRAPHS,
    FUSED_LORA,
    PACKING,
    RECOMPUTATION,
    REFERENCE_MODE,
    TILING,
    ForwardMode,
)
from finetune_engine.model.batch import Continuation, MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.decoding_graph import GraphDecoder, can_use_graphs
from finetune_engine.model.ops.few_rows import FEW_ROW_PRODUCTS
from finetune_engine.model.ops.kv_cache import KvCache
from finetune_engine.model.ops.linear_cross_entropy import scale_logits
from finetune_engine.model.tuning.gradients import PassResult, largest_relative_error, sample_gradients
from finetune_engine.model.weights.shards import local_shard

PROBE_TOKENS = 32
KV_CACHE = "the shared KV cache"
_GRAPH_PASSES = 4
"""The first is captured, and the others replay it."""
_CAUSAL_PREFIX_TOKENS = 5
_LORA_B_DEVIATION = 0.01
_TILE_TOKENS = 5
"""A run's own tiles would hold all of the probe's tokens."""

_Value = TypeVar("_Value")


class AllGather(Protocol):
    """Returns every rank's value, so that all ranks come to the same decision."""

    def __call__(self, value: _Value) -> list[_Value]: ...


def _gather_alone(value: _Value) -> list[_Value]:
    return [value]


class Guard:
    """Is told of each fast path before it first runs, since that may end the process. This one only lets it run."""

    @property
    def tries_one_by_one(self) -> bool:
        """Whether fast paths must be tried singly, because several together have ended an earlier launch."""
        return False

    def allows(self, name: str) -> bool:
        """Return False for a fast path that is known to end the process."""
        return True

    def trying(self, names: Sequence[str]) -> contextlib.AbstractContextManager[None]:
        """Return the context for passes whose crash or hang would be the fault of these fast paths."""
        return contextlib.nullcontext()


class _MismatchError(Exception):
    """A faster mode gave another result than the reference. The message completes a notice to the user."""


@dataclass(frozen=True)
class Probe:
    """Chooses a model's forward mode. `tokens` are any of the data's, and are repeated or cut as needed."""

    model: CausalLM
    spec: Spec
    tokens: TokenIds
    all_gather: AllGather = _gather_alone
    failing_together: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Each check runs in this context, which ends it on all ranks if one raises, and leaves the model usable."""
    guard: Guard = field(default_factory=Guard)

    def choose_for_inference(self) -> list[str]:
        """Set the fastest mode that gives the reference's results, and return a notice for each fallback."""
        with torch.no_grad():
            self._check_streaming()
            path, notices = self._fastest_sound_path()
        is_fused = self.model.has_adapter and self.spec.kernels != "off" and path != "plain"
        if is_fused and (reason := self.failure_on_any_rank(self._check_fused_adapter, [FUSED_LORA])):
            notices.append(f"This model generates more slowly, since with {FUSED_LORA} {reason}.")
            is_fused = False
        self.model.set_forward_mode(ForwardMode(path, fused_lora=is_fused))
        return notices + self.check_generation()

    @torch.no_grad()
    def check_generation(self) -> list[str]:
        """Leave the model in its sound path's mode for decoding, or with padded rows and a notice if that fails."""
        model = self.model
        if model.mode.path != "packed":
            return []
        has_kernel = self.spec.kernels != "off" and FEW_ROW_PRODUCTS.applies_to(
            model, model.device, model.compute_dtype
        )
        mode = ForwardMode("packed", model.mode.fused_lora, kernels=(FEW_ROW_PRODUCTS,) if has_kernel else ())
        name = KV_CACHE
        is_allowed = self.guard.allows(name)
        reason = self.failure_on_any_rank(partial(self._check_kv_cache, mode), [name]) if is_allowed else None
        if reason or not is_allowed:
            mode = ForwardMode("padded", mode.fused_lora)
        elif self.spec.kernels != "off" and can_use_graphs(model) and self.guard.allows(name := DECODING_GRAPHS):
            reason = self.failure_on_any_rank(self._check_decoding_graph, [name], tolerates_out_of_memory=True)
            mode = replace(mode, decoding_graphs=not reason)
        model.set_forward_mode(mode)
        return [f"This model generates more slowly, since with {name} {reason}."] if reason else []

    def choose_for_training(self) -> list[str]:
        """Set the fastest mode that also gives the reference's gradients, and return a notice for each fallback."""
        model = self.model.eval()  # Without LoRA's dropout, which would make any two passes differ.
        self._check_streaming()
        with torch.no_grad():
            path, notices = self._fastest_sound_path()
            if path != "packed":  # Packed attention is causal, so a model that agrees with it is too.
                self._check_causal()
        mode = REFERENCE_MODE
        if path != "plain":
            allows = self.guard.allows
            recomputes = self.spec.uses_selective_recomputation(on_cpu=capabilities(model.device).is_cpu)
            wanted = ForwardMode(
                path,
                fused_lora=model.has_adapter and self.spec.kernels != "off" and allows(FUSED_LORA),
                selective_recomputation=recomputes and allows(RECOMPUTATION),
                tile_tokens=self.spec.tile_tokens if allows(TILING) else 0,
            )
            with model.deterministic_training():
                mode, more_notices = self._fastest_mode_with_sound_gradients(wanted)
            notices += more_notices
        model.set_forward_mode(mode)
        model.train()
        return notices

    def _fastest_sound_path(self) -> tuple[ForwardPath, list[str]]:
        wanted = self.spec.forward
        is_spread = len({parameter.device for parameter in self.model.parameters() if not parameter.is_cpu}) > 1
        if wanted == "plain" or is_spread or capabilities(self.model.device).needs_fixed_shapes:
            return "plain", []
        if not self.guard.allows(CHUNKED_LOSS):
            return "plain", []
        if wanted == "packed" and not self.guard.allows(PACKING):
            wanted = "padded"
        fallback: ForwardPath = "plain"
        reason = self.failure_on_any_rank(self._check_head, [])
        if reason is None and wanted == "packed":
            fallback = "padded"
            reason = self.failure_on_any_rank(self._check_packing, [PACKING])
        if reason is None:
            return wanted, []
        return fallback, [
            f"This model cannot take forward={wanted}: {reason}. It runs as forward={fallback}, more slowly."
        ]

    def _fastest_mode_with_sound_gradients(self, wanted: ForwardMode) -> tuple[ForwardMode, list[str]]:
        with nonzero_adapter(self.model):
            try:
                expected = self.measure_pass(REFERENCE_MODE, self.examples)
            except RuntimeError as error:
                self._refuse_qlora_after(error)
                raise
            if not all(self.all_gather(expected.is_finite())):
                return wanted, []  # There is nothing to compare with. Training lowers the loss scale, or says why not.

            def failure(mode: ForwardMode, names: list[str]) -> str | None:
                tried = replace(mode, tile_tokens=min(mode.tile_tokens, _TILE_TOKENS))
                return self.failure_on_any_rank(partial(self.check_pass, tried, self.examples, expected), names)

            if not self.guard.tries_one_by_one and failure(wanted, wanted.describe()) is None:
                return wanted, []
            mode = REFERENCE_MODE
            notices = []
            for name, add in _features_of(wanted):
                if reason := failure(add(mode), [name]):
                    notices.append(f"The run goes without {name}, since with that {reason}.")
                    if mode == REFERENCE_MODE:  # The others build on the first.
                        break
                else:
                    mode = add(mode)
        return mode, notices

    def failure_on_any_rank(
        self, check: Callable[[], None], names: Sequence[str], tolerates_out_of_memory: bool = False
    ) -> str | None:
        """Run a check of the named fast paths on every rank, and return the first rank's reason for failing it."""
        with self.guard.trying(names):
            reason = self._failure(check, tolerates_out_of_memory)
        self.model.zero_grad()  # After a pass that raised, FSDP has only now put its sharded parameters back.
        return next(filter(None, self.all_gather(reason)), None)

    def _failure(self, check: Callable[[], None], tolerates_out_of_memory: bool) -> str | None:
        try:
            with self.failing_together():
                check()
        except torch.OutOfMemoryError:
            if not tolerates_out_of_memory:
                raise
            return "memory runs out"
        except _MismatchError as error:
            return str(error)
        except Exception as error:  # A model that was not written for a faster mode may fail on it in any way.
            return f"it fails ({summarise(error)[:120]})"
        return None

    def _check_streaming(self) -> None:
        """Refuse a model that reads a streamed layer's weights when they are elsewhere, and a copy that comes late."""
        model = self.model
        if model.layer_stream is None:
            return

        def results() -> torch.Tensor:
            if not torch.is_grad_enabled():
                return model.token_logprobs(MicroBatch.padded(self.examples, model.device))[None]
            with nonzero_adapter(model):
                logprobs, gradients = self.measure_pass(REFERENCE_MODE, self.examples)
            return torch.cat([logprobs, *gradients.values()])[None]

        actual = results()
        with model.layer_stream.poisoning():
            expected = results()
        is_wrong = bool(actual.isfinite().all()) and not _mean_relative_error(actual, expected) <= self._tolerance
        if any(self.all_gather(is_wrong)):
            cause = f"{self.spec.model} gives other results when only the running layer's weights are on the device."
            raise FinetuneError("This model cannot be streamed", cause, "Use stream_layers=false, on a larger GPU.")

    def _check_head(self) -> None:
        """Swap the head's output for a wide ramp, so that a soft cap which ordinary logits barely touch shows too."""
        model = self.model
        ramp = torch.linspace(-200, 200, model.text_config.vocab_size, device=model.device)
        input_shapes = []

        def swap_output(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
            input_shapes.append(inputs[0].shape[:-1])
            return ramp.expand_as(output).clone()

        model.set_forward_mode(REFERENCE_MODE)
        ids = np.resize(self.tokens, 2)
        with model.head.register_forward_hook(swap_output):
            logits = model.logits(MicroBatch.padded([Example.of_text(ids)], model.device))
        expected = scale_logits(model.text_config, ramp)
        if input_shapes != [(1, 2)] or not torch.allclose(logits[0, 0].float(), expected, rtol=1e-2, atol=1e-2):
            raise _MismatchError("its output head does more than is known here")

    def _check_packing(self) -> None:
        """Check that examples in a packed row get their own hidden states, whatever comes before them."""
        model = self.model
        if getattr(model.text_config, "attn_temperature_tuning", False):  # Too far along a row for a probe to see.
            raise _MismatchError("its attention depends on a token's place in the row")
        alone, *others = self.examples
        first = alone.input_ids
        no_labels = np.full(len(first), IGNORE_INDEX)
        # These two are only there to leak into the others. They change places, so that both rows hold the same tokens:
        # a product's rounding may depend on how many rows an expert has.
        outer = [Example(first, no_labels), Example(first[::-1].copy(), no_labels)]
        model.set_forward_mode(REFERENCE_MODE)
        expected = model.hidden_states(MicroBatch.padded([*outer, *others], model.device))
        model.set_forward_mode(ForwardMode("packed"))
        packed, after_another = (
            model.hidden_states(MicroBatch.packed([before, *others, after], model.device))
            for before, after in (outer, outer[::-1])
        )
        if _mean_relative_error(after_another, packed) > self._tolerance / 20:
            raise _MismatchError("one example would leak into the next")
        if (error := _mean_relative_error(packed, expected)) > self._tolerance:
            raise _MismatchError(f"its results would change by {error:.1%}")

    def _check_kv_cache(self, mode: ForwardMode) -> None:
        """Check that sequences get their own hidden states from the KV cache, both from its slots and from its rows."""
        model = self.model
        ids = np.resize(self.tokens, 9)
        model.set_forward_mode(REFERENCE_MODE)
        expected = model.hidden_states(MicroBatch.padded([Example.of_text(ids)], model.device))[
            [3, 2, 5, 3, 4, 6, 5, 7]
        ]
        model.set_forward_mode(mode)
        cache = KvCache()
        ahead = cache.allocate(7)
        behind = np.append(ahead[:2], cache.allocate(2))
        cache.retain(ahead[:2])

        def run(row_ids: list[int], *sequences: Continuation) -> torch.Tensor:
            return model.hidden_states(MicroBatch.continuing(row_ids, sequences, cache, model.device))

        states = [run([], Continuation(ids[:4], ahead[:4]), Continuation(ids[2:3], behind[:3]))]
        states.append(run([], Continuation(ids[4:6], ahead[:6]), Continuation(ids[3:4], behind)))
        cache.move_to_rows([behind])
        states.append(run([ids[4]], Continuation(ids[6:7], ahead)))
        cache.move_to_rows([ahead])
        cached = torch.cat([*states, run([ids[5], ids[7]])])
        if not (error := _mean_relative_error(cached, expected)) <= self._tolerance:
            raise _MismatchError(f"its results would change by {error:.1%}")

    def _check_decoding_graph(self) -> None:
        """Check that a graph's replays give the logits of eager passes, in less time, for rows of unequal length."""
        model = self.model
        ids = np.resize(self.tokens, 8 + 2 * _GRAPH_PASSES)

        def cache_with_two_rows() -> KvCache:
            cache = KvCache()
            prompts = [Continuation(prompt, cache.allocate(len(prompt))) for prompt in (ids[:5], ids[5:8])]
            model.hidden_states(MicroBatch.continuing([], prompts, cache, model.device))
            cache.move_to_rows([slots for _, slots in prompts])
            return cache

        def timed(decode: Callable[[list[int]], torch.Tensor]) -> tuple[torch.Tensor, float]:
            logits, seconds = [], []
            for row_ids in ids[8:].reshape(-1, 2).tolist():
                began = perf_counter()
                logits.append(decode(row_ids).clone())
                synchronize(model.device)
                seconds.append(perf_counter() - began)
            return torch.cat(logits), min(seconds)

        def eagerly(cache: KvCache, row_ids: list[int]) -> torch.Tensor:
            batch = MicroBatch.continuing(row_ids, [], cache, model.device)
            with forbidding_waits(model.device):  # A capture that fails can leave the device's generator unusable.
                return model.next_token_logits(batch)

        expected, eager_seconds = timed(partial(eagerly, cache_with_two_rows()))
        decoder = GraphDecoder(model, cache_with_two_rows())
        actual, seconds = timed(decoder.next_token_logits)
        if decoder.failure:
            raise _MismatchError(f"it fails ({decoder.failure[:120]})")
        if not (error := _mean_relative_error(actual, expected)) <= self._tolerance:
            raise _MismatchError(f"its results would change by {error:.1%}")
        if seconds > eager_seconds:
            raise _MismatchError(f"a pass takes {seconds / eager_seconds:.2f} times as long")

    @torch.no_grad()
    def _check_fused_adapter(self) -> None:
        batch = MicroBatch.padded([Example.of_text(np.resize(self.tokens, 9))], self.model.device)
        states = []
        for mode in (REFERENCE_MODE, ForwardMode(fused_lora=True)):
            self.model.set_forward_mode(mode)
            states.append(self.model.hidden_states(batch))
        if not (error := _mean_relative_error(states[1], states[0])) <= self._tolerance:
            raise _MismatchError(f"its results would change by {error:.1%}")

    def check_pass(self, mode: ForwardMode, examples: Sequence[Example], expected: PassResult) -> None:
        """Raise an error unless a mode gives the expected log-probabilities and gradients."""
        actual = self.measure_pass(mode, examples)  # Every rank runs it, whatever its own shard of `expected` holds.
        if not expected.is_finite():
            raise _MismatchError("the results cannot be checked, because the reference overflows")
        error = _mean_relative_error(actual.logprobs[None], expected.logprobs[None])
        if not error <= self._tolerance:  # This way round, it is also true of NaN.
            raise _MismatchError(f"the loss would change by {error:.1%}")
        error = largest_relative_error(actual.gradients, expected.gradients)
        if error > (5e-3 if self._is_exact else 0.3):
            raise _MismatchError(f"the gradients would change by {error:.0%}")

    def _check_causal(self) -> None:
        """Refuse a model in which a prefix's logits depend on the tokens after it."""
        model = self.model
        ids = np.resize(self.tokens, PROBE_TOKENS)
        other_ids = ids.copy()
        other_ids[_CAUSAL_PREFIX_TOKENS:] = ids[_CAUSAL_PREFIX_TOKENS]
        model.set_forward_mode(REFERENCE_MODE)
        try:
            first, second = (
                model.logits(MicroBatch.padded([Example.of_text(row)], model.device))[0, :_CAUSAL_PREFIX_TOKENS].float()
                for row in (ids, other_ids)
            )
        except Exception as error:
            self._refuse_qlora_after(error)
            raise
        # The median is taken because rounding alone may send one token to another expert.
        change = float(((first - second).std(dim=1) / first.std(dim=1)).median())
        if any(self.all_gather(change > self._tolerance)):
            cause = f"In {self.spec.model}, a token sees the ones after it, so it would only learn to copy them."
            raise FinetuneError("Not a causal language model", cause, "Choose a text-generation model.")

    def _refuse_qlora_after(self, error: Exception) -> None:
        """Explain a failure of the reference under QLoRA, as when a model reads a layer's quantised weight directly."""
        if self.spec.method == "qlora" and not isinstance(error, torch.OutOfMemoryError):
            cause = f"Quantised, it fails: {summarise(error)[:120]}"
            raise FinetuneError("No QLoRA for this model", cause, "Use --set method=lora.") from error

    def measure_pass(self, mode: ForwardMode, examples: Sequence[Example]) -> PassResult:
        """Run examples forward and backward in a mode, and leave no gradients on the model."""
        model = self.model
        try:
            model.set_forward_mode(mode)
            logprobs = self.forward_and_backward(examples)
            return PassResult(logprobs.cpu(), sample_gradients(model.trainable_parameters()))
        finally:
            model.zero_grad()

    def forward_and_backward(self, examples: Sequence[Example]) -> torch.Tensor:
        """Run one micro-batch as supervised training would, and return its log-probabilities [trained tokens]."""
        model = self.model
        collate = MicroBatch.packed if model.mode.path == "packed" else MicroBatch.padded
        batch = collate(examples, model.device)
        logprobs = model.token_logprobs(batch, torch.ones(batch.labels.shape, device=model.device))
        # A mean over many tokens would underflow in fp16, since there is no loss scale here.
        (logprobs.sum() / PROBE_TOKENS).backward()
        return logprobs.detach()

    @property
    def examples(self) -> list[Example]:
        """One example alone, and three that share a prefix, of which one is mostly that prefix."""
        tokens = np.resize(self.tokens, PROBE_TOKENS)
        prefix = tokens[8:14]
        sequences = [tokens[:8], tokens[8:18], np.append(prefix, tokens[18:29]), np.append(prefix, tokens[29:])]
        return list(map(Example.of_text, sequences))

    @property
    def _has_8_bit_base(self) -> bool:
        """Whether results depend on the rest of the micro-batch, from which an 8-bit base picks its outlier columns."""
        return self.spec.method == "qlora" and self.spec.quant.bits == 8

    @property
    def _is_exact(self) -> bool:
        return self.model.compute_dtype == torch.float32 and self.spec.precision != "tf32" and not self._has_8_bit_base

    @property
    def _tolerance(self) -> float:
        """The relative error in hidden states that rounding can explain."""
        return 1e-3 if self._is_exact else 0.06


def _features_of(wanted: ForwardMode) -> list[tuple[str, Callable[[ForwardMode], ForwardMode]]]:
    """Return the name of each of a mode's optimisations, with a function that adds it to another mode."""
    features: dict[str, Callable[[ForwardMode], ForwardMode]] = {
        CHUNKED_LOSS: lambda mode: replace(mode, path="padded"),
        PACKING: lambda mode: replace(mode, path="packed"),
        FUSED_LORA: lambda mode: replace(mode, fused_lora=True),
        RECOMPUTATION: lambda mode: replace(mode, selective_recomputation=True),
        TILING: lambda mode: replace(mode, tile_tokens=wanted.tile_tokens),
    }
    return [(name, add) for name, add in features.items() if name in wanted.describe()]


def _mean_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Compare two [tokens, hidden] tensors, token by token."""
    return float(((actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).mean())


@contextlib.contextmanager
def nonzero_adapter(model: CausalLM) -> Iterator[None]:
    """Fill a new adapter's B matrices with noise. They start at zero, which would make half of its gradients zero."""
    parameters = [parameter for name, parameter in model.trainable_parameters().items() if "lora_B" in name]
    originals = [local_shard(parameter.detach()).clone() for parameter in parameters]
    generator = torch.Generator().manual_seed(0)
    for parameter, original in zip(parameters, originals, strict=True):
        local_shard(parameter.detach()).copy_(torch.randn(original.shape, generator=generator) * _LORA_B_DEVIATION)
    try:
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            local_shard(parameter.detach()).copy_(original)
