"""What only a CUDA card can show. `benchmarks/gpu_check.py` runs these."""

import os

import pytest
import torch

from finetune_engine.folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.runs.state import RunState
from finetune_engine.train.run import train
from finetune_kernels.optimizer import FusedAdamW
from helpers import cli, cli_json, losses, plan_folder, stop_after, train_here

pytestmark = pytest.mark.skipif(os.environ.get("FINETUNE_TEST_DEVICE") != "cuda", reason="needs a GPU")


def test_detection_agrees_with_torch():
    card, seen = torch.cuda.get_device_properties(0), detect().gpus[0]
    assert (seen.name, seen.uuid, seen.capability) == (card.name, f"GPU-{card.uuid}", (card.major, card.minor))


def test_a_step_joins_the_current_stream_and_never_waits_for_it():
    weight = torch.ones(100_000, device="cuda")
    weight.grad = torch.zeros_like(weight)
    optimizer = FusedAdamW([weight], 0.5, betas=(0, 0), weight_decay=0, max_grad_norm=1)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        weight.grad.fill_(0)  # The first use of a kernel or a stream may itself wait.
        optimizer.step()
        torch.cuda._sleep(2 * 10**9)
        weight.grad.fill_(1)
        optimizer.step()
        assert not stream.query()
    torch.cuda.synchronize()
    torch.testing.assert_close(weight, torch.full_like(weight, 0.5))


def test_a_tensor_past_32_bit_indices_is_updated_to_its_end():
    size = 2**32 + 13
    if torch.cuda.mem_get_info()[0] < 10 * size:
        pytest.skip("needs 40 GiB")
    weight = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    weight.grad = torch.zeros_like(weight)
    weight.grad[-16:] = 2
    optimizer = FusedAdamW([weight], 0.5, moment_dtype=torch.bfloat16)
    optimizer.step()
    assert optimizer.grad_norm.item() == 8
    assert weight[-16:].tolist() == pytest.approx([-0.5] * 16, abs=2**-8)
    assert weight[:-16].min() == weight[:-16].max() == 0


@pytest.mark.parametrize("optimizer", ["fused", "8bit", "paged_8bit"])
def test_a_resumed_run_goes_on_as_an_unbroken_one(model, pairs, monkeypatch, optimizer):
    settings = {"box": detect(), "method": "full", "optimizer": optimizer, "max_steps": 6, "learning_rate": 1e-3}
    straight = train_here("straight", model, pairs, **settings)
    stop_after(folder := plan_folder("halves", model, pairs, **settings), 3, monkeypatch, "cuda")
    train(folder, "cuda")
    assert losses(RunState.read(folder)) == pytest.approx(losses(straight), abs=1e-4)


def test_the_commands_train_on_the_card_and_chat(model, pairs):
    settings = ["--set", "method=full", "--set", "learning_rate=3e-3", "--set", "max_steps=80"]
    assert cli_json("train", "--model", model, "--data", pairs, *settings, "--out", "run")["status"] == "finished"
    state = RunState.read(RunFolder.open("run"))
    assert (state.memory[0].name, state.notices) == (torch.cuda.get_device_name(0), [])
    assert cli("chat", "run", "--prompt", "What colour is snow?").stdout == "white\n"


@pytest.mark.parametrize(
    "settings", [{"method": "full"}, {"method": "full", "precision": "fp16", "cpu_offload": True}, {"method": "qlora"}]
)
def test_fsdp_over_nccl_follows_one_process(model, pairs, settings):
    settings = {"box": detect(), "max_steps": 6, "learning_rate": 1e-3, **settings}
    folder = plan_folder("split", model, pairs, strategy="fsdp", save_every_steps=3, **settings)
    cli("train", "split")
    alone = train_here("alone", model, pairs, **settings | {"cpu_offload": False, "devices": 1})
    assert losses(RunState.read(folder)) == pytest.approx(losses(alone), rel=0.01)
