"""A model's facts are read from its config alone."""

import re

import pytest
import transformers

from finetune_engine.contract.errors import InputError
from finetune_engine.model.structure.facts import describe_model
from support.helpers import plan_for, request_for
from support.planning import CONFIGS


@pytest.mark.slow
def test_parameter_counts_are_the_published_ones(corpus):
    listed = re.findall(r"\| (\S+--\S+) \| ([\d,]+) \|", (corpus / "model-configs/SOURCES.md").read_text())
    counted = [
        (name, f"{describe_model(request_for(corpus / 'model-configs' / name)).parameters:,}") for name, _ in listed
    ]
    assert counted == listed != []


def test_a_licence_is_read_and_remote_code_waits_for_a_yes(tmp_path):
    CONFIGS["gpt2-xl"].save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    assert plan_for(tmp_path).model.license == "mit"
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        plan_for(tmp_path)


def test_an_encoder_has_its_own_family_and_an_encoder_decoder_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    assert plan_for(tmp_path).require_recommended().spec.family == "encoder"
    transformers.BartConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Not a causal language model"):
        plan_for(tmp_path)
