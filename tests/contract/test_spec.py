import pytest

from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec, parse_assignments
from finetune_engine.contract.spec_file import spec_to_yaml


@pytest.mark.parametrize(("typed", "meant"), [("max_step", "max_steps"), ("rank", "lora.rank"), ("epoch", "epochs")])
def test_a_misspelt_key_is_named_with_the_nearest_real_one(typed, meant):
    with pytest.raises(InputError, match=f"no key '{typed}'. Did you mean '{meant}'"):
        Spec.request({"model": "m", typed: "1"})


def test_every_invalid_value_is_reported_at_once():
    with pytest.raises(InputError) as caught:
        Spec.request({"model": "m", "learning_rate": "nan", "lora.rank": "0", "method": "dora"})
    assert all(key in caught.value.cause for key in ("learning_rate", "lora.rank", "method"))


def test_assignments_take_the_type_of_their_key():
    typed = ["model=m", "learning_rate=1e-3", "system_prompt=007=x", "lora.targets=q_proj,v_proj", "quant.bits=8"]
    spec = Spec.request(parse_assignments([*typed, "activation_checkpointing=1"]))
    assert (spec.learning_rate, spec.system_prompt, spec.quant.bits) == (0.001, "007=x", 8)
    assert spec.lora.targets == ("q_proj", "v_proj")
    assert spec.checkpointed_layers(30) == 1


@pytest.mark.parametrize("text", ["no", "1e3", "a: b\n# c\n- d", "!!python/object x", "null", "\x1b[31m ünï\x85"])
def test_a_users_text_stays_text_in_run_yaml(tmp_path, text):
    spec = Spec.request({"model": "m", "system_prompt": text})
    folder = RunFolder(tmp_path)
    folder.spec_file.write_text(spec_to_yaml(spec, {"epochs": "A reason."}), encoding="utf-8")
    assert folder.read_spec() == spec


def test_a_run_from_a_newer_release_is_refused_by_name(tmp_path):
    (tmp_path / "run.yaml").write_text("format_version: 99\nmodel: m\n")
    with pytest.raises(InputError, match="version is 99"):
        RunFolder(tmp_path).read_spec()


def test_errors_hide_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "not-the-usual-shape")
    error = FinetuneError("Failed", f"Sent not-the-usual-shape and hf_{'a' * 34}.", "Retry.")
    assert error.cause == "Sent [hidden] and [hidden]."
