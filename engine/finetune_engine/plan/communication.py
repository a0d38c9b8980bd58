"""A step that is mostly communication gets a warning, with the batch size that would mend it."""

from dataclasses import replace

from finetune_engine.plan.learning import Choices
from finetune_engine.plan.options import Option, Search

_MAX_COMMUNICATION_SHARE = 0.5
_BATCH_SIZE_FACTORS = (2, 4, 8, 16)
_WORTHWHILE_SPEED_UP = 1.5
_MIN_STEPS_PER_EPOCH = 8
"""A batch size that leaves fewer steps than this is too large for the data, however fast it is."""


def communication_warning(option: Option, search: Search) -> str | None:
    """Return a warning if most of a step is communication. `search` is the one that found the option."""
    share = option.step_time.communication_share
    if share <= _MAX_COMMUNICATION_SHARE or not option.fits or not search.machine.gpus or search.workload.is_assumed:
        return None
    finding = f"Communication takes about {share:.0%} of each step."
    mended = _with_a_larger_batch(option, search)
    if mended is None:
        return f"{finding} No batch_size that suits this data and memory would mend that."
    speed_up = _examples_per_second(mended) / _examples_per_second(option)
    return (
        f"{finding} With --set batch_size={mended.spec.batch_size} it would take "
        f"{mended.step_time.communication_share:.0%}, and training would be {speed_up:.1f} times as fast. "
        "Fewer, larger steps change what is learnt."
    )


def _with_a_larger_batch(option: Option, search: Search) -> Option | None:
    """Return the same set-up at the smallest doubled batch size where communication is at most half of a step.

    Failing that, return the last size that was still clearly faster, if any was. Each size is searched anew, because
    FSDP communicates for every micro-batch: a larger batch helps it only as far as larger micro-batches fit in memory.
    """
    largest = search.workload.training_examples(option.spec) // _MIN_STEPS_PER_EPOCH
    improved: Option | None = None
    for factor in _BATCH_SIZE_FACTORS:
        batch_size = factor * option.spec.batch_size
        if batch_size > largest:
            break
        learning = Choices(search.learning.spec.model_copy(update={"batch_size": batch_size}))
        larger = replace(search, learning=learning).best()
        if not larger.fits:
            break
        if larger.step_time.communication_share <= _MAX_COMMUNICATION_SHARE:
            return larger
        if _examples_per_second(larger) >= _WORTHWHILE_SPEED_UP * _examples_per_second(improved or option):
            improved = larger
    return improved


def _examples_per_second(option: Option) -> float:
    return option.spec.batch_size / option.step_time.total
