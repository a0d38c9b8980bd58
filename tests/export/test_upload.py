"""Tests of uploads, with the Hub's real client library and a stand-in server."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from support import tiny
from support.encoders import build_encoder, write_data
from support.exporting import export, trained
from support.helpers import load_result, train_here
from support.hub_stand_in import TOKEN, privacy_marker, serving


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Yield the folder of the stand-in's account. Constants are patched, as the library read them on import."""
    (tmp_path / "hub/owner").mkdir(parents=True)
    with serving(tmp_path / "hub", tmp_path / "hub-home") as environment:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", environment["HF_ENDPOINT"])
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "hub-home/token"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield tmp_path / "hub/owner"


@pytest.fixture(scope="module")
def adapter_run(tmp_path_factory, model, pairs):
    return trained(tmp_path_factory.mktemp("adapter") / "run", model, pairs, method="lora", max_steps=2)


def assert_nothing_private(repository, tmp_path):
    for path in filter(Path.is_file, repository.rglob("*")):
        for private in (TOKEN, str(tmp_path.parent), tiny.PAIRS[0][0]):
            assert private.encode() not in path.read_bytes(), path.name


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("public", [False, True])
def test_a_full_run_is_uploaded_as_its_base_with_new_weights_and_privately_unless_asked(
    hub, finished_run, model, public
):
    result = export(finished_run, "hub", "owner/colours", **({"public": True} if public else {}))
    assert result["out"].startswith("http://127.0.0.1:")
    assert result["out"].endswith("/owner/colours")
    assert privacy_marker(hub / "colours").exists() != public
    assert result["files"] == sorted(path.name for path in (hub / "colours").iterdir())
    assert set(result["files"]) == {path.name for path in model.iterdir()} | {"README.md"}
    assert (hub / "colours/config.json").read_bytes() == (model / "config.json").read_bytes()
    assert (hub / "colours/model.safetensors").read_bytes() == (
        finished_run.model_dir / "model.safetensors"
    ).read_bytes()


def test_local_paths_tokens_and_unrelated_files_are_not_uploaded(tmp_path, hub, adapter_run, pairs):
    folder = RunFolder.at(shutil.copytree(adapter_run.path, "run"))
    folder.replace_spec(folder.read_spec().replace({"model": "owner/base", "revision": "1" * 40}))
    shutil.copy(pairs, folder.model_dir)
    change(folder.model_dir / "tokenizer_config.json", vocab_file=str(tmp_path / "vocab.json"), token=TOKEN)
    assert pairs.name in export(folder, "hub", "owner/colours")["notices"][0]
    assert_nothing_private(hub / "colours", tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(hub / "colours").eos_token == "<|im_end|>"


def test_an_encoder_is_uploaded_with_its_script_and_nothing_private(tmp_path, hub):
    data = write_data("data.csv", "classification", 40)
    export(train_here("run", build_encoder(tmp_path / "bert"), data, method="head").folder, "hub", "owner/topics")
    assert {"predict.py", "head.json", "model.safetensors"} <= {path.name for path in (hub / "topics").iterdir()}
    assert_nothing_private(hub / "topics", tmp_path)


def test_an_adapter_on_a_local_base_is_uploaded_merged(tmp_path, hub, adapter_run):
    assert "merged" in export(adapter_run, "hub", "owner/colours")["notices"][0]
    assert not (hub / "colours/adapter_config.json").exists()
    ids, uploaded = torch.arange(20)[None], transformers.AutoModelForCausalLM.from_pretrained(hub / "colours")
    torch.testing.assert_close(uploaded(ids).logits, load_result(adapter_run)(ids).logits, atol=1e-4, rtol=0)
    assert_nothing_private(hub / "colours", tmp_path)
    assert not list(adapter_run.path.glob(".export*"))


def test_an_adapter_on_a_hub_base_is_uploaded_as_an_adapter(tmp_path, hub, adapter_run):
    folder = RunFolder.at(shutil.copytree(adapter_run.path, "run"))
    folder.replace_spec(folder.read_spec().replace({"model": "owner/base", "revision": "1" * 40}))
    change(folder.model_dir / "adapter_config.json", base_model_name_or_path="owner/base")
    result = export(folder, "hub", "owner/colours")
    assert "adapter_model.safetensors" in result["files"]
    assert "peft" in result["next_step"]
    assert "base_model: owner/base" in (hub / "colours/README.md").read_text()
    assert_nothing_private(hub / "colours", tmp_path)


def test_an_empty_private_repository_is_used_and_stays_private(hub, finished_run):
    (hub / "ready").mkdir()
    (hub / "ready/.gitattributes").touch()
    privacy_marker(hub / "ready").touch()
    assert "stays so" in export(finished_run, "hub", "owner/ready", public=True)["notices"][0]
    assert (hub / "ready/model.safetensors").exists()


@pytest.mark.parametrize(
    ("repo", "token", "message"),
    [
        ("owner/open", TOKEN, "is public"),
        ("owner/used", TOKEN, "already holds files"),
        ("other/new", TOKEN, "may not write"),
        ("owner/new", "hf_" + "x" * 34, "not valid"),
        ("owner/new", "", "Not logged in"),
        ("new", TOKEN, "owner/name"),
        ("./new", TOKEN, "owner/name"),
        ("owner/two words", TOKEN, "owner/name"),
    ],
    ids=range(8),
)
def test_a_refused_upload_changes_nothing(hub, finished_run, monkeypatch, repo, token, message):
    for name in ("open", "used"):
        (hub / name).mkdir()
    (hub / "used/README.md").write_text("mine")
    privacy_marker(hub / "used").touch()
    before = sorted(Path("hub").rglob("*"))
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=message):
        export(finished_run, "hub", repo)
    assert sorted(Path("hub").rglob("*")) == before


def test_a_busy_hub_is_not_blamed_on_the_connection(hub, finished_run):
    with pytest.raises(InputError) as raised:
        export(finished_run, "hub", "owner/rate-limited")
    assert "Wait a few minutes" in raised.value.next_step
