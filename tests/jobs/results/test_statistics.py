"""Against known values, SciPy's own implementations, and simulation."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jobs.results import leaderboard, statistics
from jobs.results.episode_results import Result, pair_up


def scenes_of(values):
    """A value is a score, and 1 is also a success; None is an error."""
    outcomes = ["error" if value is None else "success" if value == 1 else "failure" for value in values]
    return {
        ("task", "test", 0, index): Result(index, outcome, value, 1, str(index), False, None, None)
        for index, (outcome, value) in enumerate(zip(outcomes, values, strict=True))
    }


def test_known_values():
    assert statistics.wilson(9, 10) == pytest.approx((0.5958, 0.9821), abs=5e-5)
    assert statistics.wilson(0, 10) == pytest.approx((0, 0.2775), abs=5e-5)
    pairing = pair_up(scenes_of([1] * 40 + [0] * 10), scenes_of([1] * 46 + [0] * 4), "success")
    assert (pairing.p_value, pairing.leader, len(pairing.won_by_b)) == (0.03125, -1, 6)
    assert statistics.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


@given(st.integers(0, 300), st.integers(1, 300))
def test_wilson_and_mcnemar_agree_with_scipy(a, b):
    reference = stats.binomtest(a, a + b)
    assert statistics.wilson(a, a + b) == pytest.approx(tuple(reference.proportion_ci(method="wilson")))
    assert statistics.mcnemar(a, b) == pytest.approx(reference.pvalue)


@pytest.mark.parametrize(
    ("size", "shift", "tolerance"), [(3, 1, 1e-9), (12, 0.5, 1e-9), (60, 0.2, 0.015), (60, 3, 1e-4)]
)
def test_the_permutation_test_agrees_with_scipy(size, shift, tolerance):
    differences = np.random.default_rng(size).normal(shift, 1, size)
    reference = stats.permutation_test((differences,), np.mean, permutation_type="samples", n_resamples=50_000, rng=0)
    assert statistics.sign_flip_test(differences) == pytest.approx(reference.pvalue, abs=tolerance)


def test_score_intervals_cover_94_percent_on_average_lopsided_scores_included():
    random, single, paired = np.random.default_rng(0), [], []
    for size in (10, 20, 80):
        for a, b in [(2, 2), (0.2, 0.2), (5, 1), (0.97, 0.03), (0.02, 0.98)]:
            draws, mean = random.beta(a, b, (400, size)), a / (a + b)
            low, high = np.array([statistics.score_interval(scores) for scores in draws]).T
            single.append(np.mean((low <= mean) & (mean <= high)))
            differences = draws - random.beta(0.99, 0.01, draws.shape)
            low, high = np.array([statistics.paired_score_interval(each) for each in differences]).T
            paired.append(np.mean((low <= mean - 0.99) & (mean - 0.99 <= high)))
    print(f"mean coverage {np.mean(single):.2%}, least {min(single):.2%}")
    print(f"paired: mean coverage {np.mean(paired):.2%}, least {min(paired):.2%}")
    assert min(np.mean(single), np.mean(paired)) >= 0.94


def test_t_intervals_cover_95_percent_of_normal_returns_and_less_of_lopsided_ones():
    """Prints the figures of docs/statistics.md."""
    random = np.random.default_rng(0)
    shapes = {
        "normal": (lambda size: random.normal(-150, 40, size), -150),
        "exponential": (lambda size: -random.exponential(100, size), -100),
        "a fall in one of ten": (lambda size: random.normal(0, 10, size) - 1000 * (random.random(size) < 0.1), -100),
    }
    coverage = {}
    for name, (draw, mean) in shapes.items():
        for size in (10, 20, 80):
            low, high = np.array([statistics.t_interval(returns) for returns in draw((2000, size))]).T
            coverage[name, size] = np.mean((low <= mean) & (mean <= high))
            print(f"returns, {name}, n={size}: coverage {coverage[name, size]:.1%}")
    assert all(0.935 <= coverage["normal", size] <= 0.965 for size in (10, 20, 80))
    assert min(coverage[name, 80] for name in shapes) >= 0.88


def test_with_many_scores_the_interval_is_students():
    scores = np.random.default_rng(0).beta(2, 2, 2000)
    expected = tuple(stats.ttest_1samp(scores, 0).confidence_interval())
    assert statistics.score_interval(scores) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("trials", [20, 50, 80, 200, 500])
def test_intervals_cover_94_percent_on_average_high_rates_included(trials):
    random = np.random.default_rng(trials)
    intervals = np.array([statistics.wilson(successes, trials) for successes in range(trials + 1)])
    coverage = []
    for rate in [*np.arange(0.05, 0.96, 0.05), 0.96, 0.97, 0.98, 0.99]:
        low, high = intervals[random.binomial(trials, rate, 20_000)].T
        coverage.append(np.mean((low <= rate) & (rate <= high)))
    print(f"n={trials}: mean coverage {np.mean(coverage):.2%}, least {min(coverage):.2%}")
    assert np.mean(coverage) >= 0.94


def test_the_paired_interval_covers_94_percent_on_average():
    random, coverage = np.random.default_rng(0), []
    for pairs in (20, 80, 400):
        for only_a, only_b in [(0.01, 0.01), (0.04, 0.0), (0.1, 0.1), (0.2, 0.05), (0.4, 0.3), (0.9, 0.01)]:
            draws = random.multinomial(pairs, [only_a, only_b, 1 - only_a - only_b], 2000)
            low, high = np.array([statistics.paired_rate_interval(a, b, pairs) for a, b, _ in draws]).T
            coverage.append(np.mean((low <= only_a - only_b) & (only_a - only_b <= high)))
    print(f"mean coverage {np.mean(coverage):.2%}, least {min(coverage):.2%}")
    assert np.mean(coverage) >= 0.94


@pytest.mark.parametrize(
    ("metric", "policies", "size", "rate", "errors"),
    [
        ("success", 2, 80, 0.5, 0),
        pytest.param("success", 2, 400, 0.7, 0, marks=pytest.mark.slow),
        pytest.param("success", 2, 200, 0.97, 0, marks=pytest.mark.slow),
        pytest.param("success", 5, 200, 0.6, 0, marks=pytest.mark.slow),
        ("success", 2, 200, 0.6, 0.2),
        ("score", 3, 10, 0.5, 0),
    ],
)
def test_equal_policies_are_separated_at_most_5_percent_of_the_time(metric, policies, size, rate, errors):
    """Uses the leaderboard's ranking. Initial states differ in difficulty, and only the first policy has errors."""
    random, boards = np.random.default_rng(size), 1500
    run = SimpleNamespace(status="succeeded", fingerprint={"tasks": ["task"]}, policy="p", execution={}, perturb="")
    separated = 0
    for _ in range(boards):
        chances = random.beta(4 * rate, 4 * (1 - rate), size)
        draws = random.random((policies, size))
        values = (draws < chances if metric == "success" else draws * chances).astype(float).tolist()
        values[0] = [
            None if lost else value for value, lost in zip(values[0], random.random(size) < errors, strict=True)
        ]
        rows = leaderboard.rank([leaderboard.Row([run], scenes_of(each), metric, "all") for each in values])
        separated += any(row.beaten_by and not row.beaten_through_errors for row in rows)
    print(f"{metric}, {policies} policies, {size} episodes, rate {rate}, errors {errors}: {separated / boards:.2%}")
    assert separated / boards <= 0.05


@pytest.mark.parametrize(("only_a", "only_b"), [(0.05, 0.0), (0.15, 0.05), (0.3, 0.1), (0.125, 0.075)])
def test_the_advised_number_of_episodes_has_about_the_promised_power(only_a, only_b):
    pairs = statistics.pairs_to_detect(only_a - only_b, only_a + only_b)
    draws = np.random.default_rng(0).multinomial(pairs, [only_a, only_b, 1 - only_a - only_b], 4000)
    assert 0.79 <= np.mean([statistics.mcnemar(a, b) < 0.05 for a, b, _ in draws]) <= 0.95
