"""Exports an adapter on a random model with 3 GB of weights, and prints each command's peak of private memory."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import torch

import offline
from finetune_engine.util.units import format_bytes
from private_memory import peak_private_bytes
from support import tiny
from support.helpers import COMMAND, cli

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 17, "vocab_size": 128_256}


def measure(*arguments: str) -> None:
    began = time.monotonic()
    process = psutil.Popen([*COMMAND, "export", "run", *arguments], stderr=subprocess.DEVNULL)
    peak = peak_private_bytes(process, lambda: [process, *process.children(recursive=True)])
    print(f"export {' '.join(arguments)}: {format_bytes(peak)} in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["FINETUNE_HOME"] = scratch
        base = tiny.build_model(
            Path("base"), dtype=torch.bfloat16, initializer_range=0.02, num_attention_heads=16, **SHAPE
        )
        print(f"The base has {format_bytes((base / 'model.safetensors').stat().st_size)} of weights", flush=True)
        data = offline.save_pairs(tiny.PAIRS[:2], Path("pairs.jsonl"))
        settings = [f"--set={one}" for one in ("max_steps=1", "precision=bf16", "forward=plain", "replay=0")]
        cli("train", "--model", base, "--data", data, "--out", "run", *settings)
        measure("--format=merged", "--out=merged", "--check-seconds=0")
        shutil.rmtree("merged")
        measure("--format=merged", "--out=checked")
        measure("--format=gguf", "--out=gguf", "--check-seconds=0")
