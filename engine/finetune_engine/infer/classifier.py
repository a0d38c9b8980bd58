"""Labels prompts with calibrated confidences, in the same way for `eval` and `predict`."""

from collections.abc import Sequence
from functools import partial

from finetune_engine.data.eval_cases import EvalCase
from finetune_engine.infer.answers import Answer, Answerer, OnProgress, Prompts
from finetune_engine.infer.calibration import MAX_CALIBRATION_ROWS, Calibration
from finetune_engine.infer.generation.labels import LabelRequest
from finetune_engine.infer.run_models import RunModels
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import ceil_div


def calibrate(models: RunModels, answerer: Answerer, held_out: Sequence[EvalCase], progress: Progress) -> Calibration:
    """Return the tuned model's saved calibration, or fit one on the held-out examples."""
    if saved := Calibration.saved(models):
        return saved
    stride = max(1, ceil_div(len(held_out), MAX_CALIBRATION_ROWS))
    prompts = [case.eval_prompt() for case in held_out[::stride]]
    requests = answerer.as_labels([one.prompt_ids for one in prompts], partial(progress, "Calibrating the confidences"))
    references = [models.renderer.reply_text(one.reference_ids, models.stop_ids).strip() for one in prompts]
    return Calibration.fit(models, requests, references)


def classify(answerer: Answerer, prompts: Prompts, temperature: float, on_progress: OnProgress) -> list[Answer]:
    return [_as_answer(request, temperature) for request in answerer.as_labels(prompts, on_progress)]


def _as_answer(request: LabelRequest, temperature: float) -> Answer:
    return Answer(request.label, has_stopped=True, confidence=round(request.confidence(temperature), 4))
