"""The precision and the optimizer layout that suit a device."""

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.sizes import MAX_BF16_SUMS
from finetune_engine.hardware import Machine
from finetune_engine.plan.forward import as_it_will_run
from finetune_engine.plan.learning import Choices
from finetune_engine.plan.placement import can_sum_bf16_gradients_in_fp32
from finetune_engine.plan.workload import Workload

_OVERFLOW_FP16 = ("Gemma3", "Gemma4", "Glm4Moe", "GptOss", "Qwen3_5", "Qwen3Moe")
"""Prefixes of the model classes whose activations or gradients overflow fp16, which no loss scale can mend.

These are the families that Unsloth keeps out of plain fp16. "Gemma3" covers Gemma 3n too.
"""


def choose_numerics(
    choices: Choices, machine: Machine, model: ModelFacts, workload: Workload, frugality: int
) -> list[str]:
    """Returns warnings. A `frugality` of 1 gives up fp32 gradient sums, and one of 2 fp32 moments as well."""
    warnings = _choose_precision(choices, machine, model)
    spec = choices.spec
    if spec.optimizer == "paged_8bit" and not machine.gpus:
        warnings.append("Paging needs a GPU, so the optimizer is plain 8-bit.")
    if spec.optimizer != "fused" and spec.optimizer_state != "fp32":
        cause = (
            f"optimizer_state={spec.optimizer_state} needs stochastic rounding, which optimizer={spec.optimizer} lacks."
        )
        raise InputError("These settings do not go together", cause, "Leave one of them unset.")
    if spec.optimizer == "fused":
        choices.choose("optimizer", "fused", "AdamW in one pass, which loses no update to rounding.")
    if not spec.has_bf16_weights:
        choices.choose("gradient_sum", "fp32", "The trained weights are fp32.")
        if frugality >= 2 and (spec.method, spec.optimizer) == ("full", "fused"):
            choices.choose("optimizer_state", "bf16", "12 bytes a parameter, since 16 do not fit.")
        return warnings

    if frugality >= 2:
        choices.choose("optimizer_state", "bf16", "8 bytes a parameter, since 12 do not fit.")
    else:
        choices.choose("optimizer_state", "fp32", "12 bytes a parameter, with bf16 weights and gradients.")
    count = workload.micro_batches(as_it_will_run(spec, model, machine.kind))
    if count <= MAX_BF16_SUMS:
        choices.choose("gradient_sum", "bf16", "A step has few enough micro-batches to sum in bf16.")
    elif not can_sum_bf16_gradients_in_fp32(machine):
        choices.choose("gradient_sum", "bf16", "fp32 sums need torch 2.10 or later.")
    elif frugality == 0:
        choices.choose("gradient_sum", "fp32", f"A step has about {count} micro-batches, too many to sum in bf16.")
    else:
        choices.choose("gradient_sum", "bf16", "fp32 sums do not fit.")
    if count > MAX_BF16_SUMS and choices.spec.gradient_sum == "bf16":
        warnings.append(
            f"Gradients are summed in bf16 over about {count} micro-batches, which errs by around 1%. "
            "A smaller batch_size avoids that."
        )
    return warnings


def _choose_precision(choices: Choices, machine: Machine, model: ModelFacts) -> list[str]:
    has_card, overflows = bool(machine.gpus), model.architecture.startswith(_OVERFLOW_FP16)
    if not has_card:
        choices.choose("precision", "fp32", "16-bit arithmetic is slow on most CPUs.")
    elif machine.has_bf16:
        choices.choose("precision", "bf16", "The card has bf16.")
    elif overflows:
        choices.choose("precision", "fp32", "The card has no bf16, and this model overflows fp16.")
    else:
        choices.choose("precision", "fp16", "The card has no bf16, so fp16 runs with a loss scaler.")

    precision, warnings = choices.spec.precision, []
    if precision == "fp16" and overflows:
        warnings.append("This model is known to overflow fp16. Use precision=fp32 if the run stops.")
    if precision == "tf32" and not machine.has_bf16:
        warnings.append("This device has no tf32, so the run is plain fp32.")
    if precision == "bf16" and has_card and not machine.has_bf16:
        warnings.append("This card has no bf16. It is emulated, and several times slower than fp16.")
    if precision in ("bf16", "fp16") and not has_card:
        warnings.append(f"Most CPUs emulate {precision}, up to 30 times slower than fp32.")
    return warnings
