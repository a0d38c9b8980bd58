"""The generation engines, against transformers' and peft's own results for one prompt at a time."""

import json
import random

import pytest
import torch

from finetune_engine.contract.inference import Sampling
from finetune_engine.infer.answers import TextStream
from finetune_engine.infer.generation.engine import ContinuousEngine, StaticEngine, advance, create_engine
from finetune_engine.infer.generation.json_grammar import json_matcher
from finetune_engine.infer.generation.labels import LabelRequest, LabelTrie
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.generate import max_context
from finetune_engine.model.ops.kv_cache import CacheWriter
from finetune_engine.util.progress import ignore_progress
from support import tiny
from support.helpers import load_result, train_here

DRAW = random.Random(0)
PREFIX = DRAW.choices(range(5, 300), k=12)
PROMPTS = [PREFIX[:shared] + DRAW.choices(range(5, 300), k=own) for shared in (0, 5, 12) for own in (1, 4, 20)]
PROMPTS += [PREFIX, PREFIX]


def ignore(*_):
    pass


@torch.no_grad()
def plain_greedy(plain, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(plain(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def requests_of_many_lengths():
    return [TextRequest(prompt, 2 + index, stop_ids=[]) for index, prompt in enumerate(PROMPTS)]


def assert_plain_replies(requests, folder):
    plain = load_result(folder)
    for request in requests:
        assert request.reply_ids == plain_greedy(plain, request.prompt_ids, request.max_new_tokens)


@pytest.fixture(scope="module")
def models(classifier_run):
    return RunModels(classifier_run, None, ignore_progress)


@pytest.fixture
def tuned(models):
    with models.using(base=False) as model:
        yield model
    model.set_forward_mode(ForwardMode("packed"))


@pytest.mark.parametrize(
    "architecture", ["mistral", "gemma2", "gpt2", "mixtral", "gpt_oss", "lfm2", "qwen3_5_text", "bloom"]
)
def test_batched_replies_are_those_of_each_prompt_alone(tmp_path, pairs, architecture):
    model = tiny.build_model(tmp_path / "model", architecture)
    folder = train_here("run", model, pairs, method="lora", max_steps=2, learning_rate=1e-2).folder
    with RunModels(folder, None, ignore_progress).using(base=False) as tuned:
        engine = create_engine(tuned)
        engine.run(requests := requests_of_many_lengths(), ignore)
    assert isinstance(engine, StaticEngine if architecture == "bloom" else ContinuousEngine)
    assert_plain_replies(requests, folder)


def test_a_prefix_is_computed_once_and_a_finished_request_is_not_computed_again(tuned):
    requests = [TextRequest([*PREFIX, 7 + index], 1 + 3 * index, []) for index in range(4)]
    tokens = []
    with tuned.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel())):
        create_engine(tuned).run(requests, ignore)
    assert sum(tokens) == len(PREFIX) + sum(request.max_new_tokens for request in requests)


def test_requests_join_a_running_batch_and_their_cache_slots_are_freed(tuned, classifier_run):
    engine = create_engine(tuned)
    for request in (requests := requests_of_many_lengths()):
        engine.submit(request)
        engine.step(ignore)
    engine.submit(cancelled := TextRequest([5, 6, 7], 200, []))
    while not engine.is_idle:
        cancelled.is_finished = len(cancelled.reply_ids) >= 3
        engine.step(ignore)
    assert_plain_replies(requests, classifier_run)
    assert len(cancelled.reply_ids) == 3
    assert engine._cache.used_slots == len(cancelled.prompt_ids), "only the last prompt is kept, for the next to share"


def test_sequences_for_which_no_row_has_room_decode_from_their_slots(tuned, classifier_run):
    engine = create_engine(tuned)
    engine.rows_that_fit(1)
    engine._cache_bytes = 300 * engine._cache.bytes_per_slot
    engine._measure_cache()
    forms = set()
    engine.run(
        requests := requests_of_many_lengths(),
        lambda _: forms.add((bool(engine._in_rows), any(len(one.request.reply_ids) > 1 for one in engine._in_slots))),
    )
    assert (True, True) in forms
    assert_plain_replies(requests, classifier_run)


def test_a_value_that_is_not_finite_does_not_stay_in_a_row_for_the_next_sequence(tuned, classifier_run):
    engine = create_engine(tuned)
    long_running, spoilt, short = (
        TextRequest(PREFIX * 3, 12, []),
        TextRequest([9] * 30, 3, []),
        TextRequest([5, 6], 5, []),
    )
    for request in (long_running, spoilt):
        engine.submit(request)
    while len(engine._in_rows) < 2:
        engine.step(ignore)
    for pool in engine._cache.rows._pools:
        pool[engine._in_rows.index(spoilt)] = torch.nan
    spoilt.is_finished = True
    engine.run([short], ignore)
    assert_plain_replies([long_running, short], classifier_run)


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_running_out_of_memory_shrinks_the_batch_and_changes_no_reply(tuned, classifier_run, path):
    failures = []

    def fail_if_large(_, inputs, logits):
        if len(logits) > 3:
            failures.append(len(logits))
            raise torch.OutOfMemoryError

    tuned.set_forward_mode(ForwardMode(path))
    with tuned.head.register_forward_hook(fail_if_large):
        create_engine(tuned).run(requests := requests_of_many_lengths(), ignore)
    assert failures
    assert_plain_replies(requests, classifier_run)


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_the_batch_grows_back_once_memory_is_free_and_is_seldom_tried_while_it_is_not(tuned, path):
    sizes = []
    limit = 16

    def fail_if_large(_, inputs, logits):
        sizes.append(len(logits))
        if len(logits) > limit:
            raise torch.OutOfMemoryError

    def run(count):
        sizes.clear()
        engine.run([TextRequest([5, 6 + index], 2, []) for index in range(count)], ignore)

    tuned.set_forward_mode(ForwardMode(path))
    engine = create_engine(tuned)
    with tuned.head.register_forward_hook(fail_if_large):
        run(20)
        assert max(sizes) == 20
        limit = 32
        run(32)
        assert max(sizes) == 32
        limit = 2
        run(200)
        assert sum(size > limit for size in sizes) < 20, "100 batches have run"


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_a_prompt_near_the_contexts_end_does_not_cut_off_the_other_replies(tuned, path):
    tuned.set_forward_mode(ForwardMode(path))
    requests = [TextRequest([5] * (max_context(tuned) - 1), 1, []), TextRequest([5, 6, 7], 6, [])]
    create_engine(tuned).run(requests, ignore)
    assert [len(request.reply_ids) for request in requests] == [1, 6]


def test_a_model_on_which_the_cache_is_wrong_falls_back_with_a_notice(classifier_run, monkeypatch):
    store = CacheWriter.store
    monkeypatch.setattr(CacheWriter, "store", lambda writer, key, value: store(writer, key, value * 2))
    models = RunModels(classifier_run, None, ignore_progress)
    with models.using(base=False) as model:
        assert isinstance(create_engine(model), StaticEngine)
    assert "shared KV cache" in models.notices[0]


def test_an_fp32_adapter_is_merged_and_still_switches_off(models, classifier_run):
    plain = load_result(classifier_run)
    ids = torch.tensor([PREFIX])
    expected = {False: plain(ids).logits}
    with plain.disable_adapter():
        expected[True] = plain(ids).logits
    for base in (False, True, False):
        with models.using(base) as model:
            model.set_forward_mode(ForwardMode())
            torch.testing.assert_close(model.model(ids).logits, expected[base], atol=1e-4, rtol=0)
            assert {layer.merged for layer in model.modules() if hasattr(layer, "lora_A")} == {not base}
            model.set_forward_mode(ForwardMode("packed"))


def test_an_adapter_on_quantised_weights_is_not_merged(model, pairs):
    folder = train_here("run", model, pairs, method="qlora", max_steps=1).folder
    with RunModels(folder, None, ignore_progress).using(base=False) as tuned:
        assert {layer.merged for layer in tuned.modules() if hasattr(layer, "lora_A")} == {False}


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_a_labels_confidence_is_its_probability_among_the_allowed_tokens(tuned, classifier_run, path):
    label_tokens = [("a", [9, 10, 11, 12, 2]), ("b", [9, 10, 11, 13, 2]), ("c", [9, 10, 11, 2]), ("d", [9, 20, 21, 2])]
    tuned.set_forward_mode(ForwardMode(path))
    requests = [LabelRequest(prompt, LabelTrie.of(label_tokens)) for prompt in PROMPTS]
    create_engine(tuned).run(requests, ignore)
    plain = load_result(classifier_run)
    for request in requests:
        with torch.no_grad():
            logits = plain(torch.tensor([[*request.prompt_ids, 9, 10, 11]])).logits[0] / 2
        first, second = logits[-3, [10, 20]].softmax(0), logits[-1, [12, 13, 2]].softmax(0)
        expected = ("d", first[1]) if first[1] > first[0] else ("abc"[second.argmax()], first[0] * second.max())
        assert (request.label, request.confidence(2)) == (expected[0], pytest.approx(float(expected[1]), abs=1e-4))
    assert len({request.label for request in requests}) > 1


def test_a_model_that_never_saw_json_follows_a_schema(models, tuned):
    properties = {"size": {"enum": ["small", "large"]}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["size", "ok"], "additionalProperties": False}
    matcher = json_matcher(schema, models.renderer.tokenizer, tuned.text_config.vocab_size, models.stop_ids)
    request = TextRequest(PREFIX, 240, models.stop_ids, Sampling(temperature=1, seed=0), matcher)
    create_engine(tuned).run([request], ignore)
    assert request.has_stopped
    assert json.loads(models.renderer.decode(request.reply_ids)).keys() == {"size", "ok"}


def test_samples_follow_the_probabilities_within_top_p():
    request = TextRequest([1], 10**6, [], Sampling(temperature=0.5, top_p=0.8, seed=0))
    for _ in range(2000):
        advance([request], torch.tensor([[0.1, 0.6, 0.3]]).log() / 2)
    assert [request.reply_ids.count(token) / 2000 for token in range(3)] == pytest.approx([0, 2 / 3, 1 / 3], abs=0.03)


@pytest.mark.parametrize("top_p", [1, 0.95])
def test_the_rounding_that_another_batch_brings_seldom_changes_a_seeded_token(top_p):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(200, 8000, generator=generator)
    tokens = []
    for rounded in (logits, logits.bfloat16().float()):
        requests = [TextRequest([1], 1, [], Sampling(temperature=1, top_p=top_p, seed=seed)) for seed in range(200)]
        advance(requests, rounded)
        tokens.append(torch.tensor([request.reply_ids for request in requests]))
    # Rounding moves under 1% of the probability, and no sampler could change a smaller share of the tokens.
    assert (tokens[0] != tokens[1]).sum() <= 8
    assert len(tokens[0].unique()) > 150


def test_a_frequency_penalty_grows_with_each_repeat():
    request = TextRequest([1], 9, [], Sampling(frequency_penalty=1))
    for _ in range(4):
        advance([request], torch.tensor([[2.5, 0.0]]))
    assert request.reply_ids == [0, 0, 0, 1]


@pytest.mark.parametrize(("stops", "expected"), [([], "é€ the end"), (["he e"], "é€ t"), (["end!"], "é€ the end")])
def test_streamed_text_has_whole_characters_and_no_part_of_a_stop_string(models, stops, expected):
    ids = models.renderer.reply_start_ids("é€ the end")
    stream = TextStream(stops)
    so_far = [models.renderer.reply_parts(ids[:count], []) for count in range(1, len(ids) + 1)]
    pieces = [stream.add(parts, is_last=parts is so_far[-1]).answer for parts in so_far]
    assert "".join(pieces) == expected
