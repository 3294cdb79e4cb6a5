"""95% intervals for accuracies, and for the difference between two on the same questions."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from scipy import stats

_Z = float(stats.norm.ppf(0.975))


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def proportion(outcomes: Sequence[bool]) -> Estimate:
    """With Wilson's interval."""
    interval = stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return Estimate(sum(outcomes) / len(outcomes), float(interval.low), float(interval.high))


def paired_change(sets: Sequence[Sequence[tuple[bool, bool]]]) -> Estimate:
    """The change in accuracy, averaged over sets of (before, after) outcomes.

    Each set has Bonett and Price's adjusted Wald interval, which keeps its width when few
    answers change. The sets are independent, so their variances add.
    """
    change = centre = variance = 0.0
    for pairs in sets:
        gained = sum(after and not before for before, after in pairs)
        lost = sum(before and not after for before, after in pairs)
        size = len(pairs) + 2
        change += (gained - lost) / len(pairs)
        centre += (gained - lost) / size
        variance += ((gained + lost + 2) / size - ((gained - lost) / size) ** 2) / size
    low, high = ((centre + sign * _Z * sqrt(variance)) / len(sets) for sign in (-1, 1))
    return Estimate(change / len(sets), max(low, -1.0), min(high, 1.0))
