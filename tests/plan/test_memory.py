"""The memory model is checked against the engine, so that the two cannot drift apart."""

import pytest
import transformers

from support import peaks
from support.helpers import CPU_MACHINE, plan_for
from support.tracing import traced_peak


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        peaks.Case("llama", "lora", "long", False, "single"),
        peaks.Case("gpt2", "full", "short", False, "ddp"),
        peaks.Case("gpt_neox", "qlora", "long", True, "fsdp"),
    ],
    ids=lambda case: case.architecture,
)
def test_a_real_runs_peak_is_as_predicted(tmp_path, case):
    got = peaks.measure(case, tmp_path)
    assert got.predicted_live == pytest.approx(got.live, rel=0.1)
    assert got.predicted_resident == pytest.approx(got.resident, rel=0.25)


@pytest.mark.parametrize(
    ("family", "method", "recomputes"),
    [("mistral", "full", True), ("mistral", "lora", False), ("olmo2", "lora", False)],
)
def test_a_trace_of_a_shortened_7b_model_is_as_predicted(tmp_path, family, method, recomputes):
    transformers.AutoConfig.for_model(family, num_hidden_layers=2).save_pretrained(tmp_path)
    settings = {"method": method, "precision": "bf16", "activation_checkpointing": recomputes, "batch_size": 2}
    option = plan_for(tmp_path, machine=CPU_MACHINE, **settings).recommended
    assert option.memory.tensors == pytest.approx(traced_peak(tmp_path, option.spec), rel=0.1)
