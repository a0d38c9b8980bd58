"""Probes that train a tiny model in each set-up."""

import torch

import offline
from probes import engine, inputs
from probes.commands import finetune_tui
from probes.measures import largest_gradient_error
from probes.probe import Context, Metrics, Settings
from support import feedback, tiny

_SHORT_RUN = {"max_steps": 6, "learning_rate": 1e-3}
_SAVINGS = {"stream_layers": True, "activation_checkpointing": True, "offload_activations": True, "tile_tokens": 16}


def learns_and_replies(context: Context, settings: Settings) -> Metrics:
    """Check that the loss falls, that no step is skipped, and that the result loads and generates."""
    # bitsandbytes pages only tensors of 100,000 elements or more.
    model = tiny.build_model(context.folder / "model", intermediate_size=1600)
    # Every step takes the same examples, so that their losses can be compared.
    data = offline.save_pairs(tiny.PAIRS[:5], context.folder / "five.jsonl")
    run = engine.plan(context.folder / "run", model, data, {**_SHORT_RUN, "batch_size": 5, **settings})
    notices_of_plan = engine.read_notices(run.path)
    steps = engine.train(run, context.device)
    assert all(step.grad_norm for step in steps), f"A step was skipped: {steps}"
    assert steps[-1].loss < steps[0].loss, f"The loss went from {steps[0].loss} to {steps[-1].loss}."
    engine.generate_one_token(run)
    notices = [notice for notice in engine.read_notices(run.path) if notice not in notices_of_plan]
    return {"first_loss": round(steps[0].loss, 3), "last_loss": round(steps[-1].loss, 3), "notices": notices}


def batched_generation_matches(context: Context, settings: Settings) -> Metrics:
    """Check that continuous batching, with shared prefixes and the KV cache, gives the plain path's logits."""
    model, data = inputs.tiny_model_and_data(context)
    run = engine.plan(context.folder / "run", model, data, _SHORT_RUN | settings)
    engine.train(run, context.device)
    prompts = [[*range(10, 10 + shared), *range(100, 100 + own)] for shared in (0, 5, 12) for own in (1, 4, 20)]
    actual, expected = engine.batched_and_plain_logits(run, prompts)
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    assert error < 0.05, f"A token's logits differ by {error:.1%}."
    return {"largest_relative_error": round(error, 5)}


def fsdp_matches_one_process(context: Context, settings: Settings) -> Metrics:
    """Check that a real launch of FSDP on one rank gives the losses of a run without it."""
    model, data = inputs.tiny_model_and_data(context)
    common = {**_SHORT_RUN, **settings, "devices": 1}
    sharded = engine.plan(context.folder / "fsdp", model, data, common | {"strategy": "fsdp", "save_every_steps": 3})
    finetune_tui("train", sharded.path)
    single = engine.plan(context.folder / "single", model, data, common | {"cpu_offload": False})
    return _compare_losses(engine.read_steps(sharded.path), engine.train(single, context.device), rtol=0.01, atol=0)


def savings_match_resident_run(context: Context, architecture: str, settings: Settings) -> Metrics:
    """Check that streaming on a second stream, offloading and tiling give the losses of a run without them."""
    model = tiny.build_model(context.folder / "model", architecture, num_hidden_layers=5)
    data = offline.save_pairs(tiny.PAIRS, context.folder / "pairs.jsonl")
    resident = engine.plan(context.folder / "resident", model, data, _SHORT_RUN | settings)
    saving = engine.plan(context.folder / "saving", model, data, _SHORT_RUN | settings | _SAVINGS)
    expected = engine.train(resident, context.device)
    metrics = _compare_losses(engine.train(saving, context.device), expected, rtol=0.01, atol=0)
    engine.generate_one_token(saving)
    return metrics | {"kernels": engine.read_kernels(saving), "notices": engine.read_notices(saving.path)}


def objective_matches_across_micro_batches(context: Context, case: str) -> Metrics:
    """Check that preferences or rewards train, with the same losses whether a step is one micro-batch or several."""
    model = tiny.build_model(context.folder / "model")
    settings = _SHORT_RUN | feedback.settings_for(case, context.folder) | {"precision": "fp32", "max_steps": 3}
    data = settings.pop("data")
    whole, split = (
        engine.plan(context.folder / f"run-{tokens}", model, data, settings | {"micro_batch_tokens": tokens})
        for tokens in (4096, 128)
    )
    return _compare_losses(engine.train(split, context.device), engine.train(whole, context.device), rtol=0, atol=1e-3)


