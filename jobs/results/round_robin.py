"""Every pair of a board's rows, judged as `scenes.pair_up` and `scenes.judge` would, but a row at a time.

A thousand rows make half a million pairs, which one by one would take minutes.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jobs.results import scenes, statistics
from jobs.results.scenes import Scenes

_ABSENT, _UNKNOWN = -1, 0  # in place of a start's number


class Verdicts(NamedTuple):
    beaten: np.ndarray  # (rows, rows) bool: [loser, winner]
    spared: np.ndarray  # (rows,) bool: unbeaten by some row only because its errors are no win for that row


class _Table(NamedTuple):
    """Each is (rows, scenes)."""

    values: np.ndarray
    errors: np.ndarray
    starts: np.ndarray


def judge(played: Sequence[Scenes], metric: str) -> Verdicts:
    """Every two of `played` must share a scene."""
    count = len(played)
    verdicts = Verdicts(np.zeros((count, count), bool), np.zeros(count, bool))
    if count < 2:
        return verdicts
    table, (a, b) = _table(played, metric), np.triu_indices(count, 1)
    p_values, if_failed, leader, ahead = np.hstack([_against_later(table, row, metric) for row in range(count - 1)])
    # With this many left open, Holm's correction lets none of them through, whatever their exact values.
    if min(np.isnan(p_values).sum(), np.isnan(if_failed).sum()) * statistics.LEAST_UNBOUNDED >= statistics.ALPHA:
        p_values, if_failed = np.nan_to_num(p_values, nan=1), np.nan_to_num(if_failed, nan=1)
    for pair in np.flatnonzero(np.isnan(p_values) | np.isnan(if_failed)):
        pairing = scenes.pair_up(played[a[pair]], played[b[pair]], metric)
        p_values[pair], if_failed[pair] = pairing.p_value, pairing.p_value_if_errors_failed
    adjusted, hinges = scenes.corrected(p_values, if_failed)
    won = adjusted < statistics.ALPHA
    verdicts.beaten[np.where(leader > 0, b, a)[won], np.where(leader > 0, a, b)[won]] = True
    verdicts.spared[np.where(ahead < 0, a, b)[hinges]] = True
    return verdicts


def _table(played: Sequence[Scenes], metric: str) -> _Table:
    shared = [key for key, rows in Counter(key for each in played for key in each).items() if rows > 1]
    columns, shape = {key: place for place, key in enumerate(shared)}, (len(played), len(shared))
    table = _Table(np.zeros(shape), np.zeros(shape, bool), np.full(shape, _ABSENT, np.int32))
    numbers = {"": _UNKNOWN}
    for row, each in enumerate(played):
        where, results = zip(*((columns[key], result) for key, result in each.items() if key in columns), strict=True)
        table.values[row, where] = [result.value(metric) for result in results]
        table.errors[row, where] = [result.outcome == "error" for result in results]
        table.starts[row, where] = [numbers.setdefault(result.start_hash, len(numbers)) for result in results]
    return table


def _against_later(table: _Table, row: int, metric: str) -> np.ndarray:
    """(4, later rows): the p-value, the same had errors been failures, the leader, and the summed difference."""
    values, errors, starts = (each[row:, table.starts[row] != _ABSENT] for each in table)
    ours, theirs = starts[0], starts[1:]
    paired = (theirs != _ABSENT) & ((theirs == ours) | (theirs == _UNKNOWN) | (ours == _UNKNOWN))
    differences = (values[0] - values[1:]) * paired
    case, leader = scenes.stronger_case(differences, errors[0], errors[1:])
    test = _mcnemar if metric == scenes.SUCCESS else statistics.sign_flip_bound
    p_values = np.where(leader == 0, 1, test(case))
    if_failed, erred = p_values.copy(), ((errors[0] | errors[1:]) & paired).any(1)
    if_failed[erred] = test(differences[erred])
    return np.stack([p_values, if_failed, leader, differences.sum(1)])


def _mcnemar(differences: np.ndarray) -> np.ndarray:
    return statistics.mcnemars((differences > 0).sum(1), (differences < 0).sum(1))
