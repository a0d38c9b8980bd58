"""What makes llama.cpp open a prompt and end a reply as training did."""

import re
from dataclasses import dataclass
from typing import Self

import gguf

from finetune_engine.data.render import Renderer

_PROBE = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]


@dataclass(frozen=True)
class Prompting:
    template: str | None
    """None for a model that continues plain text."""
    bos_id: int | None
    adds_bos: bool
    end_ids: list[int]
    adds_spaces: bool
    """Whether llama.cpp is to put a space before every stretch of text between special tokens."""
    opening: str
    """Goes before a prompt, for a tokenizer that puts a space before the first stretch only."""
    notices: list[str]

    @classmethod
    def of(cls, renderer: Renderer, is_text: bool, is_sentencepiece: bool) -> Self:
        tokenizer = renderer.tokenizer
        bos, template = tokenizer.bos_token_id, None if is_text else str(tokenizer.get_chat_template())
        prompt = "a" if is_text else renderer.template.render(_PROBE, None, generation_prompt=True)
        adds_bos = renderer.text_ids("a")[0] == bos and (is_text or prompt.startswith(tokenizer.bos_token))

        trained = tokenizer.eos_token if is_text else renderer.template.final_marker(renderer.template.reply_suffix)
        ends = [tokenizer.convert_tokens_to_ids(trained)] if trained else []
        if template and "eos_token" in template:  # llama.cpp fills that variable in from the first.
            ends.insert(0, tokenizer.eos_token_id)
        ends = list(dict.fromkeys(end for end in (*ends, *reversed(renderer.stop_ids)) if end is not None))

        spaced = _spaced_stretches(renderer, prompt) if is_sentencepiece else [False]
        adds_spaces = any(spaced[1:]) or all(spaced)
        opening = " " if spaced[0] and not adds_spaces else ""
        notices = []
        if (adds_spaces and not all(spaced)) or (opening and prompt.startswith(tuple(tokenizer.get_added_vocab()))):
            opening = ""
            notices.append("After some special tokens, llama.cpp's prompt differs from training's by a space.")
        return cls(template, bos, adds_bos, ends, adds_spaces, opening, notices)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        if self.template:
            writer.add_chat_template("{{ ' ' }}" * bool(self.opening) + self.template)
        if self.bos_id is not None:
            writer.add_bos_token_id(self.bos_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(self.adds_spaces)
        slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, end in zip(slots, self.end_ids, strict=False):
            add(end)


def _spaced_stretches(renderer: Renderer, prompt: str) -> list[bool]:
    """For each stretch of text between added tokens, whether the tokenizer puts a space before it."""
    tokenizer = renderer.tokenizer
    markers = "|".join(map(re.escape, sorted(tokenizer.get_added_vocab(), key=len, reverse=True))) or "(?!)"
    written = re.split(markers, prompt)
    read = re.split(markers, "".join(tokenizer.tokenize(prompt)))
    return [seen.count("▁") > text.count(" ") for text, seen in zip(written, read, strict=False) if text]
