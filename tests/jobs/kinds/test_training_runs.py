"""Training as a run: across workers, killed and resumed, mixed and fine-tuned."""

import numpy as np
import pytest

from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Run
from jobs.queue import gangs
from jobs.storage import paths, storage
from tests.support.export_fixtures import dataset, make
from tests.support.helpers import alive, run_now, run_processes, wait_until, work, workers
from tests.support.weights import assert_same_weights, stored_arrays

pytestmark = pytest.mark.usefixtures("home")

SMALL = {"front": (16, 16)}
TRAINING = {"dataset": "data", "steps": 120, "batch_size": 4, "resume_every": 20, "augment": "on"}


@pytest.fixture(autouse=True)
def data(home):
    return dataset("data", make([20] * 6, SMALL))


def losses(run):
    return list(run.metrics.filter(name="loss").order_by("step").values_list("step", "value"))


@pytest.mark.slow
def test_when_one_rank_is_killed_all_stop_and_resume_to_the_same_weights():
    training = TRAINING | {"hosts": 2, "fsdp_devices": 0}
    whole, killed = (launch("train", training | {"name": name}, inline=True) for name in ("whole", "killed"))
    with workers(whole, 2):
        pass
    with workers(killed, 2):
        wait_until(lambda: killed.items.earliest("id").payload.get("resume_point"), 200)
        ranks = run_processes()
        assert len(ranks) == 2
        ranks[1].kill()
        wait_until(lambda: not alive(ranks), 30)
    assert [(run.status, run.error) for run in (whole, killed)] == [("succeeded", "")] * 2
    assert killed.log.filter(text__regex="from step [1-9]").exists()
    assert losses(killed) == losses(whole)
    assert_same_weights("killed", "whole")
    assert len(list(storage().local_path(paths.run_folder(killed.pk)).iterdir())) == 1, "a resume point was left"


def test_no_rank_starts_until_all_can(monkeypatch):
    monkeypatch.setattr(gangs, "ASSEMBLY_SECONDS", 1.0)
    run = work(launch("train", TRAINING | {"hosts": 2}, inline=True))
    assert (run.active, run.metrics.count()) == (True, 0)
    assert list(run.items.values_list("status", "attempts")) == [("pending", 0)] * 2
    assert run.log.filter(text__contains="Fewer than 2 workers").exists()


@pytest.mark.slow
def test_a_mixture_and_its_fine_tune_keep_their_lineage():
    dataset("more", make([9] * 3, SMALL)), dataset("new", make([7] * 3, SMALL))
    short = {"steps": 4, "batch_size": 4}
    assert run_now("train", dataset="data", mix="more:3", name="mixed", **short).error == ""
    assert run_now("train", dataset="new", init_from="mixed", name="tuned", learning_rate=1e-9, **short).error == ""
    mixed, tuned = Checkpoint.objects.order_by("pk")
    assert (tuned.parent, {each.name for each in tuned.learnt_from.all()}) == (mixed, {"data", "more", "new"})
    same = [np.allclose(a, b, atol=1e-6) for a, b in zip(stored_arrays("mixed"), stored_arrays("tuned"), strict=True)]
    assert np.mean(same) >= 0.25, "the weights, at least, are the parent's"


@pytest.mark.parametrize(
    ("params", "field", "cause"),
    [
        ({"mix": "absent"}, "mix", "absent"),
        ({"mix": "wider"}, "mix", "wider"),
        ({"mix": "data:0"}, "mix", "0.001"),
        ({"init_from": "absent"}, "init_from", "absent"),
        ({"hosts": 3}, "batch_size", "nearest"),
        ({"hosts": 0}, "hosts", "1"),
    ],
)
def test_what_cannot_train_is_refused_before_it_is_queued(params, field, cause):
    dataset("wider", make([5], SMALL, widths=(3, 4)))
    with pytest.raises(BadParameters) as refusal:
        launch("train", TRAINING | params)
    assert cause in refusal.value.errors[field]
    assert not Run.objects.filter(kind="train").exists()


@pytest.mark.slow
def test_metrics_reach_wandb(home, monkeypatch):
    """Offline, where W&B's own client writes the log that it would send."""
    from wandb.proto.wandb_internal_pb2 import HistoryItem

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = run_now("train", dataset="data", steps=6, batch_size=4, wandb_project="lab")
    assert (run.error, [warning for warning in run.warnings if "W&B" in warning]) == ("", [])
    (log,) = home.glob("wandb/offline-run-*/*.wandb")
    for _, loss in losses(run):
        assert HistoryItem(nested_key=["loss"], value_json=repr(loss)).SerializeToString() in log.read_bytes()
