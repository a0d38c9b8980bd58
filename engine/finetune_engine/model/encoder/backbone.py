"""Loads an encoder, with the pooling and the prefix that sentence-transformers would give it, and saves it."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from finetune_engine.contract.errors import FinetuneError, InputError, summarise
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import before_pass, capabilities, to_device
from finetune_engine.model.encoder.standalone import Embedder, Floats, Forward, Ids, Predictor, Reading, encoder_folders
from finetune_engine.model.loading.load import reporting_weights_loaded, switch_off_dropout
from finetune_engine.model.structure.facts import context_length, is_encoder, load_config
from finetune_engine.model.weights.files import ModelFiles, fetch_file, fetch_weights
from finetune_engine.util.progress import Progress, ignore_progress

_DEFAULT_MAX_LENGTH = 2048
_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 16384


@dataclass
class Backbone:
    """An encoder without a head, in fp32."""

    model: transformers.PreTrainedModel
    tokenizer: Any
    reading: Reading
    """How it reads whole texts, as a frozen model."""
    revision: str | None
    original_dropout: dict[str, float]

    @classmethod
    def load(cls, spec: Spec, device: torch.device, progress: Progress) -> Self:
        files = fetch_weights(spec, progress)
        config = load_config(spec, files)
        if not is_encoder(config):
            cause = f"{spec.model} is a {config.model_type} model."
            raise InputError("Not an encoder", cause, "Name one such as BERT, RoBERTa, ModernBERT or MiniLM.")
        dropout = switch_off_dropout(config)
        model = _load_weights(files.path, device, progress, config)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(files.path)
            separator_id = tokenizer.sep_token_id if getattr(config, "type_vocab_size", 0) > 1 else None
            tokenizer.backend_tokenizer.get_vocab_size()
        except Exception as error:  # Each kind of tokenizer fails in its own way.
            next_step = "Give a model that was saved with a tokenizer.json."
            raise InputError(f"Cannot load the tokenizer of {spec.model}", summarise(error), next_step) from None
        # RoBERTa's positions start after its padding token's id.
        unused_positions = getattr(getattr(model, "embeddings", None), "padding_idx", -1) + 1
        limit = (context_length(config) or _DEFAULT_MAX_LENGTH) - unused_positions
        usual = _settings(files, "sentence_bert_config.json").get("max_seq_length") or tokenizer.model_max_length
        max_length = min(limit, spec.max_length or min(usual, _DEFAULT_MAX_LENGTH))
        reading = Reading(spec.model, _pooling(spec, files), _prefix(spec, files), max_length, True, separator_id)
        return cls(model, tokenizer, reading, files.revision, dropout)

    @property
    def layer_parameters(self) -> int:
        """The parameters that every token is multiplied by."""
        return sum(one.weight.numel() for one in self.model.modules() if isinstance(one, torch.nn.Linear))

    def embedder(self, reading: Reading) -> Embedder:
        return Embedder(
            reading, self.tokenizer.backend_tokenizer, TorchForward(self.model), _batch_tokens(self.model.device)
        )

    def save(self, folder: Path) -> None:
        with reporting_weights_loaded(ignore_progress):
            self.model.save_pretrained(folder)
        config = copy.deepcopy(self.model.config)
        config.update(self.original_dropout)
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


@dataclass
class TorchForward:
    model: Any
    chooses_threads: bool = True
    """Whether each pass takes as many of a CPU's cores as are free."""

    def __call__(self, inputs: dict[str, Ids]) -> Floats:
        device = self.model.device
        if self.chooses_threads:
            before_pass(device)
        with torch.inference_mode():
            hidden: Floats = (
                self.model(**{name: to_device(one, device) for name, one in inputs.items()})[0].cpu().numpy()
            )
        return hidden


def model_of(embedder: Embedder) -> Any:
    assert isinstance(embedder.forward, TorchForward)
    return embedder.forward.model


def save_predictor(predictor: Predictor, backbones: list[Backbone], folder: Path) -> None:
    for backbone, own in zip(backbones, encoder_folders(folder, len(backbones)), strict=True):
        backbone.save(own)
    predictor.save_head(folder)


def load_predictor(folder: Path, device: torch.device, progress: Progress) -> Predictor:
    def open_encoder(own: Path) -> Forward:
        return TorchForward(_load_weights(own, device, progress, None))

    predictor = Predictor.load(folder, open_encoder)
    for embedder in predictor.embedders:
        embedder.batch_tokens = _batch_tokens(device)
    return predictor


def _batch_tokens(device: torch.device) -> int:
    return _CPU_BATCH_TOKENS if capabilities(device).is_cpu else _GPU_BATCH_TOKENS


def _load_weights(folder: Path, device: torch.device, progress: Progress, config: Any) -> transformers.PreTrainedModel:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the weights of the masked language model's head.
    try:
        with reporting_weights_loaded(progress):
            model, found = transformers.AutoModel.from_pretrained(
                folder, config=config, dtype=torch.float32, use_kernels=False, output_loading_info=True
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := [name for name in found["missing_keys"] if not name.startswith("pooler.")]:  # No head reads that.
        cause = f"{len(missing)} tensors, such as {min(missing)}, are not in {folder} and would start out random."
        raise FinetuneError("The model's weights are incomplete", cause, "Choose another checkpoint.")
    return model.to(device).eval()


def _settings(files: ModelFiles, name: str) -> Any:
    path = files.path / name
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _pooling(spec: Spec, files: ModelFiles) -> Any:
    """Return the pooling of a sentence-transformers model, and the mean for any other."""
    paths = [module["path"] for module in _settings(files, "modules.json") if module["type"].endswith(".Pooling")]
    if not paths:
        return "mean"
    fetch_file(spec, files, f"{paths[0]}/config.json")
    settings = _settings(files, f"{paths[0]}/config.json")
    # Before its version 5.4, each mode had a flag such as pooling_mode_cls_token.
    flags = [name.removeprefix("pooling_mode_") for name, is_on in settings.items() if is_on is True and "mode" in name]
    mode = settings.get("pooling_mode") or re.sub("_tokens?$", "", " and ".join(flags))
    if mode not in ("mean", "cls"):
        cause = f"{spec.model} pools by '{mode}', and only the mean and the first token are supported."
        raise InputError("The model's pooling is not supported", cause, "Choose another encoder.")
    return mode


def _prefix(spec: Spec, files: ModelFiles) -> str:
    settings = _settings(files, "config_sentence_transformers.json")
    prompts = {name.lower(): text for name, text in (settings.get("prompts") or {}).items()}
    own = prompts.get("classification") or prompts.get(str(settings.get("default_prompt_name")).lower())
    is_e5 = re.search(r"\be5-(small|base|large)(-v2)?$", spec.model)  # These state theirs only in their cards.
    return str(own or ("query: " if is_e5 else ""))
