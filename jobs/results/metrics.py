"""What a benchmark can rank by: each metric's values, intervals and tests, and how its figures are written."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from jobs.models import Run
from jobs.results import rounding, statistics
from jobs.results.statistics import Interval


class Ending(Protocol):
    """How an episode ended: an `Episode`, or its `Result`."""

    @property
    def outcome(self) -> str: ...
    @property
    def score(self) -> float | None: ...
    @property
    def total_reward(self) -> float | None: ...


class Metric(ABC):
    """Higher is better. The defaults suit a metric from 0 to 1."""

    name: str
    title: str
    unit: str  # in the heading of a report's column
    sort = "score"  # the order of the episode grid that has the worst first
    column: str | None = None  # of `Episode`, that holds its value. Success is an outcome
    reward: str  # what GRPO maximises by default
    # It runs from 0 to 1, so an error can count as the worst value, and benchmarks share a scale. Without bounds, an
    # error has no value, and an episode that did not succeed need not have failed at anything.
    bounded = True

    @abstractmethod
    def value(self, ending: Ending) -> float:
        """NaN unless `has_value`."""

    def has_value(self, ending: Ending) -> bool:
        return True

    def mean(self, values: np.ndarray) -> float:
        return float(values.mean())

    @abstractmethod
    def interval(self, values: np.ndarray) -> Interval | None: ...

    @abstractmethod
    def paired_interval(self, differences: np.ndarray) -> Interval | None: ...

    def paired_test(self, differences: np.ndarray) -> float:
        return statistics.sign_flip_test(differences)

    def quick_paired_tests(self, differences: np.ndarray) -> np.ndarray:
        """`paired_test` of each line of (pairs of rows, episodes), or NaN where that would be slow."""
        return statistics.sign_flip_bound(differences)

    def same(self, one: float, other: float) -> bool:
        """Whether the values of two episodes differ by no more than a simulator's rounding."""
        return abs(one - other) <= 1e-6

    def tie_key(self, mean: float) -> float:
        """Equal for the rows that share a place. Sums in another order may differ in their last bits."""
        return float(np.round(mean, 12))

    def smallest_gap(self, mean_square: float) -> float:
        """A replication is never sized for less. `mean_square` is that of the paired differences."""
        return 0.05

    def pairs_to_detect(self, gap: float, mean_square: float) -> int:
        return statistics.pairs_to_detect(gap, max(mean_square, gap**2))

    def axis(self, values: Iterable[float]) -> Interval:
        """The ends of a scale that shows these values."""
        return 0.0, 1.0

    @abstractmethod
    def text(self, value: float, extra_digits: int = 0) -> str: ...

    @abstractmethod
    def figure(self, value: float) -> str:
        """For a report, whose heading has the unit."""

    def amount(self, difference: float) -> str:
        """A difference or a standard deviation, without its unit."""
        return self.figure(difference)

    def interval_text(self, low: float, high: float) -> str:
        return f"{self.text(low).removesuffix('%')}–{self.text(high)}"

    @abstractmethod
    def gap_in_words(self, gap: float) -> str: ...


class Success(Metric):
    name, title, unit, reward = "success", "Success", "%", "success"

    def value(self, ending: Ending) -> float:
        return float(ending.outcome == "success")

    def interval(self, values: np.ndarray) -> Interval:
        return statistics.wilson(int(values.sum()), len(values))

    def paired_interval(self, differences: np.ndarray) -> Interval:
        return statistics.paired_rate_interval(
            int(np.sum(differences > 0)), int(np.sum(differences < 0)), len(differences)
        )

    def paired_test(self, differences: np.ndarray) -> float:
        return float(self.quick_paired_tests(differences))

    def quick_paired_tests(self, differences: np.ndarray) -> np.ndarray:
        return statistics.mcnemar((differences > 0).sum(-1), (differences < 0).sum(-1))

    def pairs_to_detect(self, gap: float, mean_square: float) -> int:
        return statistics.pairs_to_detect(gap, max(mean_square, gap))  # at least that share of episodes must flip

    def text(self, value: float, extra_digits: int = 0) -> str:
        return f"{rounding.percentage(value, extra_digits)}%"

    def figure(self, value: float) -> str:
        return str(rounding.percentage(value, 1))

    def amount(self, difference: float) -> str:
        return str(rounding.fixed(100 * difference, 1))

    def gap_in_words(self, gap: float) -> str:
        return f"{rounding.significant(100 * gap, 3)} points"


class Score(Metric):
    name, title, unit, reward = "score", "Score", "score", "score"
    column = "score"

    def value(self, ending: Ending) -> float:
        return ending.score or 0.0

    def interval(self, values: np.ndarray) -> Interval:
        return statistics.score_interval(values)

    def paired_interval(self, differences: np.ndarray) -> Interval:
        return statistics.paired_score_interval(differences)

    def text(self, value: float, extra_digits: int = 0) -> str:
        return str(rounding.fixed(value, 2 + extra_digits))

    def figure(self, value: float) -> str:
        return self.text(value, 1)

    def gap_in_words(self, gap: float) -> str:
        return f"{rounding.significant(gap, 3)} in score"


class Return(Metric):
    """The sum of an episode's rewards. It has any sign and any size, so nothing here may depend on its unit."""

    name, title, unit, reward, sort = "return", "Mean return", "return", "simulator", "return"
    bounded, column = False, "total_reward"

    def value(self, ending: Ending) -> float:
        return math.nan if ending.outcome == "error" or ending.total_reward is None else ending.total_reward

    def has_value(self, ending: Ending) -> bool:
        return not math.isnan(self.value(ending))

    def mean(self, values: np.ndarray) -> float:
        return statistics.exact_mean(values)

    def interval(self, values: np.ndarray) -> Interval | None:
        return statistics.t_interval(values)

    def paired_interval(self, differences: np.ndarray) -> Interval | None:
        return statistics.t_interval(differences)

    def same(self, one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=1e-6)

    def tie_key(self, mean: float) -> float:
        return mean  # which does not depend on the order of the sum

    def smallest_gap(self, mean_square: float) -> float:
        return 0.2 * math.sqrt(mean_square)  # Cohen's small effect

    def pairs_to_detect(self, gap: float, mean_square: float) -> int:
        return statistics.pairs_to_detect(gap / math.sqrt(mean_square), 1)

    def axis(self, values: Iterable[float]) -> Interval:
        shown = list(values)
        return min(shown, default=0.0), max(shown, default=0.0)

    def text(self, value: float, extra_digits: int = 0) -> str:
        return rounding.any_size(value).replace("-", "−")

    def figure(self, value: float) -> str:
        return self.text(value)

    def interval_text(self, low: float, high: float) -> str:
        return f"{self.text(low)} to {self.text(high)}"

    def gap_in_words(self, gap: float) -> str:
        return f"{self.text(gap)} in return"


METRICS: dict[str, Metric] = {metric.name: metric for metric in (Success(), Score(), Return())}


def name_for(run: Run) -> str:
    return run.benchmark.metric if run.benchmark else Success.name
