"""Leaderboards, comparisons and sweeps, through the API and the pages."""

import pytest

from jobs.launch import sweeps
from jobs.models import Benchmark, Group, Run
from jobs.results import fingerprints, validation
from tests.support.synthetic import checkpoint, evaluation, training

pytestmark = pytest.mark.usefixtures("records")


@pytest.fixture
def groups(member):
    return lambda name="toy/point": member.get(f"/api/v1/leaderboard?benchmark={name}").json()["groups"]


@pytest.fixture
def ranks(groups):
    return lambda name="toy/point": [(row["policy"], row["rank"]) for row in groups(name)[0]["rows"]]


@pytest.fixture
def compare(member):
    return lambda a, b: member.get(f"/api/v1/compare?a={a.pk}&b={b.pk}").json()


def won(count, of=50):
    return "S" * count + "F" * (of - count)


def page_of(name="toy/point"):
    return f"/leaderboards/{Benchmark.objects.get(name=name).pk}/"


def test_repeating_episodes_adds_no_evidence_and_cannot_fish_for_luck(groups):
    evaluation("a", won(9, 10))
    evaluation("a", won(10, 10))
    (row,) = groups()[0]["rows"]
    assert (row["episodes"], row["successes"], row["interval"]) == (10, 9, pytest.approx([0.5958, 0.9821], abs=5e-5))
    evaluation("a", won(10, 10), seed=1)
    assert groups()[0]["rows"][0]["episodes"] == 20


def test_only_an_error_is_replaced_by_a_later_result(groups):
    evaluation("a", "EFS")
    assert [groups()[0]["rows"][0][name] for name in ("value", "errors")] == [pytest.approx(1 / 3), 1]
    evaluation("a", "SSF")
    assert [groups()[0]["rows"][0][name] for name in ("value", "errors")] == [pytest.approx(2 / 3), 0]


def test_rank_counts_the_significantly_better_rows_under_holm(ranks):
    evaluation("a", won(46))
    evaluation("b", won(40))
    assert ranks() == [("a", 1), ("b", 2)]  # p = 0.031
    evaluation("c", won(43))
    assert ranks() == [("a", 1), ("c", 1), ("b", 1)]  # 3 × 0.031 is not significant
    evaluation("zero", won(0))
    assert ranks()[-1] == ("zero", 4)


def test_an_error_is_never_a_rivals_win(ranks, compare, member):
    a, b = evaluation("a", won(50)), evaluation("b", "E" * 20 + "S" * 30)
    result = compare(a, b)
    assert [result[name] for name in ("pairs", "only_a", "errors_b", "p_value", "difference")] == [50, 0, 20, 1, 0.4]
    assert ranks() == [("a", 1), ("b", 2)]  # nor may crashing tie where failing would lose
    assert "retry its errors" in member.get(page_of()).text
    evaluation("b", won(20, 20))
    assert ranks() == [("a", 1), ("b", 1)]  # the errors are retried, and succeed


def test_a_few_errors_leave_a_row_ranked(ranks):
    evaluation("a", won(50)), evaluation("b", "EE" + "S" * 48)
    assert ranks() == [("a", 1), ("b", 1)]


def test_errors_cannot_hide_a_policys_losses(compare):
    crashes_when_losing, steady = evaluation("a", "S" * 8 + "E" * 8), evaluation("b", "F" * 8 + "S" * 8)
    assert compare(crashes_when_losing, steady)["p_value"] == compare(steady, crashes_when_losing)["p_value"] == 1


def test_an_unfinished_or_uneven_run_is_partial_and_unranked(groups):
    evaluation("whole", {"point": "FF", "point-too": "FF"}, benchmark="toy/pair")
    evaluation("whole", {"point": "SS"}, benchmark="toy/pair", seed=5, status="cancelled")
    evaluation("stopped", {"point": "SS"}, benchmark="toy/pair", status="cancelled")
    evaluation("uneven", {"point": "SF", "point-too": "S"}, benchmark="toy/pair")
    rows = [(row["policy"], row["rank"], row["partial"], row["episodes"]) for row in groups("toy/pair")[0]["rows"]]
    assert rows == [("whole", 1, False, 4), ("stopped", None, True, 2), ("uneven", None, True, 3)]


def test_a_row_that_shares_no_episode_cannot_come_first_by_default(ranks):
    evaluation("a", won(50)), evaluation("b", won(10)), evaluation("loner", won(0), seed=9)
    assert ranks() == [("a", 1), ("b", 2), ("loner", None)]


