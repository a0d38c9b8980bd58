"""Any table can be described, a guess needs strong evidence, and a run keeps the columns that it was trained with."""

import json
import shlex
from functools import partial

import pytest

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.data.formats.prompts import PromptTable
from finetune_engine.data.records import WarningLog
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.sources import open_source
from finetune_engine.data.tokens.prepare import prepare_eval_data
from finetune_engine.run_data.loading import load_data
from finetune_engine.run_data.survey import survey
from finetune_engine.util.progress import ignore_progress
from support import tiny
from support.helpers import inspect, request_for, trained_texts

THINGS = ["kettle", "toaster", "lamp", "fridge", "oven", "radio", "clock", "heater"]
FAULTS = [f"My {thing} does not turn on" for thing in THINGS]
TEAMS = ["repairs", "returns"] * 4


@pytest.fixture
def write(tmp_path):
    return lambda records: tiny.write_jsonl(tmp_path / "table.jsonl", records)


@pytest.fixture
def read(model, write):
    return lambda records, **settings: inspect(model, write(records), **{"show": 8} | settings)


def table(**columns):
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def texts(example):
    return [message["content"] for message in example.messages]


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


ROW = {
    "topic": "tea",
    "price, net": 3,
    "v1.2": "old",
    "order": {"item": {"name": "cup"}, "sizes": ["S", "L"]},
    "packed": '{"by": "Ada"}',
    "out": "yes",
}


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({"columns__prompt": "v1.2, Topic"}, "v1.2: old\ntopic: tea"),
        ({"columns__prompt": "price, net"}, "3"),
        ({"columns__prompt": "topic,price, net,3"}, "topic: tea\nprice, net: 3\nv1.2: old"),
        ({"columns__prompt": "order.item.name"}, "cup"),
        ({"columns__prompt": "order.sizes.1,packed.by"}, "order.sizes.1: L\npacked.by: Ada"),
        ({"prompt_template": r"{{{topic}}} at {price, net}?\n{order.item.name} \\n {1}"}, "{tea} at 3?\ncup \\n tea"),
        ({"prompt_template": "{packed} {topic}"}, '{"by": "Ada"} tea'),
    ],
)
def test_a_prompt_is_made_of_any_columns_and_fields(read, settings, prompt):
    assert texts(read([ROW], columns__response="out", **settings).examples[0]) == [prompt, "yes"]


def test_several_reply_columns_are_a_json_object(read):
    report = read([ROW], columns__prompt="topic", columns__response="out,order.item.name")
    assert json.loads(texts(report.examples[0])[1]) == {"out": "yes", "order.item.name": "cup"}
    assert report.task == "extraction"
    assert "'order.sizes'" in report.warnings[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns__prompt": "topic,order.colour"}, "no column 'order.colour'; there are 'order.item'"),
        ({"prompt_template": 'Say {"a": 1} of {topic}'}, "twice, as {{"),
        ({"prompt_template": "Say it"}, "names no column"),
        ({"prompt_template": "{topic}", "columns__prompt": "packed"}, "no place for"),
        ({"prompt_template": "{topic} {out}"}, "both prompt and response"),
    ],
)
def test_a_description_that_does_not_fit_the_table_is_refused(read, settings, message):
    with pytest.raises(InputError, match=message):
        read([ROW], columns__response="out", **settings)


def test_another_template_is_not_served_from_the_cache(read):
    for template in ("A {topic}", "B {topic}"):
        spans = read([ROW], columns__response="out", prompt_template=template).examples[0].spans
        assert f"{template[0]} tea" in spans[0].text


