"""A run's tuned model and its base, each loaded when it is first needed, in a form that fits the GPUs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch

from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.example import Example
from finetune_engine.contract.presets import general_text
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import MAX_PARAMETERS_CHECKED_IN_FP32
from finetune_engine.contract.spec import Columns, Spec
from finetune_engine.contract.trust import model_code, require_trust
from finetune_engine.data.records import Message, Tools
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.hardware import detect
from finetune_engine.hardware.device import capabilities, release_cached_memory, select_device
from finetune_engine.infer.open_run import OpenRun
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.loading.load import load_model, set_merged
from finetune_engine.model.loading.placement import MEMORY_MAPPED, Placement
from finetune_engine.model.ops.trainable_tokens import stored_weight
from finetune_engine.model.score import ExampleScore, score
from finetune_engine.model.structure.facts import context_length, describe_model, load_config
from finetune_engine.model.tuning.probe import PROBE_TOKENS, Probe
from finetune_engine.model.weights.files import ModelFiles, check_base, fetch_config, fetch_tokenizer
from finetune_engine.util.progress import Progress

_MAX_REPLY_TOKENS = 1024
_MAX_CONTINUATION_TOKENS = 128
"""Plain text has no natural place to stop."""
WITHOUT_TRAINING_DATA = "Without it, use `eval --data`, or `predict --set task=chat`."

_USAGE_KEYS = (
    *(f"columns.{name}" for name in Columns.model_fields),
    *("data_config", "data_split", "encoding", "prompt_template", "system_prompt", "task"),
)


class RunModels(OpenRun):
    """Holds what inference needs of a run of a language model."""

    def __init__(
        self, folder: RunFolder, checkpoint: str | None, progress: Progress, saves_ram: bool = False, advice: str = ""
    ) -> None:
        """With `saves_ram`, a large model on a CPU stays mapped from its files, and computes in their dtype."""
        super().__init__(folder, checkpoint, progress, advice)
        self._saves_ram = saves_ram
        self._is_mapped = False
        self.continues_text = self.note.continues_text
        require_trust(model_code(folder, self.spec))
        if not (self.is_result and self.spec.method == "full"):
            folder.require_inputs(self.spec, "model")
        tokenizer_folder = self._trained if self.is_result else fetch_tokenizer(self.spec, progress).path
        self.renderer = Renderer.load(tokenizer_folder, self.spec)
        self._new_end_ids = self.renderer.untrained_eos_ids(self.note.end_ids)
        self.stop_ids = self.renderer.stop_ids + self._new_end_ids
        self.notices = self.note.notices(folder) if self.is_result else []
        self._tuned: CausalLM | None = None
        self._base: CausalLM | None = None

    @property
    def default_reply_tokens(self) -> int:
        return _MAX_CONTINUATION_TOKENS if self.continues_text else _MAX_REPLY_TOKENS

    @cached_property
    def context_length(self) -> int:
        """The limit that the model's config states, or else a huge one. It is read without the weights."""
        is_standalone = self.spec.method == "full" and self.is_result
        files = ModelFiles(self._trained, None) if is_standalone else fetch_config(self.spec)
        return context_length(load_config(self.spec, files)) or 2**31

    def prompt_ids(
        self,
        messages: list[Message],
        system_prompt: str | None,
        tools: Tools,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> list[int]:
        """Return the prompt for a conversation as in training. A model of plain text continues the last message."""
        if self.continues_text:
            return self.renderer.text_ids(messages[-1]["content"])
        return self.renderer.prompt_ids(messages, system_prompt, tools, template_kwargs)

    def tuned(self) -> CausalLM:
        """Return the tuned model, for a caller that never switches to the base."""
        return self._prepare(base=False)

    @contextlib.contextmanager
    def using(self, base: bool) -> Iterator[CausalLM]:
        """Yield the base or the tuned model. An adapter's base is the same copy, with the adapter disabled."""
        model = self._prepare(base)
        with model.model.disable_adapter() if base and model.has_adapter else contextlib.nullcontext(), torch.no_grad():
            yield model

    def score(
        self, model: CausalLM, examples: Sequence[Example], on_progress: Callable[[float], None]
    ) -> list[ExampleScore]:
        """Score examples of any length. A device that needs fixed shapes pads to at most the spec's `max_length`."""
        longest = max([self.spec.max_length or 0, *map(len, examples)])
        return score(model, self.spec.model_copy(update={"max_length": longest}), examples, on_progress)

    def unload(self) -> None:
        self._tuned = self._base = None
        release_cached_memory()

    def _prepare(self, base: bool) -> CausalLM:
        if base and self.spec.method == "full":
            model = self._base = self._base or self._load(is_base=True)
        else:
            model = self._tuned = self._tuned or self._load(is_base=False)
        set_merged(model, not (base or self._is_mapped))
        return model

    def _load(self, is_base: bool) -> CausalLM:
        if is_base:
            self.folder.require_inputs(self.spec, "model")
            check_base(self.note, self.spec)
        try:
            trained = None if is_base else self._trained
            placement = self._placement(is_base)
            model = load_model(self.spec, placement, self.progress, trained, self._new_end_ids)
            self._is_mapped = placement is MEMORY_MAPPED
            if self._is_mapped:
                model.compute_dtype = stored_weight(model.head).dtype
            probe_ids = np.array(self.renderer.text_ids(general_text())[:PROBE_TOKENS])
            if model.compute_dtype == torch.float16:
                model.fp32_parts.read(self.folder.fp32_parts_file)
                model.upcast_overflowing_modules([MicroBatch.padded([Example.of_text(probe_ids)], model.device)])
            notices = Probe(model, self.spec, probe_ids).choose_for_inference()
        except torch.OutOfMemoryError:
            cause = "Too little memory is free, even for 4 bits."
            raise FinetuneError("The model does not fit the GPU", cause, "Close what else uses the GPU.") from None
        model.fused_lora.keep_casts()
        self.notices += [notice for notice in notices if notice not in self.notices]
        return model

    def _placement(self, is_base: bool) -> Placement:
        release_cached_memory()  # What an earlier model left in torch's cache would count as taken.
        device = select_device()
        as_trained = Placement.as_trained(self.spec, device)
        gpus = detect().gpus
        if capabilities(device).is_cpu and gpus:
            self.notices.append(
                "torch cannot use the GPU, so the model runs on the CPU. `finetune-tui doctor` says why."
            )
        may_map = self._saves_ram and capabilities(device).is_cpu and self.spec.method != "qlora"
        may_map = may_map and not as_trained.streamed_layers
        if not capabilities(device).has_device_map and not may_map:
            return as_trained
        is_full = self.spec.method == "full"
        is_standalone = is_full and self.is_result and not is_base  # Such a result loads without its base.
        facts = describe_model(self.spec.replace({"model": str(self._trained)}) if is_standalone else self.spec)
        if may_map:
            return MEMORY_MAPPED if facts.parameters > MAX_PARAMETERS_CHECKED_IN_FP32 else as_trained
        # A full checkpoint is read into the base's weights, which is impossible once those are quantised.
        may_quantise = is_base or self.is_result or not is_full
        placement = as_trained.fitted_to([gpu.free_bytes for gpu in gpus], facts, may_quantise)
        if placement.quantization != as_trained.quantization:
            self.notices.append("The model is loaded in 4 bits to fit, so its replies may differ a little.")
        if placement.streamed_layers:
            self.notices.append("The GPU cannot hold all of the model, so some layers are streamed, which is slow.")
        return placement


def usage_spec(settings: Mapping[str, object]) -> Spec:
    """Check the keys with which `eval` and `predict` read and answer new data, and return a spec of them alone."""
    if refused := [key for key in settings if key not in _USAGE_KEYS]:
        cause = f"{', '.join(refused)} cannot be set when a model is used."
        raise InputError("Invalid setting", cause, f"Set only {', '.join(_USAGE_KEYS)}.")
    return Spec.from_keys({"model": "unused", **settings}, ())
