"""Runs from launch to result, in real subprocesses."""

import time
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from django.utils import timezone

from jobs.catalog import benchmarks, outputs
from jobs.catalog.deletion import Deletion
from jobs.errors import BadParameters, ClaimLost, Refused
from jobs.launch.launching import launch, launch_pipeline
from jobs.models import Benchmark, Checkpoint, Dataset, Episode, Run, WorkItem
from jobs.queue import claims, dispatch, lifecycle
from jobs.results import cached_boards
from jobs.storage import paths, storage
from policies.serving import link
from rollyard.recording import Recording
from rollyard.video import read_frames
from tests.support import synthetic
from tests.support.helpers import (
    alive,
    closed_port,
    constant,
    external_server,
    run_now,
    run_processes,
    wait_until,
    work,
    workers,
)

pytestmark = pytest.mark.usefixtures("home")


def slow_run(episodes=6):
    return launch("evaluate", {"policy": "zero", "benchmark": "toy/slow", "episodes": episodes}, inline=True)


def test_starts_do_not_depend_on_the_number_of_workers():
    Benchmark.objects.filter(name="metaworld/push").update(
        config={"cameras": ["corner"], "resolution": 32, "quality": "fast"}
    )
    maps = []
    for count in (1, 3):
        run = launch("evaluate", {"policy": "expert", "benchmark": "metaworld/push", "episodes": 12}, inline=True)
        with workers(run, count):
            pass
        assert (run.status, run.result["episodes"]) == ("succeeded", 12)
        assert (run.items.values("holder").distinct().count() > 1) == (count > 1)
        maps.append({episode.index: (episode.start_hash, episode.steps) for episode in run.episodes.all()})
    assert maps[0] == maps[1]
    assert len({start for start, _ in maps[0].values()}) == 12


@pytest.mark.usefixtures("runs_in_process")
def test_an_exception_spoils_only_its_own_episode_and_can_be_retried():
    goal = Recording(
        storage().local_path(
            run_now("evaluate", policy="expert", benchmark="toy/fragile", episodes=1).episodes.get().path
        )
    )
    replies = iter([{"actions": goal.actions}, constant([-1, 0])(None)])
    with external_server(lambda request: next(replies, constant([0, 0])(request))) as (url, _):
        run = run_now("evaluate", policy=url, benchmark="toy/fragile", episodes=4)
        episodes = list(run.episodes.order_by("index"))
        stored = [Recording(storage().local_path(episode.path)).info for episode in episodes]
        assert [(info.key.index, info.outcome) for info in stored] == list(
            enumerate(["success", "error", "failure", "failure"])
        )
        assert [run.result[name] for name in ("successes", "errors", "failures")] == [1, 1, 2]
        assert "the arm fell off" in episodes[1].error
        assert (run.status, run.repeatable) == ("succeeded", False)

        lifecycle.retry(run)
        run = work(run)
    assert [run.result[name] for name in ("successes", "errors", "failures")] == [1, 0, 3]
    assert run.episodes.filter(pk__in=[episode.pk for episode in episodes]).count() == 3
    assert not storage().local_path(episodes[1].path).exists()


@pytest.mark.usefixtures("runs_in_process")
def test_a_run_of_nothing_but_errors_fails_early_with_the_cause():
    with external_server(constant([0, 0, 0])) as (url, _):
        run = run_now("evaluate", policy=url, benchmark="toy/point", episodes=50)
    assert (run.status, run.result["errors"]) == ("failed", 10)
    assert "shape (8, 3)" in run.error


@pytest.mark.usefixtures("runs_in_process")
def test_an_unreachable_server_fails_the_run_with_its_address():
    with closed_port() as port:
        run = run_now("evaluate", policy=f"ws://127.0.0.1:{port}", benchmark="toy/point", episodes=50)
    assert (run.status, run.episodes.count()) == ("failed", 0)
    assert f"ws://127.0.0.1:{port}" in run.error
    assert run.items.filter(attempts__gt=0).count() == 1


@pytest.mark.usefixtures("runs_in_process")
def test_goals_met_at_reset_are_flagged_on_the_run():
    run = run_now("evaluate", policy="zero", benchmark="toy/solved", episodes=2)
    assert (run.result["successes"], run.result["solved_at_reset"], len(run.warnings)) == (0, 2, 1)