def replay_starts_at_the_base(context: Context, settings: Settings) -> Metrics:
    """Check that replay adds nothing to the first step's loss, as sampling and training agree on the probabilities."""
    model = tiny.build_model(context.folder / "model")
    data = offline.save_pairs(tiny.PAIRS, context.folder / "pairs.jsonl")
    common = _SHORT_RUN | settings | {"batch_size": 4, "max_steps": 1, "max_length": 128}
    replaying, plain = (
        engine.train(engine.plan(context.folder / name, model, data, common | {"replay": share}), context.device)
        for name, share in (("replaying", 0.5), ("plain", 0))
    )
    assert replaying[0].tokens > plain[0].tokens, "Nothing was replayed."
    return _compare_losses(replaying, plain, rtol=0.01, atol=0)


def prompt_loss_matches_plain_path(context: Context, settings: Settings) -> Metrics:
    """Check that the chunked loss weights a prompt's tokens as the plain path does, in every parameter's gradient."""
    model, data = inputs.tiny_model_and_data(context)
    common = _SHORT_RUN | settings | {"prompt_loss_weight": 0.5}
    runs: dict[str, Settings] = {
        "chunked": {"tile_tokens": 16},
        "plain": {"forward": "plain"},
        "without": {"prompt_loss_weight": 0},
    }
    chunked, plain, without = (
        engine.first_gradients(engine.plan(context.folder / name, model, data, common | own), context.device)
        for name, own in runs.items()
    )
    # An adapter's A matrices have zero gradients in the first step, because its B matrices start at zero.
    plain = {name: gradient for name, gradient in plain.items() if gradient.any()}
    assert largest_gradient_error(without, plain) > 0.2, "The prompts added nothing to the gradients."
    error = largest_gradient_error(chunked, plain)
    assert error < 0.05, f"A parameter's gradient differs by {error:.1%}."
    return {"largest_relative_error": round(error, 5)}


def overflowing_model_matches_fp32(context: Context) -> Metrics:
    """Check that a model whose MLP overflows fp16 trains in fp16 as it does in fp32."""
    factors = {f"model.layers.1.mlp.{name}": 300 for name in ("up_proj", "gate_proj")}
    model = tiny.build_scaled_model(context.folder / "model", factors)
    data = offline.save_pairs(tiny.PAIRS, context.folder / "pairs.jsonl")
    settings = _SHORT_RUN | {"method": "qlora", "max_steps": 3}
    half, exact = (
        engine.train(engine.plan(context.folder / name, model, data, settings | {"precision": name}), context.device)
        for name in ("fp16", "fp32")
    )
    return _compare_losses(half, exact, rtol=0.01, atol=0)


def resume_matches_unbroken_run(context: Context, optimizer: str) -> Metrics:
    """Check that a run which is stopped halfway and resumed gives the losses of one that is not."""
    model, data = inputs.tiny_model_and_data(context)
    settings = _SHORT_RUN | {"method": "full", "optimizer": optimizer}
    unbroken = engine.train(engine.plan(context.folder / "unbroken", model, data, settings), context.device)
    run = engine.plan(context.folder / "resumed", model, data, settings)

    def stop_halfway(step: int) -> None:
        if step == 3:
            engine.request_stop(run)

    assert len(engine.train(run, context.device, stop_halfway)) == 3
    return _compare_losses(engine.train(run, context.device), unbroken, rtol=0, atol=1e-4)


def _compare_losses(actual: list[engine.Step], expected: list[engine.Step], rtol: float, atol: float) -> Metrics:
    actual_losses = torch.tensor([step.loss for step in actual])
    expected_losses = torch.tensor([step.loss for step in expected])
    torch.testing.assert_close(actual_losses, expected_losses, rtol=rtol, atol=atol)
    return {"largest_loss_difference": round((actual_losses - expected_losses).abs().max().item(), 6)}
