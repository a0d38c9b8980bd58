"""Fits and cross-validates a linear head on the features of frozen encoders, which are joined one by one."""

import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from finetune_engine.model.encoder.backbone import Backbone
from finetune_engine.model.encoder.standalone import Embedder, Floats, Predictor, Result
from finetune_engine.run_data.validation import FOLDS
from finetune_engine.tasks.heads import NEVER, Linear
from finetune_engine.train.encoders.rows import Mask, Rows
from finetune_engine.util.progress import Progress

_STRENGTHS = (0.25, 1, 4, 16, 64)


class CrossValidated(NamedTuple):
    """Each row has the logits and the result of a head that was fitted without its fold."""

    logits: Floats
    results: list[Result]
    suspicions: Floats
    """The negative log-likelihood of each row's least likely target. Shape [rows]."""


class FrozenEncoders:
    def __init__(self, rows: Rows, progress: Progress) -> None:
        self._rows = rows
        self._progress = progress
        is_single = isinstance(rows.texts[0], str)
        names = rows.task.name_examples(rows.head) if is_single else []
        self._texts = [*rows.texts, *(text for text, _ in names)]
        """Each label's name is one more example of it, which every fold trains on."""
        of_names = [rows.task.targets(rows.head, *zip(*names, strict=True))] if names else []
        self._targets = np.concatenate([rows.targets, *of_names])
        self._folds = np.append(rows.partitions[rows.owners] % FOLDS, np.full(len(names), -1))
        self._blocks: list[Floats] = []
        self._strength: float | None = None
        self.backbones: list[Backbone] = []
        self.embedders: list[Embedder] = []
        self.seconds_per_parameter = 0.0
        """The last encoder's time for all the rows, divided by its layers' parameters."""

    def add(self, backbone: Backbone, name: str) -> None:
        embedder = backbone.embedder(replace(self._rows.reading(backbone.reading), reads_pairs_apart=True))
        began = time.perf_counter()
        self._blocks += embedder.features(self._texts, partial(self._progress, f"Reading the rows with {name}"))
        self.seconds_per_parameter = (time.perf_counter() - began) / backbone.layer_parameters
        self.backbones.append(backbone)
        self.embedders.append(embedder)

    def cross_validate(self) -> CrossValidated:
        rows = self._rows
        features, _, _ = self._standardised()
        self._strength = self._strength or self._choose_strength(features)
        logits = np.empty((len(rows.targets), max(1, len(rows.head.labels))), np.float32)
        for fold in range(FOLDS):
            self._progress("Cross-validating the head", fold / FOLDS)
            is_own = self._folds == fold
            logits[is_own[: len(logits)]] = self._fit(features, ~is_own, self._strength)(features[is_own])
        suspicions = np.zeros(len(rows.texts), np.float32)
        np.maximum.at(suspicions, rows.owners, -self._log_likelihoods(logits, rows.targets))
        return CrossValidated(logits, rows.out_of_fold_results(logits), suspicions)

    def predictor(self, validated: CrossValidated) -> Predictor:
        """Fit the head to all the rows."""
        self._progress("Fitting the head", None)
        features, mean, scale = self._standardised()
        assert self._strength
        fitted = self._fit(features, np.full(len(features), True), self._strength)
        weight = fitted.weight / scale[:, None]
        head = self._rows.calibrated(Linear(weight, fitted.bias - mean @ weight), validated.logits)
        return Predictor(list(self.embedders), head)

    def _standardised(self) -> tuple[Floats, Floats, Floats]:
        """Return the centred features, with their mean and scale. The blocks have equal shares of a variance of 1."""
        scales = [np.sqrt(block.var(0).sum() * len(self._blocks)) or 1 for block in self._blocks]
        scale = np.repeat(scales, [block.shape[1] for block in self._blocks]).astype(np.float32)
        features = np.hstack(self._blocks)
        mean = features.mean(0, np.float64).astype(np.float32)
        features -= mean
        features /= scale
        return features, mean, scale

    def _choose_strength(self, features: Floats) -> float:
        """Regularise less for as long as that makes one fold likelier."""
        is_own = self._folds == 0
        best, chosen = -np.inf, _STRENGTHS[0]
        for done, strength in enumerate(_STRENGTHS):
            self._progress("Choosing the head's regularisation", done / len(_STRENGTHS))
            logits = self._fit(features, ~is_own, strength)(features[is_own])
            if (likelihood := self._log_likelihoods(logits, self._targets[is_own]).clip(min=NEVER / 3).sum()) <= best:
                break
            best, chosen = likelihood, strength
        return chosen

    def _fit(self, features: Floats, chosen: Mask, strength: float) -> Linear:
        return self._rows.task.fit(self._rows.head, features[chosen], self._targets[chosen], strength)

    def _log_likelihoods(self, logits: Floats, targets: Floats) -> Floats:
        return self._rows.task.log_likelihoods(self._rows.head, *map(torch.from_numpy, (logits, targets))).numpy()
