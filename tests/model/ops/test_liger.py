"""The Liger kernels under Triton's interpreter, against plain transformers, and compiled for three kinds of GPU."""

import copy
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.cohere.modeling_cohere import apply_rotary_pos_emb as interleaved_rotation
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from finetune_engine.contract.example import Example
from finetune_engine.contract.spec import Spec
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.checkpointing import set_activation_checkpointing
from finetune_engine.model.ops.gated_activation import gated_activation, gated_mlp
from finetune_engine.model.ops.rms_norm import norm_formula
from finetune_engine.model.ops.rotary import is_half_rotation
from finetune_engine.model.tuning.race import FUSED_CROSS_ENTROPY, LIGER_KERNELS
from support import gradients, simulated_devices, tiny, triton_on_cpu
from support.helpers import train_here

pytest.importorskip("liger_kernel")

KERNELS = (*LIGER_KERNELS, FUSED_CROSS_ENTROPY)
AWKWARD_SIZES = {"hidden_size": 36, "intermediate_size": 52, "num_attention_heads": 3, "num_key_value_heads": 1}
EXAMPLES = [Example.of_text(np.array(ids)) for ids in ([5, 9, 2], [7, 1])]
OPERATIONS = NORM, ROTARY, SWIGLU, GEGLU, LOSS = "_rms_norm", "_triton_rope", "_swiglu", "_geglu", "liger_cross_entropy"


def build(architecture, dtype=torch.float32, **overrides):
    """One layer whose widths are no powers of two, and whose norms' weights are not all alike."""
    sizes = tiny.ARCHITECTURES[architecture] | {"num_hidden_layers": 1, "vocab_size": 37, "initializer_range": 0.2}
    sizes |= {} if architecture == "gpt2" else AWKWARD_SIZES | {"head_dim": 12}
    no_tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = transformers.AutoConfig.for_model(architecture, **sizes | no_tokens | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return CausalLM(model, dtype)


def loss_and_gradients(model, mode):
    model.set_forward_mode(mode)
    model.zero_grad()
    batch = (MicroBatch.packed if mode.path == "packed" else MicroBatch.padded)(EXAMPLES, model.device)
    loss = -model.token_logprobs(batch, torch.ones(batch.labels.shape)).mean()
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.trainable_parameters().items()}


def operations_in(launches):
    return {name for name in OPERATIONS for kernel, *_ in launches if kernel.__name__.startswith(name)}


@pytest.mark.parametrize(
    ("architecture", "path", "fused"),
    [
        ("llama", "padded", {NORM, ROTARY, SWIGLU}),
        ("gemma2", "packed", {NORM, ROTARY, GEGLU}),
        ("phi3", "packed", {NORM, ROTARY, SWIGLU}),
        pytest.param("mistral", "packed", {NORM, ROTARY, SWIGLU}, marks=pytest.mark.slow),
        pytest.param("qwen2", "packed", {NORM, ROTARY, SWIGLU}, marks=pytest.mark.slow),
        pytest.param("qwen3", "packed", {NORM, ROTARY, SWIGLU}, marks=pytest.mark.slow),
        pytest.param("mixtral", "packed", {NORM, ROTARY}, marks=pytest.mark.slow),
        pytest.param("cohere", "packed", {SWIGLU}, marks=pytest.mark.slow),
        pytest.param("gpt_neox", "packed", {ROTARY}, marks=pytest.mark.slow),
        pytest.param("gpt2", "packed", set(), marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_every_gradient_are_those_of_transformers(architecture, path, fused):
    model = build(architecture, **({"rotary_pct": 0.5} if architecture == "gpt_neox" else {}))
    expected = loss_and_gradients(model, ForwardMode())
    with triton_on_cpu.interpreted() as launches:
        got = loss_and_gradients(model, ForwardMode(path, selective_recomputation=True, kernels=KERNELS))
    gradients.assert_same(got, expected)
    assert operations_in(launches) == fused | {LOSS}
    # Outside the interpreter, a kernel that was left installed would raise.
    gradients.assert_same(loss_and_gradients(model, ForwardMode()), expected)


def test_a_checkpointed_layer_with_frozen_norms_gets_the_same_gradients():
    model = build("llama").train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" not in name)
    expected = loss_and_gradients(model, ForwardMode())
    set_activation_checkpointing(model, Spec(model="tiny", activation_checkpointing=True))
    with triton_on_cpu.interpreted() as launches:
        got = loss_and_gradients(model, ForwardMode("packed", selective_recomputation=True, kernels=KERNELS))
    gradients.assert_same(got, expected)
    assert {kwargs["COMPUTE_DW"] for _, _, kwargs in launches if "COMPUTE_DW" in kwargs} == {False}


def test_a_checkpointed_layer_keeps_nothing_of_its_fused_mlp():
    model = build("llama").train()
    set_activation_checkpointing(model, Spec(model="tiny", activation_checkpointing=True))
    storages = []
    model.model.model.layers[0].mlp.gate_proj.register_forward_hook(
        lambda _, __, output: storages.append(weakref.ref(output.untyped_storage()))
    )
    model.set_forward_mode(ForwardMode("packed", kernels=KERNELS))
    with triton_on_cpu.interpreted() as launches:
        logprobs = model.token_logprobs(MicroBatch.packed(EXAMPLES, model.device))
    launches.clear()
    gc.collect()
    assert logprobs.requires_grad
    assert [storage() for storage in storages] == [None]


def test_fp16_with_fp32_weights_is_as_close_to_fp32_as_rounding_allows():
    _, expected = loss_and_gradients(build("qwen3"), ForwardMode())
    with triton_on_cpu.interpreted():
        _, got = loss_and_gradients(build("qwen3", torch.float16), ForwardMode("packed", kernels=KERNELS))
    assert max((got[name] - expected[name]).norm() / expected[name].norm() for name in expected) < 0.01


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="This torch hides saved tensors.")
@pytest.mark.parametrize("recomputes", [True, False])
def test_the_activations_output_is_always_freed_and_the_norms_under_selective_recomputation(recomputes):
    model = build("llama")
    mlp = model.model.model.layers[0].mlp
    storages = []
    for projection in (mlp.gate_proj, mlp.down_proj):
        projection.register_forward_pre_hook(
            lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage()))
        )
    model.set_forward_mode(ForwardMode("packed", selective_recomputation=recomputes, kernels=KERNELS))
    with triton_on_cpu.interpreted() as launches:
        logprobs = model.token_logprobs(MicroBatch.packed(EXAMPLES, model.device))
    launches.clear()
    gc.collect()
    assert logprobs.requires_grad
    assert [storage() is None for storage in storages] == [recomputes, True]


