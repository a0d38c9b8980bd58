"""Tiny checkpoints in the formats in which large models are released."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tiny


def bitsandbytes_4_bit(folder):
    dense = tiny.build_model(folder.with_name("dense"))
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    transformers.AutoModelForCausalLM.from_pretrained(dense, quantization_config=settings).save_pretrained(folder)
    tiny.build_tokenizer().save_pretrained(folder)
    return folder


def mxfp4(folder):
    """A gpt-oss whose experts are random codes and scales."""

    def rewrite(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: weight}
        experts, inputs, outputs = weight.shape
        groups = (experts, outputs, inputs // 32)
        codes = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        return {f"{name}_blocks": codes, f"{name}_scales": torch.randint(120, 124, groups, dtype=torch.uint8)}

    return _rewritten(tiny.build_model(folder, "gpt_oss"), rewrite, {"quant_method": "mxfp4"})


def fp8(folder):
    """A mixture of experts with a tensor for each expert, and a scale for each block of 32 by 32 weights."""

    def rewrite(name, weight):
        if not name.endswith("_proj.weight"):
            return {name: weight}
        blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
        return {name: values, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    return _rewritten(tiny.build_model(folder, "qwen3_moe"), rewrite, settings)


def _rewritten(folder, rewrite, settings):
    path = folder / "model.safetensors"
    tensors = {new: value for name, weight in load_file(path).items() for new, value in rewrite(name, weight).items()}
    path.unlink()
    save_file(tensors, path, {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return folder


BUILDERS = {"bitsandbytes 4-bit": bitsandbytes_4_bit, "MXFP4": mxfp4, "FP8": fp8}
