"""A method takes more GPUs only where they are faster, or are needed for it to fit.

Every choice here goes through the device counts in rising order, and replaces its winner only with one that is no
slower. A larger machine repeats a smaller one's comparisons before it makes its own, so it never gets a slower plan.
"""

import itertools
from dataclasses import dataclass, replace

from finetune_engine.plan.communication import communication_warning
from finetune_engine.plan.numerics import OptimizerLayout
from finetune_engine.plan.options import Option, Search
from finetune_engine.plan.placement import Placement
from finetune_engine.plan.state import SHARDED_STRATEGIES
from finetune_engine.util.units import plural

_WORTH_MORE_GPUS = 1.05
"""More GPUs must be this many times as fast. A smaller gain is not worth their start-up and their cost."""


@dataclass(frozen=True)
class Shortlist:
    """The options that a plan shows for one method. There are two at most."""

    options: list[Option]
    best: Option | None
    """The planner recommends this option. It is None if no option fits."""
    fastest: Option | None


def shortlist(searches: list[Search]) -> Shortlist:
    """Let one method's placements compete. `searches` must be in rising order of devices."""
    tried = _try_placements(searches)
    fitting = [option for option in tried if option.fits]
    best = _winner(fitting, keeps_exactness=True)
    fastest = _winner(fitting, keeps_exactness=False)
    if best and fastest and best.seconds <= fastest.seconds:
        fastest = best

    shown = {_placement(option): option for option in (best, fastest) if option}
    # Where there is room, the list shows both a whole model on each device and a sharded one, even if one does not fit.
    for is_sharded in (False, True):
        family = [option for option in tried if _is_sharded(option) == is_sharded]
        if family and len(shown) < 2 and all(_is_sharded(option) != is_sharded for option in shown.values()):
            winner = _winner([option for option in family if option.fits], keeps_exactness=True)
            option = winner or min(family, key=lambda option: option.memory.total)
            shown[_placement(option)] = option

    search_for = {search.placement: search for search in searches}
    explained = {placement: _explained(option, search_for[placement], tried) for placement, option in shown.items()}
    return Shortlist(
        options=list(explained.values()),
        best=explained[_placement(best)] if best else None,
        fastest=explained[_placement(fastest)] if fastest else None,
    )


def _try_placements(searches: list[Search]) -> list[Option]:
    """Return the best option of each placement, leaving out those whose extra GPUs would bring nothing."""
    tried: list[Option] = []
    latest: dict[str, Option] = {}
    for search in searches:
        fewer = latest.get(search.placement.strategy)
        if fewer is None or _could_improve_on(fewer, search):
            option = search.best()
            latest[search.placement.strategy] = option
            tried.append(option)
    return tried


def _could_improve_on(fewer: Option, search: Search) -> bool:
    """Return whether more GPUs leave fewer examples to the busiest one, or spread a model that is short of memory."""
    spread = fewer.spec.model_copy(update={"devices": search.placement.devices})
    if search.workload.examples_per_device(spread) < search.workload.examples_per_device(fewer.spec):
        return True
    is_short_of_memory = (
        not fewer.fits or fewer.layout > OptimizerLayout.EXACT or bool(fewer.spec.activation_checkpointing)
    )
    return _is_sharded(fewer) and is_short_of_memory


def _winner(fitting: list[Option], keeps_exactness: bool) -> Option | None:
    """Return the fastest option. One that `keeps_exactness` never trades its optimizer's precision for speed."""

    def rank(option: Option) -> tuple[OptimizerLayout, float]:
        return option.layout if keeps_exactness else OptimizerLayout.EXACT, option.seconds

    def beats(challenger: Option, holder: Option) -> bool:
        if keeps_exactness and challenger.layout != holder.layout:
            return challenger.layout < holder.layout and challenger.seconds <= holder.seconds
        return challenger.seconds * _WORTH_MORE_GPUS < holder.seconds

    winner: Option | None = None
    for _, same_count in itertools.groupby(fitting, key=lambda option: option.spec.devices):
        challengers = [option for option in same_count if winner is None or beats(option, winner)]
        winner = min(challengers, key=rank, default=winner)
    return winner


def _explained(option: Option, search: Search, tried: list[Option]) -> Option:
    """Return the option with its reason for leaving GPUs idle, and its warning about communication."""
    if (
        option.fits
        and "devices" in option.choices
        and option.spec.devices < search.machine.matching_gpu_count
        and search.machine.gpus
    ):
        taken = f"Uses {option.spec.devices} of the {search.machine.matching_gpu_count} GPUs."
        option = replace(option, choices=option.choices | {"devices": f"{taken} {_why_not_more(option, tried)}"})
    if warning := communication_warning(option, search):
        option = replace(option, warnings=[warning, *option.warnings])
    return option


def _why_not_more(option: Option, tried: list[Option]) -> str:
    """Return the sentence that says why the option does not take more GPUs."""
    wider = [
        other
        for other in tried
        if other.spec.devices > option.spec.devices and _is_sharded(other) == _is_sharded(option)
    ]
    if not wider:
        return f"More would not shorten a step of {plural(option.spec.batch_size, 'example')}."
    rival = min((other for other in wider if other.fits), key=lambda other: other.seconds, default=None)
    if rival is None:
        return f"It does not fit on {wider[0].spec.devices}. {wider[0].why_it_does_not_fit}"
    on_more = f"On {rival.spec.devices}"
    if rival.seconds > option.seconds * _WORTH_MORE_GPUS:
        return (
            f"{on_more} it would take {rival.seconds / option.seconds:.1f} times as long, "
            f"with {rival.step_time.communication_share:.0%} of each step spent on communication."
        )
    if rival.layout > option.layout:
        return f"{on_more} it would fit only with a less exact optimizer."
    return f"{on_more} it would take about as long."


def _placement(option: Option) -> Placement:
    return Placement(option.spec.strategy, option.spec.devices)


def _is_sharded(option: Option) -> bool:
    return option.spec.strategy in SHARDED_STRATEGIES
