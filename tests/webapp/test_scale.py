"""What keeps pages quick must not change what they say. Times are measured in perf/, and only queries here."""

from itertools import combinations

import numpy as np
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from jobs.models import Benchmark, Checkpoint, Episode, Ranking, Run
from jobs.results import cached_boards, episode_results, round_robin, statistics
from jobs.results.episode_results import Result
from tests.support.helpers import run_now
from tests.support.synthetic import checkpoint, evaluation
from webapp import paging


def random_rows(random, count, size, metric):
    """With errors and failed resets."""
    for skill, erring in zip(random.random(count), random.choice([0, 0, 0.4], count), strict=True):
        row = {}
        for index, (luck, mishap, odd) in enumerate(random.random((size, 3))):
            outcome = "error" if mishap < erring else "success" if luck < skill else "failure"
            score = None if outcome == "error" else float(luck < skill) if metric == "success" else skill + luck / 9
            start = "" if outcome == "error" and odd > 0.5 else str(index)
            row["task", "test", 0, index] = Result(index, outcome, score, 1, start, False, None, None)
        yield row


@pytest.mark.parametrize(("metric", "count", "size"), [("success", 30, 60), ("score", 8, 25), ("score", 20, 70)])
def test_a_round_robin_agrees_with_judging_pair_by_pair(metric, count, size):
    rows = list(random_rows(np.random.default_rng(count), count, size, metric))
    couples = list(combinations(range(count), 2))
    pairings = [episode_results.pair_up(rows[a], rows[b], metric) for a, b in couples]
    beaten, inconclusive = np.zeros((count, count), bool), np.zeros(count, bool)
    if_failed = statistics.holm([pairing.p_value_if_errors_failed for pairing in pairings])
    for (a, b), pairing, judgement, p_value in zip(
        couples, pairings, episode_results.judge(pairings), if_failed, strict=True
    ):
        beaten[(b, a) if pairing.difference > 0 else (a, b)] = p_value < 0.05
        inconclusive[a if judgement.inconclusive > 0 else b] |= judgement.inconclusive != 0
    assert beaten.any() and inconclusive.any()
    np.testing.assert_equal(tuple(round_robin.judge(rows, metric)), (beaten, inconclusive))


def test_a_crowded_board_of_scores_skips_only_pairs_that_could_not_be_significant(monkeypatch):
    random = np.random.default_rng(0)
    values = [*random.random((60, 6)).tolist(), [0.0] * 6]
    rows = [[*row, *[float(place == 60)] * 40] for place, row in enumerate(values)]
    rows = [
        {
            ("task", "test", 0, at): Result(at, "failure", score, 1, str(at), False, None, None)
            for at, score in enumerate(row)
        }
        for row in rows
    ]
    with monkeypatch.context() as patch:
        patch.delattr(episode_results, "pair_up")
        quick = round_robin.judge(rows, "score")
    monkeypatch.setattr(statistics, "LEAST_UNBOUNDED", 0)
    np.testing.assert_equal(tuple(quick), tuple(round_robin.judge(rows, "score")))
    assert quick.beaten[:60, 60].all()


def shown():
    boards = cached_boards.boards(Benchmark.objects.get(name="toy/point"))
    return [(row.name, row.rank, row.successes) for board in boards for row in board.rows]


def test_a_stored_board_follows_every_change_of_its_runs(records):
    best, worst = evaluation(checkpoint("a"), "S" * 9 + "E"), evaluation("b", "F" * 10)
    assert shown() == [("a", 1, 9), ("b", 2, 0)]
    with CaptureQueriesContext(connection) as queries:
        assert shown() == [("a", 1, 9), ("b", 2, 0)]
    assert not any("jobs_episode" in each["sql"] for each in queries)

    Run.objects.filter(pk=best.pk).update(status="running")  # as a retry does
    best.episodes.filter(outcome="error").delete()
    assert shown() == [("b", 1, 0), ("a", None, 9)]
    best.episodes.create(task="point", split="test", seed=0, index=9, outcome="success", bytes=0, steps=1, frames=0)
    assert shown()[1] == ("a", None, 10)
    Run.objects.filter(pk=best.pk).update(status="succeeded", finished_at=timezone.now())
    assert shown() == [("a", 1, 10), ("b", 2, 0)]
    best.episodes.filter(index=9).update(outcome="failure")  # a retry that nobody watched
    Run.objects.filter(pk=best.pk).update(finished_at=timezone.now())
    assert shown()[0] == ("a", 1, 9)

    for records_, gone in ((Checkpoint.objects.all(), "a"), (Run.objects.filter(pk=worst.pk), "b")):
        records_.update(archived=True)
        assert {name for name, _, _ in shown()} == {"a", "b"} - {gone}
        records_.update(archived=False)
        assert len(shown()) == 2
    Run.objects.all().delete()
    assert shown() == []


