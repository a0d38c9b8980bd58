"""The renderer turns conversations and documents into tokens. Previews, training and chat all use it."""

import contextlib
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import dropwhile
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import transformers
import xxhash
from numpy.typing import NDArray

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.contract.spec import DEFAULT_MAX_LENGTH_LIMIT, Spec
from finetune_engine.data.batching import next_batch
from finetune_engine.data.formats.messages import with_system_prompt
from finetune_engine.data.records import BadRow, Conversation, Document, Message, RowError, Tools, WarningLog
from finetune_engine.data.rendering.fallbacks import base_template
from finetune_engine.data.rendering.reasoning import THINK, ReplyParts
from finetune_engine.data.rendering.template import ChatTemplate, with_variables
from finetune_engine.data.rendering.turns import TrainedTurn, split_turns

Ids = NDArray[np.uint32]
Mask = NDArray[np.bool_]

_CHARS_PER_CALL = 2**20
_MARK_TOKENS = 32
"""No mark of reasoning has more tokens than this."""
_MAX_CHARS_PER_TOKEN = 16
"""Real text has far fewer characters than this for each token."""
_BREAK = "Xbreak6f1c9e4b"
"""It has only letters and digits, so it survives a template that escapes the text as JSON."""
_COMBINING_MARK = re.compile("[\u0300-\u036f\u3099\u309a\u1161-\u1175]")
"""Unicode's NFD form separates these accents, kana voicing marks and Hangul vowels from their letters."""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """A sequence, or a piece of a document, is held here before truncation. Both arrays have shape [tokens]."""

    ids: Ids
    trained: Mask
    first_reply: int = 0
    """The sequence's first reply has this index among the conversation's trained replies."""
    end_ids: Sequence[int] = ()
    """The token that each of its replies ends with."""


class _RenderedText(NamedTuple):
    """The chat template has rendered this text, and the tokenizer has not yet seen it."""

    turns: list[TrainedTurn]
    texts: list[str]
    """A document has one text. A conversation has two for each turn: its context, and its context with its reply."""


