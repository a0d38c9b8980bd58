"""This module turns conversations back into the cells of a table, in a form that is read again without settings."""

import json

from finetune_engine.data.records import Message, Tools

COLUMNS = ("system", "prompt", "response", "messages", "tools")
_ROLE_COLUMNS = {"system": "system", "user": "prompt", "assistant": "response"}


def is_one_exchange(messages: list[Message], tools: Tools) -> bool:
    roles = [message["role"] for message in messages]
    is_plain = not tools and all(message.keys() == {"role", "content"} for message in messages)
    return is_plain and roles in (["user", "assistant"], ["system", "user", "assistant"])


def as_cells(messages: list[Message], tools: Tools, as_pair: bool, suffix: str) -> dict[str, object]:
    """Return a row for a file with this suffix: a prompt and a response if `as_pair`, and otherwise the messages."""
    if as_pair:
        return {_ROLE_COLUMNS[message["role"]]: message["content"] for message in messages}
    parts: dict[str, object] = {"messages": messages, **({"tools": tools} if tools else {})}
    if suffix.lower() == ".jsonl":
        return parts
    # Other formats get JSON text, since Parquet would give every call the arguments of all the others.
    return {name: json.dumps(part, ensure_ascii=False) for name, part in parts.items()}
