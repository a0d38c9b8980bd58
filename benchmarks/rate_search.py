"""Trains a whole run at each of the search's five rates, and shows how the one that its trials choose compares."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

from finetune_engine.plan.trials import RATE_FACTORS
from small_tasks import MODELS, TASKS, Outcome, Results, write_task
from support.helpers import trainer_for


def compare(task: str, arguments: argparse.Namespace, results: Results, scratch: Path) -> None:
    files = write_task(task, arguments.rows, arguments.validation_rows, scratch)
    settings = dict(setting.split("=") for setting in arguments.settings) | {"eval_fraction": 0}
    searched = trainer_for(scratch / task, MODELS["135M"], files.train, search=True, **settings)
    planned_rate = searched.spec.learning_rate
    searched.start()
    chosen_rate = searched.spec.learning_rate
    del searched

    names = {planned_rate * factor: f"{task} at {planned_rate * factor:g}" for factor in RATE_FACTORS}
    for rate, name in names.items():
        if name not in results.read():
            trainer = trainer_for(scratch / name, MODELS["135M"], files.train, learning_rate=rate, **settings)
            trainer.run()
            results.add(name, Outcome.of(trainer, files.validation))
    outcomes = {rate: results.read()[name] for rate, name in names.items()}
    is_loss = TASKS[task][0] == "chat"
    best = min(outcomes.values(), key=lambda one: np.mean(one.losses) if is_loss else -np.mean(one.exact))
    for rate, outcome in outcomes.items():
        print(f"{names[rate]}: {outcome.against(best, task)}{', which was chosen' * (rate == chosen_rate)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="Outcomes are added to this file, and never measured twice.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--validation-rows", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FINETUNE_HOME"] = scratch
        for task in arguments.tasks:
            compare(task, arguments, Results(arguments.results), Path(scratch))


if __name__ == "__main__":
    main()
