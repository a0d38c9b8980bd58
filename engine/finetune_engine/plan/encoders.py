"""Plans an encoder run: its candidates, its time, and when fine-tuning is worth a try."""

import math

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import EncoderModel, encoders
from finetune_engine.contract.reports import DataReport, ModelFacts
from finetune_engine.contract.spec import Method, Spec
from finetune_engine.contract.tasks import TASKS, DataPreview, task_of
from finetune_engine.hardware import Machine
from finetune_engine.hardware.platforms import usable_seconds
from finetune_engine.plan.estimates.encoders import GPU_MICRO_BATCH_TOKENS, START_SECONDS, EncoderEstimate
from finetune_engine.plan.estimates.startup import ReplayWriting, Startup, Work
from finetune_engine.plan.estimates.storage import exports_that_fit
from finetune_engine.plan.estimates.timing import StepTime
from finetune_engine.plan.hyperparameters import SpecBuilder, warmup_steps
from finetune_engine.plan.search.checks import settings_error, untested_warning
from finetune_engine.plan.search.options import Goal, Option
from finetune_engine.plan.search.settings import OptimizerPrecision
from finetune_engine.util.units import ceil_div, format_bytes, join_words

MIN_EPOCHS = 1.5
"""With time for fewer, a smaller model is fine-tuned."""
BUDGET_MINUTES = 18

_MIN_ROWS = 20
_MIN_ROWS_PER_LABEL = 50
_MIN_ROWS_FOR_A_NUMBER = 500
_POOR_SCORE = 0.8
_GOOD_SCORE = 0.9
_NEAR_PERFECT_SCORE = 0.99
_USUAL_CONTEXT = 512
_MIN_STEPS = 300
_SHARE_FOR_ONE_HEAD = 0.8
_MIN_SAMPLED_ROWS = 1000
_ONLY_FOR_LANGUAGE_MODELS = (
    *("system_prompt", "search", "replay", "prompt_dropout", "prompt_loss_weight", "forward", "stream_layers"),
    *("tile_tokens", "cpu_offload", "offload_activations", "early_stopping", "quant.", "template_kwargs."),
)
_VERDICTS: dict[Method | None, str] = {
    None: "It tries the cheapest model first, spends more only where that may pay, and keeps the best.",
    "head": "It fits a linear head to a frozen model, which takes one pass over the rows.",
    "lora": "It trains a small add-on, an adapter, and a head.",
    "full": "It changes the whole model, which learns the most from many rows.",
}


def may_use_encoders(request: Spec, preview: DataPreview, machine: Machine) -> bool:
    """Return whether `model=auto` means encoders, for this request and this data."""
    if "family" in request.set_by_user or request.method == "head" or request.candidates:
        return request.is_encoder or "family" not in request.set_by_user
    wants_language_model = request.method == "qlora" or request.strategy != "single" or request.world_size > 1
    suits = TASKS[task_of(preview.job)].suits_encoders and preview.examples >= _MIN_ROWS
    wants_language_model |= machine.capabilities.needs_fixed_shapes
    return suits and not (wants_language_model or _keys_for_language_models(request))


def candidates_for(preview: DataPreview) -> list[EncoderModel]:
    """Return the encoders that suit the data's language and lengths, cheapest first."""
    is_pair = preview.roles.get("prompt", "").count(",") == 1
    # A tagger reads a long text in windows. The others must have room for a text of twice the mean length.
    mean_length = (preview.tokens - preview.trained_tokens) / max(1, preview.examples)
    length = 0 if TASKS[task_of(preview.job)].tags_words else min(2 * mean_length, preview.longest)

    def suits(model: EncoderModel) -> bool:
        has_language = model.is_multilingual != preview.is_english or (is_pair and model.compares_pairs)
        has_length = model.context >= length and (length > _USUAL_CONTEXT or not model.only_for_long_texts)
        return has_language and (has_length or (length > _USUAL_CONTEXT and model.context > _USUAL_CONTEXT))

    return list(filter(suits, encoders()))


