"""Spans, sets of labels, ratings and pairs are recognised from the files that people publish."""

import json
from pathlib import Path

import datasets
import pytest

from finetune_engine.contract.errors import InputError
from finetune_engine.data.annotations import Span, as_reply, labels_in, mentions_of, spans_in
from finetune_engine.data.rendering.plain import PlainRenderer
from finetune_engine.data.tokens.prepare import prepare
from finetune_engine.run_data.report import describe
from finetune_engine.util.progress import ignore_progress
from support import tiny
from support.helpers import inspect, request_for

TEXTS = ['Ada left New Delhi " today', "It rains", "# Lima is Lima"]
SPANS = [[(0, 3, "PER"), (9, 18, "LOC")], [], [(10, 14, "LOC")]]
TAGS = [["B-PER", "O", "B-LOC", "I-LOC", "O", "O"], ["O", "O"], ["O", "O", "O", "B-LOC"]]
ROWS = list(zip(TEXTS, SPANS, TAGS, strict=True))


def read(path, **settings):
    spec = request_for("auto", path, **settings)
    report = describe(prepare(spec, PlainRenderer(spec), None, ignore_progress), show=1000)
    return report, [[message["content"] for message in example.messages] for example in report.examples]


def conll(line, opening="", gap="\n"):
    sentences = (zip(text.split(), tags, strict=True) for text, _, tags in ROWS)
    blocks = ("".join(line.format(n, *pair) for n, pair in enumerate(pairs, 1)) for pairs in sentences)
    return opening + gap.join(blocks)


def jsonl(record):
    return "".join(json.dumps(record(*row)) + "\n" for row in ROWS)


def label_studio(text, spans, _):
    values = [{"start": start, "end": end, "text": text[start:end], "labels": [label]} for start, end, label in spans]
    results = [{"type": "labels", "from_name": "label", "value": value} for value in values]
    return {"data": {"text": text}, "annotations": [{"result": results}]}


def keyed(spans, *keys):
    return [dict(zip(keys, span, strict=True)) for span in spans]


SPAN_FILES = {
    "wnut.conll": conll("{1}\t{2}\n", gap="\t\n"),
    "conll2003.txt": conll("{1} NN B-NP {2}\n", "-DOCSTART- -X- -X- O\n\n"),
    "windows.tsv": conll("{1}\t{2}\r\n", gap="\r\n"),
    "numbered.iob2": conll("{0}\t{1}\t{2}\t-\n", "# sent_id = 1\n"),
    "tokens.jsonl": jsonl(lambda text, _, tags: {"id": text[:2], "tokens": text.split(), "ner_tags": tags}),
    "spacy.jsonl": jsonl(lambda text, spans, _: {"text": text, "entities": spans}),
    "spacy.json": json.dumps([[text, {"entities": spans}] for text, spans, _ in ROWS]),
    "prodigy.jsonl": jsonl(lambda text, spans, _: {"text": text, "spans": keyed(spans, "start", "end", "label")}),
    "doccano.jsonl": jsonl(lambda text, spans, _: {"id": 1, "text": text, "label": spans, "Comments": []}),
    "doccano-relations.jsonl": jsonl(
        lambda text, spans, _: {"text": text, "entities": keyed(spans, "start_offset", "end_offset", "label")}
    ),
    "label-studio.json": json.dumps([label_studio(*row) for row in ROWS]),
}


@pytest.mark.parametrize("name", [*SPAN_FILES, "hub.parquet"])
def test_every_format_of_spans_gives_the_same_texts_and_offsets(name):
    if name in SPAN_FILES:
        Path(name).write_text(SPAN_FILES[name], newline="")
    else:
        tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER", "B-LOC", "I-LOC"]))
        features = datasets.Features({"tokens": datasets.Sequence(datasets.Value("string")), "ner_tags": tags})
        datasets.Dataset.from_dict({"tokens": list(map(str.split, TEXTS)), "ner_tags": TAGS}, features).to_parquet(name)
    report, rows = read(name)
    assert report.task == "spans"
    assert [(text, spans_in(text, reply)) for text, reply in rows] == list(zip(TEXTS, SPANS, strict=True))


