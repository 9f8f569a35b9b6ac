"""`reinforce` runs, on the toy simulator."""

import numpy as np
import pytest
from django.urls import reverse

from jobs.catalog.failure_labels import label_failure
from jobs.errors import BadParameters
from jobs.kinds.reinforce.executor import _discard
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Run, WorkItem
from jobs.queue import claims, lifecycle
from jobs.storage import paths, storage
from policies.act.network import WEIGHTS
from rollyard.recording import Recording
from tests.support.helpers import run_now, run_processes, wait_until, work, workers
from tests.support.synthetic import evaluation

SMALL = {"policy": "start", "benchmark": "toy/point", "groups": 3, "group_size": 4, "batch_size": 8, "noise": 1}
SMALL |= {"reward": "simulator", "validation_episodes": 0, "epochs": 1}


def pending_start():
    launch("collect", {"benchmark": "toy/point", "episodes": 3, "name": "points"}, inline=True)
    return launch("train", {"dataset": "points", "preset": "act", "steps": 2, "name": "start"}, inline=True)


def weights(name):
    return (storage().local_path(Checkpoint.objects.get(name=name).path) / WEIGHTS).read_bytes()


def curve(run, name):
    return list(run.metrics.filter(name=name).order_by("step").values_list("value", flat=True))


@pytest.mark.slow
def test_two_workers_and_a_kill_give_the_weights_of_one_undisturbed_worker(home, member):
    pending_start()
    for run in Run.objects.order_by("pk"):
        work(run)
    calm = run_now("reinforce", **SMALL, iterations=4, name="calm", save_every=2, keep_groups=1)
    assert calm.status == "succeeded", calm.error
    assert max(curve(calm, "first_ratio_error")) < 1e-4 and curve(calm, "useful_groups") == [3] * 4

    shaken = launch("reinforce", SMALL | {"iterations": 4, "name": "shaken", "keep_groups": 3}, inline=True)
    with workers(shaken, 2):
        wait_until(lambda: shaken.metrics.filter(step=2).exists())
        for process in run_processes():
            process.kill()
    assert shaken.status == "succeeded", shaken.error
    assert weights("shaken") == weights("calm") != weights("calm@2")
    assert curve(shaken, "kl") == curve(calm, "kl") and curve(calm, "kl")[-1] > 0

    starts = {(each.index, each.start_hash) for each in shaken.episodes.all()}
    assert shaken.episodes.count() == 48 and len(starts) == len({start for _, start in starts}) == 12
    group = [Recording(storage().local_path(each.path)) for each in shaken.episodes.order_by("item_id")[:2]]
    assert group[0].info.start_hash == group[1].info.start_hash
    assert not np.array_equal(group[0].actions[0], group[1].actions[0])
    assert set(shaken.episodes.values_list("split", flat=True)) == {"train"}
    kept = [*calm.episodes.values_list("path", flat=True), *calm.checkpoints.values_list("path", flat=True)]
    assert len(kept) == 16 + 2
    assert set(storage().local_path(paths.run_folder(calm.pk)).iterdir()) == set(map(storage().local_path, kept))

    page = member.get(reverse("run", args=[calm.pk])).text
    assert "A group from iteration 1" in page and "A group from iteration 4" in page
    titles = [chart["title"] for chart in member.get(reverse("curves_data"), {"run": calm.pk}).json()["charts"]]
    assert titles[:4] == ["Success while exploring", "Useful groups", "KL from the reference policy", "Clip fraction"]
    tuned = launch("train", {"dataset": "points", "init_from": "calm"}, inline=True)
    assert tuned.params["preset"] == "act"


@pytest.fixture
def staged(records):
    pending_start()
    run = launch("reinforce", SMALL | {"iterations": 2, "groups": 1, "group_size": 2}, inline=True)
    run.needs.update(ready=True)
    Run.objects.exclude(pk=run.pk).update(status="succeeded")
    return run


def commit(claim):
    with claim.committing():
        return claim.item.key


def test_an_update_waits_for_all_its_episodes_also_after_a_retry(staged):
    first, second = (claims.claim_next(staged.pk, "someone") for _ in range(2))
    commit(first)
    assert claims.claim_next(staged.pk, "someone") is None
    commit(second)
    staged.episodes.create(item=second.item, outcome="error", bytes=0, index=0, steps=0, frames=0)
    assert claims.claim_next(staged.pk, "someone").item.key == "update 1"
    lifecycle.fail(staged.pk, "Something broke.")
    lifecycle.retry(staged)
    again = claims.claim_next(staged.pk, "someone")
    assert again.item.key == second.item.key and claims.claim_next(staged.pk, "someone") is None
    commit(again)
    staged.episodes.create(item=second.item, outcome="error", bytes=0, index=0, steps=0, frames=0)
    assert commit(claims.claim_next(staged.pk, "someone")) == "update 1"
    lifecycle.cancel(staged)
    lifecycle.retry(staged)
    assert staged.episodes.count() == 1, "an error that has been learnt past stays"
    assert set(staged.items.filter(status=WorkItem.Status.PENDING).values_list("stage", flat=True)) == {2}


def test_pruning_keeps_a_labelled_failure(records):
    kept, labelled, plain = evaluation("p", "FFF").episodes.order_by("index")
    label_failure(labelled.pk, "stuck", seen="", by="ada")
    assert _discard([[kept], [labelled, plain]], keep=1) == [plain.path]
    assert set(kept.run.episodes.all()) == {kept, labelled}


def test_the_start_and_each_checkpoint_are_validated(records):
    pending_start()
    run = launch("reinforce", SMALL | {"iterations": 4, "save_every": 2, "validation_episodes": 5, "name": "rl"})
    followers = run.group.runs.filter(kind="evaluate", split="validation")
    assert sorted(followers.values_list("policy", flat=True)) == ["rl", "rl@2", "start"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"policy": "expert"}, "neither log-probabilities nor gradients"),
        ({"policy": "head"}, "neither log-probabilities nor gradients"),
        ({"lora_rank": 4}, "Only a controller"),
        ({"iterations": 10_000}, "at most 100,000"),
        ({"group_size": 1}, "group_size"),
        ({"feature_servers": "ftp://127.0.0.1"}, "looks like http"),
    ],
)
def test_what_cannot_work_is_refused_at_launch(records, given, cause):
    pending_start()
    launch("correct", {"policy": "start", "dataset": "points", "name": "head"})
    with pytest.raises(BadParameters, match=cause):
        launch("reinforce", SMALL | given)
