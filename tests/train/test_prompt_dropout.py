"""Prompt dropout leaves out some of each text's own tokens, and nothing else."""

import pytest

from finetune_engine.runs.state import RunState
from finetune_engine.train.process import train
from support import tiny
from support.helpers import losses, plan_folder, plan_for, stop_after, train_here, trainer_for

SETTINGS = {"prompt_dropout": 0.25, "batch_size": 10, "eval_fraction": 0, "system_prompt": "Label it."}
ENDS = "abcdefghij"


@pytest.fixture
def texts(tmp_path):
    rows = [(f"Sort this: {letter}{'0123456789' * 2}{letter}", f"label {letter}") for letter in ENDS]
    return tiny.write_csv(tmp_path / "texts.csv", rows)


def test_only_the_part_in_which_prompts_differ_loses_tokens(model, texts):
    trainer = trainer_for("run", model, texts, **SETTINGS)
    decode = trainer.renderer.tokenizer.decode
    opening = "<|im_start|>system\nLabel it.<|im_end|>\n<|im_start|>user\nSort this:"
    digit_counts = []
    for step in range(1, 41):
        for ids, labels in trainer.feedback.inputs_for(step).sequences:
            prompt, reply = decode(ids[labels < 0]), decode(labels[labels >= 0])
            assert prompt.startswith(opening)
            assert prompt.endswith("<|im_end|>\n<|im_start|>assistant\n")
            assert reply in [f"label {letter}<|im_end|>" for letter in ENDS]
            digit_counts.append(sum(map(str.isdigit, prompt)))
    assert sum(digit_counts) / len(digit_counts) == pytest.approx(20 * 0.75, abs=0.4)
    assert len(set(digit_counts)) > 5


def test_the_losses_do_not_depend_on_batching_or_on_a_resume(model, texts, monkeypatch):
    settings = SETTINGS | {"max_steps": 6}
    whole = train_here("whole", model, texts, **settings)
    in_parts = train_here("parts", model, texts, micro_batch_tokens=64, **settings)
    stop_after(folder := plan_folder("halves", model, texts, **settings), 3, monkeypatch)
    train(folder)
    assert losses(RunState.read(folder)) == losses(whole)
    assert losses(in_parts) == pytest.approx(losses(whole), abs=1e-4)
    assert losses(train_here("without", model, texts, **settings | {"prompt_dropout": 0})) != losses(whole)


@pytest.mark.parametrize(
    ("labels", "settings", "is_planned"), [(12, {}, True), (2, {}, False), (12, {"epochs": 1}, False)]
)
def test_it_is_planned_for_a_classifier_with_many_labels_and_passes(tmp_path, model, labels, settings, is_planned):
    data = tiny.write_csv(tmp_path / "rows.csv", [(f"Ticket {n}", f"kind {chr(97 + n % labels)}") for n in range(240)])
    assert bool(plan_for(model, data, **settings).recommended.spec.prompt_dropout) == is_planned