def test_only_the_largest_set_that_shares_episodes_is_ranked(ranks):
    evaluation("a", won(50)), evaluation("b", won(30)), evaluation("c", won(10))
    evaluation("x", won(1), seed=9), evaluation("y", won(0), seed=9)
    assert ranks() == [("a", 1), ("b", 2), ("c", 3), ("x", None), ("y", None)]


def test_a_replication_is_judged_on_its_own_episodes_and_stays_off_the_board(groups, compare):
    evaluation("a", won(6, 10)), evaluation("b", won(4, 10))
    a, b = evaluation("a", won(20, 20), seed=1, rematch=True), evaluation("b", won(15, 20), seed=1, rematch=True)
    assert [row["episodes"] for row in groups()[0]["rows"]] == [10, 10]
    assert [compare(a, b)[name] for name in ("pairs", "p_value")] == [20, 0.0625]


def test_results_outlive_their_plug_in(member):
    evaluation("a", "SF")
    Benchmark.objects.filter(name="toy/point").update(simulator="uninstalled")
    assert member.get(page_of()).context["boards"][0]["missing"] == []


def test_the_api_ranks_each_split_on_its_own(member):
    evaluation("a", won(9, 10)), evaluation("b", won(2, 10), split="validation")
    for query, policy, successes in (("", "a", 9), ("&split=test", "a", 9), ("&split=validation", "b", 2)):
        (group,) = member.get(f"/api/v1/leaderboard?benchmark=toy/point{query}").json()["groups"]
        assert [(row["policy"], row["successes"]) for row in group["rows"]] == [(policy, successes)]
    assert member.get("/api/v1/leaderboard?benchmark=toy/point&split=train").status_code == 422


def test_validation_runs_can_be_compared(member):
    runs = [evaluation(name, won(count), split="validation") for name, count in (("a", 40), ("b", 46))]
    page = member.get("/compare/", {"run": [run.pk for run in runs]})
    assert page.context["verdict"].startswith("b is better than a")
    assert "validation episodes" in page.text


def test_unlike_results_are_never_ranked_or_compared_together(groups, member):
    old, new = evaluation("a", "SS"), evaluation("b", "FF", conditions={"physics_version": "MuJoCo 3.4.0"})
    assert [group["differences"] for group in groups()] == [[], ["physics version MuJoCo 3.4.0, not MuJoCo 3.3.0"]]
    refusal = member.get(f"/api/v1/compare?a={old.pk}&b={new.pk}")
    assert (refusal.status_code, "MuJoCo 3.4.0" in refusal.json()["detail"]) == (409, True)


def test_a_field_at_its_default_splits_no_older_results():
    assert fingerprints.digest({"horizon": 5}) == fingerprints.digest({"horizon": 5, "delay": 0})
    assert fingerprints.digest({"horizon": 5}) != fingerprints.digest({"horizon": 5, "delay": 1})


def test_rows_are_policies_with_their_settings_on_test_episodes(member):
    evaluation("a", "S"), evaluation("a", "S", execution={"execute": 2}), evaluation("b", "S", split="validation")
    evaluation("c", "S", archived=True)
    first, second = evaluation("ws://host:1", "S"), evaluation("ws://host:1", "F")
    names = [row.name for row in member.get(page_of()).context["boards"][0]["rows"]]
    assert names == ["a", "a (execute 2)", f"ws://host:1 (run {first.pk})", f"ws://host:1 (run {second.pk})"]


def test_a_benchmark_can_rank_by_score(ranks, groups):
    Benchmark.objects.filter(name="toy/point").update(metric="score")
    base = [0.1 * index for index in range(8)]
    evaluation("a", "F" * 8, scores=base), evaluation("b", "F" * 8, scores=[score + 0.01 for score in base])
    assert ranks() == [("b", 1), ("a", 2)]  # p = 2 / 2⁸, though the intervals overlap
    assert groups()[0]["rows"][1]["value"] == pytest.approx(0.35)


def test_what_is_missing_sorts_last_in_both_directions(member):
    for name, loss, outcomes in (("none", None, "FF"), ("low", 0.1, "SF"), ("high", 0.9, "FS")):
        evaluation(checkpoint(name, loss=loss), outcomes)
    for sign, expected in (("", ["low", "high", "none"]), ("-", ["high", "low", "none"])):
        assert [each.name for each in member.get(f"/checkpoints/?sort={sign}loss").context["list"]["page"]] == expected
        rows = member.get(f"{page_of()}?sort={sign}steps_to_success").context["boards"][0]["rows"]
        assert [row.name for row in rows] == expected


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((40, 46), "b is better than a, by 12 points on 50 shared episodes."),
        ((42, 40), "These 50 episodes cannot separate a and b: a leads by 4 points, which chance could explain."),
        ((40, 40), "These 50 episodes cannot separate a and b: they score the same."),
        ((10, 50, 30), "b is better than a and c."),
        ((49, 50, 3, 0), "These episodes cannot separate a and b, but c and d fall behind."),
        ((49, 50, 48), "These episodes cannot separate a, b and c."),
    ],
)
def test_the_verdict(member, counts, verdict):
    runs = [evaluation(name, won(count)) for name, count in zip("abcd", counts, strict=False)]
    assert member.get("/compare/", {"run": [run.pk for run in runs]}).context["verdict"] == verdict


