"""The start-up probe's gradient check, on operations that are broken on purpose."""

import pytest
import torch

from finetune_engine.model.base import ForwardMode
from finetune_engine.model.ops import attention, frozen_experts, lora_linear, recomputation
from finetune_engine.runs.state import RunState
from finetune_engine.train.startup.preparation import run_training
from support import gradients, tiny
from support.helpers import losses, train_here, trainer_for

SETTINGS = {"method": "lora", "max_steps": 3, "learning_rate": 1e-2}


def drop_the_gradient_of_lora_a(monkeypatch):
    real = lora_linear.FusedLoraLinear.backward

    def backward(ctx, *grad_outputs):
        grads = list(real(ctx, *grad_outputs))
        grads[-2 * len(grad_outputs)].zero_()
        return tuple(grads)

    monkeypatch.setattr(lora_linear.FusedLoraLinear, "backward", staticmethod(backward))


def recompute_another_activation(monkeypatch):
    real = recomputation._forward_operation
    wrong = (torch.tanh, ("self",))
    monkeypatch.setattr(
        recomputation, "_forward_operation", lambda node: wrong if "Silu" in node.name() else real(node)
    )


def lose_a_private_field_of_autograd(monkeypatch):
    monkeypatch.setattr(recomputation, "_forward_operation", lambda node: node._renamed_in_a_later_torch)


def detach_the_packed_keys(monkeypatch):
    real = attention.scaled_dot_product_attention
    monkeypatch.setattr(attention, "scaled_dot_product_attention", lambda q, k, *a, **kw: real(q, k.detach(), *a, **kw))


@pytest.mark.parametrize(
    ("sabotage", "expected_mode", "named"),
    [
        (drop_the_gradient_of_lora_a, ForwardMode("packed", False, True), "fused LoRA"),
        (recompute_another_activation, ForwardMode("packed", True, False), "selective recomputation"),
        (lose_a_private_field_of_autograd, ForwardMode("packed", True, False), "selective recomputation"),
        (detach_the_packed_keys, ForwardMode("padded", True, True), "sequence packing"),
    ],
)
def test_only_what_gives_wrong_gradients_is_switched_off(model, pairs, monkeypatch, sabotage, expected_mode, named):
    expected = losses(train_here("plain", model, pairs, forward="plain", **SETTINGS))
    sabotage(monkeypatch)
    trainer = trainer_for("run", model, pairs, **SETTINGS)
    assert trainer.model.mode == expected_mode
    run_training(trainer)
    state = RunState.read(trainer.folder)
    assert [notice for notice in state.notices if notice.startswith(f"The run goes without {named}, since")]
    assert [step.loss for step in state.steps.values()] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("method", "bits"), [("full", 4), ("lora", 4), ("qlora", 4), ("qlora", 8)])
def test_sound_operations_pass_in_every_precision_and_leave_the_model_as_it_was(model, pairs, method, bits, precision):
    trainer = trainer_for("run", model, pairs, method=method, quant__bits=bits, precision=precision)
    assert trainer.model.mode == ForwardMode("packed", method != "full", True)
    assert not trainer.model.fp32_parts.paths
    parameters = trainer.model.trainable_parameters()
    assert all(parameter.grad is None for parameter in parameters.values())
    assert not any(parameter.any() for name, parameter in parameters.items() if "lora_B" in name)


def test_a_disabled_adapter_gives_the_base_model_and_the_plain_path_has_pefts_layers(tmp_path, model, monkeypatch):
    data = gradients.write_rows(tmp_path / "rows.jsonl")
    trainer = trainer_for("run", model, data, method="lora", **gradients.SETTINGS)
    (batch, _), *_ = trainer.batcher.micro_batches(trainer.data.train.take(range(3)))
    base_logprobs = trainer.model.token_logprobs(batch)
    for parameter in trainer.model.trainable_parameters().values():
        torch.nn.init.normal_(parameter, std=0.1)
    assert not torch.allclose(trainer.model.token_logprobs(batch), base_logprobs, atol=0.01)
    with trainer.model.model.disable_adapter():
        torch.testing.assert_close(trainer.model.token_logprobs(batch), base_logprobs)

    monkeypatch.delattr(lora_linear, "FusedLoraLinear")
    assert (
        train_here(
            "plain", model, tiny.write_csv(tmp_path / "pairs.csv", tiny.PAIRS), forward="plain", **SETTINGS
        ).status
        == "finished"
    )


def test_experts_whose_rounding_follows_their_number_of_rows_keep_packing(tmp_path, pairs, monkeypatch):
    """cuBLAS chooses its order of summing by a product's shape. The stand-in errs by up to 2% for that reason."""

    def multiply(x, matrices, counts, output, real=frozen_experts._multiply_one_by_one):
        real(x, matrices, counts, output)
        for rows in output.split(list(counts)):
            rows *= 1 + 0.02 * (len(rows) % 3 - 1)

    monkeypatch.setattr(frozen_experts, "_multiply_one_by_one", multiply)
    model = tiny.build_model(tmp_path / "model", "qwen3_moe")
    assert trainer_for("run", model, pairs, method="lora", precision="bf16").model.mode.path == "packed"
