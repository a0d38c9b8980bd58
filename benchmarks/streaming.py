"""Trains LoRA on a random model with 4 GB of fp32 weights, resident and then streamed from disk, and compares them.

The two runs differ in streaming alone. Both checkpoint every layer, as a plan does before it resorts to streaming.
"""

import argparse
import contextlib
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import offline
from finetune_engine.contract.spec import parse_assignments
from finetune_engine.hardware import detect
from finetune_engine.runs.launch import plan_launch
from finetune_engine.runs.state import RunState
from private_memory import peak_private_bytes
from support import tiny
from support.helpers import losses, plan_folder

SHAPE = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 36, "vocab_size": 32_000}
SETTINGS = {"method": "lora", "max_steps": 5, "batch_size": 2, "eval_fraction": 0, "replay": 0}
EXAMPLE_CHARACTERS = 200
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Measured(NamedTuple):
    private_bytes: int
    seconds: float
    state: RunState


def measure(name: str, model: Path, data: Path, **settings: object) -> Measured:
    """Time the training process from its start to its end."""
    folder = plan_folder(Path(name), model, data, **SETTINGS | settings)
    launch = plan_launch(folder, folder.read_spec(), detect())
    began = time.monotonic()
    process = psutil.Popen(launch.command(), env=os.environ | launch.environment(), **QUIET)
    peak = peak_private_bytes(process, lambda: [process, *process.children(recursive=True)])
    measured = Measured(peak, time.monotonic() - began, RunState.read(folder))
    steps = sum(step.seconds for step in measured.state.steps.values())
    print(f"{name}: {peak / 1e9:.2f} GB of private memory, {measured.seconds:.0f} s in all, {steps:.1f} s in steps")
    return measured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="Settings for both runs.")
    shared = {"activation_checkpointing": True, **parse_assignments(parser.parse_args().settings)}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["FINETUNE_HOME"] = scratch
        heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
        base = tiny.build_model(Path("base"), initializer_range=0.02, max_position_embeddings=1024, **heads, **SHAPE)
        print(f"The base has {sum(file.stat().st_size for file in base.glob('*.safetensors')) / 1e9:.2f} GB of weights")
        half = EXAMPLE_CHARACTERS // 2
        paragraphs = random.Random(0).sample([one for one in offline.prose() if len(one) > 2 * half], 10)
        pairs = offline.save_pairs([(one[:half], one[half : 2 * half]) for one in paragraphs], Path("pairs.jsonl"))
        resident = measure("resident", base, pairs, **shared)
        streamed = measure("streamed", base, pairs, stream_layers=True, **shared)
        difference = max(abs(a - b) for a, b in zip(losses(resident.state), losses(streamed.state), strict=True))
        print(f"Streaming took {streamed.seconds / resident.seconds:.2f} times as long.", end=" ")
        print(f"The losses differ by {difference:.1e} at most.")
