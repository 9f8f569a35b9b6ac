"""`rollyard slurm` against a real Slurm, with jobs that never come as far as a worker."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.utils import timezone

from jobs.errors import Refused
from jobs.models import SlurmJob, SlurmPool
from jobs.queue import claims, lifecycle
from jobs.slurm import commands, files
from jobs.slurm.submitter import Submitter
from tests.support.helpers import wait_until
from tests.support.pools import evaluation, pool, waits_for

CLOSED = {"gpu": pool(partition="closed", gpus=1)}  # where jobs stay pending


def rounds_until(submitter, condition):
    return wait_until(lambda: submitter.round() or condition())


def test_a_queued_run_shows_its_job_which_is_cancelled_once_nothing_needs_it(cluster, member):
    submitter = Submitter(CLOSED)
    submitter.round()
    assert not cluster.jobs()
    run = evaluation(5)
    rounds_until(submitter, lambda: "PartitionDown" in waits_for(run))
    (ours,) = cluster.jobs()
    expected = f"Slurm job {ours} in the pool gpu (pending: PartitionDown)"
    assert member.get(f"/api/v1/runs/{run.pk}").json()["queued_for"] == expected
    page = member.get(f"/runs/{run.pk}/").text
    assert expected in page and "No worker is online" not in page
    assert f"<strong>Job {ours}</strong> is pending: PartitionDown" in member.get("/workers/").text
    assert "gpu:1" in cluster.call("squeue", "-h", "-o", "%b")

    name = SlurmJob.objects.get().name
    theirs = cluster.call("sbatch", "--parsable", "-p", "closed", "-J", name, "-o", "/dev/null", "--wrap", "true")
    lifecycle.cancel(run)
    submitter.round()
    assert set(cluster.jobs()) == {ours, theirs}, "it keeps its place for a while"
    SlurmJob.objects.update(needed_at=timezone.now() - timedelta(minutes=2))
    rounds_until(submitter, lambda: SlurmJob.objects.get().ended_at)
    assert (set(cluster.jobs()), SlurmPool.objects.get().problem) == ({theirs}, "")


def test_two_submitters_a_restart_and_a_lost_answer_add_no_job(cluster):
    def one_round(_):
        Submitter(CLOSED).round()
        connection.close()

    evaluation(20)
    roomy = {"gpu": pool(partition="closed", gpus=1, max_jobs=9)}
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(one_round, range(2)))
    before = cluster.jobs()
    assert len(before) == 2
    SlurmJob.objects.update(slurm_id="", state="REFUSED", ended_at=timezone.now())  # as if sbatch had timed out
    (older := Submitter(CLOSED)).round()
    assert set(SlurmJob.objects.filter(ended_at=None).values_list("slurm_id", flat=True)) == set(before)

    rounds_until(Submitter(roomy), lambda: len(now := cluster.jobs()) == 2 and not now.keys() & before.keys())
    with pytest.raises(Refused, match="takes over"):
        older.round()
    rounds_until(Submitter({}), lambda: not cluster.jobs())
    assert not SlurmPool.supply_workers()


def test_the_check_finds_a_partition_that_is_down(cluster, tmp_path, capsys):
    def check(line):
        text = f'[pools.a]\ngpus = 0\ncpus = 1\ntime = "01:00:00"\nmax_jobs = 1\n{line}'
        (file := tmp_path / "pools.toml").write_text(text)
        call_command("slurm", "--check", f"--file={file}")

    wait_until(lambda: cluster.call("sinfo", "-h", "-p", "main", "-o", "%t") == "idle")  # after any restart of Slurm
    for line in ("", 'partition = "closed,main"'):
        check(line)
        assert "the set-up lines have not been run" in capsys.readouterr().out
    with pytest.raises(CommandError, match="would not start, since the partition closed is down"):
        check('partition = "closed"')


@pytest.mark.ci
def test_a_silent_controller_ends_no_job_and_adds_none(cluster):
    run, submitter = evaluation(5), Submitter({"cpu": pool(partition="closed")})
    submitter.round()
    before = cluster.jobs()
    cluster.controller.end()
    try:
        submitter.round()
    finally:
        cluster.start_controller()
    assert waits_for(run).endswith("(Slurm does not answer)")
    rounds_until(submitter, lambda: "pending" in waits_for(run))
    assert cluster.jobs() == before and SlurmJob.objects.count() == 1


def test_a_refused_job_shows_slurms_message_and_the_next_pool_is_used(cluster, tmp_path):
    run, settings = evaluation(20), {"wrong": pool(partition="nowhere")}
    (submitter := Submitter(settings)).round()
    submitter.round()
    assert "invalid partition specified: nowhere" in waits_for(run) and SlurmJob.objects.count() == 1
    rounds_until(Submitter(settings | CLOSED), lambda: "in the pool gpu" in waits_for(run))

    (file := tmp_path / "pools.toml").write_text('[pools.big]\ngpus = 3\ntime = "01:00:00"\nmax_jobs = 1')
    with pytest.raises(CommandError, match="Requested node configuration is not available"):
        call_command("slurm", "--check", f"--file={file}")


@pytest.mark.ci
def test_a_pool_whose_jobs_die_backs_off_and_shows_the_log_to_administrators(cluster, member, admin_user):
    run, submitter = evaluation(20), Submitter({"cpu": pool(setup=["echo no module cuda$((6 + 7)); false"])})
    rounds_until(submitter, lambda: SlurmJob.objects.exclude(ended_at=None).count() == 2)
    submitter.round()
    assert "ended as FAILED before its worker had started" in waits_for(run) and SlurmJob.objects.count() == 2
    assert "cuda13" not in member.get("/workers/").text
    member.force_login(admin_user)
    assert "no module cuda13\nA set-up line failed" in member.get("/workers/").text

    SlurmPool.objects.update(retry_at=timezone.now())
    rounds_until(submitter, lambda: SlurmPool.objects.get().failures == 2)
    assert SlurmJob.objects.count() == 3, "one job is enough for a trial"
    assert SlurmPool.objects.get().retry_at > timezone.now() + timedelta(seconds=61)


def test_a_run_that_two_jobs_were_of_no_use_to_gets_no_third(cluster):
    (submitter := Submitter(CLOSED)).round()
    run, declined = evaluation(5), ["", "turn out to lack a renderer"]
    for name in "ab":
        done = {"slurm_id": "1", "ended_at": timezone.now(), "declined": {run.pk: declined}}
        SlurmJob.objects.create(pool=SlurmPool.objects.get(), name=name, **done)
    submitter.round()
    assert not cluster.jobs()
    assert waits_for(run) == "another worker, since the jobs of the pool gpu turn out to lack a renderer"
    Submitter(CLOSED).round()
    assert len(cluster.jobs()) == 1


def test_the_work_of_a_job_that_was_killed_goes_back_with_no_attempt_counted(cluster):
    run, submitter = evaluation(1), Submitter(CLOSED)
    submitter.round()
    job = SlurmJob.objects.get()
    claims.claim_next(run.pk, claims.new_holder(job.name))
    cluster.clear()
    submitter.round()
    assert list(run.items.values_list("status", "attempts")) == [("pending", 0)]


def test_a_job_gets_the_secrets_and_slurm_does_not(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", secret := "it's $ecret-1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    hidden = f'echo "$HF_TOKEN $CUDA_VISIBLE_DEVICES" $ecret-2 > {tmp_path}/part; mv {tmp_path}/part {tmp_path}/seen'
    evaluation(1)
    Submitter({"gpu": pool(gpus=1, setup=[hidden, "sleep 99"])}).round()
    wait_until((tmp_path / "seen").exists)
    assert (tmp_path / "seen").read_text() == f"{secret} 0 -2\n"
    kept = [
        file.read_bytes()
        for part in ("state", "spool")
        for file in (cluster.folder / part).rglob("*")
        if file.is_file()
    ]
    assert any(b"exec bash" in each for each in kept) and not any(b"ecret-" in each for each in kept)
    folder = files.log_of(SlurmJob.objects.get().name).parent
    assert {stat.S_IMODE(os.stat(each).st_mode) & 0o077 for each in (folder, *folder.iterdir())} == {0}


@pytest.mark.postgresql
def test_a_database_that_other_nodes_cannot_use_is_refused(cluster):
    assert commands.hosts_of("far") == {"elsewhere"}
    cause = "SQLite would be corrupted" if connection.vendor == "sqlite" else "only on this one"
    with pytest.raises(Refused, match=f"such as elsewhere, but .*{cause}"):
        Submitter({"far": pool(partition="far")}).round()
