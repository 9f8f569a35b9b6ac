"""What a later run, or its removal, does to a board and to a saved report."""

import csv
import io
from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone
from scipy import stats

from jobs.models import Dataset, DatasetMember, Run
from jobs.results import platforms, statistics
from simulators.registry import simulators
from tests.support.reading import board, board_address, link, opened, won, words
from tests.support.synthetic import checkpoint, evaluation

CPU = ["CPU, osmesa"]


def rows(member):
    return [(row["runs"], row["rank"]) for row in board(member)["rows"]]


def report(member, *runs, **form):
    return member.post(f"/reports/new/?run={','.join(str(run.pk) for run in runs)}", {"name": "r", **form}).url


def export(member, address, ending):
    return member.get(link(member.get(address), {"csv": "CSV", "md": "Markdown", "tex": "LaTeX"}[ending])).text


def cells(member, address):
    lines = csv.DictReader(io.StringIO(export(member, address, "csv")))
    return [(float(line["mean"]), int(line["episodes"]), line["flags"]) for line in lines]


def bulk(member, name, action, record):
    page = member.post(f"/bulk/{name}/", {"action": action, "selected": [record.pk], "confirmed": 1})
    assert page.status_code == 302


def test_a_reports_figures_outlast_superseding_and_reinstating(records, member):
    first, second = evaluation("a", "SS", platforms=CPU), evaluation("a", won(0, 6), platforms=CPU)
    before = report(member, first, second)
    assert cells(member, before) == [(1, 2, "another run disagrees")]
    member.post(board_address(), {"supersede": second.pk})
    assert f"Run {first.pk} is left out" in words(member.get(f"/reports/new/?run={first.pk},{second.pk}"))
    after = report(member, first, second)
    assert (cells(member, before), cells(member, after)) == ([(1, 2, "superseded")], [(0, 6, "")])
    assert all("has been superseded" in export(member, before, ending) for ending in ("md", "tex"))
    member.post(board_address(), {"reinstate": first.pk})
    assert cells(member, after) == [(0, 6, "another run disagrees")]


def test_a_reports_seeds_outlast_the_deletion_of_an_ancestor(records, member):
    bases, tuned = [checkpoint(f"base-{seed}", seed=seed) for seed in (0, 1)], [checkpoint(name) for name in "ab"]
    for child, base in zip(tuned, bases, strict=True):
        child.parent = base
        child.save()
    address = report(member, evaluation(tuned[0], "SS"), evaluation(tuned[1], "FF"), method="ours")
    for base in bases:
        bulk(member, "checkpoints", "delete", base)
    assert "ours 2 50.0 ± 70.7" in words(member.get(address))


@pytest.mark.parametrize("ticked", [False, True])
def test_a_report_of_a_board_flags_the_rerun_that_it_leaves_out(records, member, ticked):
    first, second = evaluation("a", won(10, 10)), evaluation("a", won(0, 10))
    (shown,) = member.get(board_address()).context["boards"]
    query = f"board={first.benchmark_id}-{shown['board'].digest}" + (f"&row={first.pk}" if ticked else "")
    address = member.post(f"/reports/new/?{query}", {"name": "r"}).url
    assert cells(member, address) == [(1, 10, "another run disagrees")]
    texts = words(member.get(address)), export(member, address, "md"), export(member, address, "tex")
    assert all(f"Run {second.pk} disagrees with run {first.pk}" in text for text in texts)
    assert "100.0¶" in texts[0] and r"100.0\P{}" in texts[2]


def test_a_smoke_test_is_not_pooled_with_a_full_run_of_another_model(records, member):
    smoke, full = (evaluation("a", outcomes, repeatable=False) for outcomes in ("SSS", won(0, 8)))
    assert rows(member) == [([smoke.pk], 1), ([full.pk], None)]


def test_pooled_runs_that_differ_say_so(records, member):
    runs = [evaluation("a", outcomes, repeatable=False) for outcomes in ("SSSE", "FFSFFSSF")]
    said = f"pools runs {runs[0].pk} and {runs[1].pk}; 2 of 3 shared episodes differ"
    address = report(member, *runs)
    assert board(member)["rows"][0]["variation"] == said
    assert all(said in words(member.get(page)) for page in (board_address(), address))
    assert cells(member, address) == [(5 / 8, 8, "pooled runs differ")]


def test_the_test_of_whole_samples_is_fishers_and_keeps_its_level_over_unlike_tasks():
    random = np.random.default_rng(0)
    for _ in range(50):
        one, other = (1.0 * (random.random(random.integers(1, 40)) < random.random()) for _ in range(2))
        expected = stats.fisher_exact([[side.sum(), (1 - side).sum()] for side in (one, other)]).pvalue
        assert statistics.unpaired_test([(one, other)]) == pytest.approx(expected)
    draws = (
        [(random.beta(8, 1, 30), random.beta(8, 1, 3)), (random.beta(1, 8, 3), random.beta(1, 8, 30))]
        for _ in range(1000)
    )
    assert 0 < np.mean([statistics.unpaired_test(strata) < 0.05 for strata in draws]) <= 0.05


