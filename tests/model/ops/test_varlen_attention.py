"""Variable-length attention. The engine's own operator calls run, on CPU implementations of them or on `meta`."""

import numpy as np
import pytest
import torch
import transformers
from transformers import masking_utils

from finetune_engine.contract.example import Example
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.ops.attention import use_layout
from finetune_engine.model.ops.varlen_attention import EFFICIENT_ATTENTION, FLASH_ATTENTION
from finetune_engine.model.tuning.probe import Probe
from finetune_engine.model.tuning.race import Race
from support import gradients, simulated_devices, tiny, varlen_operators
from support.helpers import trainer_for

CPU = torch.device("cpu")
KERNELS = {"flash": FLASH_ATTENTION, "efficient": EFFICIENT_ATTENTION}
STRANGERS = [[1, 2, 3, 4, 5, 6, 7], [8, 9], [10, 11, 12, 13]]
SHARING = [[*range(1, 14)], [*range(1, 11), 20, 21], [*range(1, 6)], [1, 2, 3, 4, *range(30, 42)], [50, 51, 52]]
"""A long shared prefix, an example that is all prefix, a short shared prefix, and a stranger."""


@pytest.fixture(autouse=True)
def calls():
    varlen_operators.register()
    varlen_operators.calls.clear()
    return varlen_operators.calls


def examples_of(rows):
    return [Example.of_text(np.array(row)) for row in rows]


def causal_lm(architecture="llama", dtype=torch.float32, **overrides):
    options = {"vocab_size": 64, "initializer_range": 0.1, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(architecture, **options | tiny.ARCHITECTURES[architecture] | overrides)
    torch.manual_seed(0)
    return CausalLM(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), dtype).eval()


def one_pass(model, mode, rows):
    model.zero_grad()
    model.set_forward_mode(mode)
    collate = MicroBatch.packed if mode.path == "packed" else MicroBatch.padded
    loss = -model.token_logprobs(collate(examples_of(rows), CPU)).mean()
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.trainable_parameters().items()}


def attend(kernel, rows, rule=masking_utils.causal_mask_function, size=None, dims=(8, 8), device=CPU, **options):
    """Call a kernel as a layer would, and return the row's layout, the inputs and the output."""
    batch = MicroBatch.packed(examples_of(rows), torch.device(device))
    shapes = [(4, dims[0]), (2, dims[0]), (2, dims[1])]
    tokens = batch.input_ids.shape[1]
    inputs = [torch.randn(1, heads, tokens, dim, device=device, requires_grad=True) for heads, dim in shapes]
    with use_layout(batch.attention_layout):
        mask = transformers.AttentionMaskInterface()[kernel._implementation](mask_function=rule, local_size=size)
    output, _ = transformers.AttentionInterface()[kernel._implementation](None, *inputs, mask, **options)
    return batch.attention_layout, inputs, output


@pytest.mark.parametrize("architecture", gradients.ARCHITECTURES)
def test_the_loss_and_every_gradient_match_the_models_own_attention(architecture, calls):
    model = causal_lm(architecture)
    for rows in (STRANGERS, SHARING):
        expected = one_pass(model, ForwardMode(), rows)
        for name, kernel in KERNELS.items():
            calls.clear()
            mode = ForwardMode("packed", selective_recomputation=True, kernels=(kernel,))
            gradients.assert_same(one_pass(model, mode, rows), expected)
            exceeds_window = architecture == "mistral" and rows is SHARING
            is_bucketed = architecture == "gemma2" or (name == "efficient" and exceeds_window)
            assert calls == ({} if is_bucketed else {name: 2})


@pytest.mark.parametrize("name", KERNELS)
def test_a_scale_that_is_not_the_usual_one_is_passed_on(name, calls):
    model = causal_lm("gemma2", attn_logit_softcapping=None, query_pre_attn_scalar=3)
    actual = one_pass(model, ForwardMode("packed", kernels=(KERNELS[name],)), SHARING)
    gradients.assert_same(actual, one_pass(model, ForwardMode(), SHARING))
    assert calls[name] == {"flash": 2, "efficient": 1}[name]  # One of the two layers has a window.


@pytest.mark.parametrize("name", KERNELS)
def test_under_autocast_the_kernel_gets_one_dtype(name, calls):
    model = causal_lm(dtype=torch.bfloat16)
    loss, _ = one_pass(model, ForwardMode("packed", kernels=(KERNELS[name],)), SHARING)
    assert loss == pytest.approx(one_pass(model, ForwardMode(), SHARING)[0], rel=1e-2)
    assert calls == {name: 2}


