"""Describes a model for the planner from its config alone, without fetching any weights."""

from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from finetune_engine.contract.errors import InputError, RemoteCodeError, summarise
from finetune_engine.contract.reports import LayerDims, ModelFacts
from finetune_engine.contract.spec import Spec
from finetune_engine.model.structure.forward_paths import chains_its_layers, predict_forward_path
from finetune_engine.model.structure.layer_dims import describe_layer_dims
from finetune_engine.model.structure.linears import decoder_layers, linear_groups
from finetune_engine.model.weights.dequantisation import quantised_format
from finetune_engine.model.weights.experts import expert_groups
from finetune_engine.model.weights.files import ModelFiles, fetch_config, fetch_license, has_weights
from finetune_engine.model.weights.stored_tensors import stored_format
from finetune_engine.model.weights.streaming import can_keep_embedding_on_host


def load_config(spec: Spec, files: ModelFiles) -> PreTrainedConfig:
    """Return the model's config, with an attention implementation that every machine has."""
    # Remote code is resolved against its repository, which transformers then pins to the same commit.
    source = spec.model if spec.trust_remote_code and files.revision else files.path
    try:
        config = transformers.AutoConfig.from_pretrained(
            source, revision=files.revision, trust_remote_code=spec.trust_remote_code
        )
    except Exception as error:  # Each architecture validates its config in its own way.
        if "trust_remote_code" in str(error):
            raise _needs_remote_code(spec) from None
        next_step = "Check config.json; a very new architecture may need a newer transformers."
        raise InputError(f"Cannot read the config of {spec.model}", summarise(error), next_step) from None
    if config._attn_implementation not in ("eager", "sdpa"):
        # A config may name flash-attn, which few machines have, or a kernel to download from the Hub.
        config._attn_implementation = None
    if quantised_format(getattr(config, "quantization_config", None)):
        del config.quantization_config  # Its weights are dequantised as they are read.
    return config


def context_length(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that the model takes, or None if its config sets no limit."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def is_encoder(config: PreTrainedConfig) -> bool:
    """Return whether each token attends to those after it too, as in BERT."""
    has_decoder = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not has_decoder


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the Auto class that loads the model. Some that also see images have no causal class of their own."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def own_auto_class(config: PreTrainedConfig) -> Any:
    """Return the Auto class that loads all of the model, as it was released. `auto_class` may load its text half."""
    sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "vision_config" in vars(config)
    is_text_half = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return transformers.AutoModelForImageTextToText if sees_images and not is_text_half else auto_class(config)


def describe_model(spec: Spec) -> ModelFacts:
    """Return what the planner needs to know of the spec's model, or raise if it cannot be trained."""
    files = fetch_config(spec)
    config = load_config(spec, files)
    if is_encoder(config):
        return _describe_encoder(spec, files, config)
    stored_as = stored_format(files.path)
    stored_dtype = config.dtype or (torch.bfloat16 if stored_as else torch.float32)
    model = meta_model(spec, config)
    text_config = config.get_text_config()
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    vocab_size, hidden_size = embedding.weight.shape
    # A ModuleList lists a tied weight only once.
    embedding_and_head = torch.nn.ModuleList(filter(None, [embedding, head, *_embeddings_of_tokens(model)]))
    fastest_forward = predict_forward_path(model)
    has_separate_layers = _has_separate_layers(model)
    return ModelFacts(
        **_origin(spec, files),
        architecture=type(model).__name__,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        embedding_parameters=sum(parameter.numel() for parameter in embedding_and_head.parameters()),
        layers=text_config.num_hidden_layers,
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        context_length=context_length(config),
        linears=linear_groups(model),
        experts=expert_groups(model),
        layer_dims=describe_layer_dims(model),
        is_tied=head is None or head.weight is embedding.weight,
        stored_width=stored_dtype.itemsize,
        stored_as=stored_as,
        can_stream=has_separate_layers,
        can_split=fastest_forward == "packed" and has_separate_layers and chains_its_layers(model),
        can_keep_embedding_on_host=can_keep_embedding_on_host(model),
        can_checkpoint=model.supports_gradient_checkpointing,
        fastest_forward=fastest_forward,
    )


def _describe_encoder(spec: Spec, files: ModelFiles, config: PreTrainedConfig) -> ModelFacts:
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, trust_remote_code=spec.trust_remote_code)
    embedding = model.get_input_embeddings().weight
    width = config.hidden_size
    return ModelFacts(
        **_origin(spec, files),
        architecture=type(model).__name__,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        embedding_parameters=embedding.numel(),
        layers=config.num_hidden_layers,
        hidden_size=width,
        vocab_size=len(embedding),
        context_length=context_length(config),
        linears=[],
        layer_dims=LayerDims(
            heads=config.num_attention_heads,
            query_width=width,
            key_width=width,
            inner_width=4 * width,
            plain_norm_width=0,
        ),
        is_tied=True,
        stored_width=(config.dtype or torch.float32).itemsize,
        is_encoder=True,
    )


def _origin(spec: Spec, files: ModelFiles) -> dict[str, Any]:
    return {
        "name": spec.model if files.revision else str(files.path),
        "revision": files.revision,
        "license": fetch_license(spec, files),
        "lacks_weights": files.revision is None and not has_weights(files),
        "needs_download": files.revision is not None and not has_weights(files),
    }


def meta_model(spec: Spec, config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model on the meta device, where its weights have shapes but take no memory."""
    choose_another = "Choose a text-generation model, such as Llama, Mistral, Qwen or GPT-2."
    # transformers will put a causal head on BERT, whose attention then sees the very tokens it is to predict.
    if is_encoder(config) or getattr(config, "is_encoder_decoder", False):
        raise InputError("Not a causal language model", f"{spec.model} is a {config.model_type} model.", choose_another)
    if not hasattr(config.get_text_config(), "num_hidden_layers"):
        raise InputError("Unsupported architecture", f"{spec.model} is not one stack of layers.", choose_another)
    if getattr(config, "quantization_config", None):
        raise InputError(
            "The model's quantisation is not supported",
            f"{spec.model} is stored as {config.quantization_config.get('quant_method', 'another format')}, "
            "and only bitsandbytes 4-bit, MXFP4 and FP8 can be read.",
            "Choose one of those or the unquantised original, which method=qlora quantises while loading.",
        )
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(config, trust_remote_code=spec.trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise _needs_remote_code(spec) from None
        raise InputError("Not a causal language model", summarise(error), choose_another) from None


def _embeddings_of_tokens(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the tables in which tokens are looked up. Gemma 4 has a second one, with a part for each layer."""
    return [module for path, module in model.named_modules() if "embed_tokens" in path.rpartition(".")[2]]


def _has_separate_layers(model: PreTrainedModel) -> bool:
    """Return whether the model has one list of layers, none of which shares a weight with another."""
    layers = decoder_layers(model)
    tied = getattr(model, "all_tied_weights_keys", {})
    prefixes = tuple(f"{path}." for path in layers)
    has_ties = any(name.startswith(prefixes) for name in (*tied.keys(), *tied.values()))
    return len(set(layers.values())) == model.config.get_text_config().num_hidden_layers and not has_ties


def _needs_remote_code(spec: Spec) -> RemoteCodeError:
    return RemoteCodeError(
        "The model brings its own code",
        f"{spec.model} cannot be loaded without running its authors' Python, with all your rights.",
        "If you trust them, add --set trust_remote_code=true.",
    )
