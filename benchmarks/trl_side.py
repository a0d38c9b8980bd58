"""TRL's side of the comparison: `python trl_side.py JOB.json` trains, and prints its figures as the last line."""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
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


def train(job: dict[str, Any], callbacks: Sequence[transformers.TrainerCallback] = ()) -> dict[str, Any]:
    """Train with TRL, and return its figures. Examples that are already tokens and labels are taken as they are."""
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
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job["method"] != "full" else None
    quantization = None
    if job["method"] == "qlora":
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=settings["model_init_kwargs"]["dtype"],
        )
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trl.SFTTrainer(
            job["model"],
            trl.SFTConfig(scratch, **settings),
            train_dataset=datasets.Dataset.from_list(job["examples"]),
            peft_config=adapter,
            quantization_config=quantization,
            callbacks=[clock, *callbacks],
        )
        trainer.train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": clock.times[-1] - clock.times[0],
        "first_step_at": clock.times[1],
        "steps_ended_at": clock.times[1:],
        "logs": trainer.state.log_history,
        "peak_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else resident,
    }


if __name__ == "__main__":
    print(json.dumps(train(json.loads(Path(sys.argv[1]).read_text()))))
