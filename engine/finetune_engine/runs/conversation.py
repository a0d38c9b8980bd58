"""A chat's history, in which the tuned model and its base each remember their own replies."""

import datetime
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from finetune_engine.contract.evaluation import EvalReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.create import unwritable
from finetune_engine.runs.state import RunState


class Turn(NamedTuple):
    prompt: str
    replies: dict[str, str]
    """By speaker: "tuned", "base" or both."""


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)

    def add(self, prompt: str, replies: dict[str, str]) -> None:
        self.turns.append(Turn(prompt, replies))

    def asking(self, prompt: str, speaker: str) -> list[dict[str, str]]:
        """Where a speaker joined late, the other's replies stand in for its own."""
        messages = []
        for turn in self.turns:
            reply = turn.replies.get(speaker, next(iter(turn.replies.values())))
            messages += [{"role": "user", "content": turn.prompt}, {"role": "assistant", "content": reply}]
        return [*messages, {"role": "user", "content": prompt}]

    def save(self, folder: RunFolder) -> Path:
        path = folder.path / "chats" / f"{datetime.datetime.now():%Y%m%d-%H%M%S}.json"
        turns = [{"prompt": turn.prompt, **turn.replies} for turn in self.turns]
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(turns, indent=2, ensure_ascii=False) + "\n", "utf-8", "replace")
        except OSError as error:
            raise unwritable(folder, error) from None
        return path


def held_out_prompts(folder: RunFolder) -> list[str]:
    outcome = EvalReport.saved_in(folder)
    prompts = [sample.prompt for sample in RunState.read(folder).samples]
    return list(dict.fromkeys(filter(None, prompts + [one.prompt for one in (outcome.examples if outcome else [])])))
