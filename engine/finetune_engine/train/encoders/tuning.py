"""Fine-tunes an encoder on the one training loop."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from pydantic import JsonValue

from finetune_engine.contract import events
from finetune_engine.contract.example import Example
from finetune_engine.contract.run_folder import ModelMetadata
from finetune_engine.contract.spec import Spec
from finetune_engine.data.tokens.prepare import RunData
from finetune_engine.hardware.device import allow_tf32
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.checkpointing import set_activation_checkpointing
from finetune_engine.model.encoder.backbone import Backbone
from finetune_engine.model.encoder.standalone import Floats, Predictor, Result
from finetune_engine.model.encoder.tunable import Encoder, example_of
from finetune_engine.run_data.validation import FOLDS
from finetune_engine.tasks.heads import Linear
from finetune_engine.train.checkpoints import CheckpointManager
from finetune_engine.train.context import EVALUATING, Indices, RunContext
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.encoders.rows import Mask, Rows
from finetune_engine.train.kernel_guard import KernelGuard
from finetune_engine.train.objectives.base import Objective
from finetune_engine.train.optimizer import create_optimizer
from finetune_engine.train.state import EvalResult, LossScaler, TrainState, learnt_from
from finetune_engine.train.telemetry import Reporter
from finetune_engine.train.trainer import Trainer

_ROWS_FOR_ONE_PARTITION = 2000


class Tuned(NamedTuple):
    predictor: Predictor
    backbone: Backbone
    results: list[Result]
    """Those of the rows that were left out."""


def left_out(rows: Rows) -> Mask:
    """Return which rows fine-tuning is validated on: a tenth, or of few rows a fifth. Shape [rows]."""
    return np.asarray(
        (rows.partitions if len(rows.partitions) >= _ROWS_FOR_ONE_PARTITION else rows.partitions % FOLDS) == 0
    )


class Supervised(Objective[Encoder]):
    """Maximises the likelihood that the head gives each text's, or each word's, target."""

    def __init__(self, train: Rows, validation: Rows, run: RunContext[Encoder]) -> None:
        super().__init__(run)
        self._train = train
        self._validation = validation
        self._embedder = run.model.backbone.embedder(run.model.reading)
        self._targets = np.split(train.targets, np.flatnonzero(np.diff(train.owners)) + 1)

    def examples_of_rows(self, indices: Indices) -> list[Example]:
        examples = []
        for index, windows in zip(
            indices, self._embedder.windows([self._train.texts[one] for one in indices]), strict=True
        ):
            ends = np.cumsum([len(window.positions) for window in windows])
            pairs = zip(windows, np.split(self._targets[index], ends[:-1]), strict=True)
            examples += [example_of(window, targets) for window, targets in pairs if window.positions]
        return examples

    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        return -logprobs.sum()

    @property
    def held_out_tokens(self) -> int:
        return sum(len(window.ids) for own in self._embedder.windows(self._validation.texts) for window in own)

    def evaluate(self, state: TrainState) -> EvalResult:
        rows = self._validation
        _, logits = self._layer_and_logits()
        likelihoods = rows.task.log_likelihoods(rows.head, torch.from_numpy(logits), torch.from_numpy(rows.targets))
        loss = -float(likelihoods.mean())
        scores = {}
        if np.isfinite(logits).all():
            scores[str(rows.scorer.metric)] = rows.score(
                rows.task.answers(rows.texts, rows.out_of_fold_results(logits))
            )
        accuracy = scores.pop("accuracy", None)
        self.run.reporter.emit(events.Eval(step=state.step, loss=loss, accuracy=accuracy, metrics=scores))
        return state.eval_result(loss, np.bincount(rows.owners, -likelihoods.numpy()).astype(np.float64))

    def finished(self) -> Tuned:
        """Return the model as it now is. Training cannot go on after this."""
        layer, logits = self._layer_and_logits()
        predictor = Predictor([self._embedder], self._validation.calibrated(layer, logits))
        return Tuned(predictor, self.run.model.merged(), self._validation.out_of_fold_results(logits))

    def _layer_and_logits(self) -> tuple[Linear, Floats]:
        model = self.run.model.eval()
        layer = Linear(*(one.detach().cpu().numpy() for one in model.head()))
        (features,) = self._embedder.features(self._validation.texts, partial(self.run.reporter.progress, EVALUATING))
        model.train()
        return layer, layer(features)


@dataclass
class EncoderTrainer(Trainer[Encoder]):
    """Its `data` holds out the rows that it is validated on. The search decides what becomes the result."""

    all_data: RunData
    result_step: int = 0

    def learnt_from(self) -> dict[str, JsonValue]:
        return learnt_from(self.spec, self.all_data)

    def _save_result(self, **facts: int | bool) -> None:
        self.result_step = facts["step"]


def load_trainer(
    spec: Spec, data: RunData, rows: Rows, note: ModelMetadata, strategy: Strategy, reporter: Reporter, deadline: float
) -> EncoderTrainer:
    is_left_out = left_out(rows)
    train = rows.select(~is_left_out)
    backbone = Backbone.load(spec, strategy.device, reporter.progress)
    reading = replace(rows.reading(backbone.reading), normalises=False)
    likelihoods = partial(rows.task.training_log_likelihoods, rows.head)
    model = Encoder(backbone, reading, spec, rows.task.prior(rows.head, train.targets), likelihoods).train()
    allow_tf32(spec.precision == "tf32")
    set_activation_checkpointing(model, spec)
    guard = KernelGuard(model, strategy, reporter, 0)
    optimizer = create_optimizer(model, spec, reporter.notice, guard)
    return EncoderTrainer(
        folder=reporter.folder,
        spec=spec,
        data=replace(data, train=data.train.select(~is_left_out), held_out=data.train.select(is_left_out)),
        renderer=data.source.renderer,
        stop_ids=[],
        model=model,
        optimizer=optimizer,
        strategy=strategy,
        reporter=reporter,
        guard=guard,
        state=TrainState(scaler=LossScaler.for_precision(spec.precision), learnt_from={}),
        checkpoints=CheckpointManager(reporter.folder, strategy, optimizer, note, spec.keep_checkpoints, reporter),
        meter=None,
        deadline=deadline,
        needs_dry_run=False,
        is_read_differently=False,
        create_objective=partial(Supervised, train, rows.select(is_left_out)),
        all_data=data,
    )
