"""95% intervals for accuracies, and for the difference between two on the same questions."""

from collections.abc import Sequence
from math import nan, sqrt
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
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


def change_over_seeds(
    sets: Sequence[Float[np.ndarray, "seed question"]], accuracy: bool = False
) -> Estimate:
    """The mean of paired changes, averaged over sets. One seed gives no interval.

    The variance between seeds and that between questions add, which errs on the wide side, and
    the degrees of freedom are Welch and Satterthwaite's. For an `accuracy`, a gained and a lost
    answer join each set's variance, as in `paired_change`, so that no change is never certain.
    """
    by_seed = np.mean([changes.mean(1) for changes in sets], 0)
    mean = float(by_seed.mean())
    if len(by_seed) < 2:
        return Estimate(mean, nan, nan)
    by_question = [np.append(changes.mean(0), [1, -1] * accuracy) for changes in sets]
    samples = [by_seed, *(sample / len(sets) for sample in by_question if len(sample) > 1)]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if not variances.any():
        return Estimate(mean, mean, mean)
    freedom = variances.sum() ** 2 / (variances**2 / [len(s) - 1 for s in samples]).sum()
    margin = float(stats.t.ppf(0.975, freedom)) * sqrt(variances.sum())
    bound = 1.0 if accuracy else np.inf
    return Estimate(mean, max(mean - margin, -bound), min(mean + margin, bound))
