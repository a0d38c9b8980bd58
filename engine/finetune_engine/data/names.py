"""Knows the column names that say what a column holds. They are listed in their normalised form."""

import re
from functools import lru_cache

CONVERSATION = frozenset({"messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns"})
PROMPT = frozenset(
    {"instruction", "prompt", "question", "query", "problem", "user", "human", "request", "q", "inputtext", "textinput"}
)
CONTEXT = frozenset({"input", "context", "passage"})
"""These columns hold what a prompt refers to. With no prompt column, such a column is the prompt."""
RESPONSE = frozenset(
    {"response", "completion", "answer", "output", "reply", "assistant", "target", "solution", "summary", "a"}
    | {"outputtext"}
)
TEXT = frozenset({"text", "content", "document", "body", "sentence", "review", "article", "source", "utterance"})
LABEL = frozenset({"label", "labeltext", "labelname", "category", "class", "intent", "sentiment"})
HISTORY = frozenset({"history", "chathistory"})
SYSTEM = frozenset({"system", "systemprompt", "systemmessage"})
TOOLS = frozenset({"tools", "functions"})
CHOSEN = frozenset({"chosen"} | {joined for word in RESPONSE for joined in (f"chosen{word}", f"{word}chosen")})
REJECTED = frozenset({"rejectedmessages"} | {name.replace("chosen", "rejected") for name in CHOSEN})
PREFERENCE = CHOSEN | REJECTED
BAD_REPLY_WORDS = frozenset({"rejected", "wrong", "incorrect", "bad", "negative", "distractor", "non", "not"})
"""A column with one of these words in its name holds replies that should not be learnt."""
ID_WORDS = frozenset({"id", "idx", "uuid", "time", "date", "timestamp", "url", "count", "length", "tokens"})
"""A column whose name ends in one of these words describes an example, and is no part of it."""
IS_GOOD = frozenset({"label", "ktotag"})
"""Beside a reply, such a column of true and false says whether the reply is a good one."""
MEDIA = frozenset({"image", "video", "audio"})
TEMPLATE_KWARGS = frozenset({"chattemplatekwargs", "templatekwargs"})
IDENTIFIERS = frozenset({"id", "idx", "index", "uuid", "url", "date", "timestamp"})
METADATA = IDENTIFIERS | {"title", "source", "meta", "metadata", "lang", "language"}
TITLE = frozenset({"title", "subject", "headline"})
REFERENCE = frozenset({"groundtruth"})
SCORE = frozenset({"score", "rating", "stars", "tag"})
QUANTITY = frozenset({"score", "rating", "stars", "similarity", "relatedness", "grade", "price"})
"""A column of numbers with one of these words in its name holds quantities, and not classes."""
TOKENS = frozenset({"tokens", "words"})
ANNOTATIONS = frozenset({"entities", "ents", "spans", "nertags", "ner", "tags", "labels", "label"})
OPTIONS = frozenset({"choice", "option", "ending", "candidate"})
"""A column with one of these words in its name holds what a reply chooses from."""
REMARKS = frozenset({"explanation", "rationale", "reason", "reasoning", "note", "resolution", "feedback", "hint"})
"""A column with one of these words in its name comments on the reply, and may give it away."""
WINNER = frozenset({"better", "best", "winner", "preferred", "preference", "chosen"})
"""A column with one of these words in its name may say which of two replies is the better one."""

_KNOWN = CONVERSATION | PROMPT | CONTEXT | RESPONSE | TEXT | LABEL | SYSTEM | TOOLS | PREFERENCE


@lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """Return the form in which "System Prompt", "system_prompt" and "systemPrompt" are one name."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def is_among(name: str, names: frozenset[str]) -> bool:
    """Return whether a column has one of these names, in the singular or the plural."""
    plain = normalise(name)
    return plain in names or (len(plain) > 3 and plain.removesuffix("s") in names)


def mentions(name: str, names: frozenset[str]) -> bool:
    """Return whether one of these names is a word of the column's, as in "Best Answer"."""
    return any(len(word) > 1 and is_among(word, names) for word in words_of(name))


def words_of(name: str) -> list[str]:
    return re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)


def alternatives(columns: list[str]) -> list[str]:
    """Return the two columns that are numbered replies, such as "response_a" and "response_b", or else none."""
    found = [one for one in columns if normalise(one)[:-1] in RESPONSE - {"a"} and normalise(one)[-1] in "012ab"]
    return found if len(found) == 2 and normalise(found[0])[:-1] == normalise(found[1])[:-1] else []


def text_pair(columns: list[str]) -> list[str]:
    """Return the two columns that are a pair of texts, such as "sentence1" and "sentence2", or else none."""
    by_name = {normalise(column): column for column in columns}
    stems = TEXT | {"question", "sent", "s"}
    pairs = [("premise", "hypothesis"), *((stem + one, stem + other) for stem in stems for one, other in ("12", "ab"))]
    found = [[by_name[name] for name in pair] for pair in pairs if by_name.keys() >= set(pair)]
    return found[0] if len(found) == 1 else []


def picked_by(value: object, columns: tuple[str, str]) -> int | None:
    """Return which of two columns a cell names, in whole or by its last character, as "model_b" does "reply_b"."""
    whole = [normalise(column) for column in columns]
    endings = [name[-1:] for name in whole]
    text = str(value).strip().casefold().removesuffix(".0")
    last_word = re.split("[ _]", text)[-1]
    picked = [index for index in (0, 1) if normalise(text) == whole[index] or last_word == endings[index]]
    return picked[0] if len(picked) == 1 else None


def is_known(cell: str) -> bool:
    """Return whether a cell is a known column name. A single letter is not: it may answer a quiz."""
    name = cell.strip()
    is_word = len(name) <= 20 and len(normalise(name)) > 1 and not name.endswith((".", "?", "!"))
    return is_word and is_among(name, _KNOWN)
