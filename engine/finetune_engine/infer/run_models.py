"""A run's tuned model and its base, each loaded when it is first wanted, and in a form that fits."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.result_note import ResultNote
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data.render import Renderer
from finetune_engine.hardware import detect
from finetune_engine.hardware.device import capabilities, release_cached_memory, select_device
from finetune_engine.model.facts import load_config
from finetune_engine.model.files import ModelFiles, check_base, fetch_tokenizer, fetch_weights
from finetune_engine.model.linears import linear_groups
from finetune_engine.model.load import DTYPES, load_weights
from finetune_engine.model.ops.trainable_tokens import avoid_matrix_copies
from finetune_engine.model.shards import open_shards
from finetune_engine.train.model import with_adapter
from finetune_engine.util.progress import Progress

_USABLE_SHARE = 0.85
"""The rest is for the cache of keys and values."""


class RunModels:
    def __init__(self, folder: RunFolder, checkpoint: str | None, progress: Progress) -> None:
        """With no `checkpoint`, the tuned model is the run's result."""
        self.spec, self._progress, self._is_result = folder.read_spec(), progress, checkpoint is None
        self._source = folder.require_model(checkpoint)
        self.note = ResultNote.read(self._source)
        files = ModelFiles(self._source, None) if self._is_result else fetch_tokenizer(self.spec, progress)
        self.renderer = Renderer.load(files.path, self.spec)
        self._new_ends = [token for token in self.note.end_ids if token not in self.renderer.stop_ids]
        self.stop_ids = self.renderer.stop_ids + self._new_ends
        self.device = select_device()
        self.dtype = torch.float32 if capabilities(self.device).is_cpu else DTYPES[self.spec.precision]
        self.notices = self.note.outdated_in(folder) if self._is_result else []
        self._loaded: dict[bool, Any] = {}

    @property
    def continues_text(self) -> bool:
        return self.note.data_format == "text"

    @contextlib.contextmanager
    def using(self, base: bool) -> Iterator[Any]:
        """An adapter's base is the same copy, with the adapter switched off."""
        is_apart = base and self.spec.method == "full"
        if is_apart not in self._loaded:
            try:
                self._loaded[is_apart] = self._load(is_apart).eval()
            except torch.OutOfMemoryError:
                cause = "Too little memory is free, even for 4 bits."
                raise FinetuneError("The model does not fit the GPU", cause, "Close what else uses the card.") from None
        model = self._loaded[is_apart]
        with model.disable_adapter() if base and not is_apart else contextlib.nullcontext(), torch.no_grad():
            yield model

    def unload(self) -> None:
        self._loaded.clear()
        release_cached_memory()

    def _load(self, is_base: bool) -> Any:
        spec, is_full = self.spec, self.spec.method == "full"
        is_saved_whole = is_full and not is_base and self._is_result
        files = ModelFiles(self._source, None) if is_saved_whole else fetch_weights(spec, self._progress)
        if not is_saved_whole:
            check_base(self.note, spec)
        config = load_config(spec, files)
        settings, is_spread = self._to_fit(config, may_quantise=is_base or self._is_result or not is_full)
        model = load_weights(settings, str(files.path), config, self.dtype, self.device, self._progress, is_spread)
        # The base's own settings may hold a repetition penalty, which would count against the end token.
        model.generation_config = transformers.GenerationConfig()
        if is_base or is_saved_whole:
            return model
        if self._is_result:
            import peft

            adapted = peft.PeftModel.from_pretrained(model, str(self._source), torch_device=str(self.device))
            avoid_matrix_copies(adapted)
            return adapted
        return _filled(model if is_full else with_adapter(model, spec, self._new_ends), self._source)

    def _to_fit(self, config: Any, may_quantise: bool) -> tuple[Spec, bool]:
        """The settings to load with, and whether to spread the layers over the cards."""
        if capabilities(self.device).kind != "cuda":
            return self.spec, False
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=self.spec.trust_remote_code)
        release_cached_memory()  # What an earlier model left in torch's cache would count as taken.
        free = [gpu.free_bytes * _USABLE_SHARE for gpu in detect().gpus]
        linear = sum(g.inputs * g.outputs * g.count for g in linear_groups(empty) if g.can_be_quantised)
        self.device, sizes = select_device(), (empty.num_parameters(), linear, self.dtype.itemsize)
        spec, is_spread = placement(self.spec, *sizes, free, may_quantise)
        if spec.method != self.spec.method:
            self.notices.append("The model is loaded in 4 bits to fit, so its replies may differ a little.")
        return spec, is_spread


def placement(
    spec: Spec, parameters: int, quantisable: int, width: int, free: list[float], may_quantise: bool
) -> tuple[Spec, bool]:
    """As it was trained if the cards can hold that, and otherwise in 4 bits; on one card if that can."""

    def size() -> float:
        return parameters * width - quantisable * (width - spec.quant.bits / 7.5) * (spec.method == "qlora")

    if size() > sum(free) and may_quantise:
        spec = spec.replace({"method": "qlora", "quant.bits": 4})
    return spec, size() > max(free) and len(free) > 1


def _filled(model: Any, checkpoint: Path) -> Any:
    with open_shards(checkpoint, "weights") as weights:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                weights.read_into(name, parameter)
    return model
