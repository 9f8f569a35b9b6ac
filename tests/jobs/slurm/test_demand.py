"""How many jobs the waiting work gets, and in which pool."""

from collections import Counter

import pytest
from django.utils import timezone

from jobs.errors import Refused
from jobs.models import Requirement, Run, SlurmJob, SlurmPool, Worker, WorkItem
from jobs.queue import claims, faults, pools, scheduling
from jobs.slurm import demand
from jobs.slurm.job import JobTerms
from jobs.worker import capabilities
from tests.support.export_fixtures import dataset, make
from tests.support.helpers import next_run
from tests.support.pools import evaluation, queued, waits_for

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture(scope="module")
def able():
    return capabilities.of_this_host(renders=True)


@pytest.fixture
def add_pool(able):
    def add(name="cpu", **settings):
        usual = {"max_jobs": 9, "slots": 1, "items_per_slot": 10, "capabilities": able, "seen_at": timezone.now()}
        return SlurmPool.objects.create(name=name, **usual | settings)

    return add


@pytest.fixture
def training(home):
    dataset("data", make([5], {"front": (16, 16)}))
    return lambda **params: queued("train", dataset="data", **params)


def new_jobs():
    return Counter(seat.pool.name for seat in demand.plan(list(pools.current())) if seat.is_new)


@pytest.mark.parametrize(("episodes", "slots", "jobs"), [(3, 1, 1), (25, 1, 3), (25, 2, 2), (40, 4, 1), (5000, 4, 9)])
def test_an_evaluation_gets_the_jobs_that_its_episodes_are_worth(add_pool, episodes, slots, jobs):
    add_pool(slots=slots)
    evaluation(episodes)
    assert new_jobs() == {"cpu": jobs}


def test_pending_jobs_and_free_slots_count_and_a_drained_worker_does_not(add_pool, able):
    pool = add_pool()
    evaluation(50)
    SlurmJob.objects.create(pool=pool, name="pending")
    SlurmJob.objects.create(pool=pool, name="on its way out", state="RUNNING", joined_at=timezone.now())
    Worker.objects.create(name="desk", slots=2, capabilities=able)
    Worker.objects.create(name="drained", slots=8, capabilities=able, draining=True)
    assert new_jobs() == {"cpu": 2}


def test_work_that_no_job_could_do_now_gets_none(add_pool):
    add_pool()
    collecting = queued("collect", benchmark="toy/point", name="later")
    collecting.update(dispatch_after=timezone.now().replace(year=2999))  # as an inline run is held back
    queued("train", dataset="later")
    install, with_gpus, exotic = queued("install", simulator="libero"), evaluation(gpus=2), evaluation()
    exotic.update(requires=[Requirement("simulator", "moon")])
    assert not new_jobs()
    assert waits_for(install) == "a worker outside Slurm, since no pool suits it"
    assert waits_for(with_gpus) == "a worker with 2 GPUs, which no Slurm pool has"
    assert waits_for(exotic) == "a worker with the simulator moon, which no Slurm pool has"
    assert next_run(SlurmPool.objects.get().expected_worker(), [with_gpus.pk, exotic.pk]) is None


def test_runs_that_take_turns_at_one_server_get_one_job(add_pool):
    add_pool()
    for _ in range(3):
        evaluation(100, policy="ws://127.0.0.1:1")
    assert new_jobs() == {"cpu": 1}


def test_a_run_goes_to_the_smallest_pool_that_suits_it(add_pool, training):
    add_pool("large", gpus=4, slots=5, gpu_megabytes=81920)
    add_pool("small", gpus=1, slots=2, gpu_megabytes=16384, max_jobs=2)
    add_pool("cpu")
    evaluation(5)
    assert new_jobs() == {"cpu": 1}
    training()
    assert new_jobs() == {"cpu": 1, "small": 1}
    training(gpu_memory=40)
    for _ in range(4):  # one more in the small pool, and three beside the large training
        training()
    assert new_jobs() == {"cpu": 1, "small": 2, "large": 1}


