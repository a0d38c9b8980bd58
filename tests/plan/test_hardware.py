"""Detection, with a stand-in for NVML."""

from types import SimpleNamespace

import pynvml
import pytest

from finetune_engine.hardware import detect
from finetune_engine.units import GIB

CARDS = [("Tesla T4", "GPU-aaa1", (7, 5), 15, 14), ("NVIDIA L4", "GPU-bbb2", (8, 9), 23, 22)]


def raises(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(CARDS),
        "DeviceGetHandleByIndex": CARDS.__getitem__,
        "DeviceGetName": lambda card: card[0],
        "DeviceGetUUID": lambda card: card[1],
        "DeviceGetCudaComputeCapability": lambda card: card[2],
        "DeviceGetMemoryInfo": lambda card: SimpleNamespace(total=card[3] * GIB, free=card[4] * GIB),
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    return monkeypatch


def test_cards_are_listed_with_their_free_memory(nvml):
    box = detect()
    assert [(gpu.name, gpu.free_bytes // GIB, gpu.has_bf16) for gpu in box.gpus] == [
        ("Tesla T4", 14, False),
        ("NVIDIA L4", 22, True),
    ]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("1,0", ["bbb2", "aaa1"]), ("GPU-bb", ["bbb2"]), ("", []), ("0,7,1", ["aaa1"]), ("0,0", []), ("-1", [])],
)
def test_cuda_visible_devices_is_honoured(nvml, visible, expected):
    nvml.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid[4:] for gpu in detect().gpus] == expected


def test_a_card_that_reports_no_memory_is_still_listed(nvml):
    nvml.setattr(pynvml, "nvmlDeviceGetMemoryInfo", raises(pynvml.NVML_ERROR_NOT_SUPPORTED))
    box = detect()
    assert box.gpus[0].total_bytes == box.host.ram_total_bytes


def test_no_driver_is_a_normal_case_and_a_broken_one_is_noted(nvml):
    nvml.setattr(pynvml, "nvmlInit", raises(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert (detect().gpus, detect().notes) == ([], [])
    nvml.setattr(pynvml, "nvmlInit", raises(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert "nvidia-smi" in detect().notes[0]