def record(reply):
    return json.dumps({"messages": chat("Q", reply), "tools": []})


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"query": "Q", "answer_chosen": "good", "answer_rejected": "bad"}], {}),
        (
            [{"query": "Q", "mine": "good", "theirs": "bad"}],
            {"columns__response": "mine", "columns__rejected": "theirs"},
        ),
        (table(prompt="QQ", reply_a=["good", "bad"], reply_b=["bad", "good"], winner=["model_a", "model_b"]), {}),
        (table(prompt="QQ", output1=["bad", "good"], output2=["good", "bad"], preferred=[2, 1]), {}),
        (
            table(prompt="QQ", left=["good", "bad"], other=["bad", "good"], vote=["left", "other"]),
            {"columns__response": "left", "columns__rejected": "other", "columns__winner": "vote"},
        ),
        ([{"chosen": record("good"), "rejected": record("bad")}], {}),
        (
            [{"up": record("good"), "down": record("bad")}],
            {"columns__response": "up.messages", "columns__rejected": "down.messages"},
        ),
    ],
)
def test_a_pair_is_found_or_named(read, rows, settings):
    examples = read(rows, objective="dpo", **settings).examples
    pairs = [(texts(one), trained_texts(one.rejected)) for one in examples]
    assert pairs == [(["Q", "good"], ["bad<|im_end|>"])] * len(rows)


def test_a_tie_is_dropped_and_a_winner_that_counts_in_another_way_is_refused(read):
    rows = table(prompt="PQR", reply_1="aaa", reply_2="bbb", winner=[1, "tie", 2])
    assert [row.row for row in read(rows, objective="dpo").dropped] == [2]
    named = {"columns__response": "reply_1", "columns__rejected": "reply_2", "columns__winner": "winner"}
    with pytest.raises(InputError, match="unclear which reply"):
        read(table(prompt="PQ", reply_1="aa", reply_2="bb", winner=[0, 1]), objective="dpo", **named)


@pytest.mark.parametrize(
    "columns",
    [
        {"response1": "aaaaa", "response2": "bbbbb", "overall_preference": [-2, -1, 0, 1, 2]},
        {"response_0": "aaaaa", "response_1": "bbbbb", "response_0_better": [1, 0, 1, 0, 1]},
        {"response_0": "aaaaa", "response_1": "bbbbb", "first_is_better": [1, 0, 1, 0, 1]},
    ],
)
def test_a_scale_or_a_flag_is_not_taken_for_the_better_replys_number(read, columns):
    with pytest.raises(ColumnChoiceError):
        read(table(prompt="PQRST", **columns), objective="dpo")


def test_a_nested_ground_truth_is_a_rewards_reference(read):
    row = {"prompt": chat("Two and two?"), "grading": {"style": "rule", "ground_truth": "4"}}
    assert read([row], objective="grpo", reward="exact_match").examples[0].reference == "4"


def test_labels_that_come_first_are_the_reply(model, tmp_path):
    (data := tmp_path / "tickets.tsv").write_text("".join(map("{}\t{}\n".format, TEAMS, FAULTS)))
    report = inspect(model, data)
    assert (report.task, texts(report.examples[0])) == ("classification", [FAULTS[0], "repairs"])


def test_a_classifier_sees_the_title(read):
    report = read(table(subject=FAULTS, body=["See above."] * 8, label=TEAMS))
    assert texts(report.examples[1]) == [f"See above.\n\n{FAULTS[1]}", "returns"]


@pytest.mark.parametrize(
    ("rows", "prompt", "reply"),
    [
        (
            table(claim=FAULTS, option1=THINGS, option2=THINGS[::-1], question=TEAMS, label=[0, 1] * 4),
            "claim,option1,option2,question",
            "label",
        ),
        (
            table(question=FAULTS, choices=[[thing, "none"] for thing in THINGS], answer=[0, 1] * 4),
            "question,choices",
            "answer",
        ),
        (table(question=FAULTS, A=THINGS, B=THINGS[::-1], answer="AB" * 4), "question,A,B", "answer"),
        (
            table(question=["What is wrong here?"] * 8, document=FAULTS, answer=FAULTS[::-1]),
            "question,document",
            "answer",
        ),
        (table(text=FAULTS, verified=[0, 1] * 4, shared=[1, 0] * 4, desk_category=TEAMS), "text", "desk_category"),
        (table(claim=FAULTS, evidence=FAULTS[::-1], label=TEAMS), "claim,evidence", "label"),
        (
            table(user_mood_label=TEAMS, user_mood_label_confidence=[0.5, 1] * 4, cause=["", "Wear"] * 4, text=FAULTS),
            "text",
            "user_mood_label",
        ),
    ],
)
def test_a_doubtful_guess_is_asked_about_with_a_suggestion_that_works(read, model, write, rows, prompt, reply):
    for look in (partial(read, rows), lambda: survey(request_for(model, write(rows)))):
        with pytest.raises(ColumnChoiceError) as caught:
            look()
        assert f"--prompt-column {shlex.quote(prompt)} --response-column {reply}." in caught.value.next_step
        assert FAULTS[0] in caught.value.cause
    assert FAULTS[0] in texts(read(rows, columns__prompt=prompt, columns__response=reply).examples[0])[0]


