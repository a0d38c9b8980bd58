"""Tests of what a GGUF export holds, and of which models are refused. test_llama_cpp.py runs the files."""

import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers

from finetune_engine.contract.errors import InputError
from support import tiny
from support.exporting import export, trained
from support.helpers import load_result


@pytest.mark.parametrize(("quantisation", "error"), [("f16", 2**-11), ("q8_0", 2**-7)])
def test_the_file_holds_the_trained_weights(finished_run, quantisation, error):
    result = export(finished_run, "gguf", "out", quantisation=quantisation)
    assert result["files"] == ["Modelfile", "README.md", "model.gguf"]
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("out/model.gguf").tensors}
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    stored, exact = tensors["output.weight"], load_result(finished_run).lm_head.weight.detach().numpy()
    assert stored.tensor_type.name == quantisation.upper()
    assert np.abs(gguf.dequantize(stored.data, stored.tensor_type) - exact).max() <= error * np.abs(exact).max()


def test_a_gguf_file_name_puts_the_modelfile_beside_it(tmp_path, finished_run):
    Path("notes.txt").touch()
    assert export(finished_run, "gguf", "my model.gguf")["files"] == ["Modelfile", "my model.gguf"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "my model.gguf", "notes.txt"]
    lines = Path("Modelfile").read_text().splitlines()
    assert lines[0] == "FROM ./my model.gguf"
    assert 'PARAMETER stop """<|im_end|>"""' in lines


def test_the_system_prompt_stays_text_in_the_modelfile(model, pairs):
    plain, awkward = 'Say "{{ .Prompt }}"\nFROM here', 'Quote with """\nFROM elsewhere\u00a0\\'
    for name, system in (("plain", plain), ("awkward", awkward)):
        export(trained(f"{name}-run", model, pairs, method="full", max_steps=1, system_prompt=system), "gguf", name)
    assert f'\nSYSTEM """{plain}"""\n' in Path("plain/Modelfile").read_text()
    written = Path("awkward/Modelfile").read_text()
    assert {line.split()[0] for line in written.splitlines()[1:]} == {"TEMPLATE", "PARAMETER"}
    assert r'or .System "Quote with \u0022\u0022\u0022\nFROM elsewhere\u00a0\u005c"' in written


def test_a_base_model_of_plain_text_gets_no_chat_template(tmp_path):
    model = tiny.build_model(tmp_path / "base", tokenizer=tiny.build_tokenizer(template=None))
    data = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"text": " ".join(pair)} for pair in tiny.PAIRS])
    export(trained("run", model, data, method="full", max_steps=1), "gguf", "out")
    assert "tokenizer.chat_template" not in gguf.GGUFReader("out/model.gguf").fields
    assert 'TEMPLATE """{{ .Prompt }}"""' in Path("out/Modelfile").read_text()


def test_a_sliding_window_bounds_the_context(tmp_path, pairs):
    folder = trained("run", tiny.build_model(tmp_path / "base", "mistral"), pairs, method="full", max_steps=1)
    assert "sliding window" in export(folder, "gguf", "out")["notices"][0]
    assert gguf.GGUFReader("out/model.gguf").fields["llama.context_length"].contents() == 8


@pytest.mark.parametrize("cause", ["gpt2", "dynamic", "tokenizer"])
def test_what_llama_cpp_would_get_wrong_is_left_to_its_converter(tmp_path, pairs, cause):
    tokenizer = tiny.build_tokenizer()
    if cause == "tokenizer":
        tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}} if cause == "dynamic" else {}
    base = tiny.build_model(tmp_path / "base", "gpt2" if cause == "gpt2" else "llama", tokenizer, **rope)
    with pytest.raises(InputError, match=f"{cause}.*--format merged.*convert_hf_to_gguf"):
        export(trained("run", base, pairs, method="full", max_steps=1), "gguf", "out")
    assert not Path("out").exists()


def test_the_missing_extra_is_named(finished_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match=r"finetune-tui\[gguf\]"):
        export(finished_run, "gguf", "out")
