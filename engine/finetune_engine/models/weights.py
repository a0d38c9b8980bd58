"""Loading a base model's weights onto one device."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.utils import logging as transformers_logging

from finetune_engine.errors import FinetuneError
from finetune_engine.protocol import Progress
from finetune_engine.spec import Precision, Spec

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def freest_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", max(range(torch.cuda.device_count()), key=torch.cuda.mem_get_info))


def load_weights(
    spec: Spec, source: str, config: Any, dtype: torch.dtype, device: torch.device, progress: Progress
) -> Any:
    """The causal LM in the folder `source`, quantised if the method asks for it."""
    progress("Loading the model", None)
    with _loading_progress(progress):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            dtype=dtype,
            device_map={"": device},
            quantization_config=_quantization(spec, dtype) if spec.method == "qlora" else None,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise FinetuneError(
            "The model's weights are incomplete",
            f"{len(missing)} tensors, such as {missing[0]}, are not in {spec.model} and would start out random.",
            "Choose a checkpoint that was saved as a causal language model.",
        )
    for module in model.modules():
        # On some CPUs bitsandbytes repacks a layer at its first evaluation, into a form that cannot be trained.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def switch_off_dropout(config: Any) -> Callable[[Any], None]:
    """Zero every source of training noise in a config. Returns the function that puts the values back into a copy."""
    text_config = config.get_text_config()
    noisy = {
        name: value
        for name, value in vars(text_config).items()
        if isinstance(value, float) and re.search(r"dropout|pdrop|layerdrop|drop_path|jitter_noise", name)
    }
    text_config.update(dict.fromkeys(noisy, 0.0))
    return lambda copy: copy.get_text_config().update(noisy)


def _quantization(spec: Spec, dtype: torch.dtype) -> Any:
    if spec.quant.bits == 8:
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
