"""Before a run, the faster paths are held to the model's own forward, so that no architecture trains wrongly."""

from collections.abc import Callable

import numpy as np
import torch

from finetune_engine.contract.errors import summarise
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.spec import ForwardPath, Spec
from finetune_engine.model.batch import MicroBatch, Row
from finetune_engine.model.causal_lm import SummedLoss
from finetune_engine.model.ops.linear_cross_entropy import finish_logits

PROBE_TOKENS = 32
_OPENING_TOKENS = 5


class _DisagreementError(Exception):
    pass


def first_fault(loss: SummedLoss, spec: Spec, tokens: np.typing.NDArray[np.int64]) -> tuple[ForwardPath, str] | None:
    """If `spec.forward` is wrong for this model, the plainer path to take and why. `tokens` are some of the data's."""
    checks: list[tuple[ForwardPath, Callable[[SummedLoss, Spec, list[Row]], None]]] = [("plain", _check_head)]
    if spec.forward == "packed":
        checks.append(("padded", _check_packing))
    for fallback, check in checks:
        try:
            check(loss, spec, _probe(np.resize(tokens, PROBE_TOKENS)))
        except torch.OutOfMemoryError:
            raise
        except _DisagreementError as error:
            return fallback, str(error)
        except Exception as error:  # A model that was not written for this may fail in any way.
            return fallback, f"it fails on it ({summarise(error)[:120]})"
    return None


def own_fault(loss: SummedLoss, spec: Spec, tokens: np.typing.NDArray[np.int64]) -> tuple[str, str, str] | None:
    """The words of an error, if not even the model's own forward can be trained on."""
    try:
        looks_ahead = _looks_ahead(loss, spec, np.resize(tokens, PROBE_TOKENS))
    except Exception as error:  # As when a model reads a layer's packed weight, where it should call the layer.
        if spec.method != "qlora" or isinstance(error, torch.OutOfMemoryError):
            raise
        return "No QLoRA for this model", f"Quantised, it fails: {summarise(error)[:120]}", "Use --set method=lora."
    cause = f"In {spec.model}, a token sees the ones after it, so it would only learn to copy them."
    return ("Not a causal language model", cause, "Choose a text-generation model.") if looks_ahead else None


def _looks_ahead(loss: SummedLoss, spec: Spec, tokens: np.typing.NDArray[np.int64]) -> bool:
    opening, rest = np.split(tokens, [_OPENING_TOKENS])
    rows = [np.append(opening, ending) for ending in (rest, np.full_like(rest, rest[0]))]
    loss.take("plain")
    one, other = (loss.run(MicroBatch.padded([(ids, ids)], loss.device)).logits[0, : len(opening)] for ids in rows)
    changes = (one - other).float().std(dim=1) / one.float().std(dim=1)
    return float(changes.median()) > _tolerance(spec)  # The median, since rounding may send a token to another expert.


def _is_8_bit(spec: Spec) -> bool:
    """Such a base picks its outlier columns from the whole micro-batch."""
    return (spec.method, spec.quant.bits) == ("qlora", 8)


def _tolerance(spec: Spec) -> float:
    return 1e-3 if spec.precision == "fp32" and not _is_8_bit(spec) else 0.06


def _probe(tokens: np.typing.NDArray[np.int64]) -> list[Row]:
    """An example alone, then three that share an opening: one mostly its own, and one mostly shared."""
    opening = tokens[8:14]
    examples = [tokens[:8], tokens[8:18], np.append(opening, tokens[18:29]), np.append(opening, tokens[29:])]
    return [(ids, ids) for ids in examples]


def _check_head(loss: SummedLoss, spec: Spec, rows: list[Row]) -> None:
    """The head's output is swapped for a wide ramp, so that a cap which ordinary logits barely touch shows too."""
    ramp, calls = torch.linspace(-200, 200, loss.text_config.vocab_size, device=loss.device), []

    def swap(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        calls.append(inputs[0].shape[:-1])
        return ramp.expand_as(output).clone()

    loss.take("plain")
    with loss.model.get_output_embeddings().register_forward_hook(swap):
        logits = loss.run(MicroBatch.padded([(rows[0][0][:2],) * 2], ramp.device)).logits
    if calls != [(1, 2)] or not torch.allclose(logits[0, 0].float(), finish_logits(loss.text_config, ramp), 1e-2, 1e-2):
        raise _DisagreementError("its output head does more than is known here")


def _check_packing(loss: SummedLoss, spec: Spec, rows: list[Row]) -> None:
    if getattr(loss.text_config, "attn_temperature_tuning", False):  # Too far along a row for a short probe to see.
        raise _DisagreementError("its attention depends on a token's place in the row")
    device, (first, _), *others = loss.device, *rows
    # The first example is only there to be leaked, so it has no trained places.
    untrained = np.full(len(first), IGNORE_INDEX)
    loss.take("plain")
    expected, _ = loss.run_to_head(MicroBatch.padded(others, device))
    loss.take("packed")
    packed, after_another = (
        loss.run_to_head(MicroBatch.packed([(ids, untrained), *others], device))[0]
        for ids in (first, first[::-1].copy())
    )

    def error(got: torch.Tensor, wanted: torch.Tensor) -> float:
        return float(((got.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)).mean())

    tolerance = _tolerance(spec)
    if error(after_another, packed) > (tolerance if _is_8_bit(spec) else tolerance / 20):
        raise _DisagreementError("one example would leak into the next")
    if error(packed, expected) > tolerance:
        raise _DisagreementError(f"its results would change by {error(packed, expected):.1%}")
