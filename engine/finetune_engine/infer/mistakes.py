"""Writes the rows that a model got wrong, as a file that can be corrected and trained on."""

import json
from collections.abc import Mapping
from pathlib import Path

from finetune_engine.data.eval_cases import EvalCase
from finetune_engine.data.table_files import write_table
from finetune_engine.infer.answers import Answer
from finetune_engine.infer.eval_set import EvalSet
from finetune_engine.util.units import plural

_ROLE_COLUMNS = {"system": "system", "user": "prompt", "assistant": "response"}


def write_mistakes(
    path: Path, examples: EvalSet, mistakes: Mapping[int, Answer], system_prompt: str | None
) -> list[str]:
    """Write the mistakes, which are by example index, in their order. Return the notices for the user."""
    cases = [examples.asked[index] for index in mistakes]
    as_pairs = all(map(_is_one_exchange, cases))
    records: list[dict[str, object]] = []
    for case, answer in zip(cases, mistakes.values(), strict=True):
        # Training adds the run's system prompt again.
        messages = [one for one in case.messages or [] if (one["role"], one["content"]) != ("system", system_prompt)]
        record: dict[str, object] = {"row": case.row}
        if as_pairs:
            record |= {_ROLE_COLUMNS[message["role"]]: message["content"] for message in messages}
        else:
            # Other formats get JSON text, since Parquet would give every call the arguments of all the others.
            is_jsonl = path.suffix.lower() == ".jsonl"
            parts = {"messages": messages} | ({"tools": case.tools} if case.tools else {})
            record |= {name: part if is_jsonl else json.dumps(part, ensure_ascii=False) for name, part in parts.items()}
        record["prediction"] = answer.text.strip()
        if answer.confidence is not None:
            record["confidence"] = answer.confidence
        records.append(record)
    used = {column for record in records for column in record} or {"row", "prompt", "response", "prediction"}
    order = ("row", "system", "prompt", "response", "messages", "tools", "prediction", "confidence")
    notices = write_table(path, [column for column in order if column in used], lambda: records)
    return [f"Wrote {plural(len(records), 'mistake')} to {path.name}.", *notices]


def _is_one_exchange(case: EvalCase) -> bool:
    messages = case.messages or []
    roles = [message["role"] for message in messages]
    is_plain = not case.tools and all(message.keys() == {"role", "content"} for message in messages)
    return is_plain and roles in (["user", "assistant"], ["system", "user", "assistant"])
