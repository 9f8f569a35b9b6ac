"""What a launch says of GPUs stays with the run, and what cannot be met is said."""

import pytest

from jobs.launch import row_actions, sweeps
from jobs.launch.launching import launch
from jobs.models import Output, Run
from jobs.queue import claims, faults, lifecycle, scheduling
from jobs.results.episode_sets import NamedSet
from jobs.worker.slots import inline_slot
from tests.support import synthetic
from tests.support.stand_in_gpus import H100, fill, vacate


def evaluate(**more):
    return launch("evaluate", {"policy": "zero", "benchmark": "toy/point", "episodes": 1, **more})


def test_the_page_shows_it_and_a_clone_keeps_it(records, gpus, member):
    run = evaluate(gpus=2, gpu_memory=12.5)
    run.update(params=dict(sorted(run.params.items(), key=lambda pair: len(pair[0]))))  # as PostgreSQL gives them
    page = member.get(f"/runs/{run.pk}/").text
    assert "<dt>GPUs</dt><dd>2</dd><dt>GPU memory</dt><dd>12.5 GB</dd>" in page
    assert page.index("<dt>benchmark") < page.index("<dt>policy") < page.index("<dt>mode")
    clone = Run.objects.get(pk=member.post(f"/api/v1/runs/{run.pk}/clone").json()["id"])
    assert (clone.gpus, clone.gpu_megabytes) == (2, 12_800)
    (section,) = member.get(f"/launch/evaluate/?clone={run.pk}").context["sections"]
    values = {field.name: field.value for field in section["advanced"]}
    assert (values["gpus"], values["gpu_memory"], section["open"]) == (2, 12.5, True)


def test_complete_and_a_replication_keep_it(records, gpus):
    short = synthetic.evaluation("zero", "FF", gpus=2, gpu_memory=3)
    whole = synthetic.evaluation("expert", "SSSS")
    group = row_actions.complete(short, NamedSet.parse("0:0-3"), None)
    assert list(group.runs.values_list("gpus", "gpu_megabytes")) == [(2, 3072)]
    assert row_actions.complete(short, NamedSet.parse("0:0-3"), None) == group
    again = sweeps.launch_replication([short, whole], 4, None).runs.order_by("pk")
    assert list(again.values_list("gpus", "gpu_memory")) == [(2, 3), (0, None)]


def test_a_retry_after_running_out_of_memory_still_needs_what_was_stated(records, gpus):
    Output.objects.create(kind="dataset", name="data", ready=True)
    gpus.install(24_000, H100)
    worker, run = gpus.worker(), launch("train", {"dataset": "data", "gpu_memory": 80})
    fill(worker)
    faults.hand_back(claims.claim_next(run.pk, "host/1"), "gpu-1", ["1"], "RESOURCE_EXHAUSTED", had_them_alone=True)
    vacate(worker, run)
    lifecycle.retry(run)
    assert fill(worker) == [(run, "1")]


def test_a_run_that_no_gpu_is_large_enough_for_names_the_largest(records, gpus):
    gpus.install(24_000, H100)
    gpus.worker()
    assert "the largest online has 79.6 GB" in scheduling.queued_for(evaluate(gpu_memory=120))
    assert scheduling.queued_for(evaluate(gpus=3)) == "a worker with 3 GPUs"


@pytest.mark.parametrize(
    ("sizes", "asked", "given", "error"),
    [
        (
            [H100],
            {"gpu_memory": 120},
            [],
            "It was launched with gpu_memory=120, but this process sees 1 GPU (79.6 GB).",
        ),
        ([H100], {"gpus": 2}, [], "It was launched with gpus=2, but this process sees 1 GPU (79.6 GB)."),
        ([24_000, H100], {"gpus": 1, "gpu_memory": 80}, ["1"], ""),
        ([], {"gpus": 2}, [], ""),
    ],
)
def test_an_inline_run_gets_what_it_asks_for_or_fails_at_once(records, gpus, sizes, asked, given, error):
    Output.objects.create(kind="dataset", name="data", ready=True)
    gpus.install(*sizes)
    gpus.egl_has()
    run = launch("train", {"dataset": "data", **asked}, inline=True)
    with inline_slot(run.pk) as slot:
        run.refresh_from_db()
        assert (list(slot.gpu_ids), run.error, run.active) == (given, error, not error)
