"""Decoding with CUDA graphs on the simulated accelerator, whose graphs replay on fixed addresses as CUDA's do."""

from unittest import mock

import numpy as np
import pytest
import torch

from finetune_engine.contract.example import Example
from finetune_engine.infer.generation import engine as generation
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.base import REFERENCE_MODE
from finetune_engine.model.batch import MicroBatch
from finetune_engine.util.progress import ignore_progress
from support import tiny
from support.accelerator import backend
from support.accelerator.processes import on_card
from support.helpers import train_here

pytestmark = pytest.mark.slow

LONGEST_REPLY = 50
"""The cache's rows are lengthened on the way."""


def run_of(tmp_path, pairs, architecture, method="lora", **config):
    model = tiny.build_model(tmp_path / "model", architecture, **config)
    return train_here(tmp_path / "run", model, pairs, method=method, max_steps=1, learning_rate=1e-2).folder


def decode(_, folder, before_loading=None, after_loading=None):
    """Rows end at different times, and one joins late. Return how far their logits are from the plain forward's."""
    if before_loading:
        before_loading()
    models = RunModels(folder, None, ignore_progress)
    requests = [TextRequest(list(range(5, 8 + row)), limit, []) for row, limit in enumerate([6, LONGEST_REPLY, 12, 9])]
    late = TextRequest([9, 8, 7], 8, [])
    logits = {request: [] for request in [*requests, late]}
    launches = []
    advance = generation.advance

    def recording(running, rows, model):
        launches.append(backend.state.launches.total())
        for request, row in zip(running, rows.cpu(), strict=True):
            logits[request].append(row)
        advance(running, rows, model)
        if len(launches) == 8:
            engine.submit(late)
        backend.state.launches.clear()

    with models.using(base=False) as model, mock.patch.object(generation, "advance", recording):
        if after_loading:
            after_loading()
        engine = generation.create_engine(model)
        engine.run(requests, lambda _: None)
        model.set_forward_mode(REFERENCE_MODE)
        errors = []
        for request, rows in logits.items():
            batch = MicroBatch.padded([Example.of_text(np.array(request.ids))], model.device)
            expected = model.next_token_logits(batch)[-len(rows) :].cpu()
            errors.append((torch.stack(rows) - expected).abs().max())
    return {"error": float(torch.stack(errors).max()), "launches": launches, "notices": models.notices}


def replayed_passes(seen):
    """A replay takes a copy of the tokens and the graph, and a few more launches where rows have moved."""
    return sum(count < 25 for count in seen["launches"])


@pytest.mark.parametrize(
    ("architecture", "method", "config"),
    [
        ("llama", "qlora", {}),
        ("mistral", "full", {"sliding_window": 8}),
        ("gemma2", "lora", {}),
        ("qwen3_5_text", "lora", {}),
        ("lfm2", "lora", {}),
    ],
)
def test_most_passes_are_one_launch_and_give_the_plain_forwards_logits(tmp_path, pairs, architecture, method, config):
    seen = on_card(decode, run_of(tmp_path, pairs, architecture, method, **config))
    assert seen["error"] < 1e-4
    assert seen["notices"] == []
    assert replayed_passes(seen) >= 0.8 * len(seen["launches"]) >= 0.8 * LONGEST_REPLY


def refuse_captures():
    backend.module.graph = mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing"))


def replay_nothing():
    backend._Graph.replay = lambda _: None


@pytest.mark.parametrize(("fault", "reason"), [(refuse_captures, "not permitted"), (replay_nothing, "would change")])
def test_graphs_that_fail_the_probe_cost_a_notice(tmp_path, pairs, fault, reason):
    seen = on_card(decode, run_of(tmp_path, pairs, "llama"), fault)
    (notice,) = seen["notices"]
    assert "CUDA graphs" in notice
    assert reason in notice
    assert (seen["error"] < 1e-4, replayed_passes(seen)) == (True, 0)


def test_a_capture_that_fails_later_leaves_the_replies_right(tmp_path, pairs):
    seen = on_card(decode, run_of(tmp_path, pairs, "qwen3_5_text"), None, refuse_captures)
    assert (seen["error"] < 1e-4, replayed_passes(seen)) == (True, 0)


def test_a_model_that_waits_for_the_device_within_a_pass_is_never_captured(tmp_path, pairs):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    seen = on_card(decode, run_of(tmp_path, pairs, "llama", rope_parameters=rope), refuse_captures)
    (notice,) = seen["notices"]
    assert "synchronizing" in notice
    assert seen["error"] < 1e-4
