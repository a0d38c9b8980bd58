"""Two real fine-tunes through the commands, for one epoch each, on the corpus at FINETUNE_CORPUS."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
import transformers

import offline
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data.prepare import prepare_eval_data
from finetune_engine.data.render import Renderer
from finetune_engine.data.split import sample
from finetune_engine.runs.state import RunState
from finetune_engine.util.progress import ignore_progress
from support.helpers import cli_json, load_result

DATA = offline.corpus() / "data"


def timed(*arguments: object) -> dict:
    began = time.monotonic()
    result = cli_json(*arguments)
    print(f"{arguments[0]}: {time.monotonic() - began:.0f} s", flush=True)
    return result


def banking77(run: Path) -> None:
    """A fifth of the 10,003 rows, for one epoch."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    settings = ["--set=data_fraction=0.2", "--set=epochs=1", "--set=batch_size=8", "--set=eval_fraction=0.15"]
    timed("train", "--model", model, "--data", DATA / "banking77_train.csv", *settings, "--out", run)
    state = RunState.read(RunFolder.open(run))
    stepping = sum(step.seconds for step in state.steps.values()) / (state.end.time - state.start.time)
    print(
        f"{state.start.train_examples} examples; evaluating and saving took {1 - stepping:.1%} of the run", flush=True
    )
    outcome = timed("eval", run, "--data", DATA / "banking77_test.csv")
    print(outcome["summary"])
    for name in ("accuracy", "macro_f1", "calibration_error", "invented_labels", "general_loss"):
        print(f"{name}: {outcome['base'][name]:.3f} for the base, and {outcome['tuned'][name]:.3f} tuned")


def wikitext(run: Path, rows: int = 32) -> None:
    """A fifth of the text, for one epoch, and a sample of the other's windows."""
    model, valid = "distilbert/distilgpt2", DATA / "wikitext2_valid.txt"
    timed(
        "train",
        "--model",
        model,
        "--data",
        DATA / "wikitext2_test.txt",
        "--set=data_fraction=0.2",
        "--set=epochs=1",
        "--out",
        run,
    )
    outcome, folder = timed("eval", run, "--data", valid, "--rows", rows), RunFolder.open(run)
    spec = folder.read_spec().replace({"eval_data": str(valid)})
    windows = prepare_eval_data(spec, Renderer.load(folder.model_dir, spec), spec.max_length, ignore_progress).examples
    windows = sample(windows, rows, spec.seed)
    for name, plain in (
        ("base", transformers.AutoModelForCausalLM.from_pretrained(model)),
        ("tuned", load_result(folder)),
    ):
        with torch.no_grad():
            ids = [torch.tensor(windows.tokens(number)[0])[None] for number in range(rows)]
            loss = sum(plain(one, labels=one).loss.item() * (one.numel() - 1) for one in ids) / sum(
                one.numel() - 1 for one in ids
            )
        scores = outcome[name]
        print(f"{name}: perplexity {scores['perplexity']:.2f}, loss {scores['loss']:.6f}, in transformers {loss:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["banking77", "wikitext"])
    parser.add_argument("--keep", type=Path, metavar="RUN", help="Keep the run in this folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FINETUNE_HOME"] = scratch
        {"banking77": banking77, "wikitext": wikitext}[arguments.task](arguments.keep or Path(scratch, "run"))
