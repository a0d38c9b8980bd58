"""Turns texts into predictions, with one or more encoders and a linear head on their joined features.

An export has this file as predict.py, so it imports nothing of finetune-tui. The requirements.txt beside it has
what it needs: numpy and tokenizers, and either transformers with torch, or onnxruntime.

    from predict import Predictor
    Predictor.load(FOLDER).predict(["A text", "Another"])  # A model of pairs takes [("One", "Other"), ...].

As a program, it reads one JSON text or pair a line, and prints one JSON result a line.
"""

import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Text = str | Sequence[str]
"""A text, or a pair of them."""
Output = Literal["label", "labels", "number", "spans"]
Forward = Callable[[dict[str, Ids]], Floats]
"""Takes an encoder's inputs [rows, length], and returns its last hidden states [rows, length, hidden]."""

HEAD_FILE = "head.json"
WEIGHTS_FILE = "head.npz"
ONNX_FILE = "model.onnx"
_LISTED_PROBABILITIES = 5


@dataclass(frozen=True)
class Reading:
    """Says how one encoder reads a text."""

    name: str
    pooling: Literal["mean", "cls", "words"]
    """With "words", each word has the state of its first token, and a long text is read in several windows."""
    prefix: str
    max_length: int
    normalises: bool
    separator_id: int | None
    """The token after which a pair's second text has type 1, or None if the model takes no types."""
    reads_pairs_apart: bool = False
    word_pattern: str = ""


class Window(NamedTuple):
    """The tokens of one pass through an encoder, and the positions whose features are wanted."""

    ids: list[int]
    positions: list[int]


class Result(NamedTuple):
    prediction: Any
    """A label, a list of labels, a number, or a list of spans."""
    confidence: float | None
    """The probability that the whole prediction is right. A number has none."""
    probabilities: dict[str, float]
    """The likeliest labels."""
    margin: float
    """How far the logits would have to move to change the prediction."""


def model_inputs(reading: Reading, ids: Any, mask: Any) -> dict[str, Any]:
    """Return the arguments of an encoder's forward. Both arrays are [rows, length], of numpy or of torch."""
    inputs = {"input_ids": ids, "attention_mask": mask}
    if reading.separator_id is not None:
        is_separator = (ids == reading.separator_id) * 1
        inputs["token_type_ids"] = (is_separator.cumsum(1) - is_separator > 0) * mask
    return inputs


def pool(reading: Reading, hidden: Any, mask: Any, rows: Any, positions: Any) -> Any:
    """Return the features [n, hidden] at n rows and positions of the hidden states, which are of numpy or of torch."""
    if reading.pooling == "mean":
        pooled = ((hidden * mask[:, :, None]).sum(1) / mask.sum(1)[:, None])[rows]
    else:
        pooled = hidden[rows, positions]
    return pooled / (pooled**2).sum(1)[:, None] ** 0.5 if reading.normalises else pooled


