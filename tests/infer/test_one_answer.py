"""A run gives one answer in `predict`, `chat` and `serve`, with its reasoning apart and with the same confidence."""

import json
import math
import shutil
import threading
from pathlib import Path

import openai
import pytest
import torch
import transformers

from finetune_engine.contract.inference import Sampling
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.evaluation.evaluate import evaluate
from finetune_engine.infer.chat import reply, tuned_answerer
from finetune_engine.infer.predict import predict
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.base import ForwardMode
from finetune_engine.util.progress import ignore_progress
from support import tasks, tiny
from support.helpers import load_result, plan_for, train_here
from support.serving import ask, serving

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}"
    "{{ '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
THOUGHTS = [("Is snow cold?", "It is ice.", "Yes."), ("Is coal white?", "It is black.", "No.")]
UNLIKE_TRAINING = ["Hello, what are your opening hours?", "zq 77 zq", "What is the weather in Paris?"]


@pytest.fixture(scope="module")
def thinking_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("thinking")
    tokenizer = tiny.build_tokenizer(THINKING)
    tokenizer.add_tokens(["<think>", "</think>"])
    model = tiny.build_model(root / "model", tokenizer=tokenizer)
    data = write_thoughts(root / "thoughts.jsonl", THOUGHTS)
    settings = {"method": "full", "learning_rate": 5e-3, "max_steps": 50, "eval_fraction": 0, "replay": 0}
    return train_here(root / "run", model, data, **settings).folder


def write_thoughts(path, thoughts):
    conversations = [
        [{"role": "user", "content": question}, {"role": "assistant", "reasoning_content": why, "content": answer}]
        for question, why, answer in thoughts
    ]
    return tiny.write_jsonl(path, [{"messages": messages} for messages in conversations])


def predicted(folder, prompts):
    data = tiny.write_jsonl(Path("asked.jsonl"), [{"prompt": prompt} for prompt in prompts])
    report = predict(folder, str(data), "out.jsonl", {"columns.prompt": "prompt"}, None, ignore_progress)
    return list(map(json.loads, Path(report.out).read_bytes().splitlines()))