def reason_not_to_tune(spec: Spec, rows_per_label: float, score: float, is_cheap: bool) -> str | None:
    """Say why fine-tuning is unlikely to beat a head with this score, unless it may.

    It `is_cheap` on a GPU, and where the user has said how much time there is.
    """
    if score >= (_NEAR_PERFECT_SCORE if is_cheap or spec.task_info.tags_words else _GOOD_SCORE):
        return "The head leaves little to gain." + ("" if is_cheap else " Set time_budget_minutes to try it anyway.")
    if is_cheap or _has_enough_rows(spec, rows_per_label):
        return None
    return "With so few rows it seldom beats a head. Set time_budget_minutes to try it anyway."


def tunes_after_one_head(spec: Spec, rows_per_label: float, score: float) -> bool:
    """Return whether to skip the larger frozen encoders. Where one misses what the task is about, so do the others."""
    return spec.task_info.tags_words or (score < _POOR_SCORE and _has_enough_rows(spec, rows_per_label))


def _has_enough_rows(spec: Spec, rows_per_label: float) -> bool:
    info = spec.task_info
    has_labels = info.has_labels or info.has_label_sets
    return info.tags_words or rows_per_label >= (_MIN_ROWS_PER_LABEL if has_labels else _MIN_ROWS_FOR_A_NUMBER)


def choose_tuning(choices: SpecBuilder, layer_parameters: int, rows: int, tokens: float, on_cpu: bool) -> None:
    """Choose the keys of a fine-tuning on this many rows, which have these tokens between them."""
    rate = min(2e-4, 5e-5 * math.sqrt(85e6 / layer_parameters)) * (8 if choices.spec.method == "lora" else 1)
    choices.choose(
        "learning_rate", float(f"{rate:.1e}"), "BERT's usual rate, and more for a smaller model or an adapter."
    )
    choices.choose("batch_size", 16 if rows < 5000 else 32, "Few rows teach more in smaller steps.")
    epochs = min(10, max(3, ceil_div(_MIN_STEPS * choices.spec.batch_size, rows)))
    choices.choose("epochs", epochs, "Three passes, and more over few rows.")
    steps = choices.spec.total_steps(rows)
    choices.choose("warmup_steps", warmup_steps(steps), "A new head's first gradients say little.")
    choices.choose("eval_every_steps", ceil_div(steps, 3), "Three times in the run.")
    step_tokens = choices.spec.batch_size * tokens / rows
    budget = int(min(2048, max(256, step_tokens / 2))) if on_cpu else GPU_MICRO_BATCH_TOKENS
    choices.choose("micro_batch_tokens", budget, "A step's texts are padded in groups of about one length.")


def encoder_options(request: Spec, machine: Machine, model: ModelFacts, data: DataReport | None) -> list[Option]:
    """Return the recommended option, and then one for each other method that the user has left open."""
    if keys := _keys_for_language_models(request):
        cause = f"{join_words(keys)} would have no effect on an encoder."
        raise InputError("These settings do not go together", cause, "Leave that unset, or name a language model.")
    if not request.objective_info.imitates_replies:
        cause = f"An encoder writes no replies for {request.objective_info.title} to judge."
        raise InputError("These settings do not go together", cause, "Name a language model.")
    if error := settings_error(request, machine):
        raise error
    request.check_max_length(model.context_length)
    best = _option(request, machine, model, data, ("best quality",))
    if not best.fits:
        next_step = "Use a sample of the rows, as with --set data_fraction=0.1, or a smaller model."
        raise InputError("This run does not fit the machine", best.why_it_does_not_fit, next_step)
    others: list[Method] = ["head", "lora", "full"] if request.chooses_method else []
    with_method = request.model_copy(update={"set_by_user": (*request.set_by_user, "method")})
    return [
        best,
        *(
            _option(
                with_method.replace({"method": method}), machine, model, data, ("fastest",) if method == "head" else ()
            )
            for method in others
        ),
    ]