def test_an_active_run_replaces_a_stopped_one_and_never_a_succeeded_one(records):
    evaluation("a", "SF"), evaluation("b", "S", status="cancelled")
    evaluation("a", "SSS", status="running"), evaluation("b", "SSS", status="running")
    assert shown() == [("a", 1, 1), ("b", None, 3)]


def test_a_worker_ranks_a_long_board_when_its_run_ends(home):
    for number in range(30):
        evaluation(f"p{number}", "SF")
    run = run_now("evaluate", policy="zero", benchmark="toy/point", episodes=1)
    cache_key = Ranking.objects.get().cache_key
    assert any(row.run_ids == [run.pk] for board in cached_boards.boards(run.benchmark) for row in board.rows)
    assert Ranking.objects.get().cache_key == cache_key


def test_a_large_board_is_ranked_outside_the_process_that_asks(home, monkeypatch):
    evaluation("a", "S" * 10), evaluation("b", "F" * 10)
    monkeypatch.setattr(cached_boards, "_FEW_EPISODES", 19)
    monkeypatch.delattr(cached_boards, "_compute")
    assert shown() == [("a", 1, 10), ("b", 2, 0)]


def test_a_long_board_has_pages_and_a_search_and_keeps_what_is_ticked(records, member):
    runs = [evaluation(f"policy-{number}", "S" * number + "F" * (30 - number)) for number in range(30)]
    board = f"/leaderboards/{runs[0].benchmark_id}/"

    def names(query):
        return [row.name for row in member.get(board + query).context["boards"][0]["rows"]]

    assert names("") == [f"policy-{number}" for number in range(29, 4, -1)]
    assert names(f"?page=2&selected={runs[29].pk}") == [f"policy-{number}" for number in (29, 4, 3, 2, 1, 0)]
    assert names("?q=Y-17") == ["policy-17"]
    for path in (board, "/leaderboards/", "/compare/"):
        assert "26–30 of 30" in member.get(f"{path}?page=2").text
        assert " matches" in member.get(f"{path}?q=nobody").text


def test_no_page_asks_more_queries_of_a_larger_site(records, member):
    def grow(start, stop):
        for number in range(start, stop):
            policy = checkpoint(f"p{number}")
            for status in ("succeeded", "running", "queued"):
                evaluation(policy if status == "succeeded" else checkpoint(f"{status}-{number}"), "SFE", status=status)
            evaluation(policy, {"point": "S", "point-too": "F"}, benchmark="toy/pair")

    def queries(path):
        assert member.get(path).status_code == 200
        with CaptureQueriesContext(connection) as asked:
            member.get(path)
        return len(asked)

    grow(0, 2)
    run = Run.objects.earliest("pk")
    paths = ["/", "/runs/", "/episodes/", "/episodes/?q=p1", "/checkpoints/", "/benchmarks/", "/workers/"]
    paths += ["/leaderboards/", f"/leaderboards/{run.benchmark_id}/", "/compare/", f"/runs/{run.pk}/"]
    paths += [f"/checkpoints/{run.checkpoint_id}/", "/api/v1/leaderboard?benchmark=toy/point", "/api/v1/runs"]
    few = {path: queries(path) for path in paths}
    grow(2, 8)
    assert {path: count for path in paths if (count := queries(path)) > few[path]} == {}


def test_a_long_list_is_counted_only_as_far_as_the_reader_has_come(records, member, monkeypatch):
    monkeypatch.setattr(paging, "MOST_COUNTED", 50)
    evaluation("a", "S" * 120)
    for page, said in (
        ("", "1–36 of over 50"),
        ("2", "37–72 of over 100"),
        ("3", "73–108 of 120"),
        ("9" * 30, "109–120 of 120"),
    ):
        assert said in member.get(f"/episodes/?page={page}").text


def test_episodes_are_found_by_task_policy_error_and_notes(records, member):
    evaluation("Alpha", {"point": "S", "point-too": "F"}, benchmark="toy/pair"), evaluation("beta", "SE")
    Episode.objects.filter(outcome="error").update(error="It Timed out")
    Episode.objects.filter(outcome="failure").update(notes="slips at 100%")
    counts = {"ALPHA": 2, "too": 1, "timed": 1, "0%25": 1, "point+beta": 2, "nothing": 0, "_": 0}
    assert {word: len(member.get(f"/episodes/?q={word}").context["list"]["page"]) for word in counts} == counts
    controls = {each["name"]: each["options"] for each in member.get("/episodes/").context["list"]["controls"]}
    assert [value for value, _ in controls["task"] + controls["policy"]] == ["point", "point-too", "Alpha", "beta"]