def test_a_run_that_has_started_is_never_asked(model, write):
    data = write(table(question=FAULTS, sentence=FAULTS[::-1], label=TEAMS))
    with pytest.raises(ColumnChoiceError):
        inspect(model, data)
    assert len(load_data(request_for(model, data), ignore_progress)[1].train) == 8


def test_a_column_that_copies_the_prompt_or_explains_the_reply_is_only_mentioned(read):
    rows = table(question=FAULTS, label=TEAMS, text=[f"Q: {one}" for one in FAULTS], explanation=FAULTS[::-1])
    assert "does not see 'text' and 'explanation'" in read(rows).warnings[0]


def test_a_column_that_holds_the_whole_example_is_never_suggested_for_the_prompt(read):
    whole = [f"Name the team. {fault} {team}" for fault, team in zip(FAULTS, TEAMS, strict=True)]
    report = read(table(instruction=["Name the team."] * 8, input=FAULTS, output=TEAMS, text=whole))
    assert "does not see 'text'" in report.warnings[0]


def test_a_flag_beside_the_reply_is_asked_about(read):
    rows = table(prompt=FAULTS, completion=THINGS, label=[0, 1] * 4)
    with pytest.raises(InputError, match="good or bad"):
        read(rows)
    assert [read(rows, columns__is_good=column).rows_used for column in ("label", "")] == [4, 8]


def test_plain_text_mentions_the_columns_beside_it(read):
    assert "does not see 'language'" in read(table(id=range(8), text=FAULTS, language=["en", "fr"] * 4)).warnings[0]


@pytest.mark.parametrize(
    ("late", "settings", "last"),
    [
        ({"input": "Late"}, {}, ["Q\n\nLate", "A"]),
        ({"system": "Late"}, {}, ["Late", "Q", "A"]),
        ({"extra": "Late"}, {"prompt_template": "{instruction}{extra}"}, ["QLate", "A"]),
    ],
)
def test_a_column_that_starts_late_is_used(read, late, settings, last):
    row = {"instruction": "Q", "output": "A"}
    report = read([*[row] * 230, row | late], show=231, **settings)
    assert (texts(report.examples[0]), texts(report.examples[-1])) == (["Q", "A"], last)
    assert next(iter(late)) in " ".join(report.roles.values())


def test_text_in_a_column_of_another_kinds_name_drops_no_row(read):
    report = read(table(text=FAULTS, label=TEAMS, image=[f"{one}.png" for one in THINGS], tools=["Jira"] * 8))
    assert (report.rows_used, "does not see 'image' and 'tools'" in report.warnings[0]) == (8, True)


@pytest.mark.parametrize("settings", [{}, {"columns__prompt": "scan"}, {"columns__prompt": "scan,shop"}])
def test_a_prompt_that_is_a_pictures_path_is_refused(read, settings):
    rows = table(scan=[f"scans/{one}.JPG" for one in THINGS], shop=[""] * 8, response=FAULTS)
    with pytest.raises(InputError, match="'scan' holds images"):
        read(rows, **settings)
    assert read(rows, prompt_template="{scan}").rows_used == 8


