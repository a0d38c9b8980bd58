"""Reads the record formats that services, trainers and export tools publish.

A reader rewrites one record as rows of the plain columns that `recognition` knows, such as `messages` and `chosen`.
A format that differs only in its column names or in its messages needs no reader.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from finetune_engine.data.annotations import mentions_of, spans_of_offsets
from finetune_engine.data.formats.content_parts import Content
from finetune_engine.data.records import BadRow, Record, Row, RowError

_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_EXCHANGE_KEYS = (("human", "assistant"), ("input", "output"))
_SPOKEN_CONTENT = ("text", "multimodal_text")
"""ChatGPT's other kinds of content are its hidden work, such as searches, code and thoughts."""
_ANSWER_TYPES = {"choices": "choices", "textarea": "text", "rating": "rating", "number": "number"}
"""The key that holds the answer in each kind of Label Studio result that concerns the whole text."""


@dataclass(frozen=True)
class FormatReader:
    name: str
    """The user sees this as the data's format."""
    matches: Callable[[Record], bool]
    read: Callable[[Record], Iterable[Record]]
    """It may raise RowError, and it may assume the published structure: a record that breaks it is dropped."""
    renumbers: bool = False
    """Whether a record holds many rows, which are then numbered in order."""

    def rows(self, records: Iterable[Row | BadRow]) -> Iterator[Row | BadRow]:
        rows = (row for record in records for row in self._rows_of(record))
        return (replace(row, number=number) for number, row in enumerate(rows, 1)) if self.renumbers else rows

    def _rows_of(self, record: Row | BadRow) -> Sequence[Row | BadRow]:
        if isinstance(record, BadRow):
            return [record]
        try:
            if not self.matches(record.cells):
                return [record]
            return [Row(record.number, cells) for cells in self.read(record.cells)]
        except RowError as error:
            return [BadRow(record.number, str(error))]
        except (LookupError, TypeError, AttributeError, ValueError):
            return [BadRow(record.number, f"does not have the structure of the {self.name} format")]


def _is_openai_preference(record: Record) -> bool:
    return "preferred_output" in record and isinstance(record.get("input"), dict)


def _read_openai_preference(record: Record) -> Iterator[Record]:
    yield {
        "prompt": record["input"]["messages"],
        "tools": record["input"].get("tools"),
        "chosen": record["preferred_output"],
        "rejected": record.get("non_preferred_output"),
    }


def _is_bedrock(record: Record) -> bool:
    return ("toolConfig" in record and "messages" in record) or str(record.get("schemaVersion")).startswith("bedrock")


def _read_bedrock(record: Record) -> Iterator[Record]:
    """Read Amazon Bedrock's Converse format. In preference data, the last message lists labelled candidates."""
    tools = []
    for tool in (record.get("toolConfig") or {}).get("tools", []):
        spec = dict(tool["toolSpec"])
        parameters = spec.pop("inputSchema")["json"]
        tools.append(spec | {"parameters": parameters})
    shared = {"system": record.get("system"), "tools": tools}
    *earlier, last = record["messages"]
    if "candidates" not in last:
        yield shared | {"messages": record["messages"]}
        return
    replies = {one["preferenceLabel"]: [{"role": "assistant", "content": one["content"]}] for one in last["candidates"]}
    yield shared | {"prompt": earlier, "chosen": replies["preferred"], "rejected": replies["non-preferred"]}


def _is_gemini(record: Record) -> bool:
    contents = record.get("contents")
    return isinstance(contents, list) and any(isinstance(item, dict) and "parts" in item for item in contents)


def _read_gemini(record: Record) -> Iterator[Record]:
    """Read Vertex AI's format for Gemini. In preference data, `completions` has two replies, scored 1 and 0."""
    system = record.get("systemInstruction") or record.get("system_instruction") or {}
    tools = [
        _with_lower_case_types(function)
        for tool in record.get("tools") or []
        for function in tool.get("functionDeclarations") or tool.get("function_declarations") or []
    ]
    shared = {"system": system if isinstance(system, str) else Content.of(system.get("parts")).text, "tools": tools}
    messages = [{"role": "user"} | message for message in record["contents"]]
    if not record.get("completions"):
        yield shared | {"messages": messages}
        return
    worst, *_, best = sorted(record["completions"], key=lambda one: one["score"])
    yield shared | {"prompt": messages, "chosen": [best["completion"]], "rejected": [worst["completion"]]}


def _with_lower_case_types(schema: object) -> object:
    """Return a schema with JSON Schema's type names, which Gemini writes in capitals."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _with_lower_case_types(value)
        for key, value in schema.items()
    }


def _is_transcript_pair(record: Record) -> bool:
    return all(
        isinstance(text := record.get(key), str) and text.startswith("\n\nHuman:") for key in ("chosen", "rejected")
    )


def _read_transcript_pair(record: Record) -> Iterator[Record]:
    """Read two whole transcripts of "Human:" and "Assistant:" turns, as in Anthropic's hh-rlhf."""

    def messages(transcript: str) -> list[Record]:
        _, *pieces = _TRANSCRIPT_TURN.split(transcript)
        return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]

    yield {key: messages(record[key]) for key in ("chosen", "rejected")}


def _is_exchange_list(record: Record) -> bool:
    match record.get("conversation"):
        case [{"human": _, "assistant": _} | {"input": _, "output": _}, *_]:
            return True
    return False


