"""One run gives one answer through every interface and every export, and its scores are the field's own."""

import json
import math
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import transformers
from packaging.requirements import Requirement
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.evaluation.audit import audit
from finetune_engine.evaluation.compare import compare_runs
from finetune_engine.evaluation.evaluate import evaluate
from finetune_engine.export import export_run
from finetune_engine.infer.encoder_run import EncoderRun
from finetune_engine.infer.predict import predict
from finetune_engine.model.encoder import bulk
from finetune_engine.tasks.confidence import unattended
from finetune_engine.train.process import train
from finetune_engine.util.progress import ignore_progress
from support import tiny
from support.encoders import TOPICS, WORDS, build_encoder, predicted, rows_of, write_data
from support.helpers import plan_folder, train_here
from support.serving import ask, serving

TASKS = ["classification", "multilabel", "regression", "spans", "pairs"]


def with_some_wrong_references(task, count=60):
    """Every fourth row has the next one's reference or, for spans, none. So the scores are not all 1."""
    header, rows = rows_of(task, count, seed=1)
    rows = [
        (*row[:-1], "[]" if task == "spans" else rows[index + 1][-1]) if index % 4 == 0 else row
        for index, row in enumerate(rows)
    ]
    return tiny.write_csv(Path("test.csv"), rows, header)


def scores_of_the_field(task, rows):
    if task == "multilabel":
        wanted = [row["labels"].split(", ") for row in rows]
        binarise = MultiLabelBinarizer().fit(wanted).transform
        both = binarise(wanted), binarise([json.loads(row["prediction"]) for row in rows])
        return {f"{average}_f1": f1_score(*both, average=average) for average in ("macro", "micro")}
    if task == "regression":
        wanted, given = np.array([(row["rating"], row["prediction"]) for row in rows], float).T
        error = abs(wanted - given).mean()
        return {
            "spearman": spearmanr(wanted, given)[0],
            "pearson": pearsonr(wanted, given)[0],
            "mean_absolute_error": error,
        }

    from seqeval.metrics import f1_score as entity_f1

    def tags(text, spans):
        starts = [index for index in range(len(text)) if index == 0 or text[index - 1] == " "]
        inside = [[f"{'IB'[at == start]}-{label}" for start, end, label in spans if start <= at < end] for at in starts]
        return [(own or ["O"])[0] for own in inside]

    wanted = [tags(row["text"], json.loads(row["entities"])) for row in rows]
    given = [tags(row["text"], [list(one.values())[:3] for one in json.loads(row["prediction"])]) for row in rows]
    return {"span_f1": entity_f1(wanted, given)}


@pytest.mark.parametrize("family", ["encoder", "causal"])
@pytest.mark.parametrize("task", ["multilabel", "regression", "spans"])
def test_scores_equal_the_libraries_on_predicts_file(run_of, tmp_path, task, family):
    if family == "encoder":
        folder = run_of(task).folder
    else:
        data = write_data("data.csv", task, 200)
        tokenizer = tiny.build_tokenizer()
        tokenizer.add_tokens([*WORDS, '[{"text": "', '", "label": "', '"}, {"text": "', '"}]'])
        settings = {"method": "full", "learning_rate": 5e-3, "max_steps": 120, "search": False, "eval_samples": 0}
        folder = train_here("run", tiny.build_model(tmp_path / "llama", tokenizer=tokenizer), data, **settings).folder
    test = with_some_wrong_references(task)
    report = evaluate(folder, str(test), None, None, ignore_progress)
    assert (report.task, report.rows) == (task, 60)
    expected = scores_of_the_field(task, predicted(folder, test))
    assert {name: getattr(report.tuned, name) for name in expected} == pytest.approx(expected)
    low, high = report.comparison.interval
    assert 0.1 < low < report.comparison.tuned < high <= 1
    with serving(folder) as (_, client):
        rows = predicted(folder, test, "again.csv")[:3]
        assert [ask(client, row["text"]).choices[0].message.content for row in rows] == [
            row["prediction"] for row in rows
        ]


