"""Tests of the merged export, which is loaded with transformers alone, and of what every format refuses."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from finetune_engine.commands import Context
from finetune_engine.commands.export import Export
from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.events import Eval, EventReader
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.export import export_run
from finetune_engine.worker.client import Worker
from support import tiny
from support.exporting import export, trained
from support.helpers import load_result, plan_folder

IDS = torch.arange(2, 60)[None]
SHORT_RUN = {"max_steps": 4, "learning_rate": 1e-2}


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path).eval()


@pytest.mark.parametrize(
    ("architecture", "is_tied", "eos"),
    [
        ("llama", False, "<|im_end|>"),
        ("llama", False, "</s>"),
        ("llama", True, "</s>"),
        ("gpt2", True, "<|im_end|>"),
    ],
)
def test_merged_logits_are_those_of_base_plus_adapter(tmp_path, pairs, architecture, is_tied, eos):
    base = tiny.build_model(tmp_path / "base", architecture, tiny.build_tokenizer(eos=eos), tie_word_embeddings=is_tied)
    stored = (base / "model.safetensors").read_bytes()
    folder = trained("run", base, pairs, method="lora", **SHORT_RUN)
    trains_rows = json.loads((folder.model_dir / "adapter_config.json").read_text())["trainable_token_indices"]
    assert bool(trains_rows) == (eos == "</s>")
    result = export(folder, "merged", "out")

    expected, merged = load_result(folder)(IDS).logits, load("out")
    assert (expected - load(base)(IDS).logits).abs().max() > 0.1
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-4, rtol=0)
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == is_tied
    end = transformers.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("<|im_end|>")
    assert end in torch.tensor(merged.generation_config.eos_token_id)
    assert (base / "model.safetensors").read_bytes() == stored
    assert result["files"] == sorted(path.name for path in Path("out").iterdir())
    assert {"README.md", "chat_template.jinja"} <= set(result["files"])
    assert result["bytes"] == sum(path.stat().st_size for path in Path("out").iterdir())


@pytest.mark.slow
def test_its_greedy_reply_in_plain_transformers_is_that_of_chat(command, model, pairs):
    folder, prompt = trained("run", model, pairs, method="lora", learning_rate=1e-2, max_steps=80), "Colour of coal?"
    export(folder, "merged", "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    asked = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    written = load("out").generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    reply = tokenizer.decode(written, skip_special_tokens=True)
    assert reply == command("chat", "run", "--prompt", prompt).stdout.strip() == "black as night"


@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_weights_have_the_dtype_of_the_bases_files(tmp_path, pairs, method):
    base = tiny.build_model(tmp_path / "base", dtype=torch.bfloat16)
    (base / "config.json").write_text((base / "config.json").read_text().replace("bfloat16", "float32"))
    folder = trained("run", base, pairs, method=method, precision="fp32", **SHORT_RUN)
    export(folder, "merged", "out")
    written, exact = load_file("out/model.safetensors"), load_result(folder).float()
    exact = (exact.merge_and_unload() if method == "lora" else exact).state_dict()
    assert written.keys() == exact.keys()
    for name, tensor in written.items():
        torch.testing.assert_close(tensor, exact[name].bfloat16(), atol=0, rtol=0)


def test_a_full_run_needs_its_base_no_longer(tmp_path, pairs):
    folder = trained("run", tiny.build_model(tmp_path / "base"), pairs, method="full", max_steps=1)
    shutil.rmtree("base")
    assert "the run's own dtype" in export(folder, "merged", "out")["notices"][0]
    assert torch.equal(load("out")(IDS).logits, load_result(folder)(IDS).logits)


def test_qlora_goes_into_the_unquantised_base_and_says_what_that_changes(tmp_path, model, pairs):
    settings = {"method": "qlora", "task": "chat", "replay": 0, "precision": "fp32", "eval_fraction": 0.25}
    folder = trained("run", model, pairs, **settings, **SHORT_RUN)
    report = export(folder, "merged", "out", check_seconds=600)
    assert "merged into the unquantised one" in report["notices"][0]
    torch.testing.assert_close(load("out")(IDS).logits, load_result(folder)(IDS).logits, atol=1e-4, rtol=0)
    recorded = [event.loss for event in EventReader(folder.events_file).read() if isinstance(event, Eval)]
    assert (report["check"]["metric"], report["check"]["run_score"]) == ("loss", pytest.approx(recorded[-1], abs=1e-3))
    assert 0 < abs(report["check"]["export_score"] - report["check"]["run_score"]) < 0.5


@pytest.mark.parametrize(
    ("format", "out", "options", "message"),
    [
        ("merged", "used", {}, "in use"),
        ("gguf", "used", {}, "in use"),
        ("merged", "used/Modelfile", {}, "in use"),
        ("merged", "new", {"system_prompt": "Hi"}, "Only gguf"),
        ("merged", "used/Modelfile/below", {}, "not a folder"),
        ("merged", "", {}, "not a usable path"),
        ("merged", "{run}/model/merged", {}, "training replaces"),
        ("merged", "new", {"quantisation": "q8_0"}, "Only gguf"),
        ("gguf", "new", {"quantisation": "q3"}, "q4_k_m"),
        ("gguf", "new", {"public": True}, "Only an upload"),
        ("tflite", "new", {}, "Unknown format"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, finished_run, format, out, options, message):
    Path("used").mkdir()
    Path("used/Modelfile").write_text("mine")
    with pytest.raises(InputError, match=message):
        export(finished_run, format, out.format(run=finished_run.path), **options)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["Modelfile", "used"]
    assert Path("used/Modelfile").read_text() == "mine"


def test_a_run_without_a_model_is_refused(model, pairs):
    with pytest.raises(InputError, match="no model yet"):
        export(plan_folder("run", model, pairs), "merged", "out")


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_a_full_disk_is_found_first(tmp_path, finished_run, monkeypatch, format):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="Not enough disk space"):
        export(finished_run, format, "new/out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("format", "out"), [("merged", "out"), ("gguf", "out"), ("gguf", "out.gguf")])
def test_an_export_that_fails_midway_leaves_nothing(tmp_path, finished_run, format, out):
    def fail(activity, fraction):
        if activity.startswith("Writing") and fraction != 0:
            assert any(tmp_path.iterdir())
            raise OSError("No space left on device")

    with pytest.raises(FinetuneError, match="No space left"):
        export_run(finished_run, format, out, fail)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_an_empty_folder_is_used_unless_it_fills_meanwhile(finished_run, format):
    Path("out").mkdir()
    with pytest.raises(InputError, match="in use"):
        export_run(finished_run, format, "out", lambda *_: Path("out/mine").touch())
    Path("out/mine").unlink()
    assert "README.md" in export(finished_run, format, "out")["files"]


def test_sigterm_removes_a_half_written_export(tmp_path, finished_run):
    def terminate(activity, _):
        if activity == "Writing the model":
            assert any(tmp_path.iterdir())
            signal.raise_signal(signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("The export did not handle SIGTERM."))
    try:
        with pytest.raises(SystemExit):
            Export(finished_run, "merged", "out").run(Context(terminate))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_closing_the_worker_removes_a_half_written_export(tmp_path, finished_run):
    folder = RunFolder.at(shutil.copytree(finished_run.path, "run"))
    folder.plan_file.unlink()
    os.mkfifo(folder.plan_file)  # The model card reads this file, so the export blocks until it is ended.

    def interrupt(activity, _):
        if activity == "Writing the model":
            assert list(tmp_path.glob(".out*"))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Worker() as worker:
        worker.run(Export(folder, "merged", "out"), interrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
