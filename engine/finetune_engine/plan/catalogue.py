"""Says which of the catalogue's models suit a machine and a job, with nothing downloaded."""

from collections.abc import Iterator
from typing import NamedTuple

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import CatalogueModel, ListedModel, catalogue, encoder_named
from finetune_engine.contract.spec import AUTO_MODEL, CAUSAL_METHODS, Spec
from finetune_engine.contract.tasks import DataPreview, jobs, task_of
from finetune_engine.hardware import Machine
from finetune_engine.plan.encoders import BUDGET_MINUTES, candidates_for, may_use_encoders
from finetune_engine.plan.estimates.activations import is_expected_to_overflow
from finetune_engine.plan.estimates.state import per_layer_embedding_parameters
from finetune_engine.plan.recommend import LENGTH_WITHOUT_DATA, best_option
from finetune_engine.plan.workload import Workload

_TYPICAL_RUN_TOKENS = 500_000
"""This is two epochs of 1,000 examples of 250 tokens."""
_LONGEST_SUGGESTED_SECONDS = 4 * 3600

SUGGESTED_COUNT = 3
_PATIENCE_SECONDS = 30 * 60
"""A first try should be over in about this time."""
_ENOUGH_FOR_A_CPU = 0.6e9
_MIN_SIZE_RATIO = 1.9
"""The models that are offered beside the recommended one differ from it, and from each other, by this factor."""


class Fit(NamedTuple):
    """The most thorough set-up that fits, and the time of a typical run with it."""

    name: str
    seconds: float

    @property
    def is_too_slow(self) -> bool:
        return self.seconds > _LONGEST_SUGGESTED_SECONDS


def best_fit(entry: CatalogueModel, machine: Machine) -> Fit | None:
    workload = Workload.assumed(LENGTH_WITHOUT_DATA)
    best = best_option(Spec.request({"model": entry.name}), machine, entry.facts, workload, CAUSAL_METHODS)
    if best is None:
        return None
    steps = _TYPICAL_RUN_TOKENS / (best.spec.batch_size * LENGTH_WITHOUT_DATA)
    return Fit(best.name + (", streamed" if best.spec.stream_layers else ""), steps * best.step_time.total)


class Suggestion(NamedTuple):
    model: ListedModel
    parameters: int
    """Embeddings for each layer are left out, since they add far less to a model than their number suggests."""
    download_bytes: int
    seconds: float


def with_chosen_model(request: Spec, preview: DataPreview, machine: Machine) -> Spec:
    """Return a request for `model=auto` with the planner's choice: encoders to try, or else one language model."""
    set_by_user = tuple(key for key in request.set_by_user if key != "model")
    request = request.model_copy(update={"set_by_user": set_by_user})
    if may_use_encoders(request, preview, machine):
        names = request.candidates or tuple(model.name for model in candidates_for(preview))
        first = next((name for name in names if encoder_named(name).embeds), names[0])
        return request.replace({"model": first, "family": "encoder", "candidates": names})
    if not (suggestions := suggest_models(preview, machine)):
        raise InputError("No model fits", "None of the recommended models fits this machine.", "Name a smaller one.")
    return request.replace({"model": suggestions[0].model.name})


def suggest_encoders(request: Spec, preview: DataPreview, machine: Machine) -> list[Suggestion]:
    """Return `model=auto` as a suggestion, if it means encoders. Its download is that of the first."""
    if not may_use_encoders(request, preview, machine):
        return []
    note = "The quickest way to a good model of this job"
    listed = ListedModel(name=AUTO_MODEL, size="", license="Apache-2.0 or MIT", note=note)
    first = next(model for model in candidates_for(preview) if model.embeds)
    return [Suggestion(listed, 0, 4 * first.parameters, 60 * BUDGET_MINUTES)]


def suggest_models(preview: DataPreview, machine: Machine) -> list[Suggestion]:
    """Return the recommended model, and then a smaller and a larger one where there are such, by rising size."""
    fitting = sorted(_fitting_models(preview, machine), key=lambda one: one.parameters)
    enough = jobs()[preview.job].enough_parameters if machine.gpus else _ENOUGH_FOR_A_CPU
    quick = [one for one in fitting if one.seconds <= _PATIENCE_SECONDS and one.parameters <= enough]
    if not (chosen := quick[-1:] or fitting[:1]):
        return []
    while len(chosen) < SUGGESTED_COUNT:
        sizes = [one.parameters for one in chosen]
        smaller = [one for one in fitting if one.parameters * _MIN_SIZE_RATIO <= min(sizes)][-1:]
        larger = [one for one in fitting if one.parameters >= _MIN_SIZE_RATIO * max(sizes)][:1]
        if not smaller + larger:
            break
        chosen += smaller + larger
    return [chosen[0], *sorted(chosen[1:SUGGESTED_COUNT], key=lambda one: one.parameters)]


def _fitting_models(preview: DataPreview, machine: Machine) -> Iterator[Suggestion]:
    """Yield the open, dense models that fit whole and suit the machine's precisions."""
    sizes = preview.model_dump(include={"examples", "tokens", "trained_tokens", "longest", "label_count"})
    workload = Workload(**sizes, task=task_of(preview.job), base_chats=True)
    for entry in catalogue():
        facts = entry.facts
        if not entry.is_open or facts.experts:
            continue
        request = Spec.request({"model": entry.name, "objective": preview.objective})
        option = best_option(request, machine, facts, workload.for_objective(request, None))
        if option is None or option.streams_unasked:
            if facts.embedding_parameters < facts.parameters / 4:  # A larger one would not quantise any better.
                return
        elif not (
            is_expected_to_overflow(option.spec, facts) or (entry.suffers_in_4_bits and option.spec.method == "qlora")
        ):
            tables = per_layer_embedding_parameters(facts)
            yield Suggestion(entry, facts.parameters - tables, facts.parameters * facts.stored_width, option.seconds)
