"""A half is rounded away from zero, wherever a figure is shown."""

from fractions import Fraction
from math import floor

import pytest

from jobs.catalog import distributions
from tests.support.reading import board_address, won, words
from tests.support.synthetic import evaluation
from webapp.templatetags import display


def test_a_board_and_a_report_round_alike(records, member):
    a, b = evaluation("a", won(73, 80)), evaluation("b", won(50, 80))
    address = member.post(f"/reports/new/?run={a.pk},{b.pk}", {"name": "Paper"}).url
    for page in (address, f"{address}export.md", f"{address}export.tex"):
        assert "91.3" in member.get(page).text
    assert "b 63%" in words(member.get(board_address()))


def test_every_rate_is_rounded_as_exact_fractions_are():
    for count in (8, 40, 80, 200, 400):
        for wins in range(1, count):
            expected = min(max(floor(Fraction(100 * wins, count) + Fraction(1, 2)), 1), 99)
            assert display.percent(wins / count) == f"{expected}%"


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (lambda: display.in_metric(0.125, "score"), "0.13"),
        (lambda: display.signed(-0.0625, "success"), "−6.3"),
        (lambda: display.signed(-1e-9, "success"), "+0.0"),
        (lambda: display.p_value(0.0625), "p = 0.063"),
        (lambda: display.number(0.3125), "0.313"),
        (lambda: display.number(1234.5), "1,235"),
        (lambda: display.number(float("inf")), "Infinity"),
        (lambda: display.number(float("nan")), "nan"),
    ],
)
def test_other_figures(shown, expected):
    assert shown() == expected


def test_the_median_length_of_an_even_count_lies_between_the_middle_two(records):
    assert distributions.tasks(list(evaluation("a", "SSSS").episodes.all()))[0]["median"] == 11.5