def test_only_the_layout_in_use_is_built_and_only_shared_prefixes_are_gathered():
    layout, _, _ = attend(FLASH_ATTENTION, STRANGERS)
    assert "bucketed" not in vars(layout)
    assert layout.varlen.key_indices is None
    assert layout.varlen.cu_seqlens_q.tolist() == [0, 6, 7, 10]

    layout, _, _ = attend(FLASH_ATTENTION, [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7, 8, 9]])
    assert layout.varlen.key_indices.tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 5, 6]
    assert (layout.varlen.cu_seqlens_q.tolist(), layout.varlen.cu_seqlens_k.tolist()) == ([0, 5, 7], [0, 5, 11])


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("flash", SHARING, {"rule": masking_utils.chunked_causal_mask_function(4, torch.zeros(1)), "size": 4}),
        ("flash", SHARING, {"rule": masking_utils.sliding_window_causal_mask_function(5), "size": 4}),
        ("flash", SHARING, {"s_aux": torch.zeros(4)}),
        ("flash", SHARING, {"softcap": 30.0}),
        ("flash", SHARING, {"dims": (12, 12)}),
        ("flash", SHARING, {"dims": (16, 8)}),
        ("flash", SHARING, {"dims": (512, 512)}),
        ("flash", [[1, 2], [3, 4]], {}),
        ("efficient", SHARING, {"dims": (12, 12)}),
        ("efficient", [[*range(200)], *([n, n] for n in range(1, 100))], {}),
    ],
)
def test_what_a_kernel_cannot_express_attends_in_buckets(name, rows, options, calls):
    layout, _, _ = attend(KERNELS[name], rows, **options)
    assert not calls
    assert "bucketed" in vars(layout)


@pytest.mark.parametrize("rows", [STRANGERS, SHARING])
@pytest.mark.parametrize("name", KERNELS)
def test_the_real_operators_take_the_arguments_without_reading_a_tensor(name, rows):
    """A tensor on `meta` has no values, so anything that would wait for the device raises."""
    window = {"rule": masking_utils.sliding_window_causal_mask_function(4), "size": 4} if name == "flash" else {}
    layout, inputs, output = attend(KERNELS[name], rows, device="meta", **window)
    assert "bucketed" not in vars(layout)
    assert output.shape == (1, inputs[0].shape[2], 4, 8)
    assert [gradient.shape for gradient in torch.autograd.grad(output.sum(), inputs)] == [x.shape for x in inputs]


@pytest.mark.parametrize(
    ("device", "dtype", "architecture", "expected"),
    [
        ("T4", torch.float16, "llama", ["efficient"]),
        ("T4", torch.bfloat16, "llama", []),
        ("L4", torch.bfloat16, "llama", ["flash", "efficient"]),
        ("H100", torch.float32, "llama", ["efficient"]),
        ("H100", torch.bfloat16, "gemma2", []),
        ("Gaudi", torch.bfloat16, "llama", []),
        (None, torch.float32, "llama", []),
    ],
)
def test_each_device_is_offered_the_kernels_that_it_has(monkeypatch, device, dtype, architecture, expected):
    model = causal_lm(architecture).model
    if device:
        simulated_devices.simulate(monkeypatch, device)
    assert [name for name, kernel in KERNELS.items() if kernel.applies_to(model, CPU, dtype)] == expected


def test_the_memory_efficient_kernel_is_the_second_choice(monkeypatch, model, pairs):
    trainer = trainer_for("run", model, pairs, precision="bf16", activation_checkpointing=True)
    simulated_devices.simulate(monkeypatch, "L4")

    def chosen():
        trainer.model.set_forward_mode(ForwardMode("packed"))
        probe = Probe(trainer.model, trainer.spec, np.arange(3, 35))
        Race(probe, examples_of(SHARING)).confirm([EFFICIENT_ATTENTION, FLASH_ATTENTION])
        return trainer.model.mode.kernels

    assert chosen() == (FLASH_ATTENTION,)
    monkeypatch.setattr(FLASH_ATTENTION, "attend", lambda query, *_: query[None])
    assert chosen() == (EFFICIENT_ATTENTION,)
