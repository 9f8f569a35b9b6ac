"""Textbook intervals and tests. docs/statistics.md says which is used where."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import special  # scipy.stats would add a second and 50 MB to the web process

ALPHA = 0.05
POWER = 0.8

Interval = tuple[float, float]

_Z = float(special.ndtri(1 - ALPHA / 2))
_EXACT_UP_TO = 16  # differences; 2¹⁶ sign patterns
_RESAMPLES = 10_000
LEAST_UNBOUNDED = min(2 / 2**_EXACT_UP_TO, 1 / (1 + _RESAMPLES))  # the smallest p-value where `sign_flip_bound` is NaN


def wilson(successes: int, trials: int) -> Interval:
    if not trials:
        return 0.0, 1.0
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return 0.0 if successes == 0 else centre - half, 1.0 if successes == trials else centre + half


def score_interval(scores: np.ndarray) -> Interval:
    """For a mean score: Agresti and Coull's adjustment, which adds two observations at each bound."""
    return _adjusted_t(scores, (0.0, 1.0), added=2)


def paired_score_interval(differences: np.ndarray) -> Interval:
    """For a mean difference of scores: Bonett and Price's adjustment, which adds one observation at each bound."""
    return _adjusted_t(differences, (-1.0, 1.0), added=1)


def _adjusted_t(values: np.ndarray, bounds: Interval, added: int) -> Interval:
    """Plain Student's t is far too narrow when a sample happens to miss the rare values at the other end."""
    lowest, highest = min(bounds[0], values.min()), max(bounds[1], values.max())  # a plug-in may score beyond them
    padded = np.concatenate([values, np.repeat([lowest, highest], added)])
    half = special.stdtrit(len(padded) - 1, 1 - ALPHA / 2) * padded.std(ddof=1) / math.sqrt(len(padded))
    low, high = min(values.mean(), padded.mean() - half), max(values.mean(), padded.mean() + half)
    return float(max(lowest, low)), float(min(highest, high))


def exact_mean(values: np.ndarray) -> float:
    """The same for any order of the values, and just their value if they are equal."""
    return float(np.clip(math.fsum(values.tolist()) / len(values), values.min(), values.max()))


def t_interval(values: np.ndarray) -> Interval | None:
    """Student's, for the mean of values without bounds. One value says nothing of their spread."""
    if (count := len(values)) < 2:
        return None
    mean = exact_mean(values)
    length = math.hypot(*(values - mean).tolist())  # squares could underflow
    standard_error = length / math.sqrt(count * (count - 1))
    half = float(special.stdtrit(count - 1, 1 - ALPHA / 2)) * standard_error
    return mean - half, mean + half


def paired_rate_interval(only_a: int, only_b: int, pairs: int) -> Interval:
    """For rate A − rate B on shared episodes: Bonett and Price's adjusted Wald interval."""
    a, b = (only_a + 1) / (pairs + 2), (only_b + 1) / (pairs + 2)
    half = _Z * math.sqrt((a + b - (a - b) ** 2) / (pairs + 2))
    observed = (only_a - only_b) / pairs
    return max(-1.0, min(observed, a - b - half)), min(1.0, max(observed, a - b + half))


def mcnemar(only_a: np.ndarray | int, only_b: np.ndarray | int) -> np.ndarray:
    """Exact and two-sided, element by element."""
    return np.minimum(1.0, 2 * special.bdtr(np.minimum(only_a, only_b), only_a + only_b, 0.5))


def sign_flip_bound(differences: np.ndarray) -> np.ndarray:
    """Along the last axis, the p-values of `sign_flip_test` that need no counting of patterns, and NaN for the rest.

    Hoeffding's bound is a valid p-value too, and reaches below what resampling can resolve.
    """
    observed, squares = np.abs(differences.sum(-1)) * (1 - 1e-9), (differences**2).sum(-1)
    bound = 2 * np.exp(-(observed**2) / (2 * np.maximum(squares, np.finfo(float).tiny)))
    return np.where((np.count_nonzero(differences, -1) > _EXACT_UP_TO) & (bound < 1 / _RESAMPLES), bound, np.nan)


def sign_flip_test(differences: np.ndarray) -> float:
    """The two-sided paired permutation test on the mean difference."""
    sizes = np.sort(np.abs(differences[differences != 0]))  # sorted, so the order of episodes has no effect
    observed = abs(differences.sum()) * (1 - 1e-9)
    if len(sizes) <= _EXACT_UP_TO:
        signs = 1 - 2 * (np.arange(2 ** len(sizes))[:, None] >> np.arange(len(sizes)) & 1)
        return float(np.mean(np.abs(signs @ sizes) >= observed))
    if not math.isnan(bound := float(sign_flip_bound(differences))):
        return bound
    random, sums = np.random.default_rng(0), np.zeros(_RESAMPLES)
    for block in np.array_split(sizes, -(-len(sizes) // 256)):
        sums += (1 - 2 * random.integers(0, 2, (_RESAMPLES, len(block)), np.int8)) @ block
    return (1 + int(np.sum(np.abs(sums) >= observed))) / (1 + _RESAMPLES)


def unpaired_test(strata: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Fisher's exact test between two samples, stratified, on which values lie above the mean of their stratum.

    For success, those are the successes.
    """
    chances, observed = np.ones(1), 0
    for one, other in strata:
        both = np.concatenate([one, other])
        above = both > both.mean()
        counts = np.arange(above.sum() + 1)  # of those that could have fallen to `one`
        ways = _log_choose(len(one), counts) + _log_choose(len(other), counts[::-1])
        chances = np.convolve(chances, special.softmax(ways))
        observed += int(above[: len(one)].sum())
    return min(1.0, float(chances[chances <= chances[observed] * (1 + 1e-7)].sum()))


def _log_choose(total: int, counts: np.ndarray) -> np.ndarray:
    return special.gammaln(total + 1) - special.gammaln(counts + 1) - special.gammaln(total - counts + 1)


def holm(p_values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Adjusted p-values, in the order given."""
    values = np.asarray(p_values, float)
    order, adjusted = np.argsort(values), np.empty(len(values))
    adjusted[order] = np.maximum.accumulate(np.minimum(1, np.arange(len(values), 0, -1) * values[order]))
    return adjusted


def pairs_to_detect(difference: float, mean_square: float) -> int:
    """Pairs that find a true mean difference with POWER at ALPHA, given the mean squared difference.

    For success, `mean_square` is the share of episodes that flip, and this is Connor's formula for McNemar's test,
    plus the usual continuity correction because the exact test is conservative.
    """
    spread = math.sqrt(max(mean_square - difference**2, 0))
    root = (_Z * math.sqrt(mean_square) + float(special.ndtri(POWER)) * spread) / abs(difference)
    return math.ceil(root**2 + 2 / abs(difference))
