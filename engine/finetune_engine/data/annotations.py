"""Reads the spans and the sets of labels that annotation tools write, and writes each as one form of reply.

Spans become a JSON list of `{"text", "label"}`. It has no offsets, which a language model could not count. A span that
is not the first occurrence of its text says which `occurrence` it is, so nothing is lost.
"""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from finetune_engine.data.cells import as_flag, is_blank, parse_json
from finetune_engine.data.json_replies import json_in
from finetune_engine.data.records import Record, RowError
from finetune_engine.model.encoder.standalone import spans_of_tags

LABEL_SEPARATOR = re.compile(r"[,;|]")


class Span(NamedTuple):
    start: int
    end: int
    label: str


def as_list(cell: object) -> list[object] | None:
    """Return the list that a cell is, or spells in JSON or as pandas writes one to a CSV file."""
    value = parse_json(cell)
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(re.sub(r"'\s+'", "', '", value))  # numpy puts no commas between its items.
    return value if isinstance(value, list) else None


def labels_in(reply: str) -> list[str]:
    """Return the distinct labels of a reply that lists them, in alphabetical order."""
    items = as_list(reply.strip())
    if items is None:
        items = [part.strip("[]'\" \n") for part in LABEL_SEPARATOR.split(reply)]
    return sorted({label for item in items if (label := str(item).strip())})


def as_reply(items: Sequence[object]) -> str:
    return json.dumps(items, ensure_ascii=False)


def marked_columns(cells: dict[str, object]) -> str:
    """Return the reply for one-hot columns. An empty cell is not marked."""
    if unclear := [name for name, cell in cells.items() if as_flag(cell) is None and not is_blank(cell)]:
        raise RowError(f"has neither 0 nor 1 in '{unclear[0]}'")
    return as_reply(sorted(name for name, cell in cells.items() if as_flag(cell)))


def are_words(cell: object) -> bool:
    items = as_list(cell)
    return bool(items) and all(isinstance(item, str) for item in items or ())


def are_spans(cell: object) -> bool:
    items = as_list(cell)
    return bool(items) and all(_with_offsets(item) or is_mention(item) for item in items or ())


def is_mention(item: object) -> bool:
    """Return whether an item is a span in the form that replies have."""
    match item:
        case {"text": str(), "label": str(), **others}:
            return others.keys() <= {"occurrence"} and isinstance(others.get("occurrence", 1), int)
    return False


def spans_of_tokens(tokens: Sequence[object], tags: Sequence[object]) -> tuple[str, list[Span]]:
    """Return the tokens with spaces between them, and the spans that their tags mark."""
    if len(tokens) != len(tags):
        raise RowError("does not have one tag for each token")
    if not all(isinstance(tag, str) and not tag.isdecimal() for tag in tags):
        raise RowError("has numbers for tags; replace them by their names, such as B-PER")
    extents, start = [], 0
    for token in map(str, tokens):
        extents.append((start, start + len(token)))
        start += len(token) + 1
    return " ".join(map(str, tokens)), [Span(*span) for span in spans_of_tags(extents, list(map(str, tags)))]


def spans_of_offsets(text: str, items: Iterable[object]) -> list[Span]:
    """Return the spans of spaCy, Prodigy, doccano or Label Studio."""
    spans = []
    for item in items:
        if not (span := _with_offsets(item)):
            raise RowError("has a span without a start, an end and a label")
        quoted = item.get("text") if isinstance(item, dict) else None
        if isinstance(quoted, str) and quoted.strip() and quoted.strip() != text[span.start : span.end].strip():
            # A browser counts an emoji as two characters, which moves the spans after it.
            if not (starts := _occurrences(text, quoted)):
                raise RowError("has a span whose text is not in the row's text")
            _, start = min((abs(start - span.start), start) for start in starts)
            span = Span(start, start + len(quoted), span.label)
        if not 0 <= span.start < span.end <= len(text):
            raise RowError("has a span that lies outside its text")
        marked = text[span.start : span.end]
        start = span.end - len(marked.lstrip())
        spans += [Span(start, start + len(marked.strip()), span.label)] if marked.strip() else []
    return spans


def mentions_of(text: str, spans: Iterable[Span]) -> list[Record]:
    """Return the spans in the form that replies have."""
    mentions = []
    for start, end, label in sorted(set(spans)):
        occurrence = _occurrences(text, text[start:end]).index(start) + 1
        mentions.append(
            {"text": text[start:end], "label": label} | ({"occurrence": occurrence} if occurrence > 1 else {})
        )
    return mentions


def spans_in(text: str, reply: str) -> list[Span]:
    """Return a reply's spans, without any that the text lacks. A mention that is repeated means its next occurrence."""
    spans: list[Span] = []
    items: Any = json_in(reply)
    for item in items if isinstance(items, list) else ():
        if is_mention(item) and (quoted := item["text"]):
            starts = _occurrences(text, quoted)[max(0, int(item.get("occurrence", 1)) - 1) :]
            found = (Span(start, start + len(quoted), item["label"]) for start in starts)
            spans += [span for span in found if span not in spans][:1]
    return sorted(spans)


def _occurrences(text: str, quoted: str) -> list[int]:
    """Return where a text has `quoted`. The places where that is only part of a word come last."""
    starts = [found.start() for found in re.finditer(f"(?={re.escape(quoted)})", text)]
    return sorted(starts, key=lambda at: text[at - 1 : at].isalnum() or text[at + len(quoted) :][:1].isalnum())


def _with_offsets(item: object) -> Span | None:
    match item:
        case (
            [int(start), int(end), str(label)]
            | {"start": int(start), "end": int(end), "label": str(label)}
            | {"start": int(start), "end": int(end), "labels": [str(label), *_]}
            | {"start_offset": int(start), "end_offset": int(end), "label": str(label)}
        ):
            return Span(start, end, label)
    return None
