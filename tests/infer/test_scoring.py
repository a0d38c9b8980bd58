"""Each task's scores and the verdict, against arithmetic and scikit-learn."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.console import Console
from sacrebleu import corpus_chrf
from sklearn import metrics

from finetune_engine.contract.comparison import RunScore
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.evaluation import ClassScore, Confusion, Scores
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.evaluation.evaluate import evaluate
from finetune_engine.infer.calibration import Calibration
from finetune_engine.infer.generation.engine import advance
from finetune_engine.infer.generation.labels import LabelRequest, LabelTrie
from finetune_engine.infer.predict import predict
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.scoring.verdict import compare
from finetune_engine.run_data.held_out import saved_held_out
from finetune_engine.runs.state import RunState
from finetune_engine.tasks.base import Answer
from finetune_engine.tasks.confidence import expected_calibration_error
from finetune_engine.tasks.extraction import ExtractionScorer
from finetune_engine.train.state import EvalResult
from finetune_engine.util.progress import ignore_progress
from finetune_tui.views.task_scores import task_views
from support import tasks, tiny
from support.helpers import inspect, train_here, trained_texts

MISLABELLED = [(prompt, "card" if n % 7 == 0 else label) for n, (prompt, label) in enumerate(tasks.TICKETS)]


def run_eval(folder, data=None, **options):
    return evaluate(folder, data and str(data), None, None, ignore_progress, **options)


def read_csv(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_classifiers_scores_are_scikit_learns_on_the_predictions_file(tmp_path, classifier_run):
    folder = tasks.copy_for_scoring(classifier_run)
    data = tiny.write_csv(tmp_path / "test.csv", [*MISLABELLED, ("Who? " * 30, "unheard_of")], ("text", "label"))
    report = run_eval(folder, data)
    predict(folder, str(data), "out.csv", {}, None, ignore_progress)
    truth, predicted, confidences = (
        [row[key] for row in read_csv("out.csv")] for key in ("label", "prediction", "confidence")
    )
    tuned = report.tuned
    assert (report.task, report.verdict, set(predicted)) == ("classification", "better", set(tasks.TOPICS))
    assert 0.7 < tuned.accuracy == metrics.accuracy_score(truth, predicted) < 1
    assert tuned.macro_f1 == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    expected = metrics.classification_report(truth, predicted, output_dict=True, zero_division=0)
    for one in tuned.per_class:
        assert {"precision": one.precision, "recall": one.recall, "support": one.support}.items() <= expected[
            one.label
        ].items()
    matrix = metrics.confusion_matrix(truth, predicted)
    assert tuned.confusions[0].count == (matrix - np.diag(matrix.diagonal())).max()
    assert tuned.accuracy_interval[0] < tuned.accuracy < tuned.accuracy_interval[1] < tuned.accuracy + 0.07
    assert [one.rows for one in tuned.by_confidence] == [
        sum(float(c) >= one.confidence for c in confidences) for one in tuned.by_confidence
    ]
    assert report.base.invented_labels == 1
    assert any("not trained on, and count as wrong" in notice for notice in report.notices)


def test_rows_that_were_trained_on_are_never_scored(tmp_path, classifier_run):
    folder = RunFolder.at(shutil.copytree(classifier_run.path, "run"))
    held_out = {case.messages[-2]["content"] for case in saved_held_out(folder)}
    retyped = [(prompt.upper(), label) for prompt, label in tasks.TICKETS]
    report = run_eval(folder, tiny.write_csv(tmp_path / "all.csv", retyped))
    assert {one.prompt for one in report.examples} == {prompt.upper() for prompt in held_out}
    assert f"This leaves out {len(retyped) - len(held_out)} examples that the model has trained on." in report.notices
    assert RunScore.saved_in(folder).rows == len(held_out)
    trained = [ticket for ticket in tasks.TICKETS if ticket[0] not in held_out]
    with pytest.raises(InputError, match="trained on all of these rows"):
        run_eval(folder, tiny.write_csv(tmp_path / "trained.csv", trained))


def test_the_held_out_examples_outlive_the_data_and_the_monitor_saw_their_accuracy(tmp_path, model):
    folder = tasks.train_classifier(tmp_path, model)
    (tmp_path / "tickets.csv").unlink()
    report = run_eval(folder)
    accuracies = [one.accuracy for one in RunState.read(folder).evals.values()]
    assert report.rows == RunState.read(folder).start.eval_examples
    assert {one.label for one in report.tuned.per_class if one.support} == set(tasks.TOPICS)
    assert accuracies[0] == 0 < accuracies[-1] == pytest.approx(report.tuned.exact_match)


def test_on_a_large_set_each_score_says_how_many_examples_it_was_taken_on(tmp_path, classifier_run):
    report = run_eval(tasks.copy_for_scoring(classifier_run), tiny.write_csv(tmp_path / "test.csv", tasks.TICKETS * 9))
    sizes = {name: report.tuned.sample_sizes[name] for name in ("accuracy", "loss", "stop_rate")}
    assert sizes == {"accuracy": 1080, "loss": 200, "stop_rate": 32}
    assert report.base.sample_sizes["accuracy"] == report.comparison.rows == 200
    assert "on 1,080 examples, against" in report.summary
    assert "on 200 of them" in report.summary


@pytest.mark.parametrize("name", ["wrong.csv", "wrong.jsonl", "wrong.xlsx"])
def test_the_mistakes_can_be_trained_on(tmp_path, classifier_run, model, name):
    report = run_eval(
        tasks.copy_for_scoring(classifier_run), tiny.write_csv(tmp_path / "test.csv", MISLABELLED), mistakes=name
    )
    wrong = [(one.prompt, f"{one.reference}<|im_end|>") for one in report.examples if not one.is_right]
    examples = inspect(model, tmp_path / name).examples
    assert len(wrong) == round((1 - report.tuned.accuracy) * len(MISLABELLED)) > 0
    assert [(one.messages[0]["content"], *trained_texts(one)) for one in examples] == wrong


def test_an_extractor_is_scored_on_each_field(tmp_path, extractor_run):
    rows = [(prompt, reply.replace("white", "grey")) for prompt, reply in tasks.RECORDS]
    report = run_eval(tasks.copy_for_scoring(extractor_run), tiny.write_csv(tmp_path / "test.csv", rows))
    assert (report.task, report.verdict, report.base.json_valid, report.tuned.json_valid) == (
        "extraction",
        "better",
        0,
        1,
    )
    assert report.tuned.field_accuracy == {"thing": 1, "is.colour": 0.8}
    assert report.tuned.mean_field_accuracy == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("reply", "score"),
    [('{"b": 1.0, "a": true}', 1), ('{"a": 1, "b": 1}', 2 / 3), ('{"a": true, "b": 1, "d": 0}', 3 / 4), ("{", 0)],
)
def test_fields_are_compared_as_json(reply, score):
    assert ExtractionScorer(['{"a": true, "b": 1, "c": null}']).row_score(0, Answer(reply, True)) == score


def test_tool_calls_are_scored_by_function_and_by_arguments(tmp_path, tool_run, model):
    calls = [("grass", "green"), ("snow", "white"), ("coal", "blue"), ("a lemon", "yellow", "draw")]
    data = tiny.write_jsonl(tmp_path / "test.jsonl", [tasks.tool_conversation(*call) for call in calls])
    report = run_eval(tasks.copy_for_scoring(tool_run), data, mistakes="wrong.csv")
    assert (report.tuned.function_accuracy, report.tuned.call_accuracy, report.base.call_accuracy) == (0.75, 0.5, 0)
    assert "too few rows" in report.summary
    trained = {trained_texts(example)[0] for example in inspect(model, tmp_path / "wrong.csv").examples}
    assert sorted(json.loads(text.splitlines()[1])["name"] for text in trained) == ["draw", "paint"]


def test_a_worked_answer_is_scored_by_its_final_number_alone(tmp_path, model):
    sums = [(f"{n} and {n}?", f"Add them: {2 * n}") for n in range(5)]
    data = tiny.write_csv(tmp_path / "sums.csv", sums)
    folder = tasks.copy_for_scoring(
        train_here("sums", model, data, method="full", learning_rate=5e-3, max_steps=60).folder
    )
    test = [(prompt, f"It is\n#### {reply[-1]}.0") for prompt, reply in sums[:4]] + [(sums[4][0], "It is 9")]
    tuned = run_eval(folder, tiny.write_csv(tmp_path / "test.csv", test)).tuned
    assert (tuned.final_number_accuracy, tuned.exact_match) == (0.8, 0)


def test_free_text_gets_sacrebleus_chrf_and_a_verdict_by_its_loss(tmp_path, finished_run):
    data = tiny.write_csv(tmp_path / "test.csv", [(prompt, f"{reply}ish") for prompt, reply in tiny.PAIRS])
    report = run_eval(tasks.copy_for_scoring(finished_run), data, settings={"task": "chat"})
    expected = corpus_chrf([one.tuned for one in report.examples], [[one.reference for one in report.examples]])
    assert (report.tuned.chrf, report.tuned.accuracy) == (pytest.approx(expected.score), None)
    assert (report.comparison.metric, report.comparison.tuned) == ("loss", pytest.approx(report.tuned.loss))


@pytest.mark.parametrize(
    ("wins", "losses", "ties", "verdict", "too_few"),
    [
        (6, 0, 4, "better", False),
        (5, 0, 5, "same", True),
        (2, 12, 86, "worse", False),
        (8, 5, 87, "same", False),
        (0, 0, 10, "same", True),
        (0, 0, 40, "same", False),
    ],
)
def test_the_verdict_is_mcnemars_test(wins, losses, ties, verdict, too_few):
    base, tuned = np.array([(0, 1)] * wins + [(1, 0)] * losses + [(1, 1)] * ties, float).T
    comparison = compare("accuracy", base, tuned)
    assert (comparison.verdict, comparison.too_few_rows) == (verdict, too_few)
    assert losses or comparison.p_value == pytest.approx(min(1, 2 / 2**wins))


@pytest.mark.parametrize(("factor", "verdict"), [(0.8, "better"), (0.99, "same"), (1.1, "worse")])
def test_a_loss_must_change_by_more_than_two_percent(factor, verdict):
    base = np.linspace(1, 3, 50)
    assert compare("loss", base, base * factor).verdict == verdict


def test_calibration_finds_the_temperature_of_an_overconfident_model(classifier_run):
    generator = np.random.default_rng(0)
    trie = LabelTrie.of([(label, [token, 9]) for token, label in enumerate("abc")])
    requests, references = [], []
    for logits in torch.tensor(generator.normal(0, 1.5, (1000, 3))):
        requests.append(LabelRequest([1], trie))
        advance(requests[-1:], 3 * logits[None].float())
        references.append(generator.choice(list("abc"), p=logits.softmax(0).numpy()))
    models = RunModels(tasks.copy_for_scoring(classifier_run), None, ignore_progress)
    calibration = Calibration.fit(models, requests, references, "classification")
    assert calibration.temperature == pytest.approx(3, rel=0.15)
    assert Calibration.saved(models, "classification") == calibration
    models.note.write(models.folder.model_dir)
    models.note.step += 1
    assert Calibration.saved(models, "classification") is None, "it must not outlive the weights that it was fitted to"


def test_the_calibration_error_weighs_each_bins_gap_by_its_rows():
    error = expected_calibration_error(np.array([0.95, 0.95, 1, 0.25]), np.array([True, False, True, False]))
    assert error == pytest.approx(0.75 * (2.9 / 3 - 2 / 3) + 0.25 * 0.25)


@pytest.mark.parametrize(("lost", "gained", "is_worse"), [(4, 0, False), (5, 0, False), (6, 0, True), (9, 2, False)])
def test_training_and_eval_agree_on_what_is_clearly_worse(lost, gained, is_worse):
    before, after = [True] * lost + [False] * gained + [True] * 20, [False] * lost + [True] * gained + [True] * 20
    first, last = (EvalResult(step=0, loss=1, is_exact=is_exact) for is_exact in (before, after))
    assert last.is_clearly_worse_than(first) == is_worse
    assert (compare("accuracy", np.array(before, float), np.array(after, float)).verdict == "worse") == is_worse


@pytest.mark.parametrize(
    ("labels", "heads", "first_row"), [(["5", "4", "1"], ["5", "4", "1"], "5"), (["refund", "2"], ["A", "B"], "A")]
)
def test_no_column_of_the_confusions_is_headed_by_a_number_that_is_not_its_label(labels, heads, first_row):
    classes = [ClassScore(label=label, support=4, precision=1, recall=0.5) for label in labels]
    confusions = [Confusion(label=labels[0], predicted=labels[1], count=2)]
    scores = Scores(loss=0, exact_match=0, stop_rate=1, general_loss=0, per_class=classes, confusions=confusions)
    console = Console(width=80)
    with console.capture() as capture:
        console.print(task_views(scores)["Confusions"])
    head, row = capture.get().splitlines()[:2]
    assert (head.partition("→")[2].split(), row.split()[0]) == (heads, first_row)
