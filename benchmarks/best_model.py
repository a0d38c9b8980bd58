"""Real runs through the commands, which show what the defaults, `audit`, `replay` and a time budget achieve."""

import argparse
import itertools
import json
import os
import random
import time
from pathlib import Path

import offline
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.state import RunState
from small_tasks import MODELS, banking77
from support import tiny
from support.helpers import cli_json

DATA = offline.corpus() / "data"
ROWS = 2000
PLAIN_EPOCH = ("epochs=1", "search=false", "eval_fraction=0", "prompt_dropout=0", "prompt_loss_weight=0")


def train(run: Path, data: Path, settings: list[str]) -> RunState:
    """Train, unless an earlier call has left the run there."""
    if not run.exists():
        assignments = [f"--set={setting}" for setting in settings]
        cli_json("train", "--model", MODELS["135M"], "--data", data, *assignments, "--out", run)
    return RunState.read(RunFolder.open(run))


def tickets(seed: int = 0) -> list[tuple[str, str]]:
    return random.Random(seed).sample(banking77(), ROWS)


def seconds_taken(state: RunState) -> float:
    times: list[float] = [json.loads(line)["time"] for line in state.folder.events_file.read_text().splitlines()]
    return times[-1] - times[0]


def accuracy(folder: Path, settings: list[str]) -> None:
    """Train on 2,000 random rows of banking77, and score the model on the test rows.

    Six plain epochs are timed from a real run of one, whose steps count six times. It trains on all the rows, and has
    no search, evaluation, prompt dropout or prompt loss.
    """
    data = tiny.write_csv(folder / "tickets.csv", tickets(), ("text", "category"))
    state = train(folder / "run", data, settings)
    print(*state.notices, sep="\n")
    spec = state.folder.read_spec()
    plain = train(
        folder / "plain", data, [*PLAIN_EPOCH, f"batch_size={spec.batch_size}", f"precision={spec.precision}"]
    )
    plain_seconds = seconds_taken(plain) + 5 * sum(step.seconds for step in plain.steps.values())
    print(f"The run took {seconds_taken(state):.0f} s, and six plain epochs take {plain_seconds:.0f} s", flush=True)
    tuned = cli_json("eval", folder / "run", "--data", DATA / "banking77_test.csv")["tuned"]
    print({name: tuned[name] for name in ("accuracy", "accuracy_interval", "macro_f1", "general_loss")})


def audit(folder: Path, settings: list[str]) -> None:
    """Change 5% of those rows' labels at random, and count how many of them `audit` puts in its first 7.5%."""
    # The ranking's weights were chosen on rows and changes from other seeds.
    rows = tickets(seed=2)
    labels = sorted({label for _, label in rows})
    generator = random.Random(3)
    true_labels = {index: rows[index][1] for index in generator.sample(range(ROWS), ROWS // 20)}
    for index, label in true_labels.items():
        rows[index] = (rows[index][0], generator.choice([other for other in labels if other != label]))
    train(folder / "run", tiny.write_csv(folder / "tickets.csv", rows, ("text", "category")), settings)
    first = cli_json("audit", folder / "run")["suspects"][: ROWS * 3 // 40]
    lines = list(itertools.accumulate((1 + text.count("\n") for text, _ in rows), initial=2))  # A row is its line.
    by_row = {lines[index]: label for index, label in true_labels.items()}
    found = [suspect for suspect in first if suspect["row"] in by_row]
    mended = sum(suspect["suggested"] == by_row[suspect["row"]] for suspect in found)
    print(f"{len(found)} of {len(true_labels)} are in the first {len(first)}, and {mended} get their true label back")


def replay(folder: Path, settings: list[str]) -> None:
    """Train on Dolly with and without replay. Both runs hold out the same rows."""
    for name, own in (("without", ["replay=0"]), ("with", [])):
        state = train(folder / name, DATA / "dolly_subset.jsonl", [*settings, *own])
        report = cli_json("eval", folder / name, "--rows", 1)
        rise = report["tuned"]["general_loss"] - report["base"]["general_loss"]
        held_out = state.evals[state.outcome.step].loss
        print(f"{name} replay: general loss rose by {rise:.4f}, and held-out loss is {held_out:.4f}", flush=True)


def budget(folder: Path, settings: list[str]) -> None:
    """Give the banking77 run five minutes, and time the whole command."""
    data = tiny.write_csv(folder / "tickets.csv", tickets(), ("text", "category"))
    began = time.monotonic()
    state = train(folder / "run", data, ["time_budget_minutes=5", *settings])
    seconds = time.monotonic() - began
    rates = [step.learning_rate for step in state.steps.values()]
    print(*state.notices, json.dumps(state.as_json()), sep="\n")
    print(f"It took {seconds:.0f} s, and its last learning rate was {rates[-1] / max(rates):.1%} of its highest")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (accuracy, audit, replay, budget)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("folder", type=Path, help="The data and the runs are kept here.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.environ["FINETUNE_HOME"] = str(arguments.folder.resolve() / "home")
    benchmarks[arguments.benchmark](arguments.folder.resolve(), arguments.settings)
