"""The planner knows what the fused kernels save, and counts on none of it."""

import gc
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune_engine.contract.example import Example
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.backends.cuda import Cuda
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.loading.lora import add_new_adapter
from finetune_engine.model.ops.varlen_attention import EFFICIENT_ATTENTION
from finetune_engine.model.structure.facts import describe_model
from finetune_engine.model.tuning.race import LIGER_KERNELS
from finetune_engine.plan.estimates.activations import LayerMemory
from finetune_engine.plan.workload import MicroBatchSize
from support import triton_on_cpu, varlen_operators
from support.helpers import CPU_MACHINE
from support.planning import QWEN, known_model, plan_on

TOKENS = 11
"""No other dimension has this size, so it tells activations from weights."""


class LiveActivations(TorchDispatchMode):
    """Follows activations without saved-tensor hooks, under which the gated activation would keep its output."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.storages.update(tensor.untyped_storage() for tensor in tensors if TOKENS in tensor.shape)
        return result


def saved_activation_bytes(config, spec, mode):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model = CausalLM(add_new_adapter(model, spec, []), torch.float16).train()
    example = Example.of_text(np.arange(TOKENS + 1))
    with torch.no_grad():  # The first pass shows which projections share an input.
        model.logits(MicroBatch.padded([example], model.device))
    with triton_on_cpu.interpreted() as launches:
        model.set_forward_mode(mode)
        with LiveActivations() as live:
            hidden_states = model.hidden_states(MicroBatch.packed([example], model.device))
    launches.clear()
    gc.collect()
    assert hidden_states.requires_grad
    return sum(storage.nbytes() for storage in live.storages)


def test_a_layer_on_the_fused_kernels_saves_the_bytes_that_are_predicted(tmp_path):
    pytest.importorskip("liger_kernel")
    varlen_operators.register()
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    configs = [transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=32, **sizes) for layers in (1, 2)]
    # The facts share the final norm out among the layers, so they come from a model of a usual depth.
    transformers.LlamaConfig(num_hidden_layers=32, vocab_size=32, **sizes).save_pretrained(tmp_path)
    spec = Spec.request({"model": str(tmp_path), "method": "lora", "precision": "fp16", "lora.rank": 4})
    facts = describe_model(spec)
    mode = ForwardMode("packed", fused_lora=True, kernels=(EFFICIENT_ATTENTION, *LIGER_KERNELS))
    one_layer, two_layers = (saved_activation_bytes(config, spec, mode) for config in configs)

    layer = LayerMemory(spec, facts, Cuda().capabilities(), with_kernels=True)
    predicted = TOKENS * layer.saved_per_token(is_selective=False)
    predicted += layer.saved_in_attention(MicroBatchSize(TOKENS, TOKENS), TOKENS)
    assert predicted == pytest.approx(two_layers - one_layer, rel=0.01)


@pytest.mark.parametrize("hardware", ["T4", "2xL4"])
def test_a_plan_is_the_same_with_kernels_off_but_for_the_time_of_their_race(hardware):
    auto, off = (plan_on(known_model("llama-8b"), hardware, kernels=kernels) for kernels in ("auto", "off"))
    assert auto.recommended.name == off.recommended.name
    for tuned in auto.options:
        (plain,) = [one for one in off.options if one.spec.by_key() == tuned.spec.by_key() | {"kernels": "off"}]
        assert tuned.memory == plain.memory
        race = tuned.startup.checks.seconds - plain.startup.checks.seconds
        assert tuned.seconds - plain.seconds == pytest.approx(race)
        assert tuned.with_kernels.peak_bytes <= tuned.memory.total
        assert plain.with_kernels is None


def test_fewer_launches_shorten_only_a_step_that_waits_for_the_host():
    def share_of_time_left(model, hardware, max_length):
        settings = {"method": "lora", "max_length": max_length, "eval_fraction": 0}
        option = plan_on(model, hardware, **settings).recommended
        return (option.with_kernels.seconds - option.startup.seconds) / (option.seconds - option.startup.seconds)

    assert share_of_time_left(QWEN, "H100", 32) < 0.5
    assert 0.9 < share_of_time_left(known_model("llama-8b"), "L40S", 2048) < 1


@pytest.mark.parametrize(
    ("name", "machine", "settings"),
    [
        ("qwen2-0.5b", CPU_MACHINE, {}),
        ("qwen2-0.5b", "P100", {}),
        ("qwen2-0.5b", "L4", {"forward": "padded"}),
        ("gpt2-xl", "L4", {}),
    ],
)
def test_there_is_no_estimate_where_the_counts_do_not_hold(name, machine, settings):
    option = plan_on(known_model(name), machine, **settings).options[0]
    assert option.as_json(has_data=False)["with_kernels"] is None