def _read_exchange_list(record: Record) -> Iterator[Record]:
    """Read a `conversation` whose items each hold a prompt and its reply, as ms-swift and XTuner write it."""
    messages = []
    for exchange in record["conversation"]:
        prompt, reply = next((keys for keys in _EXCHANGE_KEYS if keys[0] in exchange), _EXCHANGE_KEYS[0])
        if exchange.get("system"):
            messages.append({"role": "system", "content": exchange["system"]})
        messages += [{"role": "user", "content": exchange[prompt]}, {"role": "assistant", "content": exchange[reply]}]
    yield record | {"conversation": messages}


def _is_pretraining_message(record: Record) -> bool:
    match record.get("messages"):
        case [{"role": "assistant", "content": str()}]:
            return "prompt" not in record
    return False


def _read_pretraining_message(record: Record) -> Iterator[Record]:
    """Read ms-swift's plain text, which is a conversation of one reply."""
    if any(record.get(key) for key in ("images", "videos", "audios")):
        raise RowError("has media, and only text can be trained on")
    yield {"text": record["messages"][0]["content"]}


def _is_chatgpt_export(record: Record) -> bool:
    nodes = record.get("mapping")
    return isinstance(nodes, dict) and any(isinstance(node, dict) and "message" in node for node in nodes.values())


def _read_chatgpt_export(record: Record) -> Iterator[Record]:
    """Read the branch that the user last saw. Edits and regenerated replies make a conversation a tree."""
    nodes = record["mapping"]
    parents = {node.get("parent") for node in nodes.values()}
    key = record.get("current_node") or [key for key in nodes if key not in parents][-1]
    branch = {}
    while key in nodes and key not in branch:
        branch[key] = nodes[key].get("message")
        key = nodes[key].get("parent")
    messages: list[Record] = []
    for message in filter(None, reversed(branch.values())):
        role, content = message["author"]["role"], message["content"]
        is_hidden = (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
        is_for_a_tool = message.get("recipient") not in (None, "all")
        if role == "tool" or is_hidden or is_for_a_tool or content["content_type"] not in _SPOKEN_CONTENT:
            continue
        if not all(isinstance(part, str) for part in content["parts"]):
            raise RowError("has an image or audio, and only text can be trained on")
        if not (text := "".join(content["parts"])).strip():
            continue
        if messages and messages[-1]["role"] == role == "assistant":  # The hidden work had cut the reply in two.
            text = f"{messages.pop()['content']}\n\n{text}"
        messages.append({"role": role, "content": text})
    yield {"messages": messages}


def _is_label_studio(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _read_label_studio(record: Record) -> Iterator[Record]:
    """Read a task with its ground truth, or else its latest annotation. Several answers make a JSON object."""
    submitted = [one for one in record["annotations"] if not one.get("was_cancelled")]
    if not submitted:
        raise RowError("has not been annotated")
    annotations = [one for one in submitted if one.get("result")] or submitted
    results = ([one for one in annotations if one.get("ground_truth")] or annotations)[-1].get("result") or []
    answers: Record = {}
    for result in results:
        kind, value = result["type"], result.get("value", {})
        if kind == "labels" and "text" in value:
            answers.setdefault(result["from_name"], []).append({"text": value["text"], "label": value["labels"][0]})
        elif kind in _ANSWER_TYPES:
            answer = value[_ANSWER_TYPES[kind]]
            answers[result["from_name"]] = ", ".join(answer) if isinstance(answer, list) else answer
        else:
            raise RowError(f"has an annotation of type '{str(kind)[:40]}', which cannot be written as a reply")
    data = dict(record["data"])
    texts = [key for key, value in data.items() if isinstance(value, str)]
    if len(texts) == 1 and texts[0] not in ("image", "audio", "video"):
        data["text"] = data.pop(texts[0])
    # The annotation is the reply, whatever the task's own fields are called.
    data = {f"data.{key}" if key in ("label", "response") else key: value for key, value in data.items()}
    kinds = [result["type"] for result in results]
    if set(kinds) <= {"labels"} and len(texts) == 1 and all("start" in result["value"] for result in results):
        spans = spans_of_offsets(data["text"], (result["value"] for result in results))
        yield data | {"label": mentions_of(data["text"], spans)}  # A text may have none.
    else:
        answer = answers if len(answers) > 1 else next(iter(answers.values()))
        yield data | {"label" if kinds == ["choices"] else "response": answer}


def _is_squad(record: Record) -> bool:
    match record:
        case {"paragraphs": [{"qas": list()}, *_]} | {"context": str(), "qas": list()}:
            return True
    return False


def _read_squad(record: Record) -> Iterator[Record]:
    """Read one row for each question, with its first answer. A question that has none gets an empty one."""
    for paragraph in record.get("paragraphs", [record]):
        for question in paragraph["qas"]:
            first = next(iter(question.get("answers") or []), "")
            answer = first["text"] if isinstance(first, dict) else first
            yield {"question": question["question"], "context": paragraph["context"], "answer": answer}


READERS = (
    FormatReader("openai_preference", _is_openai_preference, _read_openai_preference),
    FormatReader("bedrock", _is_bedrock, _read_bedrock),
    FormatReader("gemini", _is_gemini, _read_gemini),
    FormatReader("anthropic_transcript", _is_transcript_pair, _read_transcript_pair),
    FormatReader("sharegpt", _is_exchange_list, _read_exchange_list),
    FormatReader("text", _is_pretraining_message, _read_pretraining_message),
    FormatReader("chatgpt_export", _is_chatgpt_export, _read_chatgpt_export),
    FormatReader("label_studio", _is_label_studio, _read_label_studio),
    FormatReader("squad", _is_squad, _read_squad, renumbers=True),
)


def find_reader(sample: Sequence[Row]) -> FormatReader | None:
    """Return the reader whose format most of these records have, if there is one."""
    return next((one for one in READERS if 2 * sum(one.matches(row.cells) for row in sample) > len(sample)), None)
