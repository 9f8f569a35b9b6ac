"""The corrected tests and intervals of a stress test."""

import numpy as np
import pytest
from scipy import stats

from jobs.results.effects import effect

TESTS = pytest.mark.parametrize("tests", [100, pytest.param(2000, marks=pytest.mark.slow)])


def differences(lost, won, pairs):
    return np.repeat([1.0, -1.0, 0.0], [lost, won, pairs - lost - won])


@pytest.mark.parametrize(("lost", "won", "pairs"), [(36, 0, 80), (3, 2, 80), (0, 0, 20), (1, 9, 10), (20, 0, 20)])
def test_the_test_is_scipys_and_the_interval_is_that_of_drawing_from_its_definition(lost, won, pairs):
    found, random, flips = effect(differences(lost, won, pairs), "success", 4), np.random.default_rng(0), lost + won
    assert found.p_value == pytest.approx(min(1, 4 * stats.binomtest(lost, flips).pvalue) if flips else 1)

    def beta(a, b):
        return random.beta(a, b, 200_000) if a and b else np.full(200_000, float(a > 0))

    def lower(lost, won):
        side = 2 * beta(lost, won + 1) - 1
        melded = side * np.where(side > 0, beta(flips, pairs - flips + 1), beta(flips + 1, pairs - flips))
        return np.quantile(melded, 0.025 / 4)

    assert found.interval == pytest.approx((lower(lost, won), -lower(won, lost)), abs=0.006)


def test_an_interval_leaves_out_zero_exactly_when_its_test_is_significant():
    random = np.random.default_rng(0)
    cases = [("success", differences(lost, won, 24)) for lost in range(18) for won in range(6)]
    for metric, size in (("score", 1), ("return", 300)):
        cases += [(metric, size * np.clip(random.normal(shift, 0.3, 12), -1, 1)) for shift in np.linspace(-1, 1, 60)]
        cases += [(metric, np.full(count, size * value)) for count in (2, 5, 12) for value in (0, 0.5)]
    found = [effect(each, metric, 7) for metric, each in cases]
    assert 50 < sum(each.significant for each in found) < len(found) - 50
    for each in found:
        assert each.interval[0] <= each.drop <= each.interval[1]
        assert each.significant == (each.interval[0] > 0 or each.interval[1] < 0)


def simulate(metric, pairs, rate, correlation, conditions, tests, shift=0.0):
    """The shares of tests with any significant condition, and in which all intervals hold the true drop."""
    random, alarms, covered = np.random.default_rng(pairs), 0, 0
    truth = {"success": rate - stats.norm.cdf(stats.norm.ppf(rate) - shift), "score": 0, "return": 0}[metric]
    for _ in range(tests):
        own = random.normal(size=(1 + conditions, pairs))
        skill = stats.norm.ppf(rate) + correlation**0.5 * random.normal(size=pairs) + (1 - correlation) ** 0.5 * own
        skill[1:] -= shift
        values = {"success": 1.0 * (skill > 0), "score": np.clip(skill, 0, 1), "return": -np.exp(-skill)}[metric]
        found = [effect(values[0] - each, metric, conditions) for each in values[1:]]
        alarms += any(each.significant for each in found)
        covered += all(each.interval[0] <= truth <= each.interval[1] for each in found)
    print(
        f"{metric}, {pairs} pairs, {conditions} conditions: {alarms / tests:.1%} found, {covered / tests:.1%} covered"
    )
    return alarms / tests, covered / tests


@TESTS
@pytest.mark.parametrize("correlation", [0, 0.8])
@pytest.mark.parametrize(
    ("metric", "pairs", "rate", "conditions"),
    [
        ("success", 20, 0.5, 1),
        ("success", 80, 0.9, 28),
        ("success", 80, 0.5, 28),
        pytest.param("success", 400, 0.3, 5, marks=pytest.mark.slow),
        pytest.param("success", 400, 0.5, 1, marks=pytest.mark.slow),
        ("score", 12, 0.7, 3),
        ("return", 12, 0.5, 3),
    ],
)
def test_a_policy_that_nothing_affects_seldom_gets_any_finding(metric, pairs, rate, conditions, correlation, tests):
    alarms, covered = simulate(metric, pairs, rate, correlation, conditions, tests)
    assert alarms <= 0.05 and covered >= 0.95


@TESTS
@pytest.mark.parametrize(("pairs", "shift"), [(20, 1.5), (80, 0.5)])
def test_the_intervals_of_real_drops_hold_together(pairs, shift, tests):
    alarms, covered = simulate("success", pairs, 0.95, 0.5, 10, tests, shift)
    assert alarms > 0.1 and covered >= 0.95
