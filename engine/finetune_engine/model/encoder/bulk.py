"""Answers many texts on a CPU: with one stream of batches on each core, and with int8 products where those pay.

A text that is a close call in int8 is done again in fp32. So a prediction very seldom differs from that of fp32, and
a confidence differs a little.
"""

import copy
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from finetune_engine.hardware.device import capabilities
from finetune_engine.model.encoder.backbone import TorchForward, model_of
from finetune_engine.model.encoder.standalone import Embedder, Predictor, Result, Text

_MIN_TEXTS = 10_000
_CHECKED_TEXTS = 512
_BATCH_TOKENS = 512
_ERROR_QUANTILE = 0.95
"""A text is a close call if its margin is under this quantile of int8's errors in the margin."""
_WORTHWHILE_SPEED_UP = 1.1


class BulkPredictor:
    """It compares int8 with fp32 on a sample of the first texts, and uses it only if it proves faster."""

    def __init__(self, predictor: Predictor, notice: Callable[[str], None]) -> None:
        self._counters = predictor.embedders
        self._exact = replace(predictor, embedders=[_for_one_core(one, model_of(one)) for one in predictor.embedders])
        self._notice = notice
        self._cores = torch.get_num_threads()
        self._needs_check = predictor.head.output != "number"  # A number has no margin within which it stays.
        self._quick: Predictor | None = None
        self._safe_margin = 0.0

    @staticmethod
    def may_pay(predictor: Predictor, count: int) -> bool:
        return count >= _MIN_TEXTS and capabilities(model_of(predictor.embedders[0]).device).is_cpu

    def predict(self, texts: Sequence[Text]) -> list[Result]:
        if self._needs_check:
            self._needs_check = False
            self._check(texts[:: max(1, len(texts) // _CHECKED_TEXTS)])
        results = self._in_parallel(self._quick or self._exact, texts, counts_cut_texts=True)
        if self._quick:
            close = [index for index, result in enumerate(results) if self._is_close(result)]
            for index, result in zip(close, self._in_parallel(self._exact, [texts[at] for at in close]), strict=True):
                results[index] = result
        return results

    def _is_close(self, result: Result) -> bool:
        return not result.margin >= self._safe_margin

    def _in_parallel(self, predictor: Predictor, texts: Sequence[Text], counts_cut_texts: bool = False) -> list[Result]:
        """A small model's products are too small to be shared well among cores, so each core gets texts of its own."""
        order = sorted(range(len(texts)), key=lambda index: len(str(texts[index])))
        shares = [order[core :: self._cores] for core in range(self._cores)]
        copies = [replace(predictor, embedders=list(map(copy.copy, predictor.embedders))) for _ in shares]
        try:
            with ThreadPoolExecutor(self._cores, initializer=_use_one_core) as pool:
                parts = list(pool.map(Predictor.predict, copies, ([texts[at] for at in share] for share in shares)))
        finally:
            torch.set_num_threads(self._cores)
        for own in copies if counts_cut_texts else ():
            for counter, embedder in zip(self._counters, own.embedders, strict=True):
                counter.cut_texts += embedder.cut_texts
        results = {
            index: one
            for share, part in zip(shares, parts, strict=True)
            for index, one in zip(share, part, strict=True)
        }
        return [results[index] for index in range(len(texts))]

    def _check(self, texts: Sequence[Text]) -> None:
        def timed(predictor: Predictor) -> tuple[list[Result], float]:
            began = time.perf_counter()
            return self._in_parallel(predictor, texts), time.perf_counter() - began

        try:
            embedders = [_for_one_core(one, _quantised(model_of(one))) for one in self._exact.embedders]
            quick = replace(self._exact, embedders=embedders)
            (expected, exact_seconds), (found, quick_seconds) = timed(self._exact), timed(quick)
        except (RuntimeError, AttributeError, ImportError):  # Not every build of torch has these products.
            return
        errors = [
            abs(one.margin - other.margin) if one.prediction == other.prediction else one.margin + other.margin
            for one, other in zip(expected, found, strict=True)
        ]
        self._safe_margin = float(np.nanquantile(errors, _ERROR_QUANTILE))
        close_share = np.mean(list(map(self._is_close, found)))
        if (quick_seconds + close_share * exact_seconds) * _WORTHWHILE_SPEED_UP < exact_seconds:
            self._quick = quick
            self._notice("Clear cases were labelled in 8 bits, which is faster. Their confidences are a little off.")


def _use_one_core() -> None:
    torch.get_num_threads()  # A thread's first call would otherwise undo the next one.
    torch.set_num_threads(1)


def _for_one_core(embedder: Embedder, model: Any) -> Embedder:
    own = copy.copy(embedder)
    own.forward, own.batch_tokens, own.cut_texts = TorchForward(model, chooses_threads=False), _BATCH_TOKENS, 0
    return own


def _quantised(model: torch.nn.Module) -> Any:
    with warnings.catch_warnings(action="ignore"):  # torch means to move this to torchao.
        from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

        return quantize_dynamic(model, {torch.nn.Linear: per_channel_dynamic_qconfig})
