"""Benchmarks that rank by return, which has no bounds, so that an error cannot count as 0."""

import csv
import io
import re

import numpy as np
import pytest
from scipy import stats

from jobs.kinds.reinforce.executor import _outcomes
from jobs.launch.launching import launch
from jobs.models import Benchmark, Group, Run
from jobs.results import validation
from jobs.results.run_figures import figures_of
from jobs.storage import storage
from rollyard.recording import Recording
from tests.support.helpers import run_now
from tests.support.reading import board, board_address, link, words
from tests.support.synthetic import checkpoint, earning, training
from webapp.templatetags import display

GOOD = [-120.5, -131.0, -2.25, -240.0, -118.0, -125.5, -250.0, -1.5, -122.0, -119.0]
BAD = [-900.0, -1100.5, -870.0, -1500.0, -990.0, -1210.0, -1320.0, -760.0, -1000.0, -1400.0]


def student(values):
    return tuple(stats.ttest_1samp(values, 0).confidence_interval())


def compare(member, a, b):
    return member.get("/api/v1/compare", {"a": a.pk, "b": b.pk}).json()


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_values_intervals_and_ranks_agree_with_scipy_in_any_unit(records, member, unit):
    earning("bad", [unit * each for each in BAD])
    earning("good", [unit * each for each in GOOD])
    rows = board(member)["rows"]
    assert [(row["policy"], row["rank"], row["last_rank"]) for row in rows] == [("good", 1, 1), ("bad", 2, 2)]
    for row, returns in zip(rows, (GOOD, BAD), strict=True):
        assert np.divide([row["value"], *row["interval"]], unit) == pytest.approx([np.mean(returns), *student(returns)])
    page = member.get(board_address()).text
    first, second = (float(place) for place in re.findall(r"--point:([\d.]+)%", page))
    assert 100 > first > 50 > second > 0
    assert re.findall(r"--heat:([\d.]+)", page) == re.findall(r"--heat:([\d.]+)", member.get("/leaderboards/").text)
    assert re.findall(r"--heat:([\d.]+)", page) == ["1.00", "0.00"]


def test_a_comparison_agrees_with_scipy_and_its_replication_has_the_promised_power_in_any_unit(records, member):
    random, found = np.random.default_rng(1), []
    differences = np.array([30.0, -22, 41, -35, 12, 55, -8, 19, -14, 27])
    exact = stats.permutation_test((differences,), np.mean, permutation_type="samples").pvalue
    for unit in (1e-9, 1, 1e9):
        a, b = earning(f"a{unit}", list(unit * (GOOD + differences))), earning(f"b{unit}", list(unit * np.array(GOOD)))
        found.append(answer := compare(member, a, b))
        assert answer["p_value"] == pytest.approx(exact)
        shown = np.divide([answer["difference"], *answer["interval"]], unit)
        assert shown == pytest.approx([differences.mean(), *student(differences)])
    assert "leads by 10.5 in return" in found[1]["verdict"]
    (size,) = {answer["fresh_scenes"] for answer in found}
    draws = random.normal(differences.mean(), differences.std(), (4000, size))
    assert 0.79 <= np.mean(stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05) <= 0.9


def test_several_tasks_are_pooled(records, member):
    earning("a", {"point": GOOD, "point-too": BAD}, benchmark="toy/pair")
    (row,) = board(member, "toy/pair")["rows"]
    assert row["tasks"] == pytest.approx({"point": np.mean(GOOD), "point-too": np.mean(BAD)})
    assert [row["value"], *row["interval"]] == pytest.approx([np.mean(GOOD + BAD), *student(GOOD + BAD)])


def test_one_episode_has_no_interval_and_equal_returns_have_a_point(records, member):
    one, same, also = earning("one", [-3.0]), earning("same", [0.1] * 3), earning("also", [0.1] * 3)
    assert [figures_of(one)[name] for name in ("value", "interval")] == [-3, None]
    assert [figures_of(same)[name] for name in ("value", "interval")] == [0.1, (0.1, 0.1)]
    answer = compare(member, same, also)
    assert (answer["p_value"], answer["fresh_scenes"]) == (1, None)
    assert "Mean return −3 over 1 episode" in words(member.get(f"/runs/{one.pk}/"))
    for other in (one, also):
        assert "cannot separate" in words(member.get(f"/compare/?run={same.pk}&run={other.pk}"))


