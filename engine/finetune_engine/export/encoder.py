"""Exports an encoder run as a folder that needs nothing of ours, for transformers or for ONNX Runtime."""

import contextlib
import copy
import importlib.util
import json
import logging
import math
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.numpy import save_file

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.export import ExportCheck, ExportFormat, ExportReport
from finetune_engine.contract.run_folder import NOTE_FILE, RunFolder
from finetune_engine.export import destination
from finetune_engine.export.hub import check_upload, upload
from finetune_engine.hardware.device import CPU
from finetune_engine.infer.encoder_run import EncoderRun
from finetune_engine.model.card import is_local, write_card
from finetune_engine.model.encoder import standalone
from finetune_engine.model.encoder.backbone import load_predictor, model_of
from finetune_engine.model.encoder.standalone import Embedder, Head, Predictor, encoder_folders, model_inputs, pool
from finetune_engine.model.loading.load import reporting_weights_loaded
from finetune_engine.util.disk import atomic_dir
from finetune_engine.util.processes import child_environment
from finetune_engine.util.progress import Progress, ignore_progress
from finetune_engine.util.units import ceil_div, plural

SCRIPT = "predict.py"
_CHECKED_ROWS = 64
_TOLERANCE = 1e-3
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_REQUIREMENTS = ("numpy", "tokenizers<1")
"""What the script needs besides its runtime. Version 1 of tokenizers has another interface."""
_JOINED_MODULE = '''\
"""Has sentence-transformers give the logits of a head that reads several encoders, or a pair of texts."""

import torch

from .predict import Predictor


class Joined(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.predictor = Predictor.load(folder)

    @classmethod
    def load(cls, folder):
        return cls(folder)

    def preprocess(self, texts, **options):
        return {"texts": list(texts)}

    tokenize = preprocess

    def forward(self, features, **options):
        return {"sentence_embedding": torch.from_numpy(self.predictor.logits(features["texts"]))}
'''


def export_encoder(
    folder: RunFolder, format: ExportFormat, out: str, public: bool, check_seconds: float, progress: Progress
) -> ExportReport:
    if format == "gguf":
        raise InputError("An encoder has no GGUF form", "llama.cpp would not run its head.", "Choose merged or onnx.")
    if format == "onnx" and not all(map(importlib.util.find_spec, _ONNX_PACKAGES)):
        next_step = f"Run `pip install {' '.join(_ONNX_PACKAGES)}`."
        raise InputError("ONNX is not installed", "This format needs its exporter and its runtime.", next_step)
    run = EncoderRun(folder, None, progress)
    size = destination.total_bytes(destination.files_in(folder.model_dir))
    next_step = f"Its {SCRIPT} answers texts, as its model card shows."
    if format == "hub":
        notices = check_upload(out, public, progress)
        with destination.scratch_folder(folder.path, size) as scratch:
            check = _write_and_check(run, scratch, format, check_seconds)
            files = destination.files_in(scratch)
            return destination.report(format, upload(out, files, public, progress), files, check, notices, next_step)
    target = destination.resolve(folder, out)
    destination.require_unused_folder(target)
    destination.require_room(target, 2 * size)
    with atomic_dir(target) as staged:
        check = _write_and_check(run, staged, format, check_seconds)
    return destination.report(format, str(target), destination.files_in(target), check, [], next_step)


def _write_and_check(run: EncoderRun, target: Path, format: ExportFormat, check_seconds: float) -> ExportCheck:
    run.progress("Writing the model", None)
    predictor = load_predictor(run.folder.model_dir, CPU, run.progress)
    for name, path in destination.files_in(run.folder.model_dir).items():
        if name != NOTE_FILE and not (format == "onnx" and name.endswith(".safetensors")):
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target / name)
    shutil.copyfile(standalone.__file__, target / SCRIPT)
    runtime = ("onnxruntime",) if format == "onnx" else ("torch", "transformers")
    (target / "requirements.txt").write_text("\n".join([*_REQUIREMENTS, *runtime, ""]))
    for embedder in predictor.embedders:  # An export may be published.
        name = embedder.reading.name
        embedder.reading = replace(embedder.reading, name=Path(name).name if is_local(name) else name)
    predictor.save_head(target)
    is_one_module = len(predictor.embedders) == 1 and not run.facts.pair_headings and not run.facts.info.tags_words
    if format == "onnx":
        for embedder, own in zip(predictor.embedders, encoder_folders(target, len(predictor.embedders)), strict=True):
            run.progress("Converting to ONNX", None)
            _write_onnx(embedder, predictor.head if is_one_module else None, own / standalone.ONNX_FILE)
    elif is_one_module:
        _write_sentence_transformers_modules(predictor, target)
    elif run.facts.info.tags_words:
        _write_token_classifier(predictor, target)
    else:
        (target / "joined.py").write_text(_JOINED_MODULE)
        (target / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "joined.Joined"}]))
    write_card(run.folder, target, "onnx" if format == "onnx" else "merged")
    return _check(run, target) if check_seconds else ExportCheck(status="skipped", summary="It was not checked.")


