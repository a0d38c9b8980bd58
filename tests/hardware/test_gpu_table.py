"""The GPU table gives machines to plan for, and the speed of detected GPUs."""

import pytest

from finetune_engine.contract.errors import InputError
from finetune_engine.hardware.gpu_table import closest_gpu_model, machine_from_gpu_name
from finetune_engine.util.units import GIB


@pytest.mark.parametrize(
    ("description", "names"), [("4xl4", ["L4"] * 4), ("2 × Tesla T4", ["T4"] * 2), ("A100-40GB", ["A100"])]
)
def test_a_description_is_read_however_it_is_spelt(description, names):
    assert [gpu.name for gpu in machine_from_gpu_name(description).gpus] == names


@pytest.mark.parametrize("description", ["4xL5", "0xL4", "65xL4", ""])
def test_an_unknown_gpu_or_count_is_refused_with_the_known_gpus(description):
    with pytest.raises(InputError, match="The GPUs are P100"):
        machine_from_gpu_name(description)


def test_a_mig_slice_has_its_share_of_the_whole_gpus_speed():
    assert closest_gpu_model("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 5 * GIB, has_bf16=True).tflops == 312 / 8