def test_a_row_with_an_error_is_unranked_until_the_error_is_replaced(records, member):
    bad, crashing = earning("bad", BAD), earning("crashing", [*GOOD[:7], None])
    earning("also crashing", [None, *GOOD[1:8]])
    group = board(member)
    assert group["episodes"] == 10  # had the rows with errors a say, it would be their 8
    rows = {row["policy"]: row for row in group["rows"]}
    assert [rows[name]["rank"] for name in ("bad", "crashing", "also crashing")] == [1, None, None]
    assert rows["crashing"]["value"] == figures_of(crashing)["value"] == pytest.approx(np.mean(GOOD[:7]))
    page = member.get(board_address())
    assert "unranked: 1 error without a return Retry" in words(page) and "7 of 8" in words(page)
    assert f'formaction="/runs/{crashing.pk}/retry' in page.text
    assert "unranked · 7 of 8 episodes 1 error to retry" in words(member.get("/leaderboards/"))
    own = words(member.get(f"/runs/{crashing.pk}/"))
    assert "Mean return −141 over 7 of 8 episodes" in own and "not ranked or compared" in own

    answer = compare(member, crashing, bad)
    assert (answer["p_value"], answer["difference"], answer["errors_a"], answer["only_a"]) == (1, None, 1, 0)
    for page in ("compare", "compare/flips"):
        said = words(member.get(f"/{page}/?run={crashing.pk}&run={bad.pk}"))
        assert "crashing cannot be compared until its errors are retried" in said

    earning("crashing", GOOD)
    assert [(row["policy"], row["rank"]) for row in board(member)["rows"][:2]] == [("crashing", 1), ("bad", 2)]


def test_two_rows_are_compared_although_a_third_has_errors(records, member):
    runs = earning("good", GOOD), earning("bad", BAD), earning("crashing", [0.0] * 9 + [None])
    page = member.get("/compare/", {"run": [run.pk for run in runs]})
    assert page.context["verdict"] == (
        "good is better than bad, by 982.1 in return on 10 shared episodes; "
        "crashing cannot be compared until its errors are retried."
    )
    assert "good return −119" in words(member.get(link(page, "Watch")))  # against −1,400, the widest gap


def test_an_episode_that_recorded_no_reward_does_not_count_as_0(records, member):
    earning("a", BAD).episodes.filter(index=0).update(total_reward=None)
    (row,) = board(member)["rows"]
    assert (row["rank"], row["value"]) == (None, pytest.approx(np.mean(BAD[1:])))


def test_a_checkpoint_with_errors_is_off_the_curve_and_never_the_best(records, member):
    run = training()
    for step, returns in enumerate([BAD, GOOD, [-1.0] * 9 + [None]], start=1):
        earning(checkpoint(f"trained@{step}", training=run, step=step), returns, split="validation")
    assert [each.points[0].best for each in validation.candidates(run)] == [False, True, False]
    (chart,) = member.get("/curves/data", {"run": run.pk}, follow=True).json()["charts"]
    assert not chart.get("percent")
    assert chart["series"][0]["y"] == pytest.approx([np.mean(BAD), np.mean(GOOD)])
    assert "over 9 of 10 on toy/point retry its errors" in words(member.get(f"/runs/{run.pk}/"))


def test_grpo_maximises_the_simulators_rewards_and_reports_the_return_without_its_errors(records):
    run = earning(checkpoint("start"), [None, *BAD])
    assert _outcomes(list(run.episodes.all()), run.benchmark) == {"return": np.mean(BAD), "errors": 1}
    assert (
        launch("reinforce", {"policy": "start", "benchmark": "toy/point"}, inline=True).params["reward"] == "simulator"
    )


