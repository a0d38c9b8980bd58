"""The short trials that choose the learning rate: how many there are, how long they run, and at which rates.

The planner costs a search from here, and the engine runs it from here. Nothing depends on the hardware.
"""

from typing import NamedTuple

RATE_FACTORS = (0.25, 0.5, 1, 2, 4)
"""The candidates are these multiples of the planned rate."""
VALIDATION_STEPS = 4
"""A trial is scored on as many examples as this many steps have."""

_FINALISTS = 2
_FINAL_LENGTH = 3
"""The finalists run this many times as long as the first round."""
_SHORTEST_TRIAL = 8
_LONGEST_FIRST_ROUND = 60
_RUN_STEPS_PER_TRIAL_STEP = 160
_FORWARD_COST = 0.5
_MAX_SHARE_OF_RUN = 0.2
_HORIZON_EXPONENT = 1 / 3
"""The best rate falls with about this power of a run's length (Bjorck et al. 2024, who measured 0.32)."""
_MAX_CORRECTION = 4


class Round(NamedTuple):
    """One round of successive halving: this many of the best candidates so far each get a trial of so many steps."""

    candidates: int
    steps: int


def rounds(run_steps: int) -> list[Round]:
    steps = min(max(_SHORTEST_TRIAL, run_steps // _RUN_STEPS_PER_TRIAL_STEP), _LONGEST_FIRST_ROUND)
    return [Round(len(RATE_FACTORS), min(steps, run_steps)), Round(_FINALISTS, min(_FINAL_LENGTH * steps, run_steps))]


def cost_in_steps(run_steps: int) -> float:
    """Return the work of the whole search, in the run's own steps."""
    return sum(one.candidates * (one.steps + VALIDATION_STEPS * _FORWARD_COST) for one in rounds(run_steps))


def is_affordable(run_steps: int) -> bool:
    return cost_in_steps(run_steps) < _MAX_SHARE_OF_RUN * run_steps


def trial_rate(rate: float, trial_steps: int, run_steps: int) -> float:
    """Return the rate at which a trial stands for a whole run at `rate`. Uncorrected, trials would pick too high."""
    correction: float = min((run_steps / trial_steps) ** _HORIZON_EXPONENT, _MAX_CORRECTION)
    return rate * correction
