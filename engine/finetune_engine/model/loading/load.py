"""The one loader of weights, for training, chat, evaluation and an export's check."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import ModelMetadata
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import CPU
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.loading.lora import add_new_adapter, add_saved_adapter, copy_adapter_weights
from finetune_engine.model.loading.placement import Placement
from finetune_engine.model.loading.quantization import (
    avoid_faulty_cpu_kernels,
    keep_int8_products_exact,
    quantization_config,
)
from finetune_engine.model.structure.adapter_names import AdapterNames
from finetune_engine.model.structure.facts import auto_class, load_config
from finetune_engine.model.weights.files import ModelFiles, check_base, fetch_weights
from finetune_engine.model.weights.shards import is_checkpoint, read_weights_into
from finetune_engine.model.weights.stored_tensors import stored_format
from finetune_engine.util.progress import Progress, ignore_progress

_ACTIVITY = "Loading the model"


def load_model(
    spec: Spec,
    placement: Placement,
    progress: Progress,
    trained: Path | None = None,
    untrained_eos_ids: Sequence[int] = (),
    inherited: Path | None = None,
) -> CausalLM:
    """Load a run's model, in eval mode and in the reference forward mode.

    `trained` is the folder of a result or of a checkpoint. Without one, this is the model that training starts from:
    the base, with an untrained adapter if the method has one. `untrained_eos_ids` are the tokens that the data's
    replies end with and that the base does not stop on. Such an adapter also trains their rows of the head.
    `inherited` is another run's result, whose weights training starts from in place of those.
    """
    result = trained if trained and not is_checkpoint(trained) else None
    if (standalone := result or inherited) and spec.method == "full":
        files = ModelFiles(standalone, None)
    else:
        files = fetch_weights(spec, progress)
        if earlier := trained or inherited:
            check_base(ModelMetadata.read(earlier), spec)
    config = load_config(spec, files)
    original_dropout = switch_off_dropout(config)
    model = _load_base(spec, files, config, placement, progress)
    adapter_names = AdapterNames() if spec.method == "full" else AdapterNames.of(model, config)
    if spec.method != "full" and result:
        model = add_saved_adapter(model, result, adapter_names, placement.device or CPU)
    elif spec.method != "full":
        model = add_new_adapter(model, spec, untrained_eos_ids)
        if inherited:
            copy_adapter_weights(model, inherited, adapter_names)
    causal_lm = CausalLM(model, placement.compute_dtype, original_dropout, adapter_names).eval()
    if trained and not result:
        read_weights_into(causal_lm.trainable_parameters(), trained)
    return causal_lm


def _load_base(
    spec: Spec, files: ModelFiles, config: PreTrainedConfig, placement: Placement, progress: Progress
) -> PreTrainedModel:
    progress(_ACTIVITY, None)
    quantises_experts = placement.quantization is not None and placement.quantization.experts
    if placement.streamed_layers or placement.stage or quantises_experts or stored_format(files.path):
        from finetune_engine.model.loading.layerwise import LayerwiseLoader  # It imports accelerate, which takes time.

        with reporting_weights_loaded(ignore_progress):
            model, missing = LayerwiseLoader(spec, files, config, placement).load(progress)
    else:
        model, missing = _from_pretrained(spec, files, config, placement, progress)
    if missing:
        raise FinetuneError(
            "The model's weights are incomplete",
            f"{len(missing)} tensors, such as {min(missing)}, are not in {spec.model} and would start out random.",
            "Choose a checkpoint that was saved as a causal language model.",
        )
    avoid_faulty_cpu_kernels(model)
    keep_int8_products_exact(model)
    return model


def _from_pretrained(
    spec: Spec, files: ModelFiles, config: PreTrainedConfig, placement: Placement, progress: Progress
) -> tuple[PreTrainedModel, set[str]]:
    """Return the model as transformers loads it, and the names of the tensors that its files lack."""
    is_mapped = placement.device is None
    if is_mapped:
        config.dtype = None  # So that "auto" means the files' dtype, which a config may misstate.
    quant = None if is_mapped else placement.quantization
    with reporting_weights_loaded(progress):
        model, loading_info = auto_class(config).from_pretrained(
            str(files.path),
            config=config,
            dtype="auto" if is_mapped else placement.dtype,
            device_map="balanced" if placement.is_spread else {"": placement.device or CPU},
            quantization_config=quantization_config(quant, placement.dtype) if quant else None,
            trust_remote_code=spec.trust_remote_code,
            use_kernels=False,  # transformers 5.27 would swap in layers from the Hub, and fail without it.
            output_loading_info=True,
        )
    return model, set(loading_info["missing_keys"])


def switch_off_dropout(config: PreTrainedConfig) -> dict[str, float]:
    """Set every dropout rate in a config to zero, so that batching cannot change the result. Return the old rates."""
    text_config = config.get_text_config()
    rates = {
        name: value
        for name, value in vars(text_config).items()
        if isinstance(value, float) and re.search(r"dropout|pdrop|layerdrop|drop_path", name)
    }
    text_config.update(dict.fromkeys(rates, 0.0))
    return rates


@contextmanager
def reporting_weights_loaded(progress: Progress) -> Iterator[None]:
    """Send transformers' "Loading weights" bar to `progress`."""

    def counted(items: Iterable[object]) -> Iterator[object]:
        items = list(items)
        for done, item in enumerate(items):
            progress(_ACTIVITY, done / len(items))
            yield item

    def hook(make_bar: Callable[..., object], args: tuple[Iterable[object], ...], options: dict[str, object]) -> object:
        wrapped = (counted(args[0]), *args[1:]) if args else args
        return make_bar(*wrapped, **options | {"disable": True})

    previous = transformers_logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


def set_merged(model: CausalLM, is_merged: bool) -> None:
    """Merge the adapter, or take it out again, in each layer whose weight is fp32 and is its own.

    A 16-bit or quantised weight would round much of the update away, and a tied one would change another layer. A
    streamed one would lose it at the next refill.
    """
    if not model.has_adapter or model.layer_stream:
        return
    from peft.tuners.lora import LoraLayer

    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        if not isinstance(layer, LoraLayer) or layer.merged == is_merged:
            continue
        weight = getattr(layer.get_base_layer(), "weight", None)
        if type(weight) is torch.nn.Parameter and weight.dtype == torch.float32 and uses[id(weight)] == 1:
            if is_merged:
                layer.merge()
            else:
                layer.unmerge()
