"""This module reads cells as text, and converts chat messages of many formats to that of transformers."""

import json
import math
from typing import Any

from finetune_engine.data.records import Conversation, Message, RowError, Tools, WarningLog

_MAX_MESSAGES = 2000
"""The limit is far above real use, and makes a malformed row fail quickly."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str:
    """Return a cell as text. Lists and objects become JSON, which is what a model is then taught to write."""
    if isinstance(value, bytes):
        raise RowError("holds binary data")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def parse_json(value: object) -> object:
    """Return the list or object that a cell stores as JSON text, as in a CSV file. Any other cell is unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def holds_messages(value: object) -> bool:
    """Return whether a cell is a list of chat messages, in OpenAI's or ShareGPT's form."""
    items = parse_json(value)
    if not (isinstance(items, list) and items and isinstance(items[0], dict)):
        return False
    keys = {key.lower() for key in items[0]}
    return {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys


def as_messages(value: object) -> list[Message]:
    """Return a cell's messages in transformers' form."""
    items = parse_json(value)
    if not isinstance(items, list):
        raise RowError("has no list of messages")
    if len(items) > _MAX_MESSAGES:
        raise RowError(f"has more than {_MAX_MESSAGES:,} messages")
    messages = []
    for item in items:
        if isinstance(item, list) and len(item) == 2:  # Alpaca's `history`.
            messages += [
                {"role": "user", "content": as_text(item[0])},
                {"role": "assistant", "content": as_text(item[1])},
            ]
        elif isinstance(item, dict):
            # Arrow gives every message the keys of all the others, filled with nulls.
            messages.append(_message({key.lower(): value for key, value in item.items() if value is not None}))
        else:
            raise RowError("has a message that is not an object")
    return messages


def as_tools(value: object) -> Tools:
    """Return a cell's tool schemas in OpenAI's form, or None if it has none."""
    parsed = [] if is_blank(value) else parse_json(value)
    schemas = [parse_json(schema) for schema in parsed] if isinstance(parsed, list) else [parsed]
    tools = []
    for schema in schemas:
        if not isinstance(schema, dict):
            raise RowError("has tools that are not JSON objects")
        tools.append(schema if "function" in schema else {"type": "function", "function": schema})
    return tools or None


def build_conversation(
    number: int, messages: list[Message], tools: Tools, system_prompt: str | None, warnings: WarningLog
) -> Conversation:
    """Return a row's conversation with the run's system prompt, or raise RowError if it has nothing to learn."""
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    if system_prompt and messages and messages[0]["role"] == "system":
        warnings.add_for_row("A row's own system message is used in place of the system prompt", number)
    messages = with_system_prompt(messages, system_prompt)
    replies = Conversation(number, messages).trained_replies()
    if not replies:
        raise RowError("has no reply to train on")
    if replies[0] == 0:  # A greeting: no template can prompt for a reply to nothing.
        messages[0] = messages[0] | {"weight": 0}
        replies = replies[1:]
        warnings.add_for_row("An opening reply with nothing before it is not trained on", number)
    if not replies or not any(message["role"] == "user" for message in messages[: replies[-1]]):
        raise RowError("has no prompt before its reply")
    messages = messages[: replies[-1] + 1]
    for message in messages:
        if message["role"] != "tool" and not (message["content"].strip() or message.get("tool_calls")):
            raise RowError(f"has an empty {message['role']} message")
    link_tool_results(messages)
    return Conversation(number, messages, tools)


def with_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    """Return the messages with the system prompt first, unless they have a system message of their own."""
    if not system_prompt or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def _message(item: dict[str, Any]) -> Message:
    """Convert one message, whose keys are in lower case, to transformers' form."""
    speaker = str(item.get("role", item.get("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"has the unknown role '{speaker[:40]}'")
    message: Message = {"role": _ROLES[speaker], "content": _content(item.get("content", item.get("value")))}
    if message["role"] == "tool":
        return message | {key: str(item[key]) for key in ("name", "tool_call_id") if key in item}
    if message["role"] != "assistant":
        return message
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker == "function_call":
        calls = message["content"]
        message["content"] = ""
    if calls:
        calls = parse_json(calls)
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := item.get("reasoning_content") or item.get("thinking") or item.get("reasoning"):
        message["reasoning_content"] = as_text(reasoning)
    weight = item.get("weight", 1)
    if weight not in (0, 1):
        raise RowError(f"has the weight {weight!r}; only 0 and 1 have a meaning")
    return message if weight else message | {"weight": 0}


def _content(value: object) -> str:
    """Return a message's content as text, joining it if it comes as a list of typed parts."""
    if not (isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)):
        return as_text(value)
    for part in value:
        if part["type"] not in ("text", "input_text", "output_text"):
            raise RowError(f"has a part of type '{part['type']}', and only text can be trained on")
    return "".join(as_text(part.get("text")) for part in value)


def _tool_call(call: object) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, with its arguments as an object."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("has a tool call that is not JSON with a name")
    arguments = parse_json(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise RowError("has a tool call whose arguments are not a JSON object")
    given_id = {"id": str(call["id"])} if call.get("id") else {}
    return given_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def link_tool_results(messages: list[Message]) -> None:
    """Give each call an id, and each result its call's id and name: some templates need them."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call.setdefault("id", f"call{count:05}")
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