@pytest.mark.parametrize("prompts", [[f"Is this {one} broken?" for one in THINGS], ["Describe the picture."] * 8])
def test_questions_about_pictures_are_not_trained_without_them_unasked(read, prompts):
    rows = table(image=[f"{one}.png" for one in THINGS], question=prompts, answer=FAULTS)
    with pytest.raises(InputError, match="'image' holds images"):
        read(rows)
    assert read(rows, columns__prompt="question").rows_used == 8


def test_short_requests_that_repeat_are_not_taken_for_labels(tmp_path, model):
    path = tmp_path / "no-header.csv"
    path.write_text(
        "".join(f"{a},{b}\n" for a, b in zip(["Write a complaint", "Complain now"] * 4, FAULTS, strict=True))
    )
    with pytest.raises(ColumnChoiceError):
        inspect(model, path)


def test_keys_that_differ_only_in_punctuation_are_two_columns(read):
    rows = table(**{"C": [f"puts({one});" for one in THINGS], "C++": [f"cout << {one};" for one in THINGS]})
    report = read(rows, columns__prompt="C", columns__response="C++")
    assert ["puts(kettle);", "cout << kettle;"] in map(texts, report.examples)


TAG_SETS = [["hot"], ["hot", "loud"], ["loud"], ["loud", "hot"], ["wet"], ["wet", "hot"], ["wet"], ["loud", "wet"]]


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": [", ".join(tags) for tags in TAG_SETS]},
        {"answer": ["|".join(tags) for tags in TAG_SETS]},
        {"labels": TAG_SETS},
        {tag: [int(tag in tags) for tags in TAG_SETS] for tag in ("hot", "loud", "wet")},
    ],
)
def test_multi_label_data_is_recognised_unless_another_task_is_chosen(read, model, write, columns):
    rows = table(text=FAULTS, **columns)
    assert (read(rows).task, survey(request_for(model, write(rows))).label_count) == ("multilabel", 3)
    report = read(rows, task="chat", columns__response=",".join(columns))
    assert (report.task, report.rows_used) == ("chat", 8)


@pytest.mark.parametrize(
    "labels",
    [
        ["Oban, Scotland", "Perth, Scotland", "Perth, Australia", "Cork, Ireland"],
        ["Food, Drink and Tobacco", "Fuel", "Rent, Rates", "Travel"],
        ["Yes", "Yes, always", "No", "No, always"],
        ["Billing|Refund", "Billing", "Parts|Refund", "Parts"],
        ["high, repairs", "low, repairs", "high, returns", "low, returns"],
    ],
)
def test_a_label_may_hold_a_comma(read, labels):
    assert len(read(table(text=FAULTS, label=labels * 2)).labels) == 4


def test_too_many_labels_for_a_classifier_are_said_to_be(model, tmp_path):
    rows = [(f"{n}", f"c{n % 2001}") for n in range(2700)]
    report = inspect(model, tiny.write_csv(tmp_path / "many.csv", rows, ("text", "label")), show=0)
    assert "2,001 labels, and a classifier may have 2,000" in " ".join(report.warnings)


@pytest.mark.parametrize(
    ("labels", "is_warned"), [([0, 1, 0, 1, 0, 1, -1, 0], True), ([-1, 0, 1, -1, 0, 1, -1, 0], False)]
)
def test_a_rare_minus_one_is_doubted(read, labels, is_warned):
    assert ("means no label" in " ".join(read(table(text=FAULTS, label=labels)).warnings)) == is_warned


def test_segments_are_trained_as_they_are_written(read):
    pieces = [("<|im_start|>" + "7" * 40 + "Q:", False), (" tea<|im_end|>", True), ("Q:", False), (" jam", True)]
    rows = [{"segments": [{"text": text, "label": label} for text, label in pieces]}]
    whole = read(rows)
    assert [(span.text, span.trained) for span in whole.examples[0].spans] == pieces
    trained = sum(label != -100 for label in whole.examples[0].labels)
    windows = read(rows, max_length=8)
    assert whole.trained_tokens == windows.trained_tokens == trained
    assert all(trained_texts(one) for one in windows.examples)