def test_spans_that_cannot_be_right_cost_their_row_with_a_reason():
    good = {"text": "Ada left", "entities": [[0, 4, "PER"]]}
    report, rows = read(tiny.write_jsonl(Path("a.jsonl"), [good, {"text": "Ada", "entities": [[2, 9, "PER"]]}]))
    assert rows == [["Ada left", '[{"text": "Ada", "label": "PER"}]']]
    assert [(one.row, one.reason) for one in report.dropped] == [(2, "has a span that lies outside its text")]
    report, _ = read(tiny.write_jsonl(Path("b.jsonl"), [{"tokens": ["Ada"], "ner_tags": [1]}]))
    assert "numbers for tags" in report.dropped[0].reason


def test_a_reply_keeps_every_span_of_a_repeated_or_partial_word():
    text = "USE the US, the US and BUS"
    for spans in ([(8, 10)], [(16, 18)], [(0, 2), (24, 26)], [(8, 10), (16, 18)]):
        spans = [Span(*span, "X") for span in spans]
        assert spans_in(text, as_reply(mentions_of(text, spans))) == spans


SETS = [["x", "y"], ["y"], ["z", "x"], ["x"], ["y", "z"], ["z"]] * 4


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (["labels"], lambda labels: [",".join(labels)]),
        (["tags"], lambda labels: [" | ".join(labels)]),
        (["category"], lambda labels: [json.dumps(labels)]),
        (["labels"], lambda labels: [str(labels)]),
        (["x", "y", "z"], lambda labels: [int(label in labels) for label in "xyz"]),
    ],
)
def test_sets_of_labels_are_read_alike_from_cells_lists_and_one_hot_columns(header, cells):
    rows = [(f"text {number}", *cells(labels)) for number, labels in enumerate(SETS)]
    report, found = read(tiny.write_csv(Path("data.csv"), rows, ("comment_text" if "x" in header else "text", *header)))
    assert report.task == "multilabel"
    assert [labels_in(reply) for _, reply in found] == list(map(sorted, SETS))
    assert {one.label: one.count for one in report.labels} == dict.fromkeys("xyz", 12)


def test_a_row_with_no_label_is_kept_where_the_file_says_so():
    records = [{"text": f"text {number}", "labels": labels} for number, labels in enumerate([[], *SETS])]
    assert read(tiny.write_jsonl(Path("data.jsonl"), records))[1][0] == ["text 0", "[]"]


@pytest.mark.parametrize(
    ("header", "value", "task"),
    [
        (("review", "stars"), lambda n: n % 5 + 1, "regression"),
        (("text", "label"), lambda n: n / 7, "regression"),
        (("text", "label"), lambda n: n % 20, "classification"),
        (("question", "answer"), lambda n: n / 7, "chat"),
        (("sentence1", "sentence2", "score"), lambda n: n / 8, "regression"),
        (("premise", "hypothesis", "label"), lambda n: ("yes", "no")[n % 2], "classification"),
        (("question1", "question2", "is_duplicate"), lambda n: n % 2, "classification"),
    ],
)
def test_numbers_are_quantities_only_where_their_column_says_so(model, header, value, task):
    rows = [(*(f"{name} is text number {n}" for name in header[:-1]), value(n)) for n in range(80)]
    report = inspect(model, tiny.write_csv(Path("data.csv"), rows, header), show=0)
    assert (report.task, report.roles["prompt"]) == (task, ",".join(header[:-1]))


def test_a_sheets_total_and_its_unclear_cells_are_never_learnt():
    rows = [(f"text {n}", f"{n % 5 + 1:e}") for n in range(20)]
    assert read(tiny.write_csv(Path("a.csv"), rows, ("text", "score")))[0].task == "regression"
    with pytest.raises(InputError, match="Row 22 holds the sum"):
        read(tiny.write_csv(Path("b.csv"), [*rows, ("Total", 60)], ("text", "score")))
    rows = [(f"text {n}", "N/A" if n == 1 else n % 2, int(n % 3 == 0)) for n in range(20)]
    report, _ = read(tiny.write_csv(Path("c.csv"), rows, ("text", "hot", "wet")))
    assert [(one.row, one.reason) for one in report.dropped] == [(3, "has neither 0 nor 1 in 'hot'")]
