"""Weights & Biases and TensorBoard, which hear of a run only where `report_to` names them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from finetune_engine.contract import events
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec


class Tracker(NamedTuple):
    log: Callable[[int, dict[str, float]], object]
    close: Callable[[], object]


def figures_in(event: events.Step | events.Eval) -> dict[str, float]:
    figures = {"eval/loss": event.loss}
    if isinstance(event, events.Step):
        figures = {f"train/{name}": getattr(event, name) for name in ("loss", "learning_rate", "grad_norm")}
        figures["train/tokens_per_second"] = event.tokens / event.seconds
    return {name: math.nan if value is None else value for name, value in figures.items()}


def tensorboard(folder: RunFolder, spec: Spec) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder.path / "tensorboard", flush_secs=10)

    def log(step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)

    return Tracker(log, writer.close)


def wandb(folder: RunFolder, spec: Spec) -> Tracker:
    import wandb

    # The first event is as old as the run, so a resumed or moved one keeps its id.
    with folder.events_file.open("rb") as file:
        identity = xxhash.xxh3_64_hexdigest(file.readline())
    # Its capture of the console would send the sample replies, which are the user's data.
    quiet = wandb.Settings(console="off", silent=True, disable_git=True)
    options = {"name": folder.path.name, "id": identity, "resume": "allow", "dir": folder.path, "settings": quiet}
    run = wandb.init(config=spec.by_key(), **options)
    run.define_metric("*", step_metric="step")
    return Tracker(lambda step, figures: run.log({"step": step, **figures}), run.finish)


OPENERS = {"tensorboard": tensorboard, "wandb": wandb}
