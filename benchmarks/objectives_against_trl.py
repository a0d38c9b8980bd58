"""Our DPO and GRPO against tuned TRL on the CPU, each run in a fresh process, on the corpus at FINETUNE_CORPUS."""

import argparse
import json
import os
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import offline
import contest
from against_trl import MODEL, execute
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.state import RunState
from finetune_engine.util.units import format_bytes
from support import tiny

BATCH_SIZE = 4
GROUP_SIZE = 8
REPLY_TOKENS = 48
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
REWARD = "def variety(completions, **_):\n    return [len(set(reply[0]['content'])) / 100 for reply in completions]\n"
"""Replies nearly always differ in it, so every one of them is trained on."""
TRL_CANDIDATES = {
    "dpo": {"1 pair a pass": 1, "2 pairs a pass": 2},
    "grpo": {"8 replies a pass": 8, "32 replies a pass": 32},
}


def rows_for(objective: str, steps: int, max_characters: int) -> list[dict[str, Any]]:
    def message(turn: dict[str, str]) -> dict[str, str]:
        return {"role": ROLES[turn["from"]], "content": turn["value"]}

    data = offline.corpus() / "data"
    if objective == "grpo":
        problems = map(json.loads, (data / "gsm8k_train_head.jsonl").read_text("utf-8").splitlines())
        rows = [{"prompt": [{"role": "user", "content": problem["question"]}]} for problem in problems]
    else:
        rows = [
            {"prompt": list(map(message, row["conversations"]))}
            | {key: [message(row[key])] for key in ("chosen", "rejected")}
            for row in json.loads((data / "preference_chosen_rejected.json").read_bytes())
            if row["chosen"] != row["rejected"]
        ]
    short_enough = [row for row in rows if len(json.dumps(row, ensure_ascii=False)) <= max_characters]
    return random.Random(0).sample(short_enough, steps * BATCH_SIZE)


def run_ours(objective: str, data: Path, scratch: Path) -> contest.Result:
    folder = RunFolder.at(scratch / "run")
    shutil.rmtree(folder.path, ignore_errors=True)
    settings = {"objective": objective, "batch_size": BATCH_SIZE, "epochs": 1, "eval_fraction": 0, "max_length": 8192}
    if objective == "grpo":
        settings |= {"reward": f"{scratch / 'reward.py'}:variety", "max_reply_tokens": REPLY_TOKENS}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    began, _ = execute("-m", "finetune_tui", "train", "--model", MODEL, "--data", data, *flags, "--out", folder.path)
    result = contest.our_result(folder, began)
    if objective == "dpo":
        return result
    # Our check of the reward has sampled the first step's replies already, so that step is left out on both sides.
    first, *_, last = RunState.read(folder).steps.values()
    return result._replace(seconds=last.time - first.time)


def run_trl(objective: str, data: Path, scratch: Path, rows_a_pass: int) -> contest.Result:
    sizes = (BATCH_SIZE, GROUP_SIZE, REPLY_TOKENS, rows_a_pass)
    script = Path(__file__).with_name("trl_objectives_side.py")
    began, printed = execute(script, objective, MODEL, data, scratch / "reward.py", *sizes)
    return contest.trl_result(json.loads(printed.splitlines()[-1]), began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRL_CANDIDATES, default=list(TRL_CANDIDATES))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--max-characters", type=int, default=2000, help="On long pairs, TRL needs minutes a step.")
    arguments = parser.parse_args()
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])  # The timed runs are offline.
    with tempfile.TemporaryDirectory() as name:
        os.environ["FINETUNE_HOME"] = name
        scratch = Path(name)
        (scratch / "reward.py").write_text(REWARD)
        for objective in arguments.only:
            records = rows_for(objective, arguments.steps, arguments.max_characters)
            data = tiny.write_jsonl(scratch / f"{objective}.jsonl", records)
            contenders = {"Ours": partial(run_ours, objective, data, scratch)}
            for label, rows in TRL_CANDIDATES[objective].items():
                contenders[f"TRL, {label}"] = partial(run_trl, objective, data, scratch, rows)
            results = contest.take_turns(contenders, arguments.rounds)
            for label, result in results.items():
                print(
                    f"{objective}, {label}: {result.seconds:.1f} s, {result.seconds / results['Ours'].seconds:.2f}",
                    f"times ours; {format_bytes(result.peak_bytes)}; {result.to_first_step:.0f} s to the first step",
                    flush=True,
                )


if __name__ == "__main__":
    main()
