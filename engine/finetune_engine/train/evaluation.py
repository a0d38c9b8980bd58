"""Scores the model on the held-out examples while it trains."""

import numpy as np

from finetune_engine.contract import events
from finetune_engine.data.prepare import RunData
from finetune_engine.train.measurement import NOT_FINITE, Measurement
from finetune_engine.train.state import TrainState
from finetune_engine.train.stepper import Stepper


def evaluate(stepper: Stepper, data: RunData, state: TrainState) -> tuple[events.Eval, Measurement]:
    """Return the mean scores, also by source, and the scores of each example."""
    losses, is_exact = stepper.score(data.held_out, checks_replies=data.task in ("classification", "extraction"))
    tokens = data.held_out.index["trained"]
    loss = losses.sum() / tokens.sum()
    # A run of format version 1 names no task, and has always been ranked by its loss.
    measurement = Measurement(
        step=state.step,
        loss=np.fmin(loss, NOT_FINITE),
        example_losses=np.fmin(losses, NOT_FINITE).round(6).tolist(),
        is_exact=[] if is_exact is None or stepper.spec.task is None else is_exact.tolist(),
        training_loss=state.training_loss,
    )
    names = data.held_out_source.spec.source_names
    sources = data.held_out.of_sequences("source")
    source_losses = {
        names[source]: losses[sources == source].sum() / tokens[sources == source].sum()
        for source in (np.unique(sources) if len(names) > 1 else ())
    }
    accuracy = None if is_exact is None else is_exact.mean()
    return events.Eval(step=state.step, loss=loss, accuracy=accuracy, source_losses=source_losses), measurement
