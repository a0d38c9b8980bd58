"""Tiny encoders with random weights, and model-written data in which single words decide the answer."""

import csv
import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

from finetune_engine.infer.predict import predict
from finetune_engine.util.progress import ignore_progress
from support import tiny

TOPICS = {"billing": ("invoice", "refund"), "login": ("password", "account"), "shipping": ("parcel", "courier")}
NAMES = {"person": ("Ada", "Noor Haddad"), "place": ("Lima", "New Delhi")}
SIZES = ("tiny", "small", "plain", "large", "huge")
FILLERS = (
    "please",
    "today",
    "about",
    "my",
    "the",
    "again",
    "still",
    "help",
    "with",
    "now",
    "why",
    "this",
    "odd",
    "late",
)
WORDS = [*FILLERS, *SIZES, *(word for kind, words in (TOPICS | NAMES).items() for word in (kind, *words))]


def build_encoder(folder, architecture="bert", width=48, pooling=None, prompt=None, seed=0):
    """With `pooling`, the folder is one of sentence-transformers."""
    known = [*" ".join(WORDS).split(), *".,:"]
    vocabulary = {word: index for index, word in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *known, "##s"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(vocabulary),
        hidden_size=width,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=34,
        pad_token_id=1,
    )
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(config)
    model.get_input_embeddings().weight.data *= 5  # Words then count for more than their positions.
    model.save_pretrained(folder)
    if pooling:
        modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
        files = {
            "modules.json": [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (kind, path) in enumerate(modules)
            ],
            "sentence_bert_config.json": {"max_seq_length": 12},
            "config_sentence_transformers.json": {"prompts": {"classification": prompt or ""}},
            "1_Pooling/config.json": {
                "word_embedding_dimension": width,
                "pooling_mode_mean_tokens": False,
                pooling: True,
            },
        }
        (folder / "1_Pooling").mkdir()
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
    return folder


def _sentence(chooser, *keywords):
    words = [*chooser.sample(FILLERS, 4), *keywords]
    chooser.shuffle(words)
    return " ".join(words)


def rows_of(task, count, seed=0):
    """Return the header and the rows."""
    chooser = random.Random(seed)
    rows = []
    for _ in range(count):
        if task == "classification":
            topic = chooser.choice(list(TOPICS))
            rows.append((_sentence(chooser, chooser.choice(TOPICS[topic])), topic))
        elif task == "multilabel":
            topics = chooser.sample(list(TOPICS), chooser.choice((1, 1, 2)))
            rows.append((_sentence(chooser, *(chooser.choice(TOPICS[one]) for one in topics)), ", ".join(topics)))
        elif task == "regression":
            size = chooser.randrange(len(SIZES))
            rows.append((_sentence(chooser, SIZES[size]), size + 1))
        elif task == "pairs":
            first = _sentence(chooser, "parcel")
            shared = chooser.randrange(6)
            others = [word for word in FILLERS if word not in first.split()]
            rows.append((first, " ".join(first.split()[:shared] + chooser.sample(others, 5 - shared)), shared))
        else:
            names = [(chooser.choice(NAMES[kind]), kind) for kind in chooser.sample(list(NAMES), chooser.randrange(3))]
            text = _sentence(chooser, *(name for name, _ in names))
            rows.append(
                (text, json.dumps([[text.index(one), text.index(one) + len(one), kind] for one, kind in names]))
            )
    headers = {"multilabel": "labels", "regression": "rating", "spans": "entities", "classification": "label"}
    return ("sentence1", "sentence2", "score") if task == "pairs" else ("text", headers[task]), rows


def write_data(path, task, count, seed=0):
    header, rows = rows_of(task, count, seed)
    return tiny.write_csv(Path(path), rows, header)


def predicted(folder, data, out="out.csv"):
    predict(folder, str(data), out, {}, None, ignore_progress)
    return read_rows(out)


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
