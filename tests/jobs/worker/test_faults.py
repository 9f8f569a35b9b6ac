"""A worker's fault is never a policy's error. These use real simulators and run processes, on stand-in GPUs."""

from datetime import timedelta

import pytest
from django.utils import timezone

from jobs.catalog.benchmarks import define
from jobs.launch.launching import launch
from jobs.models import Output, Run, Worker
from jobs.queue import claims, faults, lifecycle, scheduling
from policies.base import PolicyError
from policies.baselines import ZeroPolicy
from rollyard.devices import NO_GPU_SEEN
from tests.support.helpers import run_now
from tests.support.stand_in_gpus import H100, fill, vacate

OUT_OF_MEMORY = "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4294967296 bytes."


def evaluate(benchmark="toy/point", **more):
    return launch("evaluate", {"policy": "expert", "benchmark": benchmark, "episodes": 3, **more})


def worked(worker, run):
    worker.work()
    return Run.objects.get(pk=run.pk)


def test_episodes_leave_gpus_that_cannot_reset_or_render_or_that_crash(
    home, gpus, runs_in_process, monkeypatch, member
):
    gpus.install(*[H100] * 4)
    monkeypatch.setenv("TOY_BROKEN", "reset:0,render:1,crash:2")
    run = worked(gpus.worker(slots=1), evaluate())
    assert (run.status, run.result["successes"], run.result["errors"]) == ("succeeded", 3, 0)
    assert {*run.items.values_list("attempts", flat=True)} == {1}
    assert [each["avoid"] for each in run.faults] == [["0"], ["1"], ["2"]]
    assert "A fault on GPU 1 of gpu-1" in (page := member.get(f"/runs/{run.pk}/").text) and "4 × NVIDIA H100" in page
    assert f"Run {run.pk} on GPU 2 of gpu-1: The simulator can start no episode" in member.get("/workers/").text


def test_a_run_fails_without_an_episode_when_no_place_is_left_and_a_retry_finishes_it(
    home, gpus, runs_in_process, monkeypatch
):
    gpus.install(H100)
    monkeypatch.setenv("TOY_BROKEN", "reset:0")
    first, second = gpus.worker(), gpus.worker("gpu-2")
    run = worked(first, evaluate())
    assert run.status == "queued" and scheduling.lacking(Worker.objects.get(name="gpu-1"), run) == ["no fault"]
    run = worked(second, run)
    assert run.status == "failed" and "cannot make a context" in run.error and not run.episodes.exists()
    monkeypatch.delenv("TOY_BROKEN")
    lifecycle.retry(run)
    assert worked(first, run).result["successes"] == 3


def test_a_task_that_no_worker_can_reset_is_an_error_beside_the_others(home, runs_in_process, monkeypatch):
    define("toy", {"name": "mixed", "tasks": ["brief", "point"]}, {})
    monkeypatch.setenv("TOY_LACKS_BRIEF", "1")
    run = run_now("evaluate", policy="expert", benchmark="mixed", episodes=2)
    assert sorted(run.episodes.values_list("task", "outcome")) == [("brief", "error")] * 2 + [("point", "success")] * 2


def test_an_episode_whose_frame_was_lost_starts_again(home, runs_in_process, monkeypatch, tmp_path):
    monkeypatch.setenv("TOY_DROPS_A_FRAME_UNLESS", str(mark := tmp_path / "dropped"))
    assert run_now("evaluate", policy="expert", benchmark="toy/point", episodes=1).result["successes"] == 1
    assert mark.exists()


@pytest.mark.parametrize(("said", "errors"), [(OUT_OF_MEMORY, 0), ("CUDA error: device-side assert triggered", 1)])
def test_a_gpu_without_memory_is_not_the_policys_error(home, gpus, runs_in_process, monkeypatch, said, errors):
    failures, session = [PolicyError(said)], ZeroPolicy.session

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return session(*arguments)

    gpus.install(H100)
    monkeypatch.setattr(ZeroPolicy, "session", fail_once)
    run = worked(gpus.worker(), evaluate(policy="zero", gpu_memory=2))
    assert (run.result["episodes"], run.result["errors"], run.gpu_need.owns) == (3, errors, not errors)


