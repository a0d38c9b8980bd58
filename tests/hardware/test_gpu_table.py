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


@pytest.mark.parametrize("description", ["4xL5", "0xL4", "65xL4", "", "0GB", "T4,ram=lots"])
def test_an_unknown_gpu_or_count_is_refused_with_the_known_gpus(description):
    with pytest.raises(InputError, match="The GPUs are P100"):
        machine_from_gpu_name(description)


def test_a_mig_slice_has_its_share_of_the_whole_gpus_speed():
    assert closest_gpu_model("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 5 * GIB, has_bf16=True).tflops == 312 / 8


@pytest.mark.parametrize(
    ("description", "sizes", "ram"),
    [("1x8GB", [8], 30), ("2 x 6.5 GiB", [6.5] * 2, 30), ("T4,ram=12GB", [15], 12), ("rtx 3060, RAM=16", [12], 16)],
)
def test_a_gpu_may_be_given_by_its_size_and_the_host_by_its_ram(description, sizes, ram):
    machine = machine_from_gpu_name(description)
    assert [gpu.total_bytes / GIB for gpu in machine.gpus] == sizes
    assert machine.host.ram_free_bytes == ram * GIB
