"""Us against TRL on a GPU, in one process: a model of Llama-3.2-1B's shape, with random weights."""

import contextlib
import gc
import io
import random
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from torch.nn.attention import SDPBackend, sdpa_kernel

import offline
import contest
import trl_side
from contest import Case, Result, Workload
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.runs.client import Worker
from finetune_engine.runs.create import create_run
from finetune_engine.train.run import train

_BATCH, _STEPS = 16, 8
_T4_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def afresh(work: Callable[[float], Result]) -> Result:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return work(time.time())


def run_ours(workload: Workload, folder: RunFolder, began: float) -> Result:
    shutil.rmtree(folder.path, ignore_errors=True)
    create_run(folder, workload.plan, workload.plan.require_recommended(), detect())
    train(folder, "cuda")
    return contest.our_result(folder, began)


def run_trl(job: dict[str, Any], began: float) -> Result:
    return contest.trl_result(trl_side.train(job), began)


def comparison_tables(scratch: Path) -> Iterator[Table]:
    model, draw = str(offline.save_model(offline.LLAMA32_1B, scratch / "1B")), random.Random(0)
    text = "\n\n".join(offline.prose())
    # A token is about a character here. The lengths are spread like Dolly's.
    starts = [
        (draw.randrange(len(text) - 2000), min(1200, int(draw.lognormvariate(5.2, 0.8)) + 20))
        for _ in range(_BATCH * _STEPS)
    ]
    rows = [(text[at : at + size // 2], text[at + size // 2 : at + size]) for at, size in starts]
    data = offline.save_pairs(rows, scratch / "varied.jsonl")
    cases = [
        Case("bf16, LoRA", model, data, "lora", _BATCH, "bf16"),
        Case("bf16, full", model, data, "full", _BATCH, "bf16"),
        Case("fp16, LoRA, a T4's attention", model, data, "lora", _BATCH, "fp16"),
    ]
    with Worker() as worker:
        workloads = [Workload(case, worker) for case in cases]
    rate = contest.product_rate(torch.device("cuda"), torch.bfloat16)
    candidates = contest.trl_candidates(_BATCH)
    for workload in workloads:
        table = contest.results_table()
        rivals = {f"TRL, {name}": candidates[name] for name in ("16 a pass, grouped", "16 a pass, padding-free")}
        contenders = {"Ours": partial(afresh, partial(run_ours, workload, RunFolder.at(scratch / "contest")))}
        for name, settings in (rivals | {"TRL defaults": {}}).items():
            contenders[name] = partial(afresh, partial(run_trl, workload.trl_job(settings)))
        with sdpa_kernel(_T4_KERNELS) if workload.case.precision == "fp16" else contextlib.nullcontext():
            contest.add_results(table, workload, contest.take_turns(contenders, 3), rate)
        yield table
