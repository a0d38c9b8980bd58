"""TRL's side of the comparison: `python trl_side.py JOB.json` trains, and prints its figures as the last line."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times = [time.time()]

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())


def train(job: dict[str, Any]) -> dict[str, float]:
    """Examples that are already tokens and labels make both sides train on exactly the same."""
    precision, clock = job["precision"], Clock()
    # Full training in fp16 needs fp32 weights, on either side.
    stored = "fp32" if (precision, job["method"]) == ("fp16", "full") else precision
    settings = {
        "per_device_train_batch_size": job["batch_size"],
        "num_train_epochs": 1,
        "max_length": None,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "model_init_kwargs": {"dtype": {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[stored]},
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | job["settings"]
    settings["gradient_accumulation_steps"] = job["batch_size"] // settings["per_device_train_batch_size"]
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job["method"] == "lora" else None
    with tempfile.TemporaryDirectory() as scratch:
        trl.SFTTrainer(
            job["model"],
            trl.SFTConfig(scratch, **settings),
            train_dataset=datasets.Dataset.from_list(job["examples"]),
            peft_config=adapter,
            callbacks=[clock],
        ).train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": clock.times[-1] - clock.times[0],
        "first_step_at": clock.times[1],
        "peak_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else resident,
    }


if __name__ == "__main__":
    print(json.dumps(train(json.loads(Path(sys.argv[1]).read_text()))))