@pytest.mark.usefixtures("runs_in_process")
def test_runs_on_different_physics_are_ranked_apart(monkeypatch):
    run_now("evaluate", policy="expert", benchmark="toy/point", episodes=2)
    monkeypatch.setenv("TOY_PHYSICS", "2")
    run_now("evaluate", policy="zero", benchmark="toy/point", episodes=2)
    first, second = cached_boards.boards(Benchmark.objects.get(name="toy/point"))
    assert ([row.name for row in first.rows], second.differences) == (["expert"], ["physics version 2, not 1"])


def test_a_worker_with_other_physics_cannot_add_to_a_run(monkeypatch):
    run = slow_run()
    with workers(run) as stopping:
        wait_until(run.episodes.exists)
        stopping.set()
    assert not run.items.filter(status="claimed").exists()
    done = run.episodes.count()
    monkeypatch.setenv("TOY_PHYSICS", "2")
    run = work(run)
    assert (run.status, run.episodes.count()) == ("failed", done)
    assert "physics version 2, not 1" in run.error
    assert len(list(storage().local_path(paths.run_folder(run.pk)).iterdir())) == done


@pytest.mark.postgresql
def test_cancel_ends_every_process_and_retry_goes_on_from_there():
    run = slow_run()
    with workers(run):
        wait_until(run.episodes.exists)
        processes = run_processes()
        lifecycle.cancel(run)
    assert (run.status, len(processes)) == ("cancelled", 3)  # its own, and the simulator with its keeper
    wait_until(lambda: not alive(processes), 10)
    kept = set(run.episodes.values_list("pk", flat=True))
    with pytest.raises(Refused, match="already ended"):
        lifecycle.cancel(run)
    lifecycle.retry(run)
    run = work(run)
    assert (run.status, run.result["episodes"]) == ("succeeded", 6)
    assert 0 < len(kept) == run.episodes.filter(pk__in=kept).count() < 6


@pytest.mark.postgresql
def test_a_killed_process_loses_no_episode_and_leaves_no_server():
    run = slow_run()
    with workers(run):
        wait_until(run.episodes.exists)
        processes = run_processes()
        processes[0].kill()
    assert (run.status, sorted(run.episodes.values_list("index", flat=True))) == ("succeeded", list(range(6)))
    assert not alive(processes)


def test_a_simulator_that_dies_is_restarted_but_not_for_ever():
    assert run_now("evaluate", policy="zero", benchmark="toy/dies-once", episodes=2).result["failures"] == 2
    run = run_now("evaluate", policy="zero", benchmark="toy/dies", episodes=1)
    assert run.status == "failed"
    assert "lost in each of 3 attempts. Lost the simulator" in run.error


def suite(*tasks):
    return benchmarks.define("toy", {"name": "suite", "tasks": list(tasks)}, {}).name


@pytest.mark.usefixtures("runs_in_process")
def test_an_episode_that_kills_the_simulator_costs_no_other_episode():
    run = run_now("evaluate", policy="expert", benchmark=suite("dies", "point"), episodes=1)
    assert (run.status, run.result["errors"], run.result["successes"]) == ("succeeded", 1, 1)


@pytest.mark.usefixtures("runs_in_process")
def test_one_broken_task_does_not_end_a_run():
    def answer(request):
        return constant([0, 0, 0] if request["prompt"] == "do never" else [0, 0])(request)

    with external_server(answer) as (url, _):
        run = run_now("evaluate", policy=url, benchmark=suite("never", "point"), episodes=11)
    assert (run.status, run.result["errors"], run.result["failures"]) == ("succeeded", 11, 11)


@pytest.mark.usefixtures("runs_in_process")
def test_tasks_with_step_limits_of_their_own_share_one_fingerprint():
    run = run_now("evaluate", policy="zero", benchmark=suite("never", "brief"), episodes=1)
    assert list(run.episodes.order_by("item_id").values_list("steps", flat=True)) == [20, 9]
    assert (run.status, run.fingerprint["horizon"]) == ("succeeded", ["brief 9", "never 20"])


