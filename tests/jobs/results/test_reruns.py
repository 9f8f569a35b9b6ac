"""Runs of one policy that disagree are not pooled, and a member decides which counts."""

import os

import numpy as np
import pytest

from jobs.launch import registered_servers
from jobs.models import Run
from jobs.queue import lifecycle
from tests import ROOT
from tests.support.helpers import constant, external_server, run_now
from tests.support.reading import board, board_address, won, words
from tests.support.synthetic import evaluation
from webapp.models import Role

pytestmark = pytest.mark.usefixtures("runs_in_process")
CPU, GPU = ["CPU, osmesa"], ["GPU, egl"]


def rows(member, name="toy/point"):
    return [(row["runs"], row["rank"], row["successes"]) for row in board(member, name)["rows"]]


def test_a_loosened_success_test_is_not_pooled_until_a_member_supersedes(home, member, monkeypatch, tmp_path):
    strict = run_now("evaluate", policy="zero", benchmark="toy/never", episodes=2)
    source = (ROOT / "tests/plugin" / "toy_simulator.py").read_text()
    (tmp_path / "toy_simulator.py").write_text(f"{source}\nGOAL_STEPS['never'] = range(3, 99)\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    loose = run_now("evaluate", policy="zero", benchmark="toy/never", episodes=4)
    assert rows(member, "toy/never") == [([strict.pk], 1, 0), ([loose.pk], None, 4)]
    why = f"Run {loose.pk} disagrees with run {strict.pk}: 2 of the 2 episodes that they share went differently"
    assert all(why in row["disagreements"][0] for row in board(member, "toy/never")["rows"])
    assert all(why in words(member.get(f"/runs/{run.pk}/")) for run in (strict, loose))
    address = board_address("toy/never")
    assert words(member.get(address)).count(why) == 2

    for _ in range(2):
        page = member.post(address, {"supersede": loose.pk}, follow=True)
        assert f"Run {loose.pk} supersedes run {strict.pk}." in page.text
        assert rows(member, "toy/never") == [([loose.pk], 1, 4)]
    assert "has superseded this one" in words(member.get(f"/runs/{strict.pk}/"))
    member.post(address, {"reinstate": strict.pk})
    assert rows(member, "toy/never") == [([strict.pk], 1, 0), ([loose.pk], None, 4)]


def test_a_named_server_with_new_weights_is_not_pooled(home, member):
    weights = [constant([0, 0])]

    def answer(request):
        return weights[0](request)

    with external_server(answer) as (url, _):
        registered_servers.register({"name": "served", "url": url, "layout": "rollyard"}, None)
        before = run_now("evaluate", policy="served", benchmark="toy/point", episodes=8, max_steps=12)
        weights[0] = lambda request: {"actions": np.float32([towards_the_dot(request)])}
        after = run_now("evaluate", policy="served", benchmark="toy/point", episodes=8, max_steps=12)
    assert after.result["successes"] >= 6
    assert rows(member) == [([before.pk], 1, 0), ([after.pk], None, after.result["successes"])]
    assert "which chance does not explain" in board(member)["rows"][0]["disagreements"][0]


def towards_the_dot(request):
    picture = next(value for value in _leaves(request) if getattr(value, "ndim", 0) == 3)
    hand = next(value for value in _leaves(request) if getattr(value, "shape", None) == (2,))
    row, column = np.argwhere((picture == 255).all(-1)).mean(0) / len(picture)
    return np.clip(10 * (np.array([column, row]) - hand), -1, 1).tolist()


def _leaves(tree):
    for value in tree.values():
        yield from _leaves(value) if isinstance(value, dict) else [value]


@pytest.mark.parametrize(
    ("first", "second", "successes", "pooled"),
    [
        ({"platforms": CPU}, {"platforms": CPU}, 10, True),
        ({"platforms": CPU}, {"platforms": CPU}, 11, False),
        ({"platforms": CPU}, {"platforms": GPU}, 15, True),  # five flips one way: p = 0.0625
        ({"platforms": CPU}, {"platforms": GPU}, 16, False),
        ({"platforms": CPU + GPU}, {"platforms": CPU + GPU}, 11, True),
        ({}, {}, 11, True),
        ({"platforms": CPU}, {"platforms": CPU, "repeatable": False}, 11, True),
        ({"server_metadata": {"step": 1}}, {"server_metadata": {"step": 2}}, 10, False),
        ({}, {"server_metadata": {"step": 2}}, 10, True),
    ],
)
def test_how_far_a_rerun_may_differ(records, member, first, second, successes, pooled):
    evaluation("a", won(10, 20), **first), evaluation("a", won(successes, 20), **second)
    assert [rank for _, rank, _ in rows(member)] == ([1] if pooled else [1, None])


def test_an_error_is_no_disagreement_and_another_length_or_start_is(records, member):
    first, mended = evaluation("a", "SEF", platforms=CPU), evaluation("a", "ESF", platforms=CPU)
    longer, moved = (evaluation("a", "SSF", platforms=CPU) for _ in range(2))
    longer.episodes.filter(index=0).update(steps=99)
    moved.episodes.filter(index=2).update(start_hash="elsewhere")
    assert rows(member) == [([first.pk, mended.pk], 1, 2), ([longer.pk], None, 2), ([moved.pk], None, 2)]


def test_errors_are_not_retried_across_a_disagreement(records, member):
    first, second = (evaluation("a", "SE", server_metadata={"model": name}, result={"errors": 1}) for name in "xy")
    assert member.post(f"/api/v1/runs/{first.pk}/retry").status_code == 409
    assert "a retry would mix episodes" in words(member.get(f"/runs/{first.pk}/"))
    assert rows(member) == [([first.pk], 1, 1), ([second.pk], None, 1)]
    assert lifecycle.retry_obstacle(second) is None
    Run.objects.filter(pk=second.pk).update(archived=True)
    assert lifecycle.retry_obstacle(first) is None


def test_other_seeds_are_pooled_unless_far_apart_and_join_the_latest_that_they_fit(records, member):
    old, same = evaluation("a", won(4, 30)), evaluation("a", won(11, 30), seed=1)
    new, between = evaluation("a", won(28, 30), seed=2), evaluation("a", won(17, 30), seed=3)
    assert [runs for runs, _, _ in rows(member)] == [[old.pk, same.pk], [new.pk, between.pk]]


def test_only_a_member_supersedes_and_only_an_earlier_run_that_disagrees(records, member, django_user_model):
    first, second = evaluation("a", won(0, 10)), evaluation("a", won(10, 10))
    assert member.post(f"/api/v1/runs/{first.pk}/supersede").status_code == 409
    Role.VIEWER.give(user := django_user_model.objects.get())
    assert member.post(board_address(), {"supersede": second.pk}).status_code == 403
    assert not Run.objects.exclude(superseded_by=None).exists()
    Role.MEMBER.give(user)
    assert member.post(f"/api/v1/runs/{second.pk}/supersede").status_code == 200
    assert [(row["runs"], row["supersedes"]) for row in board(member)["rows"]] == [([second.pk], [first.pk])]
    assert member.post(f"/api/v1/runs/{first.pk}/supersede").status_code == 409


def test_reports_pool_no_disagreeing_runs_and_keep_a_superseded_figure(records, member):
    first, second = evaluation("a", won(0, 10)), evaluation("a", won(20, 20))
    both, alone = (
        member.post(f"/reports/new/?run={runs}", {"name": "r"}).url for runs in (f"{first.pk},{second.pk}", first.pk)
    )
    page = words(member.get(both))
    assert "a 1 0.0¶ 10 episodes" in page and f"The figure counts only run {first.pk}." in page
    member.post(board_address(), {"supersede": second.pk})
    page = words(member.get(alone))
    assert "a 1 0.0¶ 10 episodes" in page and "has been superseded" in page
    assert "a 1 0.0¶ 10 episodes" in words(member.get(both))
