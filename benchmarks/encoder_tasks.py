"""Real runs with no model and no setting, scored on public test sets, and `predict` against sentence-transformers.

The scores are computed from `predict`'s file, by scikit-learn, SciPy and seqeval, and must equal those of `eval`.
A run that an earlier call has left in the folder is scored again, and not trained again.
"""

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import offline
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.state import RunState
from support import tiny
from support.helpers import COMMAND, cli_json

DATA = offline.corpus() / "data"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
FILES = {
    "banking77": "banking77_{}.csv",
    "goemotions": "goemotions_{}.csv",
    "stsb": "stsb_{}.csv",
    "wnut17": "wnut17_{}.conll",
}
PEER = """
import csv, json, sys, sentence_transformers
rows = list(csv.DictReader(open(sys.argv[2], newline="", encoding="utf-8-sig")))
logits = sentence_transformers.SentenceTransformer(sys.argv[1]).encode([row["text"] for row in rows])
labels = json.load(open(sys.argv[1] + "/head.json"))["labels"]
print(sum(labels[best] == row["category"] for best, row in zip(logits.argmax(1), rows)) / len(rows))
"""

Rows = list[dict[str, str]]


def read(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def tickets(seed: int) -> list[tuple[str, ...]]:
    return random.Random(seed).sample([tuple(row.values()) for row in read(DATA / "banking77_train.csv")], 2000)


def write_tickets(path: Path, rows: list[tuple[str, ...]]) -> Path:
    return tiny.write_csv(path, rows, ("text", "category"))


def train(run: Path, data: Path, *flags: str) -> None:
    if not run.exists():
        began = time.perf_counter()
        subprocess.run([*COMMAND, "train", "--data", data, *flags, "--out", run], check=True, capture_output=True)
        print(f"`train` took {time.perf_counter() - began:.0f} s")
    for one in RunState.read(RunFolder.open(run)).candidates:
        print(f"  {one.name} ({one.method}): {one.score_text}, {one.seconds:.0f} s")


def score_of(name: str, rows: Rows) -> float:
    given = [row["prediction"] for row in rows]
    if name == "banking77":
        return accuracy_score([row["category"] for row in rows], given)
    if name == "stsb":
        return spearmanr([float(row["score"]) for row in rows], list(map(float, given)))[0]
    if name == "goemotions":
        wanted = [row["labels"].split(",") for row in rows]
        binarise = MultiLabelBinarizer().fit(wanted).transform
        return f1_score(binarise(wanted), binarise(list(map(json.loads, given))), average="macro", zero_division=0)
    blocks = re.split(r"\n\s*\n", (DATA / "wnut17_test.conll").read_text().strip())
    wanted = [[line.split("\t")[1] for line in block.split("\n")] for block in blocks]
    return entity_f1(wanted, [tags_of(row["text"], json.loads(row["prediction"])) for row in rows])


def tags_of(text: str, spans: list[dict]) -> list[str]:
    words = [word.span() for word in re.finditer("[^ ]+", text)]
    tags = ["O"] * len(words)
    for span in spans:
        inside = [index for index, (start, end) in enumerate(words) if start < span["end"] and end > span["start"]]
        for index in inside:
            tags[index] = f"{'IB'[index == inside[0]]}-{span['label']}"
    return tags


def quality(folder: Path, name: str, seed: int | None, with_eval: bool) -> None:
    run = folder / (name if seed is None else f"{name}-{seed}")
    data, test = (DATA / FILES[name].format(split) for split in ("train", "test"))
    train(run, data if seed is None else write_tickets(run.with_suffix(".csv"), tickets(seed)))
    out = folder / f"{run.name}-predicted.csv"
    out.unlink(missing_ok=True)
    cli_json("predict", run, test, "--out", out)
    print(f"{run.name}: {score_of(name, read(out)):.4f} from predict's file")
    if with_eval:
        report = cli_json("eval", run, "--data", test)
        print(report["summary"], report["comparison"]["tuned"], report["baselines"], *report["notices"], sep="\n")
        print({name: report["tuned"][name] for name in ("calibration_error", "unattended")})


def audit(folder: Path) -> None:
    rows, chooser = tickets(0), random.Random(1)
    labels = sorted({label for _, label in rows})
    planted = set(chooser.sample(range(len(rows)), 100))
    for index in planted:
        rows[index] = (rows[index][0], chooser.choice([label for label in labels if label != rows[index][1]]))
    train(folder / "planted", write_tickets(folder / "planted.csv", rows))
    began = time.perf_counter()
    suspects = cli_json("audit", folder / "planted", "--rows", 150)["suspects"]
    found = len({rows[index] for index in planted} & {(one["prompt"], one["reference"]) for one in suspects})
    print(f"{found} of the 100 planted errors are among the first 150, after {time.perf_counter() - began:.0f} s")


def timed(command: list) -> tuple[float, list[float], str]:
    """Return a command's seconds, the MiB of its processes at each quarter of that time, and its output."""
    began = time.perf_counter()
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    readings = []
    while process.poll() is None:
        try:
            readings.append(sum(one.memory_info().rss for one in (process, *process.children(True))) / 2**20)
        except psutil.Error:
            continue
        time.sleep(0.25)
    quarters = [round(max(readings[: len(readings) * quarter // 4])) for quarter in (1, 2, 3, 4)]
    return time.perf_counter() - began, quarters, process.stdout.read()


def speed(folder: Path, count: int) -> None:
    """The rows are banking77's test rows, each with two digits that make it differ from its copies."""
    run, export, out = folder / "mini-lm", folder / "mini-lm-export", folder / "many-predicted.csv"
    train(run, write_tickets(folder / "mini-lm.csv", tickets(0)), "--model", MINI_LM, "--set", "method=head")
    if not export.exists():
        cli_json("export", run, "--format", "merged", "--out", export)
    test = read(DATA / "banking77_test.csv")
    rows = [(f"{row['text']} {copy}", row["category"]) for copy in range(count // len(test) + 1) for row in test]
    data = write_tickets(folder / "many.csv", random.Random(0).sample(rows, count))
    out.unlink(missing_ok=True)
    ours, memory, _ = timed([*COMMAND, "predict", run, data, "--out", out])
    print(f"predict: {ours:.0f} s, accuracy {score_of('banking77', read(out)):.4f}, peak MiB by quarter {memory}")
    theirs, memory, accuracy = timed([sys.executable, "-c", PEER, export, data])
    print(f"encode: {theirs:.0f} s, accuracy {float(accuracy):.4f}, peak MiB by quarter {memory}; {theirs / ours:.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*FILES, "audit", "speed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, metavar="SEED", help="Train on 2,000 rows of banking77.")
    parser.add_argument("--eval", action="store_true", help="Also run `eval`, for the baselines and the intervals.")
    parser.add_argument("--rows", type=int, default=100_000, help="The rows for `speed`.")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.name == "audit":
        audit(options.folder)
    elif options.name == "speed":
        speed(options.folder, options.rows)
    else:
        quality(options.folder, options.name, options.sample, options.eval)
