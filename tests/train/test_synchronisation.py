"""A step waits for the device once. Every operation that would wait on a GPU is counted here, on the CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from support import gradients, tiny
from support.helpers import trainer_for

READS_A_TENSOR = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "equal",
    "allclose",
}
HAS_A_SHAPE_THAT_DEPENDS_ON_DATA = {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        is_masked = name == "__getitem__" and isinstance(args[1], torch.Tensor) and args[1].dtype == torch.bool
        if is_masked or name in READS_A_TENSOR | HAS_A_SHAPE_THAT_DEPENDS_ON_DATA:
            self.names.append(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("architecture", "method", "precision"),
    [("llama", "lora", "bf16"), ("qwen2", "full", "bf16"), ("mistral", "lora", "fp16")],
)
def test_a_step_of_several_micro_batches_waits_for_the_device_once(tmp_path, architecture, method, precision):
    model = tiny.build_model(tmp_path / "model", architecture)
    data = gradients.write_rows(tmp_path / "rows.jsonl")
    settings = gradients.SETTINGS | {"micro_batch_tokens": 128, "max_steps": 2}
    trainer = trainer_for("run", model, data, method=method, precision=precision, **settings)
    assert len(list(trainer.stepper.batcher.micro_batches(trainer.data.train.tokenized(range(6))))) > 1
    trainer.train_step(1)  # In fp16, this finds the loss scale.
    with Waits() as waits:
        trainer.train_step(2)
    assert waits.names == ["tolist"]
