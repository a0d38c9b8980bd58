"""Train LoRA on base models, with the demo's data, and count the learnt replies that stop where they should."""

import csv
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from finetune_engine.contract.presets import demo_settings
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.infer.chat import reply
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.files import fetch_weights
from finetune_engine.util.progress import ignore_progress

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DATA = Path(demo_settings()["data"])


def with_unlearnt_template(model: str, folder: Path) -> str:
    """A copy that carries a template whose end token it never saw, as Qwen's base models do."""
    shutil.copytree(fetch_weights(Spec(model=model), ignore_progress).path, folder)
    (folder / "chat_template.jinja").write_text(CHATML)
    return str(folder)


def measure(name: str, model: str, out: Path) -> None:
    command = [sys.executable, "-m", "finetune_tui", "train", "--model", model, "--data", str(DATA), "--out", str(out)]
    subprocess.run([*command, "--set", "method=lora"], check=True, capture_output=True)
    models = RunModels(RunFolder.open(out), None, ignore_progress)
    rows = list(csv.DictReader(DATA.read_text().splitlines()))[:24]
    stopped = exact = 0
    for row in rows:
        pieces: list[str] = []
        notices = reply(
            models, [{"role": "user", "content": row["question"]}], pieces.append, threading.Event()
        ).notices
        stopped += not notices
        exact += "".join(pieces) == row["answer"]
    print(f"{name}: {stopped} of {len(rows)} replies stop by themselves, {exact} equal the reference", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        smol = "HuggingFaceTB/SmolLM2-135M"
        models = {
            "distilgpt2": "distilbert/distilgpt2",
            "SmolLM2-135M": smol,
            "SmolLM2-135M with ChatML": with_unlearnt_template(smol, Path(scratch, "chatml")),
        }
        for number, (name, model) in enumerate(models.items()):
            measure(name, model, Path(scratch, str(number)))
