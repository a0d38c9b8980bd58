"""Packing, shared prefixes and the chunked head, against plain transformers."""

import numpy as np
import peft
import pytest
import torch
import transformers

from finetune_engine.contract.example import Example
from finetune_engine.hardware.backends.cpu import CPU_CAPABILITIES
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.ops.recomputation import selective_recomputation
from finetune_engine.runs.state import RunState
from support import gradients, shrinking, tiny
from support.helpers import gpu_machine, inspect, plan_for, trainer_for
from support.live_memory import LiveTensors

CPU = torch.device("cpu")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(CPU_CAPABILITIES), "logits_per_chunk", 3000)  # A few tokens of the tiny vocabulary.
    return gradients.write_rows(tmp_path / "rows.jsonl")


def notices(trainer):
    return [
        notice
        for notice in RunState.read(trainer.folder).notices
        if "runs as forward=" in notice or "goes without" in notice
    ]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", gradients.ARCHITECTURES)
def test_the_loss_and_every_gradient_match_the_plain_padded_forward(tmp_path, data, architecture, checkpointing):
    model = tiny.build_model(tmp_path / "model", architecture)
    trainer = trainer_for(
        "run", model, data, method="full", activation_checkpointing=checkpointing, **gradients.SETTINGS
    )
    assert trainer.model.mode == ForwardMode("packed", selective_recomputation=True)
    assert notices(trainer) == []
    gradients.assert_same(gradients.of_engine(trainer), gradients.of_transformers(model, inspect(model, data).examples))


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_fused_adapters_have_pefts_gradients(tmp_path, data, architecture):
    model = tiny.build_model(tmp_path / "model", architecture)
    trainer = trainer_for("run", model, data, method="lora", **gradients.SETTINGS)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=architecture == "gpt2")
    reference = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    for name, parameter in trainer.optimizer.parameters.items():
        reference.get_parameter(name).data.copy_(torch.nn.init.normal_(parameter, std=0.05))
    gradients.assert_same(
        gradients.of_engine(trainer), gradients.of_transformers(reference, inspect(model, data).examples)
    )


@pytest.mark.parametrize(("architecture", "why"), [("bamba", "would leak into the next"), ("bloom", "forward=packed")])
def test_an_architecture_that_packing_would_break_falls_back_and_says_so(tmp_path, data, architecture, why):
    model = shrinking.build_model(tmp_path / "model", architecture)
    trainer = trainer_for("run", model, data, method="full", forward="packed", **gradients.SETTINGS)
    assert trainer.model.mode.path == "padded"
    assert why in notices(trainer)[0]
    gradients.assert_same(gradients.of_engine(trainer), gradients.of_transformers(model, inspect(model, data).examples))


def test_a_head_with_an_unknown_cap_falls_back_to_the_plain_forward(tmp_path, data, monkeypatch):
    monkeypatch.setattr("finetune_engine.model.tuning.probe.scale_logits", lambda config, logits: logits)
    model = tiny.build_model(tmp_path / "model", "gemma2", final_logit_softcapping=100.0)
    trainer = trainer_for("run", model, data, **gradients.SETTINGS)
    assert trainer.model.mode.path == "plain"
    assert "output head" in notices(trainer)[0]


def test_a_router_loss_is_kept_where_the_config_asks_for_it(tmp_path, data):
    model = tiny.build_model(tmp_path / "model", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    settings = gradients.SETTINGS | {"micro_batch_tokens": 4096, "method": "full"}
    expected = gradients.of_transformers(model, inspect(model, data).examples)
    gradients.assert_same(gradients.of_engine(trainer_for("a", model, data, forward="padded", **settings)), expected)
    # Packed, the router sees a shared token once, so its balance differs a little.
    assert gradients.of_engine(trainer_for("b", model, data, **settings))[0] == pytest.approx(expected[0], abs=0.1)


def test_changing_one_packed_example_changes_nothing_in_the_next(model, data):
    causal_lm = trainer_for("run", model, data, **gradients.SETTINGS).model

    def logits_after(first):
        rows = [Example.of_text(np.array(ids)) for ids in (first, [20, 21, 22, 23, 24])]
        return causal_lm.logits(MicroBatch.packed(rows, CPU))[0, -4:]

    assert torch.equal(logits_after([5, 6, 7, 8]), logits_after([9, 10, 11, 12]))


def test_a_shared_opening_runs_once_and_the_head_sees_only_trained_tokens_in_chunks(tmp_path, model, data):
    pairs = tiny.write_csv(tmp_path / "pairs.csv", [("q" * 100 + letter, "blue") for letter in "abcdef"])
    trainer, embedded, logits = trainer_for("run", model, pairs, **gradients.SETTINGS), [], []
    inner = trainer.model.model
    inner.get_input_embeddings().register_forward_hook(lambda _, inputs, output: embedded.append(output.shape[:2]))
    inner.get_output_embeddings().register_forward_hook(lambda _, inputs, output: logits.append(output[..., 0].numel()))
    gradients.of_engine(trainer)

    report = inspect(model, pairs)
    length = report.longest
    opening = 103  # <|im_start|>, "user", a line break and the q's.
    assert embedded == [(1, opening + 6 * (length - 1 - opening))]
    assert report.shared_fraction == pytest.approx(5 * opening / (6 * length))
    assert (sum(logits), max(logits)) == (report.trained_tokens, 3000 // inner.config.vocab_size)


def test_only_as_many_layers_are_checkpointed_as_memory_needs(tmp_path):
    transformers.MistralConfig().save_pretrained(tmp_path)

    def option(gib, **settings):
        return plan_for(tmp_path, machine=gpu_machine(gib), method="lora", **settings).recommended

    counts = [option(gib).spec.checkpointed_layers(32) for gib in (80, 26, 22)]
    assert 0 == counts[0] < counts[1] < counts[2] < 32
    fewer = {"activation_checkpointing": counts[2] - 1, "offload_activations": False, "tile_tokens": 0}
    assert option(22, stream_layers=False, **fewer) is None


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("architecture", "method"), [("llama", "lora"), ("gemma2", "full"), ("gpt_neox", "qlora")])
def test_selective_recomputation_gives_the_very_same_gradients_from_less_memory(
    tmp_path, data, architecture, method, precision
):
    model = tiny.build_model(tmp_path / "model", architecture)
    trainer = trainer_for("run", model, data, method=method, **gradients.SETTINGS | {"precision": precision})
    causal_lm, batch = trainer.model, MicroBatch.packed([trainer.data.train.example(n) for n in range(3)], CPU)
    parameters = [torch.nn.init.normal_(parameter, std=0.05) for parameter in trainer.optimizer.parameters.values()]

    def run(recomputes):
        causal_lm.set_forward_mode(ForwardMode("packed", fused_lora=True, selective_recomputation=recomputes))
        with LiveTensors(causal_lm.parameters()) as live:
            summed = trainer.micro_batch_loss(batch)[0]
        return live.peak, torch.autograd.grad(summed, parameters)

    (lean, got), (whole, expected) = run(True), run(False)
    assert lean < whole
    assert all(map(torch.equal, got, expected))


def test_a_result_that_was_changed_in_place_is_kept_as_it_is():
    weight = torch.tensor([2.0], requires_grad=True)
    with selective_recomputation():
        product = weight * weight
        product.detach().add_(1)
        (product * weight).backward()
    assert weight.grad.item() == 5 + 2 * 4


def test_changing_what_the_backward_pass_needs_is_still_an_error():
    with selective_recomputation():
        result = torch.ones(1, requires_grad=True).exp().add_(1)
    with pytest.raises(RuntimeError, match="in place"):
        result.backward()