def _write_sentence_transformers_modules(predictor: Predictor, target: Path) -> None:
    """Have `SentenceTransformer(target).encode` give the head's logits. Every version reads these older names."""
    reading, (width, outputs) = predictor.embedders[0].reading, predictor.head.weight.shape
    pooling = {
        "pooling_mode_mean_tokens": reading.pooling == "mean",
        "pooling_mode_cls_token": reading.pooling == "cls",
    }
    kinds = ["Transformer", "Pooling", *["Normalize"] * reading.normalises, "Dense"]
    paths = {kind: f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)}
    dense = {"in_features": width, "out_features": outputs, "activation_function": "torch.nn.modules.linear.Identity"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": paths[kind], "type": f"sentence_transformers.models.{kind}"}
            for index, kind in enumerate(kinds)
        ],
        "sentence_bert_config.json": {"max_seq_length": reading.max_length},
        "config_sentence_transformers.json": {"prompts": {"own": reading.prefix}, "default_prompt_name": "own"},
        f"{paths['Pooling']}/config.json": {"word_embedding_dimension": width} | pooling,
        f"{paths['Dense']}/config.json": dense,
    }
    for name, content in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_text(json.dumps(content, indent=2) + "\n")
    weights = {"linear.weight": predictor.head.weight.T.copy(), "linear.bias": predictor.head.bias}
    save_file(weights, target / paths["Dense"] / "model.safetensors")


def _write_token_classifier(predictor: Predictor, target: Path) -> None:
    """Save a tagger as transformers' own class, if that is its encoder with one linear layer, as for BERT."""
    head, encoder = predictor.head, model_of(predictor.embedders[0])
    if len(predictor.embedders) > 1 or type(encoder.config) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        return
    config = copy.deepcopy(encoder.config)
    config.id2label = dict(enumerate(head.labels))
    config.label2id = {tag: index for index, tag in enumerate(head.labels)}
    model = transformers.AutoModelForTokenClassification.from_config(config)
    weights = {f"{model.base_model_prefix}.{name}": tensor for name, tensor in encoder.state_dict().items()}
    weights |= {"classifier.weight": torch.tensor(head.weight.T), "classifier.bias": torch.tensor(head.bias)}
    if not model.load_state_dict(weights, strict=False).missing_keys:
        with reporting_weights_loaded(ignore_progress):
            model.save_pretrained(target)


class _Graph(torch.nn.Module):
    """Gives an encoder's hidden states and, if the head reads nothing else, the logits too."""

    def __init__(self, embedder: Embedder, head: Head | None) -> None:
        super().__init__()
        self.model = model_of(embedder)
        self._reading = embedder.reading
        self.head = torch.nn.Linear(*head.weight.shape) if head else None
        if head and self.head:
            self.head.load_state_dict({"weight": torch.tensor(head.weight.T), "bias": torch.tensor(head.bias)})

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        hidden = self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        if self.head is None:
            return (hidden,)
        return hidden, self.head(pool(self._reading, hidden, attention_mask, slice(None), 0))


def _write_onnx(embedder: Embedder, head: Head | None, path: Path) -> None:
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2, [1] * 7])
    inputs = model_inputs(embedder.reading, 5 * mask, mask)
    shapes = {name: {0: "rows", 1: "length"} for name in inputs}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(
            _Graph(embedder, head).eval(),
            (),
            path,
            kwargs=inputs,
            output_names=["last_hidden_state", *["logits"] * bool(head)],
            dynamic_shapes=shapes,
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    _remove_source_paths(path)


def _remove_source_paths(path: Path) -> None:
    """The exporter notes the stack trace of every node, with this machine's folders."""
    import onnx

    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, path)


def _check(run: EncoderRun, target: Path) -> ExportCheck:
    """Run the export's own script, in a process of its own, on some of the run's rows."""
    run.progress("Checking the export", None)
    prompts, _ = run.training_rows()
    texts = list(map(run.facts.encoder_input, prompts[:: ceil_div(len(prompts), _CHECKED_ROWS)]))
    lines = "".join(f"{json.dumps(text)}\n" for text in texts)
    command = [sys.executable, "-B", str(target / SCRIPT)]
    ended = subprocess.run(command, input=lines, capture_output=True, text=True, env=child_environment(), check=False)
    if ended.returncode:
        return ExportCheck(
            status="failed", summary=f"Its {SCRIPT} failed: {ended.stderr.strip().rpartition(chr(10))[2]}"
        )
    exported = [json.loads(line)["prediction"] for line in ended.stdout.splitlines()[-len(texts) :]]
    same = sum(
        math.isclose(own.prediction, other, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        if isinstance(other, float)
        else own.prediction == other or own.margin < _TOLERANCE
        for own, other in zip(run.results(texts), exported, strict=True)
    )
    summary = f"It gives the run's answer for {same:,} of {plural(len(texts), 'row')}."
    status = "passed" if same == len(texts) else "differs"
    return ExportCheck(status=status, summary=summary, rows=len(texts), same_prompts=len(texts), same_replies=same)