@pytest.mark.usefixtures("runs_in_process")
def test_a_second_worker_waits_for_a_server_that_the_first_keeps_busy(monkeypatch):
    monkeypatch.setattr(link, "CONNECT_SECONDS", 1)  # for the second worker, which is this process
    delays = iter([link.CONNECT_SECONDS + 6])

    def answer(request):
        time.sleep(next(delays, 0))
        return constant([0, 0])(request)

    with external_server(answer) as (url, requests):
        run = launch(
            "evaluate", {"policy": url, "benchmark": "toy/point", "episodes": 2, "connections": 2}, inline=True
        )
        with workers(run):
            wait_until(lambda: requests)
            work(run)
    assert (run.status, run.result["failures"], run.items.values("holder").distinct().count()) == ("succeeded", 2, 2)


def test_a_process_that_cannot_start_fails_the_run_only_if_nobody_else_is_at_work(monkeypatch):
    run = slow_run(episodes=2)
    healthy = claims.claim_next(run.pk, "healthy")
    monkeypatch.setenv("DATABASE_URL", "nonsense")
    assert work(run).status == "running"
    healthy.release("Gone.")
    assert "DATABASE_URL must look like" in work(run).error


def test_a_run_is_not_retried_on_a_namesake_of_what_it_used():
    first = synthetic.checkpoint("policy")
    run = launch("evaluate", {"policy": "policy", "benchmark": "toy/point"}, inline=True)
    lifecycle.cancel(run)
    Deletion([first]).carry_out()
    synthetic.checkpoint("policy")
    with pytest.raises(Refused, match="launched on the checkpoint policy, which has been deleted"):
        lifecycle.retry(run)


def test_impossible_chunk_settings_are_refused_before_the_checkpoint_exists():
    with pytest.raises(BadParameters, match=r"evaluate\.execute: Cannot execute 17 actions of a chunk that has 16"):
        launch_pipeline({"benchmark": "toy/point"}, {}, {"execute": 17})
    with pytest.raises(BadParameters, match="delay: The delay must be at most execute"):
        launch("evaluate", {"policy": "ws://127.0.0.1:1", "benchmark": "toy/point", "execute": 2, "delay": 3})


@pytest.mark.parametrize("words", ["tiny-données 抓取", "a" * 89 + " b", "zero", "@@", "toy/point p@100"])
def test_a_chosen_name_is_one_that_a_user_could_have_typed(words):
    name = outputs.unused_name("dataset", words)
    assert launch("collect", {"benchmark": "toy/point", "name": name}, inline=True).params["name"] == name


@pytest.mark.postgresql
def test_a_worker_that_fell_silent_can_write_nothing_more():
    run = slow_run(episodes=1)
    stale = claims.claim_next(run.pk, "silent")
    assert claims.claim_next(run.pk, "other") is None
    claims.release_silent()
    assert run.items.get().status == "claimed"
    WorkItem.objects.update(heartbeat_at=timezone.now() - timedelta(minutes=2))
    claims.release_silent()
    assert work(run).status == "succeeded"
    with pytest.raises(ClaimLost), stale.committing():
        pytest.fail("the stale claim was honoured")
    assert work(run).episodes.count() == 1  # a duplicate message changes nothing


@pytest.mark.slow
def test_a_pipeline_waits_then_keeps_its_lineage_and_resumes_its_training():
    train = {"steps": 400, "save_every": 100, "batch_size": 4, "name": "policy"}
    group = launch_pipeline({"benchmark": "toy/pair", "episodes": 4, "name": "data"}, train, {"episodes": 2})
    collect, training, evaluation = group.runs.order_by("pk")
    assert list(dispatch.claimable()) == [collect]
    assert work(evaluation).status == "queued"

    collect = work(collect)
    dataset = Dataset.objects.get(name="data")
    assert collect.result["frames"] == sum(episode.steps for episode in dataset.episodes.all()) > 0
    assert (collect.result["episodes"], dataset.task_counts) == (8, {"point": 4, "point-too": 4})
    assert {episode.split for episode in dataset.episodes.all()} == {"train"}

    with workers(training):
        wait_until(training.checkpoints.exists)
        run_processes()[0].kill()
    assert (training.status, training.result["checkpoint"]) == ("succeeded", "policy")
    assert [each.name for each in training.checkpoints.order_by("step")] == [
        "policy@100",
        "policy@200",
        "policy@300",
        "policy",
    ]
    assert training.log.filter(text__regex="from step [123]00").exists()
    assert list(training.metrics.filter(name="loss").values_list("step", flat=True).order_by("step")) == list(
        range(2, 401, 2)
    )

    evaluation = work(evaluation)
    assert (evaluation.status, evaluation.result["errors"], evaluation.repeatable) == ("succeeded", 0, True)
    assert evaluation.checkpoint.dataset.run == collect
    assert evaluation.episodes.filter(has_latents=True).count() == 4
    assert not set(evaluation.episodes.values_list("start_hash")) & set(dataset.episodes.values_list("start_hash"))

    spelled_out = run_now("evaluate", policy="policy", benchmark="toy/pair", episodes=2, execute=8)
    (board,) = cached_boards.boards(evaluation.benchmark)
    assert [(row.run_ids, row.episode_count) for row in board.rows] == [([evaluation.pk, spelled_out.pk], 4)]
    for one, other in zip(*(run.episodes.order_by("item_id") for run in (evaluation, spelled_out)), strict=True):
        np.testing.assert_array_equal(*(Recording(storage().local_path(each.path)).actions for each in (one, other)))

    (storage().local_path(Checkpoint.objects.get(name="policy@100").path) / "checkpoint.json").write_text("{")
    assert "checkpoint.json" in run_now("evaluate", policy="policy@100", benchmark="toy/pair").error


