"""Whole runs in the jobs of a real Slurm."""

import re
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

from jobs.models import Run, SlurmJob, Worker
from jobs.queue import claims
from jobs.slurm import files
from policies.registry import backends
from tests import ROOT
from tests.support.export_fixtures import dataset, make
from tests.support.helpers import MANAGE, Site, run_now, wait_until
from tests.support.pools import evaluation, queued
from tests.support.training_scripts import points, runs_named
from tests.support.weights import assert_same_weights

TRAINING = {"dataset": "data", "batch_size": 4, "preset": "paced", "steps": 300, "augment": "on"}


@contextmanager
def submitting(cluster, folder, settings):
    """Runs the command. On leaving, it waits until the jobs have gone by themselves."""
    text = f"[pools.cpu]\ngpus = 0\ncpus = 1\nslots = 1\nidle_seconds = 1\n{textwrap.dedent(settings)}"
    (folder / "slurm.toml").write_text(text)
    with subprocess.Popen([*MANAGE, "slurm", "--file", folder / "slurm.toml", "--poll-seconds", "1"]) as process:
        try:
            yield
            wait_until(lambda: not SlurmJob.objects.filter(ended_at=None).exists())
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, cluster.jobs(), Worker.objects.count()) == (0, {}, 0)


def ended(run, seconds):
    return wait_until(lambda: Run.objects.exclude(status__in=Run.ACTIVE).filter(pk=run.pk).first(), seconds)


def saves(run):
    lines = run.log.order_by("pk").values_list("text", flat=True)
    return [int(found[1]) for line in lines if (found := re.search(r"the training saved at step (\d+)", line))]


@pytest.fixture
def slow_while(home, monkeypatch, tmp_path):
    """The file that holds up the trainings of the jobs."""
    monkeypatch.syspath_prepend(folder := ROOT / "tests/plugin/paced")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    monkeypatch.setitem(vars(backends), "_plug_ins", {"paced": "paced_flow:ENTRY"})
    dataset("data", make([20] * 6, {"front": (16, 16)}))
    (file := tmp_path / "slow").touch()
    monkeypatch.setenv("TOY_SLOW_WHILE", str(file))
    return file


@pytest.fixture
def undisturbed(slow_while):
    """Makes the checkpoint `whole`."""
    slow_while.unlink()
    assert run_now("train", **TRAINING, name="whole").error == ""
    slow_while.touch()


def assert_as_if_undisturbed(run):
    run = ended(run, 200)
    assert (run.status, run.error, run.items.get().attempts) == ("succeeded", "", 1)
    starts = [int(step) for line in run.log.order_by("pk") for step in re.findall(r", from step (\d+)", line.text)]
    assert set(starts) == {0, *saves(run)}, "each job goes on where the last one stopped"
    assert_same_weights("moved", "whole")