@pytest.mark.parametrize("task", TASKS)
def test_chat_and_serve_give_predicts_answer(run_of, task):
    folder = run_of(task).folder
    rows = predicted(folder, write_data("new.csv", task, 4, seed=2))
    run = EncoderRun(folder, None, ignore_progress)
    with serving(folder) as (_, client):
        for row in rows:
            message = row.get("text") or f"{row['sentence1']}\n{row['sentence2']}"
            pieces = []
            report = run.chat([{"role": "user", "content": message}], pieces.append)
            choice = ask(client, message).choices[0]
            streamed = "".join(one.choices[0].delta.content or "" for one in ask(client, message, stream=True))
            assert "".join(pieces) == choice.message.content == streamed
            if not row["confidence"]:
                assert float(streamed) == pytest.approx(float(row["prediction"]), abs=2e-4)
                continue
            assert streamed == row["prediction"]
            assert report.confidence == choice.confidence == pytest.approx(float(row["confidence"]), abs=2e-4)
            if task == "classification":
                assert report.probabilities.keys() == TOPICS.keys()
                assert sum(choice.probabilities.values()) == pytest.approx(1, abs=1e-3)


def test_spans_have_their_offsets_in_raw_text_of_any_length(run_of):
    text = "  please help Lima, " + "why this again " * 30 + "with Noor Haddad."
    (row,) = predicted(run_of("spans").folder, tiny.write_csv(Path("new.csv"), [(text,)], ("text",)))
    assert json.loads(row["prediction"]) == [
        {"start": text.index(name), "end": text.index(name) + len(name), "label": label, "text": name}
        for name, label in [("Lima", "place"), ("Noor Haddad", "person")]
    ]


def test_predict_writes_numbers_as_numbers_and_says_what_it_could_not_read_whole(run_of):
    data = tiny.write_jsonl(Path("new.jsonl"), [{"text": "my huge"}, {"text": " "}, {"text": "help " * 99}])
    report = predict(run_of("regression").folder, str(data), "out.jsonl", {}, None, ignore_progress)
    first, empty, _ = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert isinstance(first["prediction"], float)
    assert "empty" in empty["problem"]
    assert "The model has read only the first 34 tokens of 1 text." in report.notices


def test_eight_bit_products_leave_the_predictions_as_they_are(run_of, monkeypatch):
    folder = run_of("classification").folder
    texts = [f"{one} {other}" for one, _ in rows_of("classification", 20)[1] for other in ("invoice", "parcel", "odd")]
    data = tiny.write_csv(Path("new.csv"), [(text,) for text in texts], ("text",))
    exact = predicted(folder, data)
    monkeypatch.setattr(bulk, "_MIN_TEXTS", 1)
    monkeypatch.setattr(bulk, "_WORTHWHILE_SPEED_UP", 0)  # So the test does not depend on which is faster.
    quick = predicted(folder, data, "quick.csv")
    assert [row["prediction"] for row in quick] == [row["prediction"] for row in exact]
    assert [row["confidence"] for row in quick] != [row["confidence"] for row in exact]


def test_audit_finds_planted_errors_and_a_run_needs_no_data_afterwards(bert):
    header, rows = rows_of("classification", 150)
    topics = list(TOPICS)
    planted = {index: rows[index][1] for index in range(5, 150, 25)}
    rows = [
        (text, topics[topics.index(label) - 1] if index in planted else label)
        for index, (text, label) in enumerate(rows)
    ]
    data = tiny.write_csv(Path("data.csv"), rows, header)
    folder = train_here("run", bert, data, method="head").folder
    data.unlink()
    moved = RunFolder.at(shutil.move(folder.path, "moved"))
    suspects = audit(moved, len(planted), None, ignore_progress).suspects
    assert {suspect.row - 2: suspect.suggested for suspect in suspects} == planted
    report = evaluate(moved, None, None, None, ignore_progress, mistakes="wrong.csv")
    assert report.rows == 150
    assert len(Path("wrong.csv").read_text().splitlines()) - 1 == round(150 * (1 - report.tuned.accuracy))
    assert "A baseline is as good" in report.summary, "single words decide, which TF-IDF finds too"


def test_compare_ranks_encoders_with_a_language_model_on_rows_that_none_has_learnt(run_of, tmp_path, model):
    good = run_of("multilabel").folder
    data = good.read_spec().data
    weak = train_here("weak", build_encoder(tmp_path / "narrow", width=4), data, method="head")
    report = compare_runs([weak.folder, good], None, None, ignore_progress)
    assert (report.metric, [Path(run.run) for run in report.runs]) == ("macro_f1", [good.path, weak.folder.path])
    assert report.runs[1].score == pytest.approx(weak.candidates[0].score, abs=0.01)
    assert report.runs[1].is_behind
    causal = train_here("causal", model, data, max_steps=1, eval_fraction=0.1)
    report = compare_runs([good, causal.folder], None, None, ignore_progress)
    assert (report.rows, Path(report.runs[0].run)) == (causal.start.eval_examples, good.path)