def chatted(models, *texts, **options):
    """Return the streamed answer to the last of the texts, and what is reported of it."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    pieces = []
    finished = reply(models, messages, pieces.append, threading.Event(), **options)
    return "".join(pieces), finished


def streamed(client, prompt, field):
    deltas = [chunk.choices[0].delta for chunk in ask(client, prompt, stream=True)]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


@pytest.mark.parametrize("run", ["classifier_run", "extractor_run"])
def test_a_label_or_a_record_and_its_confidence_are_the_same_everywhere(request, run):
    folder = request.getfixturevalue(run)
    prompts = [tasks.TICKETS[0][0], *UNLIKE_TRAINING]
    rows = predicted(folder, prompts)
    models = RunModels(folder, None, ignore_progress)
    with serving(folder) as (_, client):
        for prompt, row in zip(prompts, rows, strict=True):
            (choice,) = ask(client, prompt, logprobs=True).choices
            text, finished = chatted(models, "Call coal", "card", prompt)
            if row["prediction"] is None:
                assert (choice.finish_reason, finished.confidence) == ("length", None)
                continue
            assert row["prediction"] == choice.message.content == streamed(client, prompt, "content") == text
            assert text in tasks.TOPICS if run == "classifier_run" else isinstance(json.loads(text), dict)
            *_, last = ask(client, prompt, stream=True)
            confidences = [choice.confidence, last.choices[0].confidence, math.exp(choice.logprobs.content[0].logprob)]
            assert [*confidences, finished.confidence] == pytest.approx([row["confidence"]] * 4, abs=2e-4)


def test_a_prompt_template_of_one_column_is_filled_once_everywhere(tmp_path, model, tickets):
    settings = {"prompt_template": "Ticket: {text}\\nTeam?", "columns__response": "label", "eval_fraction": 0}
    folder = train_here(tmp_path / "run", model, tickets, max_steps=1, **settings).folder
    data = tiny.write_csv(tmp_path / "new.csv", [("Call snow",)], header=("text",))
    predict(folder, str(data), "out.jsonl", {}, None, ignore_progress)
    expected = pytest.approx(json.loads(Path("out.jsonl").read_bytes())["confidence"], abs=2e-4)
    models = RunModels(folder, None, ignore_progress)
    with serving(folder) as (_, client):
        for text in ("Call snow", "Ticket: Call snow\nTeam?"):
            assert chatted(models, text)[1].confidence == expected
            assert ask(client, text).choices[0].confidence == expected


def test_a_records_confidence_is_its_probability_and_is_low_for_an_invented_one(extractor_run):
    prompt, record = tasks.RECORDS[0]
    known, *invented = predicted(extractor_run, [prompt, *UNLIKE_TRAINING])
    tokenizer = transformers.AutoTokenizer.from_pretrained(extractor_run.model_dir)
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=False
    )
    written = tokenizer.encode(record)
    with torch.no_grad():
        logprobs = load_result(extractor_run)(torch.tensor([asked + written])).logits[0, len(asked) - 1 : -1]
    probability = logprobs.log_softmax(1)[range(len(written)), written].sum().exp()
    assert known["confidence"] == pytest.approx(float(probability), abs=1e-3)
    assert all((row["confidence"] or 0) < 0.5 < known["confidence"] for row in invented)


def test_as_free_text_chat_forgets_old_turns_samples_on_request_and_is_otherwise_greedy(tmp_path, finished_run):
    folder = RunFolder(shutil.copytree(finished_run.path, tmp_path / "copy"))
    (folder.model_dir / "generation_config.json").write_text('{"repetition_penalty": 9.0}')
    models = RunModels(folder, None, ignore_progress)
    tuned = tuned_answerer(models, "chat")
    text, finished = chatted(models, "What colour is snow?", tuned=tuned)
    assert (text, finished.notices, finished.confidence) == ("white", [], None)
    text, finished = chatted(models, "7" * 190, "no", "What colour is snow?", tuned=tuned)
    assert (text, finished.notices) == ("white", ["The first 1 exchange no longer fit."])
    sampled = [Sampling(temperature=5, max_tokens=4, seed=seed) for seed in range(4)]
    assert len({chatted(models, "Hi", sampling=sampling, tuned=tuned)[0] for sampling in sampled}) == 4


def test_reasoning_is_kept_apart_from_the_answer_everywhere(thinking_run):
    question, why, answer = THOUGHTS[0]
    (row,) = predicted(thinking_run, [question])
    assert (row["prediction"], row["reasoning"]) == (answer, why)
    thought = []
    text, finished = chatted(RunModels(thinking_run, None, ignore_progress), question, on_reasoning=thought.append)
    assert (text, finished.reasoning, "".join(thought)) == (answer, why, why)
    with serving(thinking_run) as (_, client):
        whole = ask(client, question)
        assert (whole.choices[0].message.content, whole.choices[0].message.reasoning_content) == (answer, why)
        assert [streamed(client, question, field) for field in ("content", "reasoning_content")] == [answer, why]
        (cut,) = ask(client, question, max_tokens=2).choices
        assert (cut.message.content, cut.finish_reason) == ("", "length")
        assert why.startswith(cut.message.reasoning_content)
        assert ask(client, question, stop=" is").choices[0].message.content == answer

        direct = ask(client, question, max_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        assert direct.usage.prompt_tokens == whole.usage.prompt_tokens + len("\n") + 1 + len("\n\n")
        assert not hasattr(direct.choices[0].message, "reasoning_content")
        with pytest.raises(openai.BadRequestError, match="logprobs"):
            ask(client, question, logprobs=True)


def test_a_right_answer_scores_whatever_the_reasoning_of_its_reference(tmp_path, thinking_run):
    thoughts = [(f"{start}{question}", "Who knows?", answer) for question, _, answer in THOUGHTS for start in "ab"]
    models = RunModels(thinking_run, None, ignore_progress)
    expected = [chatted(models, question)[0] == answer for question, _, answer in thoughts]
    data = write_thoughts(tmp_path / "test.jsonl", thoughts)
    report = evaluate(thinking_run, str(data), None, None, ignore_progress, None, None)
    assert report.tuned.exact_match == sum(expected) / len(expected) >= 0.5


def test_a_reply_that_was_cut_off_in_its_reasoning_can_be_made_to_answer(thinking_run):
    question, why, answer = THOUGHTS[0]
    models = RunModels(thinking_run, None, ignore_progress)
    answerer = tuned_answerer(models)
    prompts = [models.prompt_ids([{"role": "user", "content": question}], None, None)]
    cut = answerer.as_text(prompts, len(models.renderer.reply_start_ids(why)), lambda _: None)
    (concluded,) = answerer.concluded(prompts, cut, 20, lambda _: None)
    assert [(one.reasoning, one.text) for one in (*cut, concluded)] == [(why, ""), (why, answer)]


def test_data_that_reasons_switches_thinking_on_for_the_whole_run(tmp_path):
    off_by_default = THINKING.replace("enable_thinking is false", "enable_thinking is not true")
    model = tiny.build_model(tmp_path / "model", tokenizer=tiny.build_tokenizer(off_by_default))
    for thoughts, expected in ((THOUGHTS, {"enable_thinking": True}), ([("Is ice hot?", "", "No.")], {})):
        plan = plan_for(model, write_thoughts(tmp_path / f"{len(thoughts)}.jsonl", thoughts))
        assert plan.require_recommended().spec.template_kwargs == expected


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_a_classifier_that_was_trained_to_reason_does_so_before_it_is_held_to_its_labels(thinking_run, path):
    models = RunModels(thinking_run, None, ignore_progress)
    models.record.held_out = list
    prompts = [models.prompt_ids([{"role": "user", "content": question}], None, None) for question, *_ in THOUGHTS]
    with models.using(base=False) as model:
        model.set_forward_mode(ForwardMode(path))
        answerer = tuned_answerer(models, "classification")
        answers = answerer.answer(prompts, lambda _: None)
        (hurried,) = answerer.finish([answerer.start(prompts[0], max_new_tokens=2)], lambda _: None)
    assert [(answer.reasoning, answer.text) for answer in answers] == [thought[1:] for thought in THOUGHTS]
    assert min(answer.confidence for answer in answers) > 0.5
    assert hurried.text in ("Yes.", "No.")
    assert "It is ice".startswith(hurried.reasoning)