def test_out_of_memory_asks_for_a_gpu_of_its_own_then_for_a_larger_one_and_then_fails(records, gpus, monkeypatch):
    def overflow(worker):
        ((taken, gpu),) = fill(worker)
        claim = claims.claim_next(run.pk, "host/1")
        faults.hand_back(claim, worker.name, [gpu], OUT_OF_MEMORY, had_them_alone=taken.gpu_need.owns)
        vacate(worker, run)
        run.refresh_from_db()
        return gpu

    Output.objects.create(kind="dataset", name="data", ready=True)
    gpus.install(24_000, 24_000, H100)
    worker, run = gpus.worker(), launch("train", {"dataset": "data"})
    gpus.install()
    cpu = gpus.worker("cpu")
    assert [overflow(worker) for _ in range(2)] == ["0", "0"] and fill(cpu) == []
    assert [overflow(worker), run.status, run.items.get().attempts] == ["2", "failed", 0]
    assert run.error.startswith(OUT_OF_MEMORY)
    lifecycle.retry(run)
    assert fill(cpu) == [] and fill(worker) == [(run, "0")]


def test_a_gpu_that_does_not_tell_its_size_is_not_tried_for_ever(records, gpus):
    Output.objects.create(kind="dataset", name="data", ready=True)
    gpus.install("[N/A]")
    worker, run = gpus.worker(), launch("train", {"dataset": "data"})
    fill(worker)
    faults.hand_back(claims.claim_next(run.pk, "host/1"), "gpu-1", ["0"], OUT_OF_MEMORY, had_them_alone=True)
    assert Run.objects.get(pk=run.pk).status == "failed"


@pytest.mark.parametrize(("minutes_ago", "is_tried"), [([5], False), ([40], True), ([41, 40], True), ([80, 40], False)])
def test_a_faulty_gpu_is_tried_once_more_after_a_while(records, gpus, minutes_ago, is_tried):
    gpus.install(H100)
    gpus.worker()
    worker, run, now = Worker.objects.get(), evaluate(), timezone.now()
    worker.started_at = now - timedelta(days=1)
    run.faults = [{"worker": "gpu-1", "at": now.timestamp() - 60 * each, "avoid": ["0"]} for each in minutes_ago]
    assert scheduling.lacking(worker, run) == ([] if is_tried else ["no fault"])


def test_a_framework_that_sees_no_gpu_leaves_the_whole_worker(records, gpus):
    Output.objects.create(kind="dataset", name="data", ready=True)
    gpus.install(H100, H100)
    worker, run = gpus.worker(), launch("train", {"dataset": "data"})
    fill(worker)
    faults.hand_back(claims.claim_next(run.pk, "host/1"), "gpu-1", ["0"], f"{NO_GPU_SEEN} …", had_them_alone=False)
    run.refresh_from_db()
    assert run.status == "failed" and run.error.endswith("That was on gpu-1, and no other worker is left to try.")
    assert run.log.get().text == f"A fault on gpu-1: {NO_GPU_SEEN} …"


def test_without_nvidias_egl_every_gpu_renders_in_software_and_says_so(home, gpus, member):
    gpus.install(*[H100] * 8)
    gpus.use(*[40_000] * 7, 0)
    run = worked(gpus.worker(probing=True), evaluate("metaworld/reach", episodes=2))
    assert (run.result["successes"], run.devices.get().gpu) == (2, "")  # no GPU has done any of it
    assert run.renderers == [run.devices.get().renderer] and run.renderers[0].startswith("llvmpipe")
    assert "rendered in software" in run.warnings[0] and "libnvidia-gl" in run.warnings[0]
    assert "Runs on GPUs 0, 1, 2, 3, 4, 5, 6, 7 render in software" in member.get("/workers/").text
    assert member.get(f"/api/v1/runs/{run.pk}").json()["devices"][0]["gpus"] == 0
