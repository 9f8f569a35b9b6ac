"""Tests every pair of a board's rows as `episode_results.pair_up` and `judge` would, but vectorised.

A thousand rows make half a million pairs, which one by one would take minutes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jobs.results import episode_results, statistics
from jobs.results.episode_results import Results
from jobs.results.metrics import METRICS


class Verdicts(NamedTuple):
    beaten: np.ndarray  # (rows, rows) bool: [loser, winner]. An error is a failure here, as it is in a row's value
    through_errors: np.ndarray  # (rows,) bool: it has a loss that only its errors make significant


def judge(rows: Sequence[Results], metric: str) -> Verdicts:
    """Every row must hold the same episodes, each with a value."""
    count = len(rows)
    verdicts = Verdicts(np.zeros((count, count), bool), np.zeros(count, bool))
    if count < 2:
        return verdicts
    value_of = METRICS[metric].value
    values = np.array([[value_of(each[key]) for key in rows[0]] for each in rows])
    errors = np.array([[each[key].outcome == "error" for key in rows[0]] for each in rows])
    a, b = np.triu_indices(count, 1)
    p_values, if_failed, ahead = np.hstack(
        [_against_later(values[at:], errors[at:], metric) for at in range(count - 1)]
    )
    # With this many not yet computed, Holm's correction lets none of them through, whatever their exact values.
    if min(np.isnan(p_values).sum(), np.isnan(if_failed).sum()) * statistics.LEAST_UNBOUNDED >= statistics.ALPHA:
        p_values, if_failed = np.nan_to_num(p_values, nan=1), np.nan_to_num(if_failed, nan=1)
    for pair in np.flatnonzero(np.isnan(p_values) | np.isnan(if_failed)):
        pairing = episode_results.pair_up(rows[a[pair]], rows[b[pair]], metric)
        p_values[pair], if_failed[pair] = pairing.p_value, pairing.p_value_if_errors_failed
    won, hinges = statistics.holm(if_failed) < statistics.ALPHA, episode_results.corrected(p_values, if_failed)[1]
    losers, winners = np.where(ahead < 0, a, b), np.where(ahead < 0, b, a)
    verdicts.beaten[losers[won], winners[won]] = True
    verdicts.through_errors[losers[hinges]] = True
    return verdicts


def _against_later(values: np.ndarray, errors: np.ndarray, metric: str) -> np.ndarray:
    """Tests the first row. Returns (3, later rows): p-value, p-value with errors as failures, summed difference."""
    differences = values[0] - values[1:]
    case, leader = episode_results.stronger_case(differences, errors[0], errors[1:])
    test = METRICS[metric].quick_paired_tests
    p_values = np.where(leader == 0, 1, test(case))
    if_failed, erred = p_values.copy(), (errors[0] | errors[1:]).any(1)
    if_failed[erred] = test(differences[erred])
    return np.stack([p_values, if_failed, differences.sum(1)])