@pytest.mark.postgresql
@pytest.mark.usefixtures("runs_in_process")
def test_a_failure_stops_the_runs_that_wait_and_a_retry_revives_them(monkeypatch):
    group = launch_pipeline({"benchmark": "toy/point", "episodes": 1}, {}, {})
    collect = group.runs.earliest("pk")
    monkeypatch.setenv("TOY_REFUSES", "no licence")
    assert "no licence" in work(collect).error
    assert [run.status for run in group.runs.all()] == ["failed"] * 3
    with pytest.raises(Refused, match=f"Retry run {collect.pk} first"):
        lifecycle.retry(group.runs.get(kind="train"))
    monkeypatch.delenv("TOY_REFUSES")
    lifecycle.retry(collect)
    assert [run.status for run in group.runs.all()] == ["queued"] * 3
    assert work(collect).status == "succeeded"
    assert list(dispatch.claimable()) == [group.runs.get(kind="train")]


@pytest.mark.postgresql
@pytest.mark.usefixtures("runs_in_process")
def test_a_name_is_taken_while_its_run_lives_and_free_after_it_stopped():
    params = {"benchmark": "toy/point", "episodes": 1, "name": "data"}
    first = launch("collect", params, inline=True)
    with pytest.raises(BadParameters, match="name: There is already a dataset named 'data'"):
        launch("collect", params, inline=True)
    lifecycle.cancel(first)
    assert run_now("collect", **params).status == "succeeded"
    with pytest.raises(Refused, match="another run has taken its name"):
        lifecycle.retry(first)
    assert launch("collect", lifecycle.cloned_params(first), inline=True).params["name"] == "toy-point-expert"


def test_a_pipeline_with_one_bad_stage_queues_nothing():
    with pytest.raises(BadParameters) as refusal:
        launch_pipeline({"benchmark": "toy/point"}, {}, {"episodes": 0})
    assert (list(refusal.value.errors), Run.objects.count()) == (["evaluate.episodes"], 0)


@pytest.mark.usefixtures("runs_in_process")
def test_a_replay_shows_every_step_and_refuses_a_recording_that_it_cannot_follow():
    Benchmark.objects.filter(name="metaworld/reach").update(
        config={"cameras": ["corner"], "resolution": 32, "quality": "fast"}
    )
    run_now("evaluate", policy="expert", benchmark="metaworld/reach", episodes=2, max_steps=4)
    good, tampered = Episode.objects.order_by("index")
    assert run_now("replay", episodes=[good.pk]).result == {"replays": 1}
    frames = list(read_frames(storage().local_path(good.replay.path) / "videos/corner.mp4"))
    assert (len(frames), frames[0].shape, good.frames) == (5, (480, 480, 3), 2)
    recorded = dict(Recording(storage().local_path(good.path)).frames("corner"))[4]
    assert np.abs(frames[4].reshape(32, 15, 32, 15, 3).mean((1, 3)) - recorded).mean() < 15

    table_path = storage().local_path(tampered.path) / "steps.parquet"
    rows = pq.read_table(table_path).to_pylist()
    rows[2]["action"][0] += 0.01
    pq.write_table(pa.Table.from_pylist(rows), table_path)
    run = run_now("replay", episodes=[tampered.pk])
    assert (run.status, run.replays.count()) == ("failed", 0)
    assert "differs from the recorded one at step 3" in run.error
