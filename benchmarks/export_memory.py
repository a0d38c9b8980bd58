"""Exports an adapter on a random model with 3 GB of weights, and prints each command's peak of private memory."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import torch

import offline
from finetune_engine.util.units import format_bytes
from support import tiny
from support.helpers import COMMAND, cli

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 17, "vocab_size": 128_256}


def private_bytes(process: psutil.Process) -> int:
    """Return the memory of a process and its children that is not mapped from files, which the kernel can drop."""
    statuses = [Path(f"/proc/{one.pid}/status").read_text() for one in (process, *process.children(recursive=True))]
    return 1024 * sum(int(size) for status in statuses for size in re.findall(r"RssAnon:\s+(\d+)", status))


def measure(*arguments: str) -> None:
    began = time.monotonic()
    process = psutil.Popen([*COMMAND, "export", "run", *arguments], stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(OSError, psutil.Error):
            peak = max(peak, private_bytes(process))
        time.sleep(0.02)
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
