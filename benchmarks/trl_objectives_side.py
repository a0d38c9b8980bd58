"""TRL's side of `objectives_against_trl.py`. It trains for one epoch, and prints its metrics as the last line."""

import json
import resource
import runpy
import sys
import tempfile
from pathlib import Path

import datasets
import peft
import torch
import trl

from trl_side import LORA_ALPHA, LORA_RANK, train_and_time


def main() -> None:
    objective, model, data, reward_file = sys.argv[1:5]
    batch_size, group_size, reply_tokens, rows_a_pass = map(int, sys.argv[5:])
    rows_a_step = batch_size * (group_size if objective == "grpo" else 1)
    settings = {
        "per_device_train_batch_size": rows_a_pass,
        "gradient_accumulation_steps": rows_a_step // rows_a_pass,
        "num_train_epochs": 1,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    shared = {
        "train_dataset": datasets.Dataset.from_list(list(map(json.loads, Path(data).read_text().splitlines()))),
        "peft_config": peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"),
    }
    with tempfile.TemporaryDirectory() as folder:
        if objective == "dpo":
            config = trl.DPOConfig(folder, max_length=None, precompute_ref_log_probs=True, **settings)
            trainer = trl.DPOTrainer(model, args=config, **shared)
        else:
            config = trl.GRPOConfig(folder, num_generations=group_size, max_completion_length=reply_tokens, **settings)
            trainer = trl.GRPOTrainer(model, runpy.run_path(reward_file)["variety"], config, **shared)
        began_at, *ended_at = train_and_time(trainer)
    metrics = {
        "seconds": ended_at[-1] - (began_at if objective == "dpo" else ended_at[0]),
        "first_step_at": ended_at[0],
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