def test_a_delay_sweep_leaves_out_a_run_with_errors_and_says_so(records, member):
    group = Group.objects.create(name="Delays")
    earning("a", GOOD, group=group, conditions={"delay": 0})
    crashing = earning("a", [None, *GOOD[1:]], group=group, conditions={"delay": 2})
    (chart,) = member.get(f"/groups/{group.pk}/charts", follow=True).json()["charts"]
    assert chart["series"][0]["y"] == [pytest.approx(np.mean(GOOD)), None]
    assert (chart.get("percent"), chart["note"]) == (None, f"Left out for errors: run {crashing.pk}")


def test_reruns_are_compared_by_their_returns_in_any_unit(records, member):
    tiny = [1e-12 * each for each in GOOD]
    earning("changed", GOOD)
    earning("changed", BAD)
    earning("noisy", tiny)
    earning("noisy", [2 * tiny[0], *tiny[1:]])
    for returns in (GOOD, [-1.0, *GOOD[1:]]):
        earning("exact", returns, repeatable=True, platforms=["one"])
    rows = {row["policy"]: row for row in board(member)["rows"] if row["rank"]}
    assert "return went from −123 to −1,105" in rows["changed"]["disagreements"][0]
    assert rows["noisy"]["variation"].endswith("1 of 10 shared episodes differs")
    assert "1 of the 10 episodes that they share went differently" in rows["exact"]["disagreements"][0]


def test_a_report_gives_raw_returns_and_averages_no_suites(records, member):
    runs = [earning("good", GOOD), earning("crashing", [None, *BAD[1:]]), earning("lost", [None] * 10)]
    runs.append(earning("good", BAD, benchmark="toy/never"))
    address = member.post(f"/reports/new/?run={','.join(str(run.pk) for run in runs)}", {"name": "Paper"}).url
    markdown = member.get(f"{address}export.md").text
    assert "| Method | Seeds | toy/point (return, n=10) | toy/never (return, n=10) |\n" in markdown
    assert "| good | 1 | −123 | −1,105 |" in markdown and "| crashing | 1 | −1,128§ (n=9) | – |" in markdown
    assert "crashing has 1 error without a return" in markdown and "count as failures" not in markdown
    assert "good & 1 & $-$123 & $-$1,105" in member.get(f"{address}export.tex").text
    lines = list(csv.DictReader(io.StringIO(member.get(f"{address}export.csv").text)))
    assert [float(line["mean"]) for line in lines] == pytest.approx([np.mean(GOOD), np.mean(BAD), np.mean(BAD[1:])])
    assert "episodes without a return" in lines[-1]["flags"]


@pytest.mark.parametrize(
    ("value", "shown"),
    [(0.0, "0"), (-0.0, "0"), (-154.25, "−154.3"), (999.96, "1,000"), (123456.7, "123,457"), (3e12, "3e+12")],
)
def test_a_return_of_any_size_is_readable(value, shown):
    assert display.in_metric(value, "return") == shown


def test_a_real_evaluation_reports_its_recordings_returns_and_never_speaks_of_failure(home, member):
    Benchmark.objects.filter(name="toy/never").update(metric="return")
    run = run_now("evaluate", policy="zero", benchmark="toy/never", episodes=3, split="validation")
    episodes = list(run.episodes.order_by("index"))
    goals = [Recording(storage().local_path(each.path)).column("sim_state")[0, :2] for each in episodes]
    returns = [-20 * np.hypot(*goal) for goal in goals]  # the hand rests at the origin for 20 steps
    assert [each.total_reward for each in episodes] == pytest.approx(returns)
    assert figures_of(Run.objects.get(pk=run.pk)) == {
        "metric": "return",
        "value": pytest.approx(np.mean(returns)),
        "interval": pytest.approx(student(returns)),
        "episodes": 3,
        "successes": 0,
        "errors": 0,
    }
    assert f"Mean return −{-np.mean(returns):.4g} over 3" in words(member.get("/runs/"))
    page = member.get(f"/runs/{run.pk}/?sort=-return")
    assert [each.total_reward for each in page.context["list"]["page"]] == pytest.approx(sorted(returns, reverse=True))
    assert "Successes" not in words(page) and "✕" not in words(page)
    assert "failure" not in words(member.get(f"/episodes/{episodes[0].pk}/"))
