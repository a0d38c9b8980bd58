"""Loading a base model's weights onto one device."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.spec import Precision, Spec
from finetune_engine.util.progress import Progress

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def load_weights(
    spec: Spec,
    source: str,
    config: Any,
    dtype: torch.dtype,
    device: torch.device | None,
    progress: Progress,
    is_spread: bool = False,
) -> Any:
    """The causal LM in the folder `source`, quantised if the method asks for it.

    With no `device`, the weights stay as they are stored. They are then views of the files' pages, which all ranks
    share and which the kernel can drop, until `materialise` takes them. `is_spread` puts the layers on all the
    cards, which only inference may do.
    """
    progress("Loading the model", None)
    if device is None:
        config.dtype = None  # So that "auto" means the files' dtype, which a config may misstate.
    with _loading_progress(progress):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            dtype=dtype if device else "auto",
            device_map="balanced" if is_spread else {"": device or "cpu"},
            quantization_config=_quantization(spec, dtype) if spec.method == "qlora" and device else None,
            trust_remote_code=spec.trust_remote_code,
            use_kernels=False,  # transformers 5.27 would swap in layers from the Hub, and fail without it.
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise FinetuneError(
            "The model's weights are incomplete",
            f"{len(missing)} tensors, such as {missing[0]}, are not in {spec.model} and would start out random.",
            "Choose a checkpoint that was saved as a causal language model.",
        )
    _keep_trainable(model)
    return model


def storage_dtype(spec: Spec) -> torch.dtype:
    """Of the base model's weights while it trains."""
    has_fp32_weights = spec.method == "full" and not spec.has_bf16_weights and spec.strategy != "zero2"
    return torch.float32 if has_fp32_weights else DTYPES[spec.precision]


def materialise(part: torch.nn.Module, head: torch.nn.Module, spec: Spec, device: torch.device) -> None:
    """Convert, quantise and move a part of a model that was loaded with no device. What is sharded is passed over."""
    dtype = storage_dtype(spec)
    for parent in list(part.modules()) if spec.method == "qlora" else []:
        for name, child in parent.named_children():
            is_base = type(child) in (torch.nn.Linear, Conv1D) and not child.weight.requires_grad
            if is_base and not any(module is child for module in head.modules()):
                setattr(parent, name, _in_4_bits(child, spec, dtype, device))
    for parameter in part.parameters():
        if type(parameter) is torch.nn.Parameter:
            is_adapter = parameter.requires_grad and spec.method != "full"
            parameter.data = parameter.data.to(device, torch.float32 if is_adapter else dtype)
    _keep_trainable(part)


def _in_4_bits(linear: Any, spec: Spec, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    import bitsandbytes

    weight = (linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data).to(dtype).contiguous()
    # FSDP splits only floating-point tensors, so the packed codes are stored as such.
    options = {"compress_statistics": spec.quant.double, "quant_type": "nf4", "quant_storage": dtype}
    layer = bitsandbytes.nn.Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=dtype, device="meta", **options)
    layer.weight = bitsandbytes.nn.Params4bit(weight, requires_grad=False, module=layer, **options).to(device)
    layer.bias = linear.bias
    return layer  # type: ignore[no-any-return]


def _keep_trainable(model: torch.nn.Module) -> None:
    """On some CPUs bitsandbytes repacks a layer at its first evaluation, into a form that cannot be trained."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def switch_off_dropout(config: Any) -> Callable[[Any], None]:
    """Zero every kind of dropout in a config. Returns the function that puts the values back into a copy."""
    text_config = config.get_text_config()
    noisy = {
        name: value
        for name, value in vars(text_config).items()
        if isinstance(value, float) and re.search(r"dropout|pdrop|layerdrop|drop_path", name)
    }
    text_config.update(dict.fromkeys(noisy, 0.0))
    return lambda copy: copy.get_text_config().update(noisy)


def _quantization(spec: Spec, dtype: torch.dtype) -> Any:
    if spec.quant.bits == 8:
        # It would say on every product that it computes in fp16.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=spec.quant.double,
        bnb_4bit_compute_dtype=dtype,
    )


@contextmanager
def _loading_progress(progress: Progress) -> Iterator[None]:
    """Send transformers' "Loading weights" bar to `progress`."""

    def counted(items: Iterable[Any]) -> Iterator[Any]:
        items = list(items)
        for done, item in enumerate(items):
            progress("Loading the model", done / len(items))
            yield item

    def hook(factory: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        wrapped = (counted(args[0]), *args[1:]) if args else args
        return factory(*wrapped, **options | {"disable": True})

    previous = transformers_logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
