"""A run's figures as curves, for any kind of chart."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.events import Eval, Step
from finetune_engine.runs.state import RunState

_MAX_POINTS = 300


class Curve(NamedTuple):
    steps: NDArray[np.float64]
    values: NDArray[np.float64]

    def smoothed(self) -> "Curve":
        """A running mean over the last twentieth, so that it never shows a value before it was measured."""
        sums, ends = np.concatenate([[0], np.cumsum(self.values)]), np.arange(1, len(self.values) + 1)
        starts = np.maximum(0, ends - np.minimum(max(3, len(ends) // 20), 1 + ends // 4))
        return Curve(self.steps, (sums[ends] - sums[starts]) / (ends - starts))


def curve_of(events: Mapping[int, Step] | Mapping[int, Eval], field: str) -> Curve:
    """Neighbours are averaged once there are more than a chart can draw. What is not finite is left out."""
    pairs = [(step, value) for step, event in events.items() if (value := getattr(event, field)) is not None]
    points = np.array(pairs, np.float64).reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if len(points) > _MAX_POINTS:
        edges = np.linspace(0, len(points), _MAX_POINTS + 1).astype(int)
        points = np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None]
    return Curve(points[:, 0], points[:, 1])


def training_curve(state: RunState) -> Curve:
    return curve_of(state.steps, "loss").smoothed()


def held_out_curve(state: RunState) -> Curve:
    return curve_of(state.evals, "loss")
