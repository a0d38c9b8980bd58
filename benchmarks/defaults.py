"""Changes one setting at a time on three tasks, and prints what each change gains on validation rows."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from finetune_engine.train.trainer import Trainer
from small_tasks import MODELS, TASKS, Outcome, Results, write_task
from support.helpers import trainer_for

REFERENCE = {"epochs": 2, "batch_size": 8, "lora.rank": 16, "lora.alpha": 32, "schedule": "linear", "replay": 0}
REFERENCE |= {"prompt_dropout": 0, "prompt_loss_weight": 0}
WITH_PROMPT_DROPOUT = REFERENCE | {"epochs": 5, "prompt_dropout": 0.12}
CHANGES: dict[str, dict[str, object]] = {
    "reference": REFERENCE,
    "5 epochs": REFERENCE | {"epochs": 5},
    "5 epochs with prompt dropout": WITH_PROMPT_DROPOUT,
    "5 epochs with prompt dropout and loss": WITH_PROMPT_DROPOUT | {"prompt_loss_weight": 0.2},
    "batch of 4": REFERENCE | {"batch_size": 4},
    "rank 64": REFERENCE | {"lora.rank": 64},
    "cosine": REFERENCE | {"schedule": "cosine"},
    "release 4fd690f": REFERENCE | {"epochs": 3},  # Its planner chose these for 200 to 999 rows.
    "planned": {},
}
AVERAGED = "averaged weights"
"""This outcome comes from the reference run too: the mean of its weights over the last half of its steps."""


def train(trainer: Trainer) -> list[torch.Tensor]:
    """Take all the steps, and return the averaged weights."""
    trainer.start()
    weights = [parameter.detach() for parameter in trainer.optimizer.parameters.values()]
    means = [weight.clone() for weight in weights]
    for step in range(1, trainer.total_steps + 1):
        trainer.train_step(step)
        torch._foreach_lerp_(means, weights, 1 / max(1, step - trainer.total_steps // 2))
    return means


def measure(arguments: argparse.Namespace, task: str, results: Results, scratch: Path) -> None:
    files = write_task(task, arguments.rows, arguments.validation_rows, scratch)
    for change in arguments.changes:
        if (name := f"{arguments.model} {task} {change}") in results.read():
            continue
        fixed = {"task": TASKS[task][0], "precision": arguments.precision, "eval_fraction": 0}
        trainer = trainer_for(scratch / name, MODELS[arguments.model], files.train, **CHANGES[change] | fixed)
        means = train(trainer)
        results.add(name, Outcome.of(trainer, files.validation))
        if change == "reference":
            torch._foreach_copy_([parameter.detach() for parameter in trainer.optimizer.parameters.values()], means)
            results.add(f"{arguments.model} {task} {AVERAGED}", Outcome.of(trainer, files.validation))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="Outcomes are added to this file, and never measured twice.")
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--validation-rows", type=int, default=200)
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    results = Results(arguments.results)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FINETUNE_HOME"] = scratch
        for task in arguments.tasks:
            measure(arguments, task, results, Path(scratch))
    outcomes = results.read()
    for task in arguments.tasks:
        prefix = f"{arguments.model} {task}"
        for name in (f"{prefix} {change}" for change in (*CHANGES, AVERAGED)):
            if name in outcomes:
                print(f"{name}: {outcomes[name].against(outcomes[f'{prefix} reference'], task)}")


if __name__ == "__main__":
    main()