def _option(
    request: Spec, machine: Machine, model: ModelFacts, data: DataReport | None, goals: tuple[Goal, ...]
) -> Option:
    choices = _usual_choices(request, machine, data)
    estimate = EncoderEstimate(choices.spec, machine, model, data)
    _choose_time(choices, machine, estimate)
    spec = choices.spec
    estimate = EncoderEstimate(spec, machine, model, data)
    if estimate.feature_bytes > (free := machine.host.ram_free_bytes):
        cause = f"The rows' features need {format_bytes(estimate.feature_bytes)}, and {format_bytes(free)} is free."
        raise InputError("Too little RAM", cause, "Use a sample of the rows, as with --set data_fraction=0.1.")

    rows_per_label = estimate.rows / max(1, estimate.workload.label_count)
    is_likely_to_tune = not spec.chooses_method or bool(machine.gpus) or _has_enough_rows(spec, rows_per_label)
    seconds = START_SECONDS + sum(estimate.head_seconds) + is_likely_to_tune * estimate.tuning_seconds
    warnings = [f"{problem.cause} {problem.next_step}" for problem in machine.problems]
    if spec.data_fraction < request.data_fraction:
        warnings.append(f"The time budget has room for only {spec.data_fraction:.0%} of the rows.")
    return Option(
        spec=spec,
        choices=choices.reasons,
        memory=estimate.memory,
        capacity_bytes=machine.capacity_bytes(1),
        host=estimate.host,
        exports_fit={"merged": exports_that_fit(estimate.host, machine)["merged"]},
        seconds=min(seconds, 60 * (spec.time_budget_minutes or math.inf)),
        startup=Startup(*[Work()] * len(Startup._fields))._replace(loading=Work(START_SECONDS)),
        replay=ReplayWriting(),
        step_time=StepTime(0, 0),
        with_kernels=None,
        optimizer_precision=OptimizerPrecision.EXACT,
        warnings=warnings + list(filter(None, [untested_warning(spec, machine)])),
        error=None,
        verdict=_VERDICTS[None if request.chooses_method else request.method],
        goals=goals,
    )


def _usual_choices(request: Spec, machine: Machine, data: DataReport | None) -> SpecBuilder:
    choices = SpecBuilder(request)
    choices.reasons["family"] = "The model reads a whole text, and a linear head gives the answer."
    if request.candidates:
        choices.reasons["candidates"] = "They suit the data's language and lengths."
    if data:
        choices.choose("task", data.task, TASKS[data.task].reason)
    choices.choose("method", "head", "A head comes first. Fine-tuning follows if it may score better.")
    if any(key.startswith("lora.") for key in request.set_by_user) and choices.spec.method != "lora":
        raise InputError("These settings do not go together", "Only LoRA has an adapter.", "Set method=lora.")
    choices.choose("eval_fraction", 0, "Cross-validation scores every row, so none need be held out.")
    choices.choose("optimizer", "torch", "It keeps the trained weights in fp32.")
    half = "bf16" if machine.capabilities.has_bf16 else "fp16"
    choices.choose("precision", half if machine.gpus else "fp32", "It is that of fine-tuning. Answers are in fp32.")
    choices.choose("keep_checkpoints", 1, "The run is short.")
    choices.choose("eval_samples", 0, "An encoder writes no replies.")
    return choices


def _choose_time(choices: SpecBuilder, machine: Machine, estimate: EncoderEstimate) -> None:
    """Give a search its budget. The first head always runs, so it gets a sample of the rows if the budget is short."""
    spec, first_seconds = choices.spec, estimate.head_seconds[0]
    if spec.time_budget_minutes and (share := _SHARE_FOR_ONE_HEAD * 60 * spec.time_budget_minutes / first_seconds) < 1:
        share = max(share, min(1, _MIN_SAMPLED_ROWS / estimate.rows))
        choices.choose("data_fraction", float(f"{share:.2g}"), "Even the first head has no time for all the rows.")
    if spec.candidates or spec.chooses_method:
        seconds = min(max(60 * BUDGET_MINUTES, 2 * first_seconds), usable_seconds(machine.platform) or math.inf)
        reason = "No candidate is started that would end after this."
        choices.choose("time_budget_minutes", float(math.ceil(seconds / 60)), reason)


def _keys_for_language_models(request: Spec) -> list[str]:
    return [key for key in request.set_by_user if key.startswith(_ONLY_FOR_LANGUAGE_MODELS)]