def test_a_tiny_run_that_shrinks_the_set_is_announced_and_can_be_completed(records, member):
    large, tiny = evaluation("expert", won(3, 8)), evaluation("zero", "F")
    for page in (member.get(board_address()), member.get("/")):
        assert "counts only 1 episode," in words(page) and "Over all its 8 episodes, expert has 38%" in words(page)
        assert opened(member, link(page, "38%")) == "FFFFFSSS"
    address = report(member, large, tiny)
    assert "Over all of them it has 37.5%" in words(member.get(address))
    assert "100.0 1 episode " in words(member.get(address))
    assert cells(member, address) == [(1, 1, "scored on 1 of its 8 episodes"), (0, 1, "")]
    for _ in range(2):
        page = member.post(board_address(), {"complete_others": large.pk}, follow=True)
        assert "1 row is being completed" in page.text
    assert [(run.policy, run.params["episodes"]) for run in Run.objects.filter(status="queued")] == [("zero", 8)]
    assert "counts only" not in words(member.get(board_address(), {"set": "0:0-7"}))


@pytest.mark.parametrize("outcomes", [won(0, 10), "F" + won(9, 9)])
def test_a_run_that_succeeds_late_displaces_nothing(records, member, outcomes):
    retried = evaluation("a", outcomes, succeeded_at=timezone.now() + timedelta(hours=1))
    ranked = evaluation("a", won(10, 10), succeeded_at=timezone.now())
    first = board(member)["rows"][0]
    assert (first["runs"][0], first["rank"], first["value"]) == (ranked.pk, 1, 1)
    assert opened(member, f"/episodes/?row={retried.pk},{ranked.pk}") == "S" * 10


@pytest.mark.parametrize(
    "elsewhere",
    [
        {"platforms": CPU, "server_address": "127.0.0.1:9"},
        {"platforms": [platforms.describe(simulators.get("remote")).name]},
    ],
)
def test_a_run_on_an_unknown_device_need_not_repeat_exactly(records, member, elsewhere):
    runs = [evaluation("a", won(successes, 20), **elsewhere) for successes in (10, 11)]
    assert rows(member) == [([run.pk for run in runs], 1)]


def test_deleted_namesakes_keep_a_row_each(records, member):
    for outcomes in ("SS", "SF"):
        evaluation(made := checkpoint("policy"), outcomes)
        bulk(member, "checkpoints", "delete", made)
    assert [(row["value"], row["disagreements"]) for row in board(member)["rows"]] == [(1, []), (0.5, [])]


@pytest.mark.parametrize("action", ["archive", "delete"])
def test_a_superseded_run_ranks_again_once_its_successors_are_gone(records, member, action):
    first, second, third = (evaluation("a", "SF", server_metadata={"model": name}) for name in "xyz")
    for run in (second, third):
        member.post(board_address(), {"supersede": run.pk})
    bulk(member, "runs", action, second)
    assert rows(member) == [([third.pk], 1)]
    bulk(member, "runs", action, third)
    assert rows(member) == [([first.pk], 1)]
    assert not member.get(f"/api/v1/runs/{first.pk}").json()["superseded"]
    fourth = evaluation("a", "SF", server_metadata={"model": "w"})
    assert rows(member) == [([first.pk], 1), ([fourth.pk], None)]
    member.post(board_address(), {"supersede": fourth.pk})
    assert rows(member) == [([fourth.pk], 1)]


def test_the_api_names_trained_episodes_and_an_unknown_dataset(records, member):
    collected, data = (
        evaluation("expert", "S"),
        Dataset.objects.create(name="data", specs={}, episode_count=1, step_count=1, task_counts={}),
    )
    DatasetMember.objects.create(dataset=data, episode=collected.episodes.get(), position=0)
    evaluation(checkpoint("a", dataset=data), "S")
    assert {row["policy"]: row["episodes_trained_on"] for row in board(member)["rows"]} == {"expert": 0, "a": 1}
    assert member.get("/api/v1/episodes?dataset=data").json()["count"] == 1
    unknown = member.get("/api/v1/episodes?dataset=date")
    assert (unknown.status_code, unknown.json()["detail"]) == (404, "There is no dataset named 'date'.")


def test_joined_policies_without_a_training_are_not_called_seeds(records, member):
    address = report(member, evaluation("expert", "SS"), evaluation("zero", "FF"), method=["both", "both"])
    assert "both 2 policies 50.0" in words(member.get(address))


def test_compare_says_where_the_planned_difference_comes_from(records, member):
    a, same, worse = (evaluation(name, won(count, 10)) for name, count in (("a", 5), ("b", 5), ("c", 3)))
    assert "never planned for less than 5 points" in words(member.get("/compare/", {"run": [a.pk, same.pk]}))
    assert "is what this comparison shows." in words(member.get("/compare/", {"run": [a.pk, worse.pk]}))
