"""Heads, fine-tuning, and the search among them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.evaluation.evaluate import evaluate
from finetune_engine.model.encoder.backbone import Backbone
from finetune_engine.model.encoder.standalone import Predictor
from finetune_engine.plan.catalogue import with_chosen_model
from finetune_engine.run_data.survey import survey
from finetune_engine.run_data.validation import Validation
from finetune_engine.runs.state import RunState
from finetune_engine.train.process import train
from finetune_engine.util.progress import ignore_progress
from support import tiny
from support.encoders import build_encoder, rows_of, write_data
from support.helpers import CPU_MACHINE, losses, plan_folder, plan_for, request_for, train_here

TUNING = {"learning_rate": 3e-3, "max_steps": 6}


@pytest.mark.parametrize(
    ("task", "method", "metric"),
    [
        ("classification", "head", "accuracy"),
        ("classification", "lora", "accuracy"),
        ("multilabel", "head", "macro_f1"),
        ("multilabel", "full", "macro_f1"),
        ("regression", "head", "spearman"),
        ("regression", "full", "spearman"),
        ("pairs", "head", "spearman"),
        ("spans", "head", "span_f1"),
        ("spans", "full", "span_f1"),
    ],
)
def test_each_task_is_recognised_and_learnt(run_of, task, method, metric):
    state = run_of(task, method)
    assert state.status == "finished"
    assert state.folder.read_spec().method == method
    report = evaluate(state.folder, str(write_data("test.csv", task, 60, seed=1)), None, None, ignore_progress)
    assert report.comparison.metric == metric
    assert getattr(report.tuned, metric) > 0.85
    assert [baseline.name for baseline in report.baselines] == ["The commonest answer", "TF-IDF"]


@pytest.mark.parametrize("pooling", ["pooling_mode_cls_token", "pooling_mode_mean_tokens"])
@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_features_are_sentence_transformers_own(tmp_path, architecture, pooling):
    from sentence_transformers import SentenceTransformer

    folder = build_encoder(tmp_path / "model", architecture, pooling=pooling, prompt="about : ")
    texts = ["my parcel", "why this invoice again today", "help " * 30]
    backbone = Backbone.load(request_for(folder), torch.device("cpu"), ignore_progress)
    (features,) = backbone.embedder(backbone.reading).features(texts)
    expected = SentenceTransformer(str(folder)).encode(texts, prompt_name="classification", normalize_embeddings=True)
    np.testing.assert_allclose(features, expected, atol=1e-5)


def test_a_pair_gets_the_tokenizers_own_types_and_a_spelt_separator_stays_text(bert):
    backbone = Backbone.load(request_for(bert), torch.device("cpu"), ignore_progress)
    embedder = backbone.embedder(backbone.reading)
    seen = []
    embedder.forward = lambda inputs: seen.append(inputs) or np.ones((*inputs["input_ids"].shape, 2), np.float32)
    embedder.features([("my parcel", "the late courier")])
    expected = backbone.tokenizer("my parcel", "the late courier", return_token_type_ids=True)
    assert seen[0]["token_type_ids"].tolist() == [expected["token_type_ids"]]
    assert embedder.windows(["my [SEP] parcel"])[0][0].ids.count(backbone.tokenizer.sep_token_id) == 1


def test_cross_validation_gives_no_credit_for_memorised_rows(tmp_path):
    """The labels are random, and a head this wide can learn them all by heart. Each row is there twice."""
    chooser = random.Random(0)
    rows = [(text, chooser.choice("ab")) for text, _ in rows_of("classification", 60)[1]]
    data = tiny.write_csv(Path("noise.csv"), rows * 2, ("text", "label"))
    state = train_here("run", build_encoder(tmp_path / "wide", width=256), data, method="head")
    assert state.candidates[0].score < 0.7
    partitions = {}
    for row in Validation.read(state.folder.validation_file).rows:
        assert partitions.setdefault(row.prompt, row.partition) == row.partition


def test_without_a_model_the_candidates_are_tried_in_turn_and_the_best_is_kept(tmp_path, bert, command_json):
    weak = build_encoder(tmp_path / "weak", width=4)
    data = write_data("data.csv", "classification", 120)
    candidates = f"candidates={weak},{tmp_path / 'absent'},{bert}"
    result = command_json("train", "--data", data, "--set", candidates, "--out", "run")
    first, joined = result["candidates"]
    assert (first["model"], joined["model"]) == (str(weak), f"{weak} + {bert}")
    assert first["score"] < 0.8 < joined["score"]
    assert joined["seconds"] > 0
    state = RunState.read(RunFolder.at("run"))
    assert any("absent is not tried" in notice for notice in state.notices)
    assert any("Fine-tuning is not tried" in notice for notice in state.notices)
    assert len(Predictor.load("run/model").embedders) == 2


def test_the_evaluation_of_an_earlier_head_is_not_put_on_the_card_of_a_better_one(tmp_path, bert):
    weak = build_encoder(tmp_path / "weak", width=4)
    folder = train_here("run", weak, write_data("data.csv", "classification", 120), method="head").folder
    evaluate(folder, None, None, None, ignore_progress)
    assert "| TF-IDF | Tuned |" in (folder.model_dir / "README.md").read_text()
    folder.replace_spec(folder.read_spec().replace({"candidates": [str(weak), str(bert)]}))
    assert train(folder).status == "finished"
    assert len(Predictor.load(folder.model_dir).embedders) == 2
    assert "| TF-IDF | Tuned |" not in (folder.model_dir / "README.md").read_text()


@pytest.mark.parametrize(("steps", "winner"), [(1, "head"), (150, "full")])
def test_fine_tuning_is_kept_only_if_it_beats_the_head(tmp_path, steps, winner):
    data = write_data("data.csv", "classification", 200)
    settings = {"learning_rate": 1e-9 if winner == "head" else 1e-2, "max_steps": steps}
    state = train_here("run", build_encoder(tmp_path / "weak", width=8), data, time_budget_minutes=600, **settings)
    assert [one.method for one in state.candidates] == ["head", "full"]
    assert [one.method for one in state.candidates if one.is_best][-1] == state.folder.read_spec().method == winner
    report = evaluate(state.folder, None, None, None, ignore_progress)
    kept = next(one for one in state.candidates if one.method == winner)
    assert (report.rows, report.tuned.accuracy) == (kept.rows, pytest.approx(kept.score))


@pytest.mark.parametrize("task", ["multilabel", "spans", "pairs"])
def test_micro_batches_and_recomputation_do_not_change_what_is_learnt(bert, task):
    data = write_data("data.csv", task, 60)
    whole = train_here("whole", bert, data, method="full", micro_batch_tokens=4096, **TUNING)
    cut = train_here("cut", bert, data, method="full", micro_batch_tokens=24, activation_checkpointing=True, **TUNING)
    assert len(losses(whole)) == 6
    assert losses(cut) == pytest.approx(losses(whole), rel=1e-4)


def test_a_stopped_fine_tuning_resumes_to_the_same_weights(bert):
    data = write_data("data.csv", "classification", 60)
    whole = train_here("whole", bert, data, method="lora", **TUNING).folder
    folder = plan_folder("halves", bert, data, method="lora", **TUNING)
    folder.request_stop_after(3)
    assert train(folder).status == "stopped"
    folder.clear_requests()
    assert train(folder).status == "finished"
    expected, found = (load_file(one.model_dir / "model.safetensors") for one in (whole, folder))
    assert all(torch.equal(expected[name], found[name]) for name in expected)
    np.testing.assert_array_equal(*(Predictor.load(one.model_dir).head.weight for one in (whole, folder)))


def chosen_for(rows, header=("text", "label"), **settings):
    request = request_for("auto", tiny.write_csv(Path("data.csv"), rows, header), **settings)
    return with_chosen_model(request, survey(request), CPU_MACHINE)


def test_the_models_are_chosen_by_the_job_the_language_and_the_lengths():
    def labelled(sentence):
        return [(f"{sentence} {number}", "ab"[number % 2]) for number in range(40)]

    english = labelled("My card has still not arrived, and I would like to know where it is.")
    assert chosen_for(english).model == "sentence-transformers/all-MiniLM-L6-v2"
    german = chosen_for(labelled("Meine Karte ist noch immer nicht angekommen, und ich möchte wissen, wo sie ist."))
    assert german.model == "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    assert not any("english" in name or "roberta" in name for name in german.candidates)
    long = chosen_for(labelled("My card has still not arrived, and I would like to know where it is. " * 60))
    assert long.model == "ibm-granite/granite-embedding-small-english-r2"
    assert "answerdotai/ModernBERT-base" in long.candidates
    for request in (chosen_for(english, family="causal"), chosen_for(tiny.PAIRS[:9], ("question", "answer"))):
        assert (request.family, request.candidates) == ("causal", ())
        assert "Instruct" in request.model


def test_what_an_encoder_cannot_do_is_refused_with_its_cause(bert, model, command):
    data = write_data("data.csv", "classification", 40)
    replies = tiny.write_csv(Path("chat.csv"), [(f"Question {n}?", f"This is reply number {n}.") for n in range(30)])
    for arguments, cause in [
        ((bert, replies), "writes no text"),
        ((bert, data, "--set", "method=qlora"), "too small to need QLoRA"),
        ((bert, data, "--set", "devices=2"), "one device"),
        ((bert, data, "--set", "replay=0.2"), "no effect on an encoder"),
        ((model, data, "--set", "method=head"), "is a language model"),
    ]:
        refusal = command("plan", "--json", "--model", arguments[0], "--data", *arguments[1:], status=2)
        assert cause in json.loads(refusal.stdout)["error"]["cause"]
    with pytest.raises(InputError, match="row 5"):
        plan_for(
            bert,
            tiny.write_csv(
                Path("n.csv"), [(f"a {n}", "n/a" if n == 3 else n / 4) for n in range(30)], ("text", "score")
            ),
        )
