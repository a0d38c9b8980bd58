"""Hybrid models on packed rows, against each example alone in plain transformers."""

import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5

from finetune_engine.contract.example import Example
from finetune_engine.infer.generation.engine import ContinuousEngine
from finetune_engine.infer.generation.labels import LabelRequest, LabelTrie
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.ops import recurrent, recurrent_layout
from finetune_engine.model.ops.delta_rule import FLA_DELTA_RULE
from support import gradients, shrinking, tiny
from support.helpers import inspect, trainer_for

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture
def model(folder):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for layer in recurrent.recurrent_layers(loaded):
        layer.A_log.data.fill_(-5)  # A new layer forgets within a few tokens, which would hide a wrong state.
    model = CausalLM(loaded, torch.float32).eval()
    model.set_forward_mode(ForwardMode("packed"))
    return model


def branching_sequences(seed):
    """Each continues some prefix of an earlier one, which may be empty or whole, by few, many or no tokens."""
    draw = random.Random(seed)
    sequences = [draw.choices(range(5, 300), k=70)]
    for _ in range(14):
        earlier = draw.choice(list(filter(None, sequences)))
        shared = draw.choice([0, 2, draw.randrange(len(earlier)), len(earlier) - 1, len(earlier)])
        sequences.append(earlier[:shared] + draw.choices(range(5, 300), k=draw.choice([0, 1, 3, 20, 40])))
    return sorted(sequence[:200] for sequence in sequences if len(sequence) > 1)


def logits_alone(model, ids):
    mode = model.mode
    model.set_forward_mode(ForwardMode())
    logits = model.model(torch.tensor([ids]), use_cache=False).logits[0]
    model.set_forward_mode(mode)
    return logits


@pytest.mark.parametrize("architecture", ["lfm2_moe", "olmo_hybrid", "qwen3_next"])
def test_a_packed_step_has_the_loss_and_gradients_of_each_example_alone(tmp_path, architecture):
    """`test_families.py` has the other hybrid models."""
    model = shrinking.build_model(tmp_path / "model", architecture)
    data = gradients.write_rows(tmp_path / "rows.jsonl")
    trainer = trainer_for("run", model, data, method="full", activation_checkpointing=True, **gradients.SETTINGS)
    assert trainer.model.mode.path == "packed"
    alone = gradients.one_by_one(model, inspect(model, data).examples)
    torch.testing.assert_close(gradients.of_engine(trainer), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens_per_call", [1024, 48])
@pytest.mark.parametrize("seed", range(4))
def test_a_state_is_handed_on_wherever_examples_part(model, monkeypatch, seed, tokens_per_call):
    monkeypatch.setattr(recurrent_layout, "RECURRENT_TOKENS_PER_CALL", tokens_per_call)
    sequences = branching_sequences(seed)

    def with_gradients(logprobs):
        return logprobs, torch.autograd.grad(logprobs.mean(), list(model.parameters()))

    batch = MicroBatch.packed([Example.of_text(np.array(ids)) for ids in sequences], CPU)
    alone = [logits_alone(model, ids).log_softmax(1)[range(len(ids) - 1), ids[1:]] for ids in sequences]
    gradients.assert_same(with_gradients(model.token_logprobs(batch)), with_gradients(torch.cat(alone)))
    buckets = [bucket for level in batch.attention_layout.recurrent.recurrence.levels for bucket in level]
    assert max(bucket.segments * bucket.length for bucket in buckets) <= tokens_per_call


def test_the_makers_kernel_is_called_as_transformers_calls_it(model, monkeypatch):
    """transformers' own rule stands in for the kernel, which needs a GPU. It takes the same arguments."""
    stand_in = mock.Mock(wraps=modeling_qwen3_5.torch_chunk_gated_delta_rule)
    batch = MicroBatch.packed([Example.of_text(np.array(ids)) for ids in branching_sequences(0)], CPU)
    expected = model.token_logprobs(batch)
    with_kernel = ForwardMode("packed", kernels=(FLA_DELTA_RULE,))
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.raises(ImportError, match="pip install fla-core"):
        model.set_forward_mode(with_kernel)

    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__spec__=True))
    rule = SimpleNamespace(
        chunk_gated_delta_rule=lambda q, k, v, g, beta, **rest: stand_in(q, k, v, g=g, beta=beta, **rest)
    )
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", rule)
    model.set_forward_mode(with_kernel)
    torch.testing.assert_close(model.token_logprobs(batch), expected)
    model.set_forward_mode(ForwardMode("packed"))
    assert stand_in.called
    assert FLA_DELTA_RULE.in_use is None


def test_padded_rows_save_no_more_for_the_backward_pass_than_a_packed_row(model):
    examples = [Example.of_text(np.arange(start, start + 128)) for start in (5, 6)]

    def saved_bytes(path, collate):
        model.set_forward_mode(ForwardMode(path))
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.update({one.data_ptr(): one}), lambda _: None):
            model.token_logprobs(collate(examples, CPU))
        return sum(one.nbytes for one in saved.values())

    assert saved_bytes("padded", MicroBatch.padded) < 1.1 * saved_bytes("packed", MicroBatch.packed)


def test_a_long_shared_prefix_goes_through_the_recurrence_once():
    examples = [Example.of_text(np.array([*range(100), 200 + index, 7, 8, 9])) for index in range(10)]
    assert len(MicroBatch.packed(examples, CPU).attention_layout.recurrent.recurrence.inputs) == 100 + 10 * 3


@torch.no_grad()
@pytest.mark.parametrize("seed", range(3))
def test_requests_that_join_and_leave_a_batch_keep_their_own_states(model, seed):
    trie = LabelTrie.of([(f"{a} {b}", [a, 50, 51, b, 52]) for a in (10, 11) for b in (12, 13)])
    prompts = branching_sequences(seed)
    texts = [TextRequest(prompt, 1 + index % 7, []) for index, prompt in enumerate(prompts)]
    labels = [LabelRequest(prompt, trie) for prompt in prompts]
    engine = ContinuousEngine(model)
    for index, requests in enumerate(zip(texts, labels, strict=True)):
        for request in requests:
            engine.submit(request)
        if index % 3 == 0:
            engine.step(lambda: None)
    while not engine.is_idle:
        engine.step(lambda: None)
    for request in texts:
        expected = logits_alone(model, request.ids)[len(request.prompt_ids) - 1 : -1].argmax(1).tolist()
        assert (request.reply_ids, len(expected)) == (expected, request.max_new_tokens)
    for request in labels:
        logits = logits_alone(model, request.ids)[len(request.prompt_ids) - 1 :]
        expected = logits[0, [10, 11]].softmax(0).max() * logits[3, [12, 13]].softmax(0).max()
        assert request.confidence(1) == pytest.approx(expected.item(), rel=1e-4)


def test_the_states_count_against_the_caches_memory(model):
    engine = ContinuousEngine(model)
    engine.rows_that_fit(1)
    # The layer has 4 states of 16 by 16, and convolves 128 channels with the 3 tokens before each.
    state_bytes = 4 * (4 * 16 * 16 + 3 * 128)
    engine._cache_bytes = 5 * (state_bytes + 4 * engine._cache.bytes_per_slot)
    engine._measure_cache()
    running = []
    engine.run(
        [TextRequest([5 + index, 6], 2, []) for index in range(12)], lambda _: running.append(len(engine._running))
    )
    assert max(running) == engine.rows_that_fit(4) == 5
