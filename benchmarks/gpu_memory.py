"""The planner against a real card: memory and speed, up to an 8B model, also as if the card were smaller."""

import gc
import random
import shutil
from pathlib import Path

import torch
from rich.table import Table

import offline
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.plan.memory import CONTEXT_BYTES
from finetune_engine.plan.timing import step_seconds
from finetune_engine.runs.create import create_run
from finetune_engine.train.reporter import Reporter
from finetune_engine.train.run import build_loop
from finetune_engine.train.strategies.base import Strategy
from finetune_engine.units import GIB
from helpers import plan_for

_MOST_UNDER = 0.1
CONFIGS = {"0.5B": offline.QWEN2_05B, "1B": offline.LLAMA32_1B, "8B": offline.LLAMA3_8B}
CASES: list[tuple[str, int | None, dict[str, object]]] = [
    ("0.5B", 15, {"method": "full", "precision": "fp16"}),
    ("0.5B", None, {"method": "lora", "activation_checkpointing": True}),
    ("1B", 15, {"method": "full"}),
    ("1B", 22, {"method": "full"}),
    ("1B", 15, {"method": "lora", "precision": "fp16"}),
    ("1B", None, {"method": "qlora"}),
    ("8B", 15, {"method": "qlora", "precision": "fp16"}),
    ("8B", 22, {"method": "lora"}),
    ("8B", 22, {"method": "qlora"}),
    ("8B", None, {"method": "lora"}),
    ("8B", None, {"method": "full"}),
]


def memory_table(scratch: Path) -> tuple[Table, bool]:
    """Also whether every plan ran as it was made, in no more memory than a tenth over its estimate."""
    text, draw, passed = "\n\n".join(offline.prose()), random.Random(0), True
    spans = [(draw.randrange(len(text) - 3000), draw.randint(300, 2000)) for _ in range(64)]
    data = offline.save_pairs(
        [(text[at : at + n // 2], text[at + n // 2 : at + n]) for at, n in spans], scratch / "long.jsonl"
    )
    table = Table(
        "Run", "Budget", "Recomputed", "Tensors GiB", "Predicted", "Reserved GiB", "Predicted", "Step s", "Predicted"
    )
    for size, cap, settings in CASES:
        name = " ".join(map(str, [size, *settings.values(), *([f"in {cap} GiB"] if cap else [])]))
        model = offline.save_model(CONFIGS[size], scratch / size)
        try:
            cells, error = _run(model, data, cap, settings, RunFolder.at(scratch / "measured"))
            table.add_row(name, *cells)
            print(name, *cells, flush=True)  # In case a time limit ends this before the table is whole.
            passed &= error > -_MOST_UNDER
        except torch.OutOfMemoryError:
            table.add_row(name, "out of memory")
            passed = False
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    return table, passed


def _run(
    model: Path, data: Path, cap: int | None, settings: dict[str, object], folder: RunFolder
) -> tuple[list[str], float]:
    """The table's cells, and the error in the tensors' peak."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    shutil.rmtree(folder.path, ignore_errors=True)
    box, whole = detect(), torch.cuda.get_device_properties(0).total_memory
    room = min(whole, cap * GIB) if cap else whole
    box = box.model_copy(update={"gpus": [box.gpus[0].model_copy(update={"free_bytes": room})]})
    torch.cuda.set_per_process_memory_fraction((room - CONTEXT_BYTES["cuda"]) / whole)
    plan = plan_for(model, data, box, batch_size=16, max_steps=4, eval_fraction=0, **settings)
    if (option := plan.recommended) is None:
        return ["does not fit"], -1 if room < whole else 0  # Under its cap, every case is meant to.
    create_run(folder, plan, option, box)
    loop = build_loop(folder, option.spec, Strategy(torch.device("cuda", 0)), Reporter(folder, is_silent=True))
    loop.stepper.rehearse(loop.data.train, loop.updater)
    seconds = sorted(loop.stepper.train(loop.data.train, step, loop.updater).seconds for step in range(1, 5))[1]
    tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return [
        *(str(option.spec.micro_batch_tokens), str(option.spec.checkpointed_layers(plan.model.layers))),
        *(f"{tensors / GIB:.2f}", f"{option.memory.tensors / tensors - 1:+.1%}"),
        *(f"{reserved / GIB:.2f}", f"{(option.memory.total - CONTEXT_BYTES['cuda']) / reserved - 1:+.1%}"),
        *(f"{seconds:.2f}", f"{step_seconds(option.spec, plan.model, plan.workload, box):.2f}"),
    ], option.memory.tensors / tensors - 1
