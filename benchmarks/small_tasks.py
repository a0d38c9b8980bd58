"""Three short tasks from the corpus, and whole runs on them, for the benchmarks that compare settings.

A run is scored on validation rows, which come from the same file as its training rows. No test file is read here.
"""

import csv
import json
import random
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import offline
from finetune_engine.data.prepare import prepare_eval_data
from finetune_engine.model.score import score
from finetune_engine.train.trainer import Trainer
from finetune_engine.util.progress import ignore_progress

Pairs = list[tuple[str, str]]

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_INTENTS = 20
_CALCULATION = re.compile(r"<<([^=>]+)=([^>]+)>>")


def _table(name: str) -> list[dict[str, str]]:
    with (offline.corpus() / "data" / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def banking77() -> Pairs:
    return [(row["text"], row["category"]) for row in _table("banking77_train.csv")]


def intents() -> Pairs:
    """Twenty of banking77's intents, so that a few hundred rows have several of each."""
    pairs = banking77()
    kept = set(random.Random(0).sample(sorted({label for _, label in pairs}), _INTENTS))
    return [pair for pair in pairs if pair[1] in kept]


def calculations() -> Pairs:
    """Short lines of GSM8K's solutions, each with its calculator annotation taken out and asked for as JSON."""
    pairs = {}
    for record in (offline.corpus() / "data" / "gsm8k_train_head.jsonl").read_text("utf-8").splitlines():
        for line in json.loads(record)["answer"].splitlines():
            if len(found := _CALCULATION.findall(line)) == 1 and len(line) < 70:
                pairs[_CALCULATION.sub("", line)] = json.dumps({"sum": found[0][0], "is": found[0][1]})
    return list(pairs.items())


def answers() -> Pairs:
    return [(row["Question"], row["Best Answer"]) for row in _table("truthfulqa.csv")]


TASKS: dict[str, tuple[str, Callable[[], Pairs]]] = {
    "intents": ("classification", intents),
    "calculations": ("extraction", calculations),
    "answers": ("chat", answers),
}


class TaskFiles(NamedTuple):
    train: str
    validation: str


def write_task(name: str, rows: int, validation_rows: int, folder: Path) -> TaskFiles:
    pairs = TASKS[name][1]()
    random.Random(0).shuffle(pairs)
    train = offline.save_pairs(pairs[-rows:], folder / f"{name}.jsonl")
    validation = offline.save_pairs(pairs[:validation_rows], folder / f"{name}-validation.jsonl")
    return TaskFiles(str(train), str(validation))


@dataclass(frozen=True)
class Outcome:
    """How a model does on each validation row."""

    losses: list[float]
    """Each row's summed loss over the mean number of trained tokens, so that their mean is the loss per token."""
    exact: list[bool]

    @classmethod
    def of(cls, trainer: Trainer, validation: str) -> "Outcome":
        spec = trainer.spec.replace({"eval_data": validation})
        examples = prepare_eval_data(spec, trainer.renderer, 512, ignore_progress).examples
        tokenized = examples.tokenized(range(len(examples)))
        scores = score(trainer.model.eval(), spec, tokenized, lambda _: None)
        trainer.model.train()
        references = [labels[labels >= 0].tolist() for _, labels in tokenized]
        mean_tokens = np.mean(list(map(len, references)))
        exact = [one.argmax_ids == reference for one, reference in zip(scores, references, strict=True)]
        return cls([round(one.loss / mean_tokens, 5) for one in scores], exact)

    def against(self, reference: "Outcome", task: str) -> str:
        """Return the task's score, and its difference from the reference's with a paired 95% interval."""
        is_loss = TASKS[task][0] == "chat"
        own, other = (np.array(one.losses if is_loss else one.exact, float) for one in (self, reference))
        margin = 1.96 * (own - other).std(ddof=1) / np.sqrt(len(own))
        style = ".3f" if is_loss else ".1%"
        return f"{own.mean():{style}} ({own.mean() - other.mean():+{style}} ± {margin:{style}})"


class Results:
    """Keeps outcomes in a file, so that a long benchmark can be run in parts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> dict[str, Outcome]:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        return {record.pop("name"): Outcome(**record) for record in map(json.loads, lines)}

    def add(self, name: str, outcome: Outcome) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"name": name, **asdict(outcome)}) + "\n")
