"""A run's tuned model and its base, each loaded when it is first needed, in a form that fits the GPUs."""

import contextlib
from collections.abc import Iterator

import torch

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import ResultNote, RunFolder
from finetune_engine.data.render import Renderer
from finetune_engine.hardware import detect
from finetune_engine.hardware.device import capabilities, release_cached_memory, select_device
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.facts import describe_model
from finetune_engine.model.files import check_base, fetch_tokenizer
from finetune_engine.model.load import load_model
from finetune_engine.model.placement import Placement
from finetune_engine.util.progress import Progress


class RunModels:
    """Holds what chat and evaluation need of a run. `notices` collects what the user should be told of the models."""

    def __init__(self, folder: RunFolder, checkpoint: str | None, progress: Progress) -> None:
        """The tuned model is the named checkpoint, or else the run's result."""
        self.spec = folder.read_spec()
        self._progress = progress
        self._is_result = checkpoint is None
        self._trained = folder.require_model(checkpoint)
        self.note = ResultNote.read(self._trained)
        tokenizer_folder = self._trained if self._is_result else fetch_tokenizer(self.spec, progress).path
        self.renderer = Renderer.load(tokenizer_folder, self.spec)
        self._new_end_ids = self.renderer.untrained_eos_ids(self.note.end_ids)
        self.stop_ids = self.renderer.stop_ids + self._new_end_ids
        self.notices = self.note.staleness_notices(folder) if self._is_result else []
        self._tuned: CausalLM | None = None
        self._base: CausalLM | None = None

    @property
    def continues_text(self) -> bool:
        """Whether the model was trained on plain text, and so continues a text where another would reply to it."""
        return self.note.data_format == "text"

    @contextlib.contextmanager
    def using(self, base: bool) -> Iterator[CausalLM]:
        """Yield the base or the tuned model. An adapter's base is the same copy, with the adapter disabled."""
        if base and self.spec.method == "full":
            model = self._base = self._base or self._load(is_base=True)
        else:
            model = self._tuned = self._tuned or self._load(is_base=False)
        with model.model.disable_adapter() if base and model.has_adapter else contextlib.nullcontext(), torch.no_grad():
            yield model

    def unload(self) -> None:
        self._tuned = self._base = None
        release_cached_memory()

    def _load(self, is_base: bool) -> CausalLM:
        if is_base:
            check_base(self.note, self.spec)
        try:
            trained = None if is_base else self._trained
            return load_model(self.spec, self._placement(is_base), self._progress, trained, self._new_end_ids)
        except torch.OutOfMemoryError:
            cause = "Too little memory is free, even for 4 bits."
            raise FinetuneError("The model does not fit the GPU", cause, "Close what else uses the GPU.") from None

    def _placement(self, is_base: bool) -> Placement:
        release_cached_memory()  # What an earlier model left in torch's cache would count as taken.
        device = select_device()
        as_trained = Placement.as_trained(self.spec, device)
        gpus = detect().gpus
        if capabilities(device).is_cpu and gpus:
            self.notices.append(
                "torch cannot use the GPU, so the model runs on the CPU. `finetune-tui doctor` says why."
            )
        if capabilities(device).kind != "cuda":
            return as_trained
        is_full = self.spec.method == "full"
        is_standalone = is_full and self._is_result and not is_base  # Such a result loads without its base.
        facts = describe_model(self.spec.replace({"model": str(self._trained)}) if is_standalone else self.spec)
        # A full checkpoint is read into the base's weights, which is impossible once those are quantised.
        may_quantise = is_base or self._is_result or not is_full
        placement = as_trained.fitted_to([gpu.free_bytes for gpu in gpus], facts, may_quantise)
        if placement.quantization != as_trained.quantization:
            self.notices.append("The model is loaded in 4 bits to fit, so its replies may differ a little.")
        return placement