class Embedder:
    """Gives one encoder's features."""

    def __init__(self, reading: Reading, tokenizer: Tokenizer, forward: Forward, batch_tokens: int = 1024) -> None:
        self.reading = reading
        self.forward = forward
        self.batch_tokens = batch_tokens
        self.cut_texts = 0
        """How many texts have filled `max_length`, and so have lost their ends."""
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.encode_special_tokens = True  # A text that spells one stays text.
        self._tokenizer.no_padding()
        if reading.pooling == "words":
            self._tokenizer.no_truncation()
        else:
            self._tokenizer.enable_truncation(reading.max_length)

    def windows(self, texts: Sequence[Text]) -> list[list[Window]]:
        """Return each text's windows. A pair is read as one sequence."""
        prefix = self.reading.prefix
        prefixed = [prefix + one if isinstance(one, str) else (prefix + one[0], one[1]) for one in texts]
        encodings = self._tokenizer.encode_batch(prefixed)
        if self.reading.pooling == "words":
            return [list(self._word_windows(str(text), one)) for text, one in zip(texts, encodings, strict=True)]
        self.cut_texts += sum(len(one) >= self.reading.max_length for one in encodings)
        return [[Window(one.ids, [0])] for one in encodings]

    def features(self, texts: Sequence[Text], on_progress: Callable[[float], None] = lambda _: None) -> list[Floats]:
        """Return the blocks of features, each [texts or words, width]."""
        if isinstance(texts[0], str) or not self.reading.reads_pairs_apart:
            return [self._embed(texts, on_progress)]
        indices = {text: index for index, text in enumerate(dict.fromkeys(text for pair in texts for text in pair))}
        embedded = self._embed(list(indices), on_progress)
        first, second = (embedded[[indices[pair[side]] for pair in texts]] for side in (0, 1))
        return [(first * second).sum(1, keepdims=True), first * second, abs(first - second), first, second]

    def _embed(self, texts: Sequence[Text], on_progress: Callable[[float], None]) -> Floats:
        windows = [window for own in self.windows(texts) for window in own]
        order = sorted(range(len(windows)), key=lambda index: -len(windows[index].ids))
        features: dict[int, Floats] = {}
        total_tokens, done_tokens = sum(len(window.ids) for window in windows), 0
        while len(features) < len(order):
            length = len(windows[order[len(features)]].ids)
            batch = order[len(features) : len(features) + max(1, self.batch_tokens // length)]
            ids, mask = np.zeros((2, len(batch), length), np.int64)
            for row, index in enumerate(batch):
                ids[row, : len(windows[index].ids)] = windows[index].ids
                mask[row, : len(windows[index].ids)] = 1
            counts = [len(windows[index].positions) for index in batch]
            rows = np.repeat(np.arange(len(batch)), counts)
            positions = np.array([position for index in batch for position in windows[index].positions], np.intp)
            hidden = self.forward(model_inputs(self.reading, ids, mask))
            pooled = pool(self.reading, hidden, mask.astype(np.float32), rows, positions)
            features.update(zip(batch, np.split(pooled, np.cumsum(counts)[:-1]), strict=True))
            done_tokens += int(mask.sum())
            on_progress(done_tokens / total_tokens)
        return np.concatenate([features[index] for index in range(len(windows))])

    def _word_windows(self, text: str, encoding: Any) -> Iterator[Window]:
        ids = encoding.ids
        own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        starts = [len(self.reading.prefix) + start for start, _ in words_in(text, self.reading.word_pattern)]
        if not own:  # The tokenizer has dropped every character.
            yield Window(ids, [0] * len(starts))
            return
        opening, body, closing = ids[: own[0]], ids[own[0] : own[-1] + 1], ids[own[-1] + 1 :]
        ends = [end for _, end in encoding.offsets[own[0] : own[-1] + 1]]
        first_tokens = np.searchsorted(ends, starts, side="right").clip(max=len(body) - 1)
        size = self.reading.max_length - len(opening) - len(closing)
        for start in range(0, len(body), size):
            inside = first_tokens[(first_tokens >= start) & (first_tokens < start + size)]
            yield Window([*opening, *body[start : start + size], *closing], (inside - start + len(opening)).tolist())


@dataclass
class Head:
    """A linear layer whose logits are calibrated, and the rule that makes a prediction of them."""

    output: Output
    labels: list[str] = field(default_factory=list)
    """What each logit stands for. Spans have the tags O, and B- and I- of each type."""
    word_pattern: str = ""
    bounds: Sequence[float] = ()
    """The least and the greatest number in the training data."""
    thresholds: Sequence[float] = ()
    """For several labels, the logit from which each is given."""
    confidence_line: Sequence[float] = (1, 0)
    """The slope and the intercept that calibrate the log-odds of a whole prediction."""
    weight: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """Shape [features, logits]."""
    bias: Floats = field(default_factory=lambda: np.empty(0, np.float32))

    def logit_counts(self, texts: Sequence[Text]) -> list[int]:
        """Return how many rows of logits each text has: one, or one for each word."""
        return [len(words_in(str(text), self.word_pattern)) if self.output == "spans" else 1 for text in texts]

    def decide(self, texts: Sequence[Text], logits: Floats) -> list[Result]:
        """Return each text's result. `logits` is [texts or words, logits]."""
        rules = {"label": self._label, "labels": self._labels, "number": self._number, "spans": self._spans}
        by_text = np.split(logits.astype(np.float64), np.cumsum(self.logit_counts(texts))[:-1])
        return [rules[self.output](text, own) for text, own in zip(texts, by_text, strict=True)]

    def _label(self, text: Text, logits: NDArray[np.float64]) -> Result:
        (probabilities,) = _softmax(logits)
        best = probabilities.argmax()
        return Result(self.labels[best], float(probabilities[best]), self._likeliest(probabilities), _lead(logits))

    def _labels(self, text: Text, logits: NDArray[np.float64]) -> Result:
        probabilities = _sigmoid(logits[0])
        leads = logits[0] - self.thresholds
        confidence = self._calibrated(np.where(leads >= 0, probabilities, 1 - probabilities).prod())
        labels = [self.labels[index] for index in np.flatnonzero(leads >= 0)]
        return Result(labels, confidence, self._likeliest(probabilities, len(labels)), abs(leads).min())

    def _number(self, text: Text, logits: NDArray[np.float64]) -> Result:
        return Result(float(logits[0, 0].clip(*self.bounds)), None, {}, 0)

    def _spans(self, text: Text, logits: NDArray[np.float64]) -> Result:
        tags = [self.labels[index] for index in logits.argmax(1)]
        words = words_in(str(text), self.word_pattern)
        spans = [
            {"start": start, "end": end, "label": label, "text": text[start:end]}
            for start, end, label in spans_of_tags(words, tags)
        ]
        return Result(spans, self._calibrated(_softmax(logits).max(1).prod()), {}, _lead(logits))

    def _likeliest(self, probabilities: NDArray[np.float64], at_least: int = 0) -> dict[str, float]:
        listed = np.argsort(-probabilities)[: max(at_least, _LISTED_PROBABILITIES)]
        return {self.labels[index]: round(float(probabilities[index]), 4) for index in listed}

    def _calibrated(self, probability: float) -> float:
        slope, intercept = self.confidence_line
        return float(_sigmoid(slope * log_odds(probability) + intercept))


@dataclass
class Predictor:
    embedders: list[Embedder]
    head: Head

    @classmethod
    def load(cls, folder: str | Path, open_encoder: Callable[[Path], Forward] | None = None) -> Self:
        described = json.loads(Path(folder, HEAD_FILE).read_bytes())
        readings = [Reading(**reading) for reading in described.pop("encoders")]
        with np.load(Path(folder, WEIGHTS_FILE)) as weights:
            head = Head(**described, **weights)
        embedders = []
        for reading, own in zip(readings, encoder_folders(Path(folder), len(readings)), strict=True):
            opener = open_encoder or (_open_onnx if (own / ONNX_FILE).exists() else _open_transformers)
            embedders.append(Embedder(reading, Tokenizer.from_file(str(own / "tokenizer.json")), opener(own)))
        return cls(embedders, head)

    def save_head(self, folder: Path) -> None:
        described: dict[str, Any] = asdict(self.head) | {"encoders": [asdict(one.reading) for one in self.embedders]}
        np.savez(folder / WEIGHTS_FILE, weight=described.pop("weight"), bias=described.pop("bias"))
        (folder / HEAD_FILE).write_text(json.dumps(described, indent=2) + "\n")

    def logits(self, texts: Sequence[Text]) -> Floats:
        """Return the head's output. Shape [texts or words, logits]."""
        features = np.hstack([block for embedder in self.embedders for block in embedder.features(texts)])
        return np.asarray(features @ self.head.weight + self.head.bias)

    def predict(self, texts: Sequence[Text]) -> list[Result]:
        return self.head.decide(texts, self.logits(texts)) if texts else []


def encoder_folders(folder: Path, count: int) -> list[Path]:
    return [folder] if count == 1 else [folder / f"encoder-{number}" for number in range(1, count + 1)]


def words_in(text: str, pattern: str) -> list[tuple[int, int]]:
    """Return where each word starts and ends."""
    return [word.span() for word in re.finditer(pattern, text)]


def spans_of_tags(words: Sequence[tuple[int, int]], tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return each entity's start, end and type, from tags in the IOB, IOB2, IOBES or BILOU scheme.

    As in conlleval, an I- that continues nothing starts an entity. A tag with no prefix makes its word a span.
    """
    spans: list[tuple[int, int, str]] = []
    open_label = None
    for (start, end), tag in zip(words, tags, strict=True):
        prefix, label = (tag[0], tag[2:]) if re.match("[BIESLU]-.", tag) else ("S", tag)
        if prefix in "IEL" and label == open_label:
            spans[-1] = (spans[-1][0], end, label)
        elif tag != "O":
            spans.append((start, end, label))
        open_label = label if prefix in "BI" else None
    return spans


def log_odds(probabilities: Any) -> Any:
    clipped = np.clip(probabilities, 1e-9, 1 - 1e-9)
    return np.log(clipped / (1 - clipped))


def _sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _lead(logits: NDArray[np.float64]) -> float:
    """Return the smallest lead of a row's best logit over its second best."""
    return float(np.diff(np.sort(logits)[:, -2:]).min(initial=np.inf))


def _open_transformers(folder: Path) -> Forward:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)

    def forward(inputs: dict[str, Ids]) -> Any:
        with torch.inference_mode():
            return model(**{name: torch.from_numpy(array) for name, array in inputs.items()})[0].numpy()

    return forward


def _open_onnx(folder: Path) -> Forward:
    session = importlib.import_module("onnxruntime").InferenceSession(folder / ONNX_FILE)
    return lambda inputs: session.run(["last_hidden_state"], inputs)[0]


if __name__ == "__main__":
    for result in Predictor.load(Path(__file__).parent).predict([json.loads(line) for line in sys.stdin]):
        print(json.dumps(result._asdict()))