@pytest.mark.ci
def test_an_evaluation_spreads_over_two_jobs_and_outlives_the_cancelling_of_one(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_WAITS_FOR", str(gate := tmp_path / "gate"))
    run = evaluation(6, benchmark="toy/never")
    with submitting(cluster, tmp_path, 'time = "00:10:00"\nmax_jobs = 2\nitems_per_slot = 3'):
        wait_until(lambda: len(list(tmp_path.glob("gate.*"))) == 2, 200)  # both are in the middle of an episode
        first, second = SlurmJob.objects.all()
        held = claims.last_taken_by(first.name).get()
        cluster.call("scancel", first.slurm_id)
        wait_until(lambda: run.items.filter(pk=held.pk, status="pending", attempts=0).exists())
        gate.touch()
        assert ended(run, 200).status == "succeeded"
    assert sorted(run.episodes.values_list("index", "outcome")) == [(index, "failure") for index in range(6)]
    assert set(run.items.values_list("attempts", flat=True)) == {1}
    assert run.log.filter(text__contains="Its worker was shut down").count() == 1
    for job in (first, second):
        line = run.log.get(text__startswith=f"Slurm job {job.slurm_id} on the node here takes this run").text
        assert f"slurm/{job.name}.log" in line and "kombu" not in files.log_of(job.name).read_text()
    assert [SlurmJob.objects.get(pk=job.pk).state for job in (first, second)] == ["CANCELLED", "COMPLETED"]


@pytest.mark.slow
def test_a_training_outlives_two_time_limits_and_ends_with_the_weights_of_an_undisturbed_one(
    cluster, slow_while, undisturbed, tmp_path
):
    run = queued("train", **TRAINING, name="moved")
    with submitting(cluster, tmp_path, 'time = "00:02:00"\nsave_seconds = 40\nmax_jobs = 1'):
        wait_until(lambda: len(saves(run)) == 2, 400)
        slow_while.unlink()
        assert_as_if_undisturbed(run)
    assert [job.state for job in SlurmJob.objects.all()] == ["COMPLETED"] * 3


@pytest.mark.slow
def test_a_training_that_is_preempted_saves_and_goes_on_in_a_new_job(cluster, slow_while, undisturbed, tmp_path):
    run = queued("train", **TRAINING, name="moved")
    with submitting(cluster, tmp_path, 'time = "00:30:00"\nmax_jobs = 1'):
        wait_until(lambda: run.metrics.filter(step__gt=2).exists(), 200)
        cluster.call("sbatch", "-p", "urgent", "-c", "8", "-o", "/dev/null", "--wrap", "sleep 1")
        wait_until(lambda: saves(run))
        slow_while.unlink()
        assert_as_if_undisturbed(run)
    assert [job.state for job in SlurmJob.objects.all()] == ["PREEMPTED", "COMPLETED"]


@pytest.mark.slow
def test_a_training_on_two_hosts_gets_two_jobs_and_saves_when_one_is_cancelled(cluster, slow_while, tmp_path):
    run = queued("train", **TRAINING | {"steps": 30}, hosts=2)
    with submitting(cluster, tmp_path, 'time = "00:30:00"\nmax_jobs = 2'):
        wait_until(run.metrics.exists, 200)
        cluster.call("scancel", SlurmJob.objects.filter(ended_at=None).last().slurm_id)
        wait_until(lambda: saves(run))
        slow_while.unlink()
        assert ended(run, 200).status == "succeeded"
    assert run.log.filter(text__endswith=f"from step {saves(run)[0]}").exists()
    assert list(run.items.values_list("attempts", flat=True)) == [1, 1]


@pytest.mark.slow
def test_a_members_own_training_keeps_its_run_when_slurm_requeues_it(cluster, own_home, tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import os, time, rollyard
        again = os.environ.get("SLURM_RESTART_COUNT")
        with rollyard.init("requeued") as run:
            for step in (2, 3) if again else (0, 1, 2):
                run.log({"loss": 2 if again else 1}, step=step)
            time.sleep(0 if again else 999)
        """)
    )
    with Site(own_home, "--slots", "1") as site:
        for name, value in {"URL": site.url, "TOKEN": site.token, "SPOOL": tmp_path / "spool"}.items():
            monkeypatch.setenv(f"ROLLYARD_{name}", str(value))
        wrapped = ["--wrap", f"srun {sys.executable} {script}"]
        job = cluster.call("sbatch", "--parsable", "--requeue", "-n2", "-o", f"{tmp_path}/log", *wrapped)
        (run,) = wait_until(lambda: runs_named("requeued"))
        wait_until(lambda: len(points(run["id"])) == 3)
        cluster.call("scontrol", "requeue", job)
        wait_until(lambda: cluster.jobs() == {job: "PENDING"})
        cluster.call("scontrol", "update", f"JobId={job}", "StartTime=now")  # which Slurm has put off by two minutes
        wait_until(lambda: not cluster.jobs(), 200)
        assert [each["status"] for each in runs_named("requeued")] == ["succeeded"], (tmp_path / "log").read_text()
        assert points(run["id"]) == {0: 1, 1: 1, 2: 2, 3: 2}