@pytest.mark.parametrize(("activation", "reference"), [("silu", "silu"), ("gelu_tanh", "gelu_pytorch_tanh")])
@pytest.mark.parametrize(
    "split",
    [lambda x: x.chunk(2, -1), lambda x: x.chunk(2, -1)[::-1], lambda x: x.split(5, -1)[1:3]],
    ids=["halves", "swapped halves", "the middle of a wider tensor"],
)
def test_a_gate_may_be_a_view_of_a_joined_projection(activation, reference, split):
    x = torch.randn(1, 3, 20, requires_grad=True)
    gate, up = split(3 * x)
    expected = transformers.activations.ACT2FN[reference](gate) * up
    grad_output = torch.randn_like(expected)
    with triton_on_cpu.interpreted():
        got = gated_activation(*split(3 * x), activation)
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)
        gradients.assert_same(*(torch.autograd.grad(y, x, grad_output, retain_graph=True) for y in (got, expected)))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            got.backward(grad_output)


class GroupedNorm(LlamaRMSNorm):
    def forward(self, x):
        return torch.nn.functional.rms_norm(x.unflatten(-1, (2, -1)), [12], eps=1e-6).flatten(-2) * self.weight


class GatedNorm(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class ClampedMlp(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


class SwappedMlp(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


@pytest.mark.parametrize(
    ("norm", "formula"),
    [
        (LlamaRMSNorm(24, 1e-5), (1e-5, 0, "llama")),
        (Gemma2RMSNorm(24, 1e-6), (1e-6, 1, "gemma")),
        (Olmo2RMSNorm(24, 1e-6), (1e-6, 0, "gemma")),
        (CohereLayerNorm(24), None),
        (GroupedNorm(24), None),
        (GatedNorm(24), None),
        (torch.nn.PReLU(24), None),
    ],
)
def test_a_norm_is_recognised_by_what_it_computes_without_its_weights(norm, formula):
    assert norm_formula(copy.deepcopy(norm).to("meta")) == formula


@pytest.mark.parametrize(
    ("kind", "activation", "layout"),
    [
        (LlamaMLP, "gelu_new", ("gelu_tanh", ("gate_proj", "up_proj"), "down_proj")),
        (SwappedMlp, "silu", ("silu", ("up_proj", "gate_proj"), "down_proj")),
        (LlamaMLP, "gelu", None),
        (ClampedMlp, "silu", None),
    ],
)
def test_an_mlp_is_recognised_by_what_it_computes_without_its_weights(kind, activation, layout):
    with torch.device("meta"):
        mlp = kind(transformers.LlamaConfig(hidden_act=activation))
    assert gated_mlp(mlp) == layout


def test_only_the_half_rotation_is_recognised():
    assert (is_half_rotation(apply_rotary_pos_emb), is_half_rotation(interleaved_rotation)) == (True, False)


@pytest.mark.parametrize("missing", ["liger_kernel.ops", "a GPU for Triton"])
def test_a_run_goes_on_without_what_the_kernels_need(model, pairs, monkeypatch, missing):
    simulated_devices.simulate(monkeypatch, "T4")
    for name in [name for name in [missing, *sys.modules] if name.startswith(missing)]:
        monkeypatch.setitem(sys.modules, name, None)
    state = train_here("run", model, pairs, method="lora", max_steps=1)
    assert state.status == "finished"
    notices = " ".join(notice for notice in state.notices if notice.startswith("The run goes without"))
    assert [kernel.name for kernel in KERNELS if kernel.name not in notices] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compute_capability", "dtype"), [(75, torch.half), (80, torch.bfloat16), (90, torch.bfloat16)]
)
def test_every_launched_kernel_compiles(compute_capability, dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with triton_on_cpu.recorded() as launches:
        for architecture in ("llama", "gemma2", "phi3"):
            loss_and_gradients(build(architecture, dtype).to(dtype), ForwardMode("packed", kernels=KERNELS))
    assert operations_in(launches) == set(OPERATIONS)
    for launch in launches:  # Triton's cache makes the repeats free.
        assert triton_on_cpu.compile_launch(launch, compute_capability).startswith(b"\x7fELF")
