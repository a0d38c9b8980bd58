"""Everything that only a GPU can show, with no network. Allow it half an hour.

It exits with 1 if a check fails. The shares of the copy rate and the race with TRL are printed, for you to judge.
"""

import argparse
import contextlib
import gc
import io
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

import offline
from adamw_speed import speed_table
from bf16_quality import quality_table
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.infer.chat import reply
from finetune_engine.infer.loading import RunModels
from finetune_engine.plan.memory import CONTEXT_BYTES
from finetune_engine.protocol import ignore_progress
from finetune_engine.runs.create import create_run
from finetune_engine.runs.state import RunState
from finetune_engine.train.precision_trials import compare_precisions
from finetune_engine.train.run import train
from finetune_engine.units import format_bytes
from finetune_tui.views.precision import precision_view
from gpu_memory import memory_table
from helpers import plan_for

ROOT = Path(__file__).resolve().parents[1]
DEVICE = torch.device("cuda", 0)
SET_UPS: list[dict[str, object]] = [
    *({"method": method, "precision": p} for method in ("full", "lora", "qlora") for p in ("fp32", "bf16", "fp16")),
    {"method": "full", "precision": "tf32"},
    {"method": "full", "optimizer_state": "bf16"},
    {"method": "full", "gradient_sum": "fp32", "activation_checkpointing": True},
    *({"method": "full", "optimizer": optimizer} for optimizer in ("torch", "8bit", "paged_8bit")),
    {"method": "qlora", "quant.bits": 8},
]
console = Console(width=140)


def check_tests(_: Path) -> bool:
    pytest = [sys.executable, "-m", "pytest", "-v", "--durations=5", "--tb=short", "-p", "no:cacheprovider"]
    runs = {"Tests on the GPU": [*pytest, "tests/kernels/test_adamw.py", "tests/gpu"]}
    if shutil.which("compute-sanitizer"):
        quick = [*pytest, "tests/kernels/test_adamw.py", "-k", "resumed and compiled"]
        for tool in ("memcheck", "racecheck"):
            options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name=regex=^(update|sum_squares)_"]
            runs[f"compute-sanitizer {tool}"] = ["compute-sanitizer", *options, *quick]
    else:
        console.print("compute-sanitizer is not installed, so it was not run.")
    passed = True
    for name, command in runs.items():
        # Without torch's own allocator, every tensor has bounds that the sanitizer can see.
        bounds = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if "memcheck" in name else {}
        environment = os.environ | {"FINETUNE_TEST_DEVICE": "cuda"} | bounds
        print(name, flush=True)
        passed &= subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0
    return passed


def check_speed(_: Path) -> bool:
    return _shown(*speed_table(DEVICE))


def check_quality(_: Path) -> bool:
    return _shown(*quality_table(DEVICE))


def check_training(scratch: Path) -> bool:
    """Real steps on a model of Qwen2-0.5B's shape with random weights, and then a reply from each result."""
    model = offline.save_model(offline.QWEN2_05B, scratch / "model")
    data = offline.save_pairs([(text[:60], text[60:400]) for text in offline.prose()], scratch / "data.jsonl")
    box, passed = detect(), True
    table = Table("Set-up", "First loss", "Last loss", "Tokens/s", "Peak", "Predicted", "Result", title="8 steps")
    for set_up in SET_UPS:
        plan = plan_for(model, data, box, max_steps=8, learning_rate=1e-4, eval_fraction=0, **set_up)
        option, folder = plan.require_recommended(), RunFolder.at(scratch / "run")
        create_run(folder, plan, option, box)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with contextlib.redirect_stdout(io.StringIO()):
            train(folder, "cuda")
        state, name = RunState.read(folder), " ".join(f"{key}={value}" for key, value in set_up.items())
        steps = list(state.steps.values())
        if failure := state.failure():
            table.add_row(name, *[""] * 5, failure.cause)
        else:
            cancelled = threading.Event()
            cancelled.set()  # One token shows that the result loads and runs.
            reply(RunModels(folder, None, ignore_progress), [{"role": "user", "content": "Hi"}], len, cancelled)
            speed = sum(step.tokens for step in steps[2:]) / sum(step.seconds for step in steps[2:])
            numbers = [f"{steps[0].loss:.3f}", f"{steps[-1].loss:.3f}", f"{speed:,.0f}"]
            memory = [format_bytes(state.end.peak_bytes), format_bytes(option.memory.total - CONTEXT_BYTES["cuda"])]
            table.add_row(name, *numbers, *memory, " ".join(n for n in state.notices if "AdamW" in n) or "ok")
        passed &= failure is None and steps[-1].loss < steps[0].loss
        shutil.rmtree(folder.path)
    console.print(table)
    spec = plan_for(model, data, box, method="full").require_recommended().spec
    console.print(precision_view(compare_precisions(spec, ignore_progress)))
    return passed


def check_against_trl(scratch: Path) -> bool:
    from gpu_against_trl import comparison_tables  # Only this check needs trl.

    for table in comparison_tables(scratch):
        console.print(table)
    return True


def check_memory(scratch: Path) -> bool:
    return _shown(*memory_table(scratch))


def _shown(table: Table, passed: bool) -> bool:
    console.print(table)
    return passed


CHECKS = {
    "tests": check_tests,
    "speed": check_speed,
    "quality": check_quality,
    "training": check_training,
    "memory": check_memory,
    "trl": check_against_trl,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    names = parser.parse_args().only
    # The checks run in this process, and so on one card.
    os.environ["CUDA_VISIBLE_DEVICES"] = next((gpu.uuid for gpu in detect().gpus), "")
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # As a launch sets it.
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.")
    transformers.logging.disable_progress_bar()
    console.print(f"{torch.cuda.get_device_name(DEVICE)}, torch {torch.__version__}")
    results = Table("Check", "Result", "Seconds")
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FINETUNE_HOME"] = scratch
        for name in names:
            began = time.monotonic()
            try:
                result = CHECKS[name](Path(scratch))
            except Exception:  # The later checks are still worth their results.
                console.print_exception(max_frames=4)
                result = False
            results.add_row(name, "passed" if result else "FAILED", f"{time.monotonic() - began:.0f}")
            passed &= result
    console.print(results)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