def test_unattended_rows_are_those_above_the_lowest_threshold_that_is_accurate_enough():
    confidences = np.linspace(1, 0.5, 100)
    is_right = np.arange(100) < 57
    found = unattended(confidences, is_right, 0.95)
    assert (found.share, found.confidence) == (0.6, confidences[59])  # 57 of 60 is 95%.
    assert unattended(confidences, is_right, 0.99).share == 0, "57 rows cannot show 99%"


WITHOUT_OUR_PACKAGE = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("task", "method", "kind"), [("spans", "full", "merged"), ("pairs", "head", "onnx")])
def test_an_export_gives_the_runs_answers_without_our_package(run_of, task, method, kind):
    folder = run_of(task, method).folder
    report = export_run(folder, kind, "export", ignore_progress, check_seconds=60 * (kind == "onnx"))
    assert report.check.status == ("passed" if kind == "onnx" else "skipped")
    needs = {one.name: one for one in map(Requirement, Path("export/requirements.txt").read_text().split())}
    assert ("torch" in needs, "onnxruntime" in needs) == (kind == "merged", kind == "onnx")
    assert list(needs["tokenizers"].specifier.filter([version("tokenizers"), "1.0.1"])) == [version("tokenizers")]
    private = str(folder.path.parents[1]).encode()
    assert not [name for name in report.files if private in Path("export", name).read_bytes()]
    rows = predicted(folder, write_data("new.csv", task, 8, seed=2))
    lines = "".join(json.dumps(row.get("text") or [row["sentence1"], row["sentence2"]]) + "\n" for row in rows)
    hidden = ["finetune_engine", *(["torch", "transformers"] if kind == "onnx" else [])]
    command = [sys.executable, "-c", WITHOUT_OUR_PACKAGE, "export/predict.py", *hidden]
    printed = subprocess.run(command, input=lines, capture_output=True, text=True, check=True).stdout
    for line, row in zip(printed.splitlines(), rows, strict=True):
        given, wanted = json.loads(line)["prediction"], json.loads(row["prediction"])
        assert math.isclose(given, wanted, abs_tol=1e-3) if task == "pairs" else given == wanted


def test_transformers_own_pipeline_finds_an_exported_taggers_spans(run_of):
    folder = run_of("spans", "full").folder
    export_run(folder, "merged", "export", ignore_progress, check_seconds=0)
    pipeline = transformers.pipeline("token-classification", "export", aggregation_strategy="first")
    rows = predicted(folder, write_data("new.csv", "spans", 8, seed=2))
    found = [[(one["start"], one["end"], one["entity_group"]) for one in pipeline(row["text"])] for row in rows]
    assert found == [[tuple(one.values())[:3] for one in json.loads(row["prediction"])] for row in rows]
    assert any(found)


@pytest.mark.parametrize("method", ["head", "lora", "joined"])
def test_sentence_transformers_loads_an_export_and_gives_its_logits(run_of, bert, tmp_path, monkeypatch, method):
    from sentence_transformers import SentenceTransformer

    if method == "joined":
        monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
        weak = build_encoder(tmp_path / "weak", width=4)
        folder = plan_folder("run", weak, write_data("data.csv", "classification", 60), method="head")
        folder.replace_spec(folder.read_spec().replace({"candidates": [str(weak), str(bert)]}))
        train(folder)
        assert (folder.model_dir / "encoder-2").is_dir()
    else:
        folder = run_of("classification", method).folder
    export_run(folder, "merged", "export", ignore_progress, check_seconds=0)
    rows = predicted(folder, write_data("new.csv", "classification", 8, seed=2))
    probabilities = (
        SentenceTransformer("export", trust_remote_code=method == "joined")
        .encode([row["text"] for row in rows], convert_to_tensor=True)
        .softmax(1)
    )
    labels = json.loads(Path("export/head.json").read_text())["labels"]
    assert [labels[index] for index in probabilities.argmax(1)] == [row["prediction"] for row in rows]
    assert probabilities.amax(1).tolist() == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)
