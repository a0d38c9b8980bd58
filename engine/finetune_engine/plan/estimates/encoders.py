"""Estimates an encoder run's time and memory. They are rough, since the run measures its speed and decides by that."""

from finetune_engine.contract.presets import EncoderModel, encoder_named
from finetune_engine.contract.reports import DataReport, ModelFacts
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.plan.estimates.memory import MemoryEstimate
from finetune_engine.plan.estimates.storage import HostNeeds
from finetune_engine.plan.estimates.timing import device_flops
from finetune_engine.plan.workload import Workload
from finetune_engine.util.units import MIB

TRAINING_COST = 3.6
"""An epoch takes this many times as long as reading the rows: three times the arithmetic, and more padding."""
START_SECONDS = 15
ASSUMED_LENGTH = 128
GPU_MICRO_BATCH_TOKENS = 2048

_TEXT_BYTES_PER_TOKEN = 4
_FP32_BYTES = 4
_EPOCHS = 3
_SECONDS_PER_FITTED_ROW = 0.004
_JOINED_WIDTH = 2000
_FEATURE_COPIES = 4
"""A fit has the features as they were read, standardised, of one fold, and whitened."""
_BLOCKS_OF_A_PAIR = 4
_ADAPTER_SHARE = 0.02
_TRAINING_BYTES_PER_TOKEN = 800_000
_READING_BYTES_PER_TOKEN = 40_000
"""These two are the activations of a model of BERT's size, in fp32."""
_CPU_RUNTIME_BYTES = 700 * MIB


class EncoderEstimate:
    """It counts every head that the spec allows, and the largest model that it may fine-tune."""

    def __init__(self, spec: Spec, machine: Machine, model: ModelFacts, data: DataReport | None) -> None:
        self.workload = workload = Workload.of(data) if data else Workload.assumed(ASSUMED_LENGTH)
        self.rows = rows = spec.sampled_count(workload.examples)
        length = (data.tokens - data.trained_tokens) / data.example_count / _TEXT_BYTES_PER_TOKEN if data else 0
        tokens = rows * (length + 2 if data else ASSUMED_LENGTH)

        own_layers = model.parameters - model.embedding_parameters
        named = EncoderModel(name=model.name, parameters=model.parameters, layer_parameters=own_layers)
        listed = [encoder_named(name) for name in spec.candidates] or [named]
        heads = [one for one in listed if one.embeds][: None if spec.method == "head" else 1] or [named]
        may_tune = spec.chooses_method or spec.method != "head"
        tuned = [one for one in listed if one.tunes and may_tune][-1:]

        seconds_per_parameter = 2 * tokens / device_flops(spec, machine)
        fitting = _SECONDS_PER_FITTED_ROW * rows
        self.head_seconds = [seconds_per_parameter * one.layer_parameters + fitting for one in heads]
        tuned_layers = sum(one.layer_parameters for one in tuned)
        self.tuning_seconds = _EPOCHS * TRAINING_COST * seconds_per_parameter * tuned_layers

        width = _JOINED_WIDTH * (_BLOCKS_OF_A_PAIR if data and "prompt_template" in data.roles else 1)
        features = tokens * model.hidden_size if spec.task_info.tags_words else rows * (width + workload.label_count)
        self.feature_bytes = ram = int(_FP32_BYTES * _FEATURE_COPIES * features)
        weights = _FP32_BYTES * max(sum(one.parameters for one in models) for models in (heads, tuned))
        trained = int(_FP32_BYTES * tuned_layers * (_ADAPTER_SHARE if spec.method == "lora" else 1))
        per_token = _TRAINING_BYTES_PER_TOKEN if tuned else _READING_BYTES_PER_TOKEN
        self.memory = MemoryEstimate(
            weights=weights,
            gradients=trained,
            optimizer=2 * trained,
            activations=GPU_MICRO_BATCH_TOKENS * per_token if machine.gpus else max(ram, 1024 * per_token),
            loss=0,
            communication=0,
            runtime=machine.capabilities.context_bytes or _CPU_RUNTIME_BYTES,
        )
        needs_download = bool(spec.candidates) or model.needs_download
        download = needs_download * _FP32_BYTES * sum(one.parameters for one in {*heads, *tuned})
        checkpoint = 3 * trained
        self.host = HostNeeds(ram, ram, download, checkpoint, 2 * checkpoint + trained, weights, weights, 0, 0)
