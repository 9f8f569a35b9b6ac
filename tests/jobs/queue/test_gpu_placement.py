"""Which GPU a slot gets, on the real worker with a stand-in nvidia-smi. Sizes are in MB."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from django.db import connection

from jobs.errors import BadParameters
from jobs.kinds.train.recipe_executor import _memory_limit
from jobs.launch.launching import launch
from jobs.models import DeviceUse, MetricPoint, Output, Run, Worker
from jobs.queue import claims, gangs, lifecycle, scheduling
from jobs.serving.recipe import RecipeServed
from tests.jobs.recipes.setting_up import TOOL, write_recipes
from tests.support.stand_in_gpus import H100, fill, read, vacate

pytestmark = pytest.mark.postgresql


@pytest.fixture
def lab(records, gpus, tmp_path, settings):
    settings.ROLLYARD_HOME = tmp_path / "home"
    write_recipes(tmp_path / "home/recipes.toml", tool=TOOL | {"mapping": "rollyard"})
    Output.objects.create(kind="dataset", name="data", ready=True)
    for name in ("big", "other"):
        Output.objects.create(kind="checkpoint", name=name, ready=True, policy=RecipeServed(recipe="tool").promise())
    return gpus


def evaluate(policy="big", **more):
    return launch("evaluate", {"policy": policy, "benchmark": "toy/point", "episodes": 1, **more})


def train(**more):
    return launch("train", {"dataset": "data", **more})


def checkpoint_of(training):
    training.outputs.update(ready=True)
    return training.params["name"]


def do_some_work(worker, run):
    (slot, *_) = (each.slot for each in worker.host._taken if each.run == run)
    slot.holder = f"host/{run.pk}"
    if run.spec.trains:
        claims.claim_next(run.pk, slot.holder)
        MetricPoint.objects.create(run=run, name="loss", step=1, value=1)
    else:
        run.items.filter(pk=run.items.first().pk).update(status="done", holder=slot.holder)


def waits_for(run):
    return scheduling.queued_for(Run.objects.get(pk=run.pk))


def test_a_recipes_training_owns_its_gpus_unless_it_is_told_otherwise(lab):
    lab.install(H100)
    worker, training = lab.worker(), train(recipe="tool")
    assert fill(worker) == [(training, "0")]
    do_some_work(worker, training)
    lab.use(10_000)
    read(worker)
    validation, baseline = evaluate(gpu_memory=8), evaluate("zero")
    assert fill(worker) == []
    assert {waits_for(validation), waits_for(baseline)} == {f"a GPU that run {training.pk} does not have to itself"}

    lifecycle.cancel_all(Run.objects.all())
    vacate(worker, training)
    lab.use(0)
    read(worker)
    modest = train(recipe="tool", gpu_memory=60, name="lora")
    assert fill(worker) == [(modest, "0")]
    too_large, small = evaluate(gpu_memory=20), evaluate("other", gpu_memory=19)
    assert fill(worker) == [(small, "0")] and waits_for(too_large) == "20.0 GB of free memory on a GPU"


def test_stated_memory_limits_a_trainer_in_jax_and_a_gpus_nominal_size_fits_it(lab):
    lab.install(23_034)  # an L4, which is sold as 24 GB
    lab.use(300)
    worker, nominal, larger = lab.worker(), train(recipe="tool", gpu_memory=24), train(gpu_memory=32)
    assert fill(worker) == [(nominal, "0")] and waits_for(larger).startswith("a worker with 32.0 GB of memory on a GPU")
    limits = [_memory_limit(train(recipe="tool", gpu_memory=gigabytes)) for gigabytes in (24, 9, None)]
    assert [each.get("XLA_PYTHON_CLIENT_MEM_FRACTION") for each in limits] == ["0.900", "0.400", None]


def test_on_eight_gpus_no_evaluation_lands_on_the_trainings(lab):
    lab.install(*[H100] * 8)
    worker, training = lab.worker(slots=8), train(recipe="tool", gpus=6)
    assert fill(worker) == [(training, *"012345")]
    baseline = evaluate("zero", episodes=50)
    assert sorted(fill(worker), key=lambda slot: slot[1]) == [(baseline, "6")] * 4 + [(baseline, "7")] * 3


def test_a_validation_joins_a_training_once_that_has_been_measured_and_only_if_it_fits(lab):
    lab.install(24_000)
    worker, training = lab.worker(), train()
    assert fill(worker) == [(training, "0")]
    validation = evaluate(checkpoint_of(training))
    lab.use(400)  # it is still loading
    read(worker)
    assert fill(worker) == [] and waits_for(validation) == f"the GPU memory of run {training.pk} to be measured"
    do_some_work(worker, training)
    lab.use(16_000)
    read(worker)
    second = evaluate(checkpoint_of(training), seed=1)
    assert fill(worker) == [(validation, "0")] and waits_for(second) == "3.5 GB of free memory on a GPU"


def test_a_model_is_measured_alone_and_its_next_run_is_placed_by_that(lab):
    lab.install(H100)
    lab.use(1000)  # a desktop
    worker, first, other = lab.worker(), evaluate(episodes=2), evaluate("other")
    assert {*fill(worker)} == {(first, "0")} and "has yet to be measured" in waits_for(other)
    do_some_work(worker, first)
    for used, utilisation in ((31_000, 80), (21_000, 40)):
        lab.use(used, utilisation=utilisation)
        read(worker)
    use = DeviceUse.objects.get()
    assert (use.peak_megabytes, use.utilisation_sum / use.readings, use.name) == (30_000, 60, "NVIDIA H100 80GB HBM3")

    lifecycle.cancel(other)
    again = [evaluate(seed=seed) for seed in (1, 2)]
    assert [(run.gpu_megabytes, run.gpu_basis) for run in again] == [(30_000, "measured")] * 2
    assert fill(worker) == [(again[0], "0")]  # with their headroom, two fit and three do not
    Worker.objects.all().delete()
    lab.install(24_000)
    assert fill(lab.worker("small")) == [] and waits_for(again[1]).startswith("a worker with 29.3 GB of memory")


def test_a_gpu_that_another_program_fills_is_avoided(lab):
    lab.install(H100, H100)
    lab.use(70_000, 0)
    worker, first, second = lab.worker(), train(), train(seed=1)
    assert fill(worker) == [(first, "1")] and second.status == "queued"
    assert waits_for(train(gpus=2)) == "programs outside Rollyard to free GPU memory"


def test_a_busy_worker_sees_another_program_between_two_runs(lab, monkeypatch):
    lab.install(H100)
    worker, first, second, started = lab.worker(), train(), train(seed=1), []

    def supervise(run_id, **_):
        started.append(run_id)
        lab.use(70_000)
        lifecycle.fail(run_id, "It has ended.")

    monkeypatch.setattr("jobs.worker.worker.supervise", supervise)
    worker.work()
    assert started == [first.pk] and "outside Rollyard" in waits_for(second)


def test_a_training_that_resumes_is_not_measured_before_its_next_step(lab):
    lab.install(H100)
    worker, training = lab.worker(), train()
    taken_again = MetricPoint.objects.create(run=training, name="loss", step=9, value=1)
    fill(worker)
    taken_again.delete()
    read(worker)
    training.refresh_from_db()
    assert (training.gpu_basis, training.warnings) == ("unknown", [])


def test_a_slot_of_grpo_is_not_measured_by_the_updates_of_another(lab):
    lab.install(H100)
    start, worker = train(), lab.worker()
    grpo = launch("reinforce", {"policy": checkpoint_of(start), "benchmark": "toy/point", "validation_episodes": 0})
    start.update(status="succeeded")
    assert fill(worker) == [(grpo, "0")]
    MetricPoint.objects.create(run=grpo, name="loss", step=1, value=1)
    read(worker)
    grpo.refresh_from_db()
    assert (grpo.gpu_basis, grpo.warnings) == ("unknown", [])


def test_a_short_run_on_one_of_its_gpus_is_measured_by_what_it_held_before_it_ended(lab):
    lab.install(H100, H100)
    worker, short = lab.worker(), evaluate(gpus=2)
    fill(worker)
    lab.use(0, 9000)
    read(worker)
    do_some_work(worker, short)
    lab.use(0, 0)
    read(worker)
    assert (evaluate(gpus=2, seed=1).gpu_megabytes, Run.objects.get(pk=short.pk).warnings) == (9000, [])


def test_two_trainings_never_share_a_gpu_and_sharding_takes_them_all(lab):
    lab.install(H100, H100)
    worker, trainings = lab.worker(), [train(seed=seed, gpu_memory=1) for seed in range(3)]
    assert fill(worker) == [(trainings[0], "0"), (trainings[1], "1")]
    assert waits_for(trainings[2]) == "1.0 GB of free memory on a GPU that has no training"
    lifecycle.cancel_all(Run.objects.all())
    sharded = train(fsdp_devices=0)
    assert fill(lab.worker("gpu-2")) == [(sharded, "0", "1")]


def test_an_import_gets_no_gpu_and_so_waits_for_none(lab, tmp_path):
    lab.install(H100)
    worker, training = lab.worker(), train(recipe="tool")
    assert fill(worker) == [(training, "0")]
    export = launch("export", {"dataset": "data", "cameras": "none"})
    run, slot = worker._take()
    assert (run, slot.environment["CUDA_VISIBLE_DEVICES"], slot.environment["ROLLYARD_GPUS"]) == (export, "", "0")


def test_an_urgent_run_clears_just_the_gpu_that_it_needs_and_keeps_later_runs_off_it(lab):
    lab.install(H100, H100)
    worker, long = lab.worker(slots=3), evaluate("zero", episodes=50)
    assert fill(worker) == [(long, "0"), (long, "1"), (long, "0")]
    urgent = train(recipe="tool", priority="high")
    assert [scheduling.should_preempt(long.pk, "gpu-1", [gpu]) for gpu in "01"] == [False, True]
    worker.host.release(worker.host._taken[1].slot)
    assert fill(worker) == [(urgent, "1")]

    lifecycle.cancel(urgent)
    vacate(worker, urgent)
    everything = train(recipe="tool", priority="high", gpus=2, name="all")
    assert fill(worker) == [] and waits_for(everything) == "GPUs of its own"
    assert scheduling.should_preempt(long.pk, "gpu-1", ["0"])
    vacate(worker, long)
    assert fill(worker) == [(everything, "0", "1")]


def test_a_process_gets_one_mig_instance_at_most(lab):
    listed = "GPU 0: A100 (UUID: GPU-00aa)\n" + "".join(f"  MIG 3g.40gb Device {n}: (UUID: MIG-{n})\n" for n in (0, 1))
    lab.install(81920, listed=listed)
    worker, pair, first, second = lab.worker(), train(gpus=2), train(seed=1), train(seed=2, fsdp_devices=0)
    assert fill(worker) == [(first, "MIG-0"), (second, "MIG-1")] and waits_for(pair) == "a worker with 2 whole GPUs"


def test_a_program_that_leaves_its_gpu_empty_is_reported(lab):
    lab.install(H100)
    worker, training = lab.worker(), train(recipe="tool")
    fill(worker)
    read(worker)
    assert Run.objects.get(pk=training.pk).warnings == []
    do_some_work(worker, training)
    read(worker)
    assert "computes on the CPU" in Run.objects.get(pk=training.pk).warnings[0]


@pytest.mark.parametrize("typed", [0, -1, True, "nan", "24GB", 10**6])
def test_bad_gpu_memory_is_refused(lab, typed):
    with pytest.raises(BadParameters, match="gpu_memory"):
        train(gpu_memory=typed)


def test_ranks_meet_only_once_the_last_has_its_data(home):
    Output.objects.create(kind="dataset", name="data", ready=True)
    run, met = train(hosts=2), threading.Event()
    first, second = (claims.claim_next(run.pk, f"host/{rank}") for rank in range(2))

    def meet(claim):
        try:
            return gangs.rendezvous(claim)
        finally:
            met.set()
            connection.close()

    with ThreadPoolExecutor(2) as pool:
        leader = pool.submit(meet, first)
        wait([leader], 0.5)
        was_early = met.is_set()
        follower = pool.submit(meet, second)
    assert not was_early and leader.result().coordinator == follower.result().coordinator != ""
