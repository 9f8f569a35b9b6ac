"""What several conditions each cost against one control, on paired episodes.

Tests and intervals share Bonferroni's correction, so an interval leaves out 0 exactly when its test is significant.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from jobs.results import statistics
from jobs.results.metrics import METRICS, Success
from jobs.results.statistics import ALPHA, Interval

_MOST_PERMUTED = 500  # differences. Beyond that, resampling is slow and Student's t is as good
_SCORES = np.linspace(-6, 6, 481)  # a quadrature over quantiles, which is dense in their tails
_QUANTILES, _WEIGHTS = special.ndtr(_SCORES), special.softmax(-(_SCORES**2) / 2)
_BISECTIONS = 18


@dataclass(frozen=True)
class Effect:
    drop: float | None  # the mean of control − condition; None without pairs
    interval: Interval | None  # those of all conditions hold together, with 95% confidence
    p_value: float  # corrected

    @property
    def significant(self) -> bool:
        return self.p_value < ALPHA


def effect(differences: np.ndarray, metric: str, conditions: int) -> Effect:
    """`differences` are control − condition, pair by pair. `conditions` is how many are tested in all."""
    if not len(differences):
        return Effect(None, None, 1.0)
    rules, alpha = METRICS[metric], ALPHA / conditions
    interval: Interval | None
    if isinstance(rules, Success):
        lost, won, pairs = int(np.sum(differences > 0)), int(np.sum(differences < 0)), len(differences)
        p_value = float(statistics.mcnemar(lost, won))
        interval = _lower_limit(lost, won, pairs, alpha / 2), 0.0 - _lower_limit(won, lost, pairs, alpha / 2)
    else:
        p_value, interval = _student(differences, alpha, padded=rules.bounded)
        if np.count_nonzero(differences) <= _MOST_PERMUTED:
            p_value = max(p_value, rules.paired_test(differences))
    if interval and p_value >= alpha:
        interval = min(interval[0], 0.0), max(interval[1], 0.0)
    return Effect(rules.mean(differences), interval, min(1.0, conditions * p_value))


@lru_cache(4096)
def _lower_limit(lost: int, won: int, pairs: int, tail: float) -> float:
    """Fay and Lumbard's melded limit, which agrees with the exact McNemar test.

    The drop is the share of pairs that flip, times twice the share of flips that are losses, less one.
    """
    flips = lost + won
    positive = statistics.mcnemar(lost, won) < 2 * tail and lost > won
    if positive:
        flipping = special.betaincinv(flips, pairs - flips + 1, _QUANTILES)
    else:
        flipping = special.betaincinv(flips + 1, pairs - flips, _QUANTILES) if flips < pairs else np.ones(1)
    if not lost:  # every flip may be a win
        return -float(special.betaincinv(flips + 1, pairs - flips, 1 - tail)) if flips < pairs else -1.0
    low, high = (0.0, 1.0) if positive else (-1.0, 0.0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        below = np.sum(_WEIGHTS * special.betainc(lost, won + 1, np.clip((middle / flipping + 1) / 2, 0, 1)))
        low, high = (middle, high) if below < tail else (low, middle)
    return (low + high) / 2


def _student(differences: np.ndarray, alpha: float, *, padded: bool) -> tuple[float, Interval | None]:
    """The p-value and the interval. Scores get one more pair at each bound, as in `paired_score_interval`."""
    lowest, highest = min(-1.0, differences.min()), max(1.0, differences.max())
    values = np.concatenate([differences, [lowest, highest]]) if padded else differences
    if (count := len(values)) < 2:
        return 1.0, None
    centre, observed = statistics.exact_mean(values), statistics.exact_mean(differences)
    standard_error = math.hypot(*(values - centre)) / math.sqrt(count * (count - 1))
    half = float(special.stdtrit(count - 1, 1 - alpha / 2)) * standard_error
    p_value = 2 * special.stdtr(count - 1, -abs(centre) / standard_error) if standard_error else float(not centre)
    low, high = min(observed, centre - half), max(observed, centre + half)
    if padded:
        low, high = max(lowest, low), min(highest, high)
    return float(p_value) if centre * observed > 0 else 1.0, (float(low), float(high))
