"""Weights & Biases and TensorBoard, which get a run's metrics only if `report_to` names them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from finetune_engine.contract import events
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec


class Tracker(NamedTuple):
    log: Callable[[int, dict[str, float]], object]
    """Takes a step's number and its metrics."""
    close: Callable[[], object]


def metrics_of(event: events.Step | events.Eval) -> dict[str, float]:
    if isinstance(event, events.Eval):
        metrics = {"eval/loss": event.loss}
        if event.accuracy is not None:
            metrics["eval/accuracy"] = event.accuracy
    else:
        metrics = {
            "train/loss": event.loss,
            "train/learning_rate": event.learning_rate,
            "train/grad_norm": event.grad_norm,
            "train/tokens_per_second": event.tokens / event.seconds,
        }
        if event.mfu is not None:
            metrics["train/mfu"] = event.mfu
    prefix = "eval" if isinstance(event, events.Eval) else "train"
    metrics |= {f"{prefix}/{name}": value for name, value in event.metrics.items()}
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def _open_tensorboard(folder: RunFolder, spec: Spec) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder.path / "tensorboard", flush_secs=10)

    def log(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return Tracker(log, writer.close)


def _open_wandb(folder: RunFolder, spec: Spec) -> Tracker:
    import wandb

    # The id comes from the run's first event, so that a resumed or moved run keeps it.
    with folder.events_file.open("rb") as file:
        run_id = xxhash.xxh3_64_hexdigest(file.readline())
    # Capturing the console would upload the sample replies, which are the user's data.
    settings = wandb.Settings(console="off", silent=True, disable_git=True)
    run = wandb.init(
        config=spec.by_key(), name=folder.path.name, id=run_id, resume="allow", dir=folder.path, settings=settings
    )
    run.define_metric("*", step_metric="step")
    return Tracker(lambda step, metrics: run.log({"step": step, **metrics}), run.finish)


TRACKER_OPENERS = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}