class _SpecialTokens:
    """Keeps the spelling of a special token plain text, so that a message cannot end its turn or forge one.

    A break is put inside each such spelling before the chat template sees it, and the tokenizer is given the text on
    either side of a break separately.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        self._spelling = re.compile("|".join(re.escape(token) for token in tokens if len(token) > 1) or "(?!)")
        self._first_character = re.compile(f"(?={self._spelling.pattern}).", re.DOTALL)

    def find(self, text: str) -> str | None:
        found = self._spelling.search(text)
        return found[0] if found else None

    def broken(self, value: Any) -> Any:
        """Return a text, or a JSON value of texts, with a break after the first character of every special token."""
        if isinstance(value, str):
            return self._first_character.sub(rf"\g<0>{_BREAK}", value) if self.find(value) else value
        if isinstance(value, dict):
            return {self.broken(key): self.broken(inner) for key, inner in value.items()}
        return list(map(self.broken, value)) if isinstance(value, list) else value


class Renderer:
    """A renderer is a model's tokenizer and chat template. A tokenizer without a template is given a plain one."""

    unit: Literal["tokens", "bytes"] = "tokens"
    keeps_every_length = False
    """Whether rows are stored whatever their length, for the model to cut as it reads them."""

    def __init__(self, tokenizer: "transformers.PreTrainedTokenizerBase", stop_ids: list[int], spec: Spec) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self._spec = spec
        bos = tokenizer.bos_token_id
        self._bos = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        self.has_own_template = bool(tokenizer.chat_template)
        if not self.has_own_template:
            tokenizer.chat_template = base_template(with_bos=bool(self._bos))
        if isinstance(templates := tokenizer.chat_template, dict):
            tokenizer.chat_template = {key: with_variables(one, spec.template_kwargs) for key, one in templates.items()}
        else:
            tokenizer.chat_template = with_variables(templates, spec.template_kwargs)
        self._template_with = lru_cache(maxsize=16)(self._create_template)
        self.embedding_rows: int | None = None
        """The number of tokens that the model has embeddings for, where its config has been read."""
        self._special = {index: one.content for index, one in tokenizer.added_tokens_decoder.items() if one.special}

    @classmethod
    def load(cls, folder: Path, spec: Spec) -> Self:
        next_step = (
            "Give a model that was saved with its tokenizer; a config alone is only enough to plan without data."
        )
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        except Exception as error:  # Each kind of tokenizer fails in its own way.
            raise InputError(f"Cannot load the tokenizer of {spec.model}", summarise(error), next_step) from None
        if not tokenizer.chat_template and (legacy := folder / "chat_template.json").is_file():
            # transformers reads this file for a processor, but not for its tokenizer.
            tokenizer.chat_template = json.loads(legacy.read_bytes()).get("chat_template")
        # Without files, transformers builds an empty tokenizer and says nothing.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 3:
            raise InputError(f"{spec.model} has no tokenizer", "No vocabulary was found among its files.", next_step)
        return cls(tokenizer, _declared_stop_ids(folder, tokenizer), spec)

    @cached_property
    def template(self) -> ChatTemplate:
        return self._template_with("{}")

    def _create_template(self, variables_as_json: str) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._stop_tokens, self._spec.template_date, json.loads(variables_as_json))

    @cached_property
    def _stop_tokens(self) -> tuple[str, ...]:
        return tuple(filter(None, self.tokenizer.convert_ids_to_tokens(self.stop_ids)))

    def _template_for(self, variables: Mapping[str, object] | None) -> ChatTemplate:
        """Return the template as a row's own variables change it, or raise RowError if they break it."""
        template = self.template  # A fault of the template itself is no row's.
        try:
            return self._template_with(json.dumps(variables, default=str)) if variables else template
        except InputError:
            raise RowError("has template_kwargs with which the model's chat template cannot be used") from None

    @property
    def length_limit(self) -> int:
        """The most tokens that an example can have, whatever `max_length` the planner chooses."""
        return max(self._spec.max_length or 0, DEFAULT_MAX_LENGTH_LIMIT)

    def unused_template_kwargs(self) -> list[str]:
        """Return the spec's template variables that the template never reads. Setting one names it three times."""
        source = str(self.tokenizer.chat_template)
        return [name for name in self._spec.template_kwargs if len(re.findall(rf"\b{name}\b", source)) <= 3]

    def reshape(self, conversation: Conversation) -> Conversation:
        """Return the conversation with the turns that it is trained with."""
        return self._template_for(conversation.template_kwargs).reshape(conversation, WarningLog())

    def untrained_eos_ids(self, end_ids: list[int]) -> list[int]:
        """Return the data's end-of-reply tokens that are not yet among the model's stop tokens."""
        return [token for token in end_ids if token not in self.stop_ids]

    def base_chats(self, end_ids: list[int]) -> bool:
        """Return whether the base was trained to chat: it has a template, and stops where the data's replies end."""
        return self.has_own_template and not self.untrained_eos_ids(end_ids)

    def fingerprint(self) -> str:
        """Return a hash of everything in the tokenizer and the template that affects tokenisation."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else repr(sorted(tokenizer.get_vocab().items()))
        date = self._spec.template_date if "strftime_now" in str(tokenizer.chat_template) else None
        settings = (
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            self.stop_ids,
            self._bos,
            date,
            self.length_limit,
        )
        digest = xxhash.xxh3_128(vocabulary.encode())
        digest.update(repr(settings).encode())
        return digest.hexdigest()

    def prompt_ids(
        self,
        messages: list[Message],
        system_prompt: str | None = None,
        tools: Tools = None,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> list[int]:
        """Return the generation prompt for the next reply, or raise RowError if the conversation cannot be rendered.

        A `system_prompt` of None stands for the run's own.
        """
        system_prompt = self._spec.system_prompt if system_prompt is None else system_prompt
        conversation = Conversation(0, with_system_prompt(messages, system_prompt or None), tools)
        conversation = self._as_plain_text(replace(conversation, template_kwargs=template_kwargs))
        template = self._template_for(conversation.template_kwargs)
        adapted = template.adapt(conversation, WarningLog())
        return self._encode_one(template.render(adapted.messages, adapted.tools, generation_prompt=True))

    def reply_start_ids(self, text: str) -> list[int]:
        """Return the tokens of `text` as the start of a reply."""
        return (self._encode_continuation(text) or []) if text else []

    def text_ids(self, text: str) -> list[int]:
        """Return the tokens of `text` as the start of a document."""
        ids = self._encode_one(text)
        return ids if ids[:1] == self._bos else self._bos + ids

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))

    def reply_parts(
        self, ids: Sequence[int], stop_ids: Collection[int], prompt_ids: list[int] | None = None
    ) -> ReplyParts:
        """Return a reply's reasoning and its answer, without special tokens and what the template puts around them.

        The prompt tells whether a reply that has not stopped began in reasoning. Without it, the template's own does.
        """
        marks = self._special_marks
        kept = [token for token in ids if token not in stop_ids and (token in marks or token not in self._special)]
        prompt = None if prompt_ids is None else self.ending(prompt_ids)
        parts = self.template.reply_format.split(self.decode(kept), prompt, any(one in stop_ids for one in ids[-1:]))
        return ReplyParts(*(reduce(lambda text, mark: text.replace(mark, ""), marks.values(), one) for one in parts))

    def reply_text(self, ids: Sequence[int], stop_ids: Collection[int], prompt_ids: list[int] | None = None) -> str:
        """Return a reply's answer, which is empty if the reply was cut off in its reasoning."""
        return self.reply_parts(ids, stop_ids, prompt_ids).answer

    def whole_reply(self, ids: Sequence[int], stop_ids: Collection[int]) -> str:
        """Return a reply as the model wrote it, with its reasoning and without special tokens."""
        return self.decode([token for token in ids if token not in stop_ids], skip_special=True)

    def answer_ids(self, ids: list[int]) -> list[int]:
        """Return the tokens of a whole reply that follow its block of reasoning."""
        closing = self.template.reply_format.marks.closing.strip()
        if closing not in self.decode(ids):
            return ids
        start = bisect_left(range(len(ids)), True, key=lambda end: closing in self.decode(ids[:end]))
        return list(dropwhile(lambda token: self.decode([token]).isspace(), ids[start:]))

    def ending(self, ids: list[int]) -> str:
        """Return enough of the end of a text to show whether it ends in a mark of reasoning."""
        return self.decode(ids[-_MARK_TOKENS:])

    @cached_property
    def _special_marks(self) -> dict[int, str]:
        """The special tokens that set reasoning and answer apart."""
        framing = self.template.reply_format.framing
        return {index: token for index, token in self._special.items() if token in framing}

    def last_message(self, prompt: list[int]) -> str:
        """Return the text of a prompt's last message, for display.

        It is found between the strings that the template puts around a probe's last message.
        """
        text = self.decode(prompt)
        mark = "Xprobe"
        turns = [{"role": role, "content": mark} for role in ("user", "assistant", "user")]
        with contextlib.suppress(RowError, ValueError):
            *_, before, after = self.template.render(turns, None, generation_prompt=True).split(mark)
            opening = before.removeprefix(self.template.reply_suffix).lstrip()
            if opening and text.endswith(after) and opening in text:
                return text.removesuffix(after).rpartition(opening)[2].strip()
        return self.decode(prompt, skip_special=True).strip()

    def render(self, items: list[Conversation | Document], warnings: WarningLog) -> list[list[TokenSequence] | BadRow]:
        """Return each item's sequences, or the reason why it has none. Many are tokenised at once, on all cores."""
        templated = [self._apply_template(item, warnings) for item in items]
        encoded = self._encode([text for entry in templated if not isinstance(entry, BadRow) for text in entry.texts])
        rendered: list[list[TokenSequence] | BadRow] = []
        for item, entry in zip(items, templated, strict=True):
            if isinstance(entry, BadRow):
                rendered.append(entry)
                continue
            ids = [next(encoded) for _ in entry.texts]
            try:
                if isinstance(item, Document) and item.segments:
                    rendered.append([self._segment_tokens(item.segments)])
                elif isinstance(item, Document):
                    rendered.append([self._document_tokens(item, ids[0])])
                else:
                    rendered.append(self._join_turns(entry.turns, ids))
            except RowError as error:
                rendered.append(BadRow(item.number, str(error)))
        return rendered

    def render_rejected(self, pairs: Sequence[Conversation]) -> list[TokenSequence | BadRow]:
        """Return each pair's prompt with its rejected reply, or the reason why that cannot be rendered."""
        rendered = self.render([pair.with_last_reply(*pair.rejected or ()) for pair in pairs], WarningLog())
        return [one if isinstance(one, BadRow) else one[-1] for one in rendered]

    def _apply_template(self, item: Conversation | Document, warnings: WarningLog) -> _RenderedText | BadRow:
        """Return an item's turns and the texts to tokenise for it, or the reason why it is dropped."""
        try:
            if isinstance(item, Document):
                turns = []
                texts = [item.text.rstrip() if item.is_last and self._has_end_token(item.text) else item.text]
                contents = [item.text]
                if not item.segments and (token := self._special_in_documents.find(item.text)):
                    warnings.add_for_row(f"The text holds {token}, which is trained as a special token", item.number)
            else:
                item = self._as_plain_text(self._without_end_tokens(item, warnings))
                turns = self._turns_that_may_fit(split_turns(item, self._template_to_train(item), warnings))
                texts = [text for turn in turns for text in (turn.context, turn.context + turn.reply)]
                contents = [message["content"] for message in item.messages]
            for text in texts:
                _require_decoded(text)
        except RowError as error:
            return BadRow(item.number, str(error))
        _warn_of_invisible_characters(contents, item.number, warnings)
        return _RenderedText(turns, texts)

    def _as_plain_text(self, conversation: Conversation) -> Conversation:
        """Return the conversation with no special token in its texts, except for the marks of a reply's reasoning."""
        in_prompts, in_replies = self._special_in_messages
        return replace(
            conversation,
            messages=[
                (in_replies if message["role"] == "assistant" else in_prompts).broken(message)
                for message in conversation.messages
            ],
            tools=in_prompts.broken(conversation.tools),
            template_kwargs=in_prompts.broken(conversation.template_kwargs),
        )

    @cached_property
    def _special_in_messages(self) -> tuple[_SpecialTokens, _SpecialTokens]:
        tokens = {*self._special.values(), *self.template.turn_markers}
        marks = {mark.strip() for mark in (*self.template.reply_format.marks, *THINK)}
        return _SpecialTokens(tokens), _SpecialTokens(tokens - marks)

    @cached_property
    def _special_in_documents(self) -> _SpecialTokens:
        """A document keeps its special tokens, since it may be a conversation that a template has already written."""
        return _SpecialTokens(self._special.values())

    def _has_end_token(self, text: str) -> bool:
        return text.rstrip().endswith(self._stop_tokens)

    def _without_end_tokens(self, conversation: Conversation, warnings: WarningLog) -> Conversation:
        """Remove an end token that a reply was written with, since the template adds its own."""
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant" and self._has_end_token(message["content"]):
                content = re.sub(f"(?:{'|'.join(map(re.escape, self._stop_tokens))})$", "", message["content"].rstrip())
                messages = conversation.messages.copy()
                messages[index] = message | {"content": content}
                conversation = replace(conversation, messages=messages)
                warnings.add_for_row(
                    "A reply ends in the model's end token, which is trained once", conversation.number
                )
        return conversation

    def _template_to_train(self, conversation: Conversation) -> ChatTemplate:
        """Return a conversation's template, with thinking switched on if its replies need that and nobody has said."""
        variables = conversation.template_kwargs or {}
        template = self._template_for(variables)
        if not self.can_switch_thinking_on or "enable_thinking" in variables:
            return template
        replies = [conversation.messages[index] for index in conversation.trained_replies()]
        if not any("reasoning_content" in reply or "</think>" in reply["content"] for reply in replies):
            return template
        return self._template_for({**variables, "enable_thinking": True})

    @cached_property
    def can_switch_thinking_on(self) -> bool:
        """Whether the template's prompt rules reasoning out only because nobody has set `enable_thinking`."""
        if not self.template.closes_reasoning_in_prompt or "enable_thinking" in self._spec.template_kwargs:
            return False
        return not self._template_for({"enable_thinking": True}).closes_reasoning_in_prompt

    def _turns_that_may_fit(self, turns: list[TrainedTurn]) -> list[TrainedTurn]:
        """Leave out a huge turn and those after it, once its beginning alone has proved too long to train on."""
        beginning = self.length_limit * _MAX_CHARS_PER_TOKEN
        for index, turn in enumerate(turns):
            if len(turn.context) + len(turn.reply) <= max(beginning, _CHARS_PER_CALL):
                continue
            text = (turn.context[:beginning] + turn.reply[:beginning])[:beginning]
            if len(self._encode_one(text)) > self.length_limit:
                if index == 0:
                    raise RowError(f"has over {self.length_limit:,} tokens, and so does not fit max_length")
                return turns[:index]
        return turns

    def _document_tokens(self, document: Document, ids: list[int]) -> TokenSequence:
        """Return a piece of a document, with BOS if it is the first and EOS if it is the last."""
        if not document.is_first and self.decode(ids[:8])[:1] != document.text[:1]:
            ids = self._encode_continuation(document.text) or ids
        if document.is_first and ids[:1] != self._bos:
            ids = self._bos + ids
        end = self.tokenizer.eos_token_id
        if document.is_last and end is not None and not set(ids[-1:]) & set(self.stop_ids):
            ids = [*ids, end]
        if document.is_first and document.is_last and len(ids) < 2:
            raise RowError("is a single token, so there is nothing to predict")
        return TokenSequence(np.array(ids, np.uint32), np.ones(len(ids), np.bool_))

    def _segment_tokens(self, segments: Sequence[tuple[str, bool]]) -> TokenSequence:
        """Return the segments' tokens as they are written, with no template and no end token added."""
        ids: list[int] = []
        trained: list[bool] = []
        for text, is_trained in segments:
            own = (self._encode_continuation(text) or self._encode_one(text)) if ids else self.text_ids(text)
            ids += own
            trained += [is_trained] * len(own)
        if not any(trained[1:]):
            raise RowError("has no segment to train on")
        return TokenSequence(np.array(ids, np.uint32), np.array(trained, np.bool_))

    def _join_turns(self, turns: list[TrainedTurn], encoded: list[list[int]]) -> list[TokenSequence]:
        """Join tokenised turns into sequences. `encoded` has the ids of `_RenderedText.texts`."""
        sequences: list[tuple[list[int], list[bool], int, list[int]]] = []
        for turn_index, (turn, context, whole) in enumerate(zip(turns, encoded[::2], encoded[1::2], strict=True)):
            # The prompt keeps the tokens that it has in chat, even if the tokenizer would merge its end with the reply.
            reply = whole[len(context) :] if whole[: len(context)] == context else self._encode_continuation(turn.reply)
            if not reply or (whole[: len(context)] != context and self.decode(context + reply) != self.decode(whole)):
                raise RowError("has a reply that the tokenizer cannot separate from its prompt")
            if reply[-1] != self.tokenizer.convert_tokens_to_ids(turn.end_token):
                raise RowError(f"ends in {turn.end_token}, which the tokenizer does not read as one token")
            if turn.extends_previous:
                context = context[1:]
            else:
                sequences.append(([], [], turn_index, []))
            ids, trained, _, end_ids = sequences[-1]
            end_ids.append(reply[-1])
            ids += context + reply
            trained += [False] * len(context) + [True] * len(reply)
        return [
            TokenSequence(np.array(ids, np.uint32), np.array(trained, np.bool_), first_reply, end_ids)
            for ids, trained, first_reply, end_ids in sequences
        ]

    def _encode_continuation(self, text: str) -> list[int] | None:
        """Return the tokens of `text` in mid-sequence, without the space that some tokenizers put before it."""
        for anchor in ("\n", "0", "\U0001f9ed"):
            alone, joined = self._encode_one(anchor), self._encode_one(anchor + text)
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return None

    def _encode_one(self, text: str) -> list[int]:
        _require_decoded(text)
        return next(self._encode([text]))

    def _encode(self, texts: list[str]) -> Iterator[list[int]]:
        """Yield each text's ids. The tokenizer gets a bounded number of characters a call, to bound its memory."""
        remaining = iter(texts)
        while batch := next_batch(remaining, len(texts), _CHARS_PER_CALL, len):
            split = [text.split(_BREAK) for text in batch]
            for ids, (_, *pieces) in zip(self._encode_batch([first for first, *_ in split]), split, strict=True):
                for piece in pieces:
                    ids += self._encode_continuation(piece) or self._encode_one(piece)
                yield ids

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            # This skips the offsets, which take half the time. `__init__`'s call has switched truncation off.
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return ids


def _require_decoded(text: str) -> None:
    """Raise RowError if the text has the lone surrogates that undecodable bytes leave."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("holds bytes that are not text") from None


def _warn_of_invisible_characters(texts: list[str], row: int, warnings: WarningLog) -> None:
    """Warn of text that looks ordinary on screen, but may give other tokens than the same text typed in a chat."""
    for text in texts:
        if "\x00" in text or "\x1b[" in text:
            warnings.add_for_row("The text holds NUL characters or terminal colour codes, which are not removed", row)
        if not unicodedata.is_normalized("NFC", text) and _COMBINING_MARK.search(text):
            warnings.add_for_row("The text stores accents as separate characters (Unicode NFD), unlike typed text", row)


def _declared_stop_ids(folder: Path, tokenizer: "transformers.PreTrainedTokenizerBase") -> list[int]:
    """Return the tokens that the model's authors say end a generation."""
    declared = [tokenizer.eos_token_id]
    for name in ("generation_config.json", "config.json"):
        if (folder / name).is_file():
            value = json.loads((folder / name).read_text(encoding="utf-8")).get("eos_token_id")
            declared += value if isinstance(value, list) else [value]
    return list(dict.fromkeys(token for token in declared if token is not None and 0 <= token < len(tokenizer)))
