"""These readers take the training files of the hosted fine-tuning services. `content_parts` reads their messages."""

import re
from collections.abc import Iterator

from finetune_engine.data.content_parts import Content
from finetune_engine.data.records import Record

_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def is_openai_preference(record: Record) -> bool:
    return "preferred_output" in record and isinstance(record.get("input"), dict)


def read_openai_preference(record: Record) -> Iterator[Record]:
    yield {
        "prompt": record["input"]["messages"],
        "tools": record["input"].get("tools"),
        "chosen": record["preferred_output"],
        "rejected": record.get("non_preferred_output"),
    }


def is_bedrock(record: Record) -> bool:
    return ("toolConfig" in record and "messages" in record) or str(record.get("schemaVersion")).startswith("bedrock")


def read_bedrock(record: Record) -> Iterator[Record]:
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


def is_gemini(record: Record) -> bool:
    contents = record.get("contents")
    return isinstance(contents, list) and any(isinstance(item, dict) and "parts" in item for item in contents)


def read_gemini(record: Record) -> Iterator[Record]:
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


def is_transcript_pair(record: Record) -> bool:
    return all(
        isinstance(text := record.get(key), str) and text.startswith("\n\nHuman:") for key in ("chosen", "rejected")
    )


def read_transcript_pair(record: Record) -> Iterator[Record]:
    """Read two whole transcripts of "Human:" and "Assistant:" turns, as in Anthropic's hh-rlhf."""

    def messages(transcript: str) -> list[Record]:
        _, *pieces = _TRANSCRIPT_TURN.split(transcript)
        return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]

    yield {key: messages(record[key]) for key in ("chosen", "rejected")}
