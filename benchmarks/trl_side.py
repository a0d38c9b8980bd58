"""TRL's side of the comparison: `python trl_side.py JOB.json` trains, and prints its metrics as the last line."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import TypedDict

import datasets
import peft
import torch
import transformers
import trl

LORA_RANK = 16
LORA_ALPHA = 32
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Job(TypedDict):
    model: str
    method: str
    precision: str
    batch_size: int
    examples: list[dict[str, object]]
    """Rows in any of TRL's formats. Those that are already tokens and labels are taken as they are."""
    settings: dict[str, object]
    """`SFTConfig` options, which override the ones in `training_arguments`."""


def training_arguments(job: Job) -> dict[str, object]:
    """Return the `SFTConfig` options for one epoch that saves and reports nothing."""
    arguments = {
        "per_device_train_batch_size": job["batch_size"],
        "num_train_epochs": 1,
        "max_length": None,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": job["precision"] == "bf16",
        "fp16": job["precision"] == "fp16",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | job["settings"]
    return arguments | {"gradient_accumulation_steps": job["batch_size"] // arguments["per_device_train_batch_size"]}


def create_trainer(job: Job, output_folder: str) -> trl.SFTTrainer:
    """Load the job's model, and return a trainer for it."""
    # Full training in fp16 needs fp32 weights, on either side.
    dtype = torch.float32 if (job["precision"], job["method"]) == ("fp16", "full") else DTYPES[job["precision"]]
    adapter = None
    if job["method"] != "full":
        adapter = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    quantization = None
    if job["method"] == "qlora":
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return trl.SFTTrainer(
        job["model"],
        trl.SFTConfig(output_folder, **{"model_init_kwargs": {"dtype": dtype}} | training_arguments(job)),
        train_dataset=datasets.Dataset.from_list(job["examples"]),
        peft_config=adapter,
        quantization_config=quantization,
    )


def train_and_time(trainer: transformers.Trainer) -> list[float]:
    """Train, and return the time at which training began, followed by the time at which each step ended."""
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            times.append(time.time())

        def on_step_end(self, *_: object, **__: object) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.time())

    trainer.add_callback(Clock())
    trainer.train()
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as output_folder:
        trainer = create_trainer(json.loads(Path(sys.argv[1]).read_text()), output_folder)
        began_at, *ended_at = train_and_time(trainer)
    resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    metrics = {
        "seconds": ended_at[-1] - began_at,
        "first_step_at": ended_at[0],
        "steps_ended_at": ended_at,
        "logs": trainer.state.log_history,
        "peak_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else resident_bytes,
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