def test_a_job_without_gpus_neither_takes_a_model_nor_makes_way_for_one(add_pool, able, training):
    add_pool("cpu")
    add_pool("gpu", gpus=1)
    run, _urgent = evaluation(), training(priority="high")
    worker = Worker.objects.create(name="job", pool="cpu", slots=1, capabilities=able)
    assert next_run(worker) == run
    Worker.objects.update(run_ids=[run.pk])
    assert not scheduling.should_preempt(run.pk, "job")


def test_a_run_that_meets_a_faulty_node_gets_one_more_job(add_pool):
    pool, run, outcomes = add_pool(), evaluation(5), []
    for name in ("first", "second"):
        worker = pool.expected_worker()
        worker.name = name
        worker.save()
        claim = claims.claim_next(run.pk, claims.new_holder(name))
        faults.hand_back(claim, name, [], "The simulator can start no episode.", had_them_alone=False)
        worker.delete()
        outcomes.append((Run.objects.get(pk=run.pk).status, new_jobs()))
    assert outcomes == [("queued", {"cpu": 1}), ("failed", {})]


def test_a_run_on_several_hosts_gets_all_its_jobs_or_none_and_its_first_worker_waits(add_pool, training):
    pool = add_pool("gpu", gpus=1, slots=2, max_jobs=3)
    too_wide = training(hosts=4)
    assert not new_jobs() and "more than any Slurm pool" in waits_for(too_wide)
    run = training(hosts=2)
    training(hosts=2)
    assert new_jobs() == {"gpu": 2}
    job = SlurmJob.objects.create(pool=pool, name="first", run_ids=[run.pk])
    assert not JobTerms(job).may_leave(pool.expected_worker())
    run.update(status=Run.Status.CANCELLED)
    assert JobTerms(job).may_leave(pool.expected_worker())


def test_a_job_notes_what_its_node_lacks_and_no_other_is_submitted_meanwhile(add_pool):
    pool, run = add_pool(), evaluation(90)
    job = SlurmJob.objects.create(pool=pool, name="job", state="RUNNING")
    run.update(requires=[Requirement("renderer")])
    (terms := JobTerms(job)).begin(worker := Worker.objects.create(name="job", pool="cpu", slots=1))
    assert not new_jobs()
    assert terms.may_leave(worker)
    terms.note_the_end()
    assert SlurmJob.objects.get().declined == {str(run.pk): ["", "turn out to lack a renderer"]}


@pytest.mark.parametrize("saves", [False, True])
def test_a_job_notes_a_run_that_saved_nothing_within_the_time_limit(add_pool, training, saves):
    run = training()
    terms = JobTerms(SlurmJob.objects.create(pool=add_pool(limit_seconds=0), name="job"))
    claims.claim_next(run.pk, claims.new_holder("job"))
    if saves:
        run.items.update(payload={"rank": 0, "resume_point": [7, "path"]})
    claims.release(WorkItem.objects.all(), "Its worker was shut down.", count_attempt=False)
    terms.note_the_end()
    assert list(SlurmJob.objects.get().declined) == ([] if saves else [str(run.pk)])


@pytest.mark.parametrize(("megabytes", "status", "jobs"), [(16384, "failed", {}), (81920, "queued", {"other": 1})])
def test_a_run_that_outgrows_its_gpu_moves_to_a_pool_with_larger_ones(add_pool, training, megabytes, status, jobs):
    worker = add_pool("small", gpus=1, gpu_megabytes=16384).expected_worker()
    add_pool("other", gpus=1, gpu_megabytes=megabytes)
    run = training()
    worker.name, worker.placements = "job", [[run.pk, ["0"]]]
    worker.gpus[0]["megabytes"] = 15360  # a T4, which is sold with 16 GB
    worker.save()
    claim = claims.claim_next(run.pk, claims.new_holder("job"))
    faults.hand_back(claim, "job", ["0"], "RESOURCE_EXHAUSTED: Out of memory", had_them_alone=True)
    assert (Run.objects.get(pk=run.pk).status, new_jobs()) == (status, jobs)


def test_a_job_that_does_not_see_its_gpu_does_not_work_on_the_cpu(add_pool):
    job = SlurmJob.objects.create(pool=add_pool(gpus=1), name="job")
    with pytest.raises(Refused, match="asked for a GPU, but sees none"):
        JobTerms(job).begin(Worker(has_accelerator=False))