def test_a_documents_examples_are_counted_in_the_windows_that_are_trained(model, tmp_path):
    (data := tmp_path / "handbook.md").write_text("word " * 2800)  # At four characters a token, 3.4 windows of 1,024.
    assert survey(request_for(model, data)).examples == 4


@pytest.fixture
def prompts(read, write):
    """Train on a row with some settings, and return the messages that `predict` makes of other rows."""

    def convert(trained_row, settings, rows, **now):
        roles = read([trained_row], **settings).roles
        source = open_source(str(write(rows)), None, None, [], False)
        found = PromptTable(source, request_for("unused", **now), roles).rows(WarningLog())
        return [([message["content"] for message in one.messages], one.tools) for _, one in found]

    return convert


def test_columns_that_training_lacked_change_no_prompt(prompts):
    row = {"text": "Q", "system": "Android", "tools": "Jira", "input": "web", "history": [["a", "b"]]}
    assert prompts({"text": "Q", "label": "A"}, {}, [row]) == [(["Q"], None)]
    assert prompts({"text": "Q", "label": "A"}, {}, [row], columns__system="system") == [(["Android", "Q"], None)]


def test_the_numbered_columns_of_training_are_no_positions_in_a_table_with_names(model, write):
    roles = {"prompt": "1", "response": "2"}
    spec = request_for(model, data := write([{"id": 7, "question": "Q", "answer": "A"}]), eval_data=str(data))
    source = open_source(str(data), None, None, [], False)
    assert [texts(one) for _, one in PromptTable(source, spec, roles).rows(WarningLog())] == [["Q"]]
    prepared = prepare_eval_data(spec, Renderer.load(model, spec), 64, ignore_progress, roles)
    assert prepared.examples.store.summary.roles == {"prompt": "question", "response": "answer"}
    with pytest.raises(InputError, match="lacks a column"):
        list(PromptTable(source, spec, {"prompt": "1,2", "prompt_template": "{1} {2}"}).rows(WarningLog()))


def test_a_trained_column_is_used_however_late_it_starts(prompts):
    rows = [*[{"instruction": "Q"}] * 230, {"instruction": "Q", "input": "Late"}]
    assert prompts({"instruction": "Q", "input": "I", "output": "A"}, {}, rows)[-1] == (["Q\n\nLate"], None)


def test_a_question_is_not_answered_without_the_passage_that_training_had(prompts):
    trained = partial(prompts, {"question": "Q", "passage": "P", "answer": "A"}, {}, [{"question": "Q"}])
    with pytest.raises(InputError, match="trained with 'passage'"):
        trained()
    assert trained(columns__context="") == [(["Q"], None)]
    assert prompts({"instruction": "Q", "input": "I", "output": "A"}, {}, [{"instruction": "Q"}]) == [(["Q"], None)]


def test_new_rows_get_the_prompt_that_was_trained(prompts):
    trained = partial(prompts, {"head": "H", "body": "B", "label": "A"}, {"columns__prompt": "head,body"})
    expected = [(["head: 1\nbody: 2"], None)]
    assert trained([{"Body": 2, "HEAD": 1}]) == expected
    assert trained([{"top": 1, "body": 2}], columns__prompt="top,body") == expected
    with pytest.raises(InputError, match="has no 'head'"):
        trained([{"top": 1, "body": 2}])
    with pytest.raises(InputError, match="do not fit the prompt"):
        trained([{"top": 1, "body": 2}], columns__prompt="top")


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"head": "H", "body": "B", "label": "A", "system": "Android", "input": "web", "answer": "no"}, {}),
        ({"top": "H", "body": "B", "label": "A"}, {"columns__prompt": "top,body"}),
    ],
)
def test_test_data_is_read_with_the_trained_columns(read, model, write, row, settings):
    trained = read([{"head": "H", "body": "B", "label": "A"}], columns__prompt="head,body")
    spec = request_for(model, data := write([row]), eval_data=str(data), **settings)
    prepared = prepare_eval_data(spec, Renderer.load(model, spec), 64, ignore_progress, trained.roles)
    assert prepared.examples.example(0).input_ids.tolist() == trained.examples[0].input_ids
