"""A tokenizer, in llama.cpp's terms. It is recognised by what it does, so a relative with other tokens is too."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

import gguf
from gguf import TokenType

from finetune_engine.export.llama_cpp.refusal import unsupported

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_SIGNS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES
_QWEN2 = _WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES
_TEKKEN = _CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES

_SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("words, bytes",), False): "gpt-2",
    (("digits", "words, bytes"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
}
"""llama.cpp's name for each way of splitting text, and of taking a whole word before its merges or not."""

_SPACE = "▁"
_SPACE_NORMALISERS = (
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[TokenType]
    merges: list[list[str]]
    splitter: str | None
    notices: list[str]

    @classmethod
    def of(cls, tokenizer: Any, rows: int) -> Self:
        """`rows` counts the embeddings, of which there may be more than tokens."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        described = json.loads(backend.to_str()) if backend else None
        if not described or (model := described["model"])["type"] != "BPE":
            raise unsupported("Its tokenizer is neither byte-level BPE nor SentencePiece-style BPE.")
        normalisers = _steps(described["normalizer"], "normalizers")
        steps = _steps(described["pre_tokenizer"], "pretokenizers")
        splitter = _SPLITTERS.get((tuple(map(_what_it_does, steps)), bool(model.get("ignore_merges"))))
        is_byte_level = splitter is not None and normalisers in ([], [{"type": "NFC"}])
        if not (is_byte_level or _is_sentencepiece(model, normalisers, steps)):
            raise unsupported("Its tokenizer splits or normalises text in a way that is not known to match llama.cpp.")

        entries = {number: (token, _kind(token, model, tokenizer)) for token, number in model["vocab"].items()}
        for added in described["added_tokens"]:
            if entries.get(added["id"], ("", None))[1] != TokenType.UNKNOWN:
                entries[added["id"]] = (
                    added["content"],
                    TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
                )
        listed = [entries.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(rows)]
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        notices = []
        if is_byte_level and normalisers:
            notices.append("Unlike transformers, llama.cpp does not join a letter and a separately typed accent (NFC).")
        if greedy := [added["content"] for added in described["added_tokens"] if added["lstrip"] or added["rstrip"]]:
            notices.append(f"transformers drops the spaces beside tokens such as {greedy[0]}; llama.cpp keeps them.")
        return cls([token for token, _ in listed], [kind for _, kind in listed], merges, splitter, notices)

    @property
    def is_sentencepiece(self) -> bool:
        return self.splitter is None

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)
        if not self.is_sentencepiece:
            writer.add_token_merges([" ".join(merge) for merge in self.merges])
            return
        # llama.cpp joins the pair whose result scores highest, which here is the one that merges earliest.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(self.merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in self.tokens])
        if TokenType.UNKNOWN in self.kinds:
            writer.add_unk_token_id(self.kinds.index(TokenType.UNKNOWN))


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else list(stage.get(key, [stage]))


def _what_it_does(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return "words, bytes" if splits else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return "marks spaces"
    return "unknown"


def _is_sentencepiece(model: dict[str, Any], normalisers: list[dict[str, Any]], steps: list[dict[str, Any]]) -> bool:
    return bool(
        model.get("byte_fallback")
        and (normalisers or steps)
        and all(step in _SPACE_NORMALISERS for step in normalisers)
        and all(_what_it_does(step) == "marks spaces" for step in steps)
    )


def _kind(token: str, model: dict[str, Any], tokenizer: Any) -> TokenType:
    if not model.get("byte_fallback"):
        return TokenType.NORMAL
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return TokenType.BYTE
    return TokenType.UNKNOWN if token == tokenizer.unk_token else TokenType.NORMAL
