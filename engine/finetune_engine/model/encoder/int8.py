"""Labels many texts on a CPU with int8 products, and those that are close calls again in fp32.

So the predictions are those of fp32, and a confidence may differ from it by a few points.
"""

import copy
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from finetune_engine.hardware.device import capabilities
from finetune_engine.model.encoder.backbone import TorchForward, model_of
from finetune_engine.model.encoder.standalone import Embedder, Predictor, Result, Text

_MIN_TEXTS = 10_000
_CHECKED_TEXTS = 512
_WORTHWHILE_SPEED_UP = 1.15


class Int8First:
    """It is checked against fp32 on a sample of the first texts, and is used only if it proves faster."""

    def __init__(self, exact: Predictor, notice: Callable[[str], None]) -> None:
        self._exact = exact
        self._notice = notice
        self._is_checked = False
        self._quick: Predictor | None = None
        self._safe_margin = 0.0

    @staticmethod
    def may_pay(predictor: Predictor, count: int) -> bool:
        """A number has no margin within which it stays the same."""
        device = model_of(predictor.embedders[0]).device
        return count >= _MIN_TEXTS and predictor.head.output != "number" and capabilities(device).is_cpu

    def predict(self, texts: Sequence[Text]) -> list[Result]:
        if not self._is_checked:
            self._is_checked = True
            self._check(texts[:: max(1, len(texts) // _CHECKED_TEXTS)])
        if self._quick is None:
            return self._exact.predict(texts)
        results = self._quick.predict(texts)
        cut_texts = [one.cut_texts for one in self._quick.embedders]
        close = [index for index, result in enumerate(results) if not result.margin >= self._safe_margin]
        for index, result in zip(close, self._exact.predict([texts[index] for index in close]), strict=True):
            results[index] = result
        for embedder, count in zip(self._exact.embedders, cut_texts, strict=True):
            embedder.cut_texts = count
        return results

    def _check(self, texts: Sequence[Text]) -> None:
        try:
            quick = replace(self._exact, embedders=list(map(_quantised, self._exact.embedders)))
            (expected, exact_seconds), (found, quick_seconds) = (_timed(one, texts) for one in (self._exact, quick))
        except (RuntimeError, AttributeError, ImportError):  # Not every build of torch has these products.
            return
        finally:
            for embedder in self._exact.embedders:
                embedder.cut_texts = 0
        errors = [abs(one.margin - other.margin) for one, other in zip(expected, found, strict=True)]
        self._safe_margin = float(np.nanmax(errors))
        close_share = np.mean([not result.margin >= self._safe_margin for result in found])
        if (quick_seconds + close_share * exact_seconds) * _WORTHWHILE_SPEED_UP < exact_seconds:
            for embedder in quick.embedders:
                embedder.cut_texts = 0
            self._quick = quick
            self._notice("Clear cases were labelled in 8 bits, which is faster. Their confidences are a little off.")


def _timed(predictor: Predictor, texts: Sequence[Text]) -> tuple[list[Result], float]:
    began = time.perf_counter()
    return predictor.predict(texts), time.perf_counter() - began


def _quantised(embedder: Embedder) -> Embedder:
    quick = copy.copy(embedder)
    with warnings.catch_warnings(action="ignore"):  # torch means to move this to torchao.
        from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

        quick.forward = TorchForward(
            quantize_dynamic(model_of(embedder), {torch.nn.Linear: per_channel_dynamic_qconfig})
        )
    return quick
