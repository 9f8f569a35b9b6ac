"""A second attempt works on what the first was launched on, and loses nothing of the first."""

from datetime import timedelta

import pytest
from django.utils import timezone

from jobs.errors import Refused
from jobs.launch import sweeps
from jobs.launch.launching import launch, launch_pipeline
from jobs.models import Dataset, Run, Tag, WorkItem
from jobs.queue import claims, lifecycle, server_turns
from tests.support.helpers import constant, external_server, run_now, work
from tests.support.import_fixtures import hdf5

pytestmark = [pytest.mark.postgresql, pytest.mark.usefixtures("runs_in_process")]


@pytest.fixture
def flaky():
    """A server's address, and how many more episodes it is to spoil. Episodes of the toy start at the origin."""
    spoils = [0]

    def answer(request):
        if spoils[0] and not any(request["observation/state"]):
            spoils[0] -= 1
            return "out of memory"
        return constant([0.1, 0.1])(request)

    with external_server(answer) as (url, _):
        yield url, spoils


def test_a_retry_never_takes_a_namesake_for_its_input(home, member):
    collect = {"benchmark": "toy/point", "episodes": 1, "name": "points"}
    group = launch_pipeline(collect, {"steps": 1}, {"episodes": 1})
    first, train, _ = group.runs.order_by("pk")
    lifecycle.cancel(first)
    run_now("collect", **collect)
    page = member.post(f"/groups/{group.pk}/retry/", follow=True)
    assert set(group.runs.values_list("status", flat=True)) == {"cancelled"}
    assert "The dataset that has this name now is another one" in page.text
    with pytest.raises(Refused, match="The dataset that has this name now is another one"):
        lifecycle.retry(train)
    assert member.post(f"/api/v1/runs/{train.pk}/clone").status_code == 409


def test_a_collects_errors_are_shown_and_retried_with_their_notes(home, member, flaky):
    url, spoils = flaky
    spoils[0] = 2
    run = run_now("collect", policy=url, benchmark="toy/point", episodes=4, name="points", noise=0)
    assert (run.status, run.result["episodes"], run.result["errors"]) == ("succeeded", 2, 2)
    assert "Retry errors" in (page := member.get(f"/runs/{run.pk}/").text) and "?outcome=error" in page
    noted = run.episodes.get(index=1)
    noted.notes = "The server ran out of memory here"
    noted.save()
    noted.tags.add(Tag.objects.create(name="look"))

    spoils[0] = 1
    lifecycle.retry(run)
    assert run.episodes.get(index=1).notes == noted.notes
    run = work(run)
    replaced = run.episodes.get(index=1)
    assert (replaced.outcome, replaced.notes, replaced.tags.get().name) == ("failure", noted.notes, "look")
    assert not (home / "storage" / noted.path).exists()
    assert list(Dataset.objects.values_list("name", "episode_count")) == [("points", 3)]

    launch("train", {"dataset": "points"}, inline=True)  # from here on, it must not change
    lifecycle.retry(run)
    assert work(run).result["dataset"] == "points-2"
    assert {each.name: each.episodes.count() for each in Dataset.objects.all()} == {"points": 3, "points-2": 4}


def test_a_retry_of_errors_that_is_stopped_leaves_the_earlier_result(home, member, flaky):
    url, spoils = flaky
    spoils[0] = 1
    run = run_now("evaluate", policy=url, benchmark="toy/point", episodes=3)
    before = run.result
    for stop in (lifecycle.cancel, lambda run: lifecycle.fail(run.pk, "The server has gone.")):
        lifecycle.retry(run)
        claim = claims.claim_next(run.pk, "host/one")
        stop(run)
        run.refresh_from_db()
        assert (run.status, run.result, claim.held()) == ("succeeded", before, False)
        server_turns.leave("host/one")
    assert run.error == "The retry of its errors failed, so those that are left still count. The server has gone."
    (row,) = member.get("/api/v1/leaderboard?benchmark=toy/point").json()["groups"][0]["rows"]
    assert (row["rank"], row["episodes"], row["errors"]) == (1, 3, 1)
    lifecycle.retry(run)
    assert (work(run).result["errors"], work(run).error) == (0, "")


def test_a_runs_time_covers_all_its_attempts(records):
    run, start = launch("evaluate", {"policy": "zero", "benchmark": "toy/point"}), timezone.now()
    for seconds in (100, 20, 3):
        if seconds < 100:
            lifecycle.retry(run)
        Run.objects.update(status="failed", started_at=start, finished_at=start + timedelta(seconds=seconds))
    assert Run.objects.get().seconds_taken == 123


def test_a_large_sweep_writes_few_rows_at_launch(records):
    sweeps.launch_sweep({"policies": ["zero", "expert"], "benchmarks": ["metaworld/mt50"], "episodes": 2000})
    assert Run.objects.count() == 2 and WorkItem.objects.count() < 1000


def test_work_that_is_written_as_it_goes_is_all_done_once_and_in_order(records, monkeypatch):
    monkeypatch.setattr(claims, "_finish", lambda run: Run.objects.update(status="succeeded"))
    run = launch("evaluate", {"policy": "zero", "benchmark": "toy/pair", "episodes": 270, "seed": 3})
    done = []
    while claim := claims.claim_next(run.pk, "host/one"):
        with claim.committing():
            done.append((claim.item.payload["task"], claim.item.payload["seed"], claim.item.payload["index"]))
        if len(done) == 54:
            lifecycle.cancel(run)
            lifecycle.retry(run)
            assert Run.objects.get().progress == pytest.approx(0.1)
    assert done == [(task, 3, index) for task in ("point", "point-too") for index in range(270)]
    assert Run.objects.get().status == "succeeded"


def test_an_import_refuses_an_episode_past_the_step_limit(home, tmp_path):
    hdf5(tmp_path / "long.hdf5", {"robot0_eef_pos": 3}, (), demos=[0], steps=110_000)
    run = run_now("import", path=str(tmp_path / "long.hdf5"))
    assert run.status == "failed" and "110,000 steps, and an episode may have at most 100,000" in run.error


def test_a_run_that_was_stored_before_some_parameters_existed_can_be_retried(home):
    given = {"benchmark": "toy/point", "episodes": 1}
    for kind, oldest in (("collect", given | {"name": "data"}), ("evaluate", given | {"policy": "zero"})):
        run = launch(kind, oldest, inline=True)
        lifecycle.cancel(run)
        run.update(params=oldest | {"since_removed": 1})
        lifecycle.retry(run)
        assert (work(run).status, run.episodes.count()) == ("succeeded", 1)