def test_two_runs_of_one_policy_are_compared_under_their_numbers(member):
    first, second = (evaluation("a", won(count)).pk for count in (50, 10))
    page = member.get("/compare/", {"run": [first, second]})
    assert page.context["verdict"].startswith(f"a (run {first}) is better than a (run {second})")


def test_compare_takes_checkpoints_and_shows_how_they_differ_and_where(member):
    a, b = checkpoint("a", seed=1), checkpoint("b", seed=2, step=200)
    evaluation(a, "SSFE"), evaluation(b, "SFSS")
    page = member.get("/compare/", {"checkpoint": [a.pk, b.pk]}, follow=True)
    assert dict(page.context["settings"]) == {"training step": [200, 100], "seed": [2, 1]}
    flips = member.get(f"/compare/flips/?{page.request['QUERY_STRING']}")
    assert [flip["index"] for flip in flips.context["flips"]] == [1, 2]
    assert "Choose two to four" in member.get("/compare/?run=1", follow=True).text


def test_a_replication_evaluates_the_advised_number_of_unseen_episodes(member, compare):
    a, b = evaluation(checkpoint("a"), won(42)), evaluation(checkpoint("b"), won(40))
    evaluation("zero", "F", seed=3)
    advised = compare(a, b)["fresh_scenes"]
    member.post(f"/compare/?run={a.pk}&run={b.pk}", {"episodes": advised})
    launched = [
        (run.policy, run.params["seed"], run.params["episodes"]) for run in Group.objects.get().runs.order_by("pk")
    ]
    assert launched == [("a", 4, advised), ("b", 4, advised)]


def test_a_sweep_is_one_group_that_is_cancelled_and_retried_together(member):
    checkpoint("a")
    form = {"policies": ["a", "zero"], "benchmarks": ["toy/point", "toy/pair"], "episodes": 3}
    assert member.post("/launch/sweep/", form | {"policies": ["zero", "nobody"]}).context["errors"].keys() == {
        "policies"
    }
    assert not Run.objects.exists()
    group = member.post("/launch/sweep/", form).url
    assert len(set(Run.objects.values_list("policy", "benchmark"))) == 4
    for action, status in (("cancel", "cancelled"), ("retry", "queued")):
        assert member.post(f"{group}{action}/", follow=True).context["counts"] == {status: 4}


def test_missing_cells_are_filled_once_on_the_boards_own_episodes(member):
    a, b, c = checkpoint("a"), checkpoint("b"), checkpoint("c")
    evaluation(a, "SSS", seed=7), evaluation("zero", "FFF", seed=7), evaluation(b, "S", seed=7)
    evaluation(c, {"point": "S", "point-too": "S"}, benchmark="toy/pair")
    board = member.get(page_of()).context["boards"][0]
    assert [cell.policy for cell in board["missing"]] == ["expert", "b"]
    member.post(page_of(), {"board": board["board"].digest, "policy": ["b"]})
    for _ in range(2):
        member.post("/leaderboards/")
    queued = sorted(
        (run.benchmark.name, run.policy, run.params["seed"], run.params["episodes"])
        for run in Run.objects.filter(status="queued")
    )
    assert queued == [
        *[("toy/pair", policy, 0, 1) for policy in ("a", "b", "expert", "zero")],
        *[("toy/point", policy, 7, 3) for policy in ("b", "c", "expert")],
    ]
    assert sweeps.checkpoints_for(Benchmark.objects.get(name="toy/point")) == []


def test_the_best_checkpoint_is_chosen_on_validation_episodes_that_all_share():
    run = training()
    early, middle, late = (checkpoint(f"p@{step}", training=run, step=step) for step in (1, 2, 3))
    for each, outcomes in ((early, "SFFFSSSSSSSSSSSS"), (middle, "SSSF"), (late, "SSFF")):
        evaluation(each, outcomes, split="validation")
    evaluation(late, "SSSS")
    (points,) = validation.curves(validation.candidates(run)).values()
    assert [(point.value, point.best) for point in points] == [(0.25, False), (0.75, True), (0.5, False)]
