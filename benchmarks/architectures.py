"""Every causal architecture that transformers knows, from planning to a merged model. Name some to try only those.

Each is planned at its default size. Cut down, it then has one step's gradients compared with those of its examples run
one by one in plain transformers, and is trained with each adapter method, chatted with and merged.
The forward path that the planner predicts is compared with the one that the start-up probe chooses.
"""

import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
import threading
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import offline  # noqa: F401  # Puts the tests' helpers on the path.

# isort: split
from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.contract.inference import Sampling
from finetune_engine.export import export_run
from finetune_engine.infer.chat import reply
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.base import REFERENCE_MODE
from finetune_engine.model.structure.facts import describe_model
from finetune_engine.runs.state import RunState
from finetune_engine.util.progress import ignore_progress
from support import gradients, shrinking
from support.helpers import gpu_machine, inspect, plan_for, request_for, train_here, trainer_for

TOLERANCE = 1e-4


class SilentlyWrongError(Exception):
    pass


class Result(NamedTuple):
    outcome: str
    detail: str = ""
    predicted_path: str | None = None
    probed_path: str | None = None
    """Both paths are None for an architecture that did not get as far as the start-up probe's verdict."""


def require_close(what: str, got: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    got_flat, expected_flat = (torch.cat([tensor.flatten() for tensor in tensors]) for tensors in (got, expected))
    if not (error := (got_flat - expected_flat).norm() / expected_flat.norm()) < TOLERANCE:
        raise SilentlyWrongError(f"{what} differ by {error:.1e}")


def print_fallbacks(state: RunState, method: str) -> None:
    """Show what the probe's gradient check switched off, since the run is then right but slower."""
    for notice in state.notices:
        if notice.startswith("The run goes without"):
            print(f"{transformers.AutoConfig.from_pretrained('tiny').model_type}, {method}: {notice}", file=sys.stderr)


def train_in_full(model: Path, data: Path, expected: dict[str, torch.Tensor | None]) -> str:
    """Return the forward path that the start-up probe chooses when it is asked for the fastest."""
    trainer = trainer_for("full", model, data, method="full", forward="packed", **gradients.SETTINGS)
    got = gradients.of_engine(trainer)[1]

    def filled(found: dict[str, torch.Tensor | None]) -> list[torch.Tensor]:
        weights = trainer.optimizer.parameters.items()
        return [torch.zeros_like(weight) if found[name] is None else found[name] for name, weight in weights]

    require_close("gradients", filled(got), filled(expected))
    print_fallbacks(RunState.read(trainer.folder), "full")
    return trainer.model.mode.path


def logits_written_by(model: Any) -> list[torch.Tensor]:
    """Through the cache, where some architectures compute in another way."""
    options = {"max_new_tokens": 3, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.arange(3, 60)[None]
    return list(model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options).logits)


def train_adapter(model: Path, data: Path, method: str) -> None:
    state = train_here(method, model, data, method=method, max_steps=2, learning_rate=1e-2)
    if failure := state.failure():
        raise failure
    print_fallbacks(state, method)
    models, asked = RunModels(state.folder, None, ignore_progress), [{"role": "user", "content": "Grass?"}]
    reply(models, asked, len, threading.Event(), Sampling(max_tokens=4))
    if method == "lora":
        export_run(state.folder, "merged", "merged", ignore_progress, check_seconds=0)
        merged = transformers.AutoModelForCausalLM.from_pretrained("merged").eval()
        with models.using(base=False) as adapted:
            adapted.set_forward_mode(REFERENCE_MODE)  # transformers' own `generate` cannot run packed attention.
            require_close("merged logits", logits_written_by(merged), logits_written_by(adapted.model))


def save_default_config(model_type: str, folder: Path) -> bool:
    """False where transformers itself cannot build a model from it."""
    try:
        transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        with torch.device("meta"):
            transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    except Exception:
        return False
    return True


def try_one(model_type: str) -> Result:
    stage, is_ours = "planning", True
    predicted = probed = None
    try:
        if save_default_config(model_type, large := Path.cwd() / "large"):
            plan_for(large, machine=gpu_machine(80))
        stage, is_ours = "cutting down", False
        model, data = shrinking.build_model(Path.cwd() / "tiny", model_type), gradients.write_rows(Path("rows.jsonl"))
        logits_written_by(transformers.AutoModelForCausalLM.from_pretrained(model))  # Or the cut has broken it.
        expected = gradients.one_by_one(model, inspect(model, data).examples)[1]
        stage, is_ours = "full", True
        probed = train_in_full(model, data, expected)
        predicted = describe_model(request_for(model)).fastest_forward
        for stage in ("lora", "qlora"):
            train_adapter(model, data, stage)
    except SilentlyWrongError as error:
        return Result("WRONG", f"{stage}: {error}", predicted, probed)
    except Exception as error:
        is_foreseen = isinstance(error, FinetuneError) and error.title != "Unexpected error"
        outcome = "not tried" if not is_ours else "refused" if is_foreseen else "crashed"
        return Result(outcome, f"{stage}: {summarise(error)[:200]}", predicted, probed)
    return Result(f"right, {probed}", "", predicted, probed)


def in_a_scratch_folder(model_type: str) -> Result:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stdout(io.StringIO()):
        return try_one(model_type)


def report_agreement(results: dict[str, Result]) -> bool:
    """Print how often the planner predicted the probe's forward path, and return whether it always did."""
    probed = {name: result for name, result in results.items() if result.probed_path}
    missed = {name: result for name, result in probed.items() if result.predicted_path != result.probed_path}
    print(f"The predicted forward path is the probe's for {len(probed) - len(missed)} of {len(probed)}.")
    for name, result in missed.items():
        print(f"{name:28} predicted {result.predicted_path}, but the probe chose {result.probed_path}")
    return not missed


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    print(f"transformers {transformers.__version__}, peft {peft.__version__}")
    names = sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"FINETUNE_HOME": home, "CUDA_VISIBLE_DEVICES": ""}
        in_a_scratch_folder("llama")  # So that each forked process finds the libraries imported.
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            for name, result in zip(names, pool.imap(in_a_scratch_folder, names), strict=True):
                results[name] = result
                print(f"{name:28} {result.outcome:14} {result.detail}", flush=True)
    outcomes = Counter(result.outcome for result in results.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    paths_agree = report_agreement(results)
    sys.exit(outcomes["WRONG"] > 0 or not paths_agree)


if __name__ == "__main__":
    main()
