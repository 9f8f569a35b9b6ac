"""The server's side of a training that a client logs."""

import io
import zipfile
from datetime import timedelta
from itertools import count

import pytest
from django.test import Client
from django.utils import timezone

from jobs.catalog import outputs
from jobs.catalog.deletion import Deletion
from jobs.errors import BadParameters, Refused
from jobs.kinds.logged import silence
from jobs.models import Checkpoint, Dataset, LoggedTraining, MetricPoint, Output, Run
from jobs.results import methods
from tests.support import synthetic

pytestmark = pytest.mark.usefixtures("records")


def post(client, route, **body):
    return client.post(f"/api/v1/{route}", body, content_type="application/json")


class Process:
    """Speaks for one attempt."""

    def __init__(self, client, **opening):
        reply = post(client, "trainings", **{"name": "gru"} | opening)
        assert reply.status_code == 201, reply.text
        self.client, self.answer, self.numbers = client, reply.json(), count(1)
        self.id = self.answer["id"]

    @property
    def run(self):
        return Run.objects.get(pk=self.id)

    def send(self, late=False, **batch):
        batches = [{"number": next(self.numbers), **batch}] if batch else []
        return post(
            self.client, f"trainings/{self.id}/batches", attempt=self.answer["attempt"], batches=batches, late=late
        )

    def log(self, steps, late=False, **values):
        return self.send(late, rows=[{"step": step, "values": values} for step in steps])

    def points(self, name="loss"):
        return dict(MetricPoint.objects.filter(run=self.id, name=name).values_list("step", "value"))


@pytest.fixture
def colleague(django_user_model):
    (client := Client()).force_login(django_user_model.objects.create_user("colleague"))
    return client


def job(restart, number="7"):
    return {"id": f"slurm//{number}/0", "restart": restart}


def test_it_is_an_ordinary_run_that_no_worker_takes(member):
    config = {"optimizer": {"lr": 3e-4}, "items": "<b>x</b>", "wandb_api_key": "hunter2hunter2"}
    process = Process(member, config=config, tags=["ablation"], notes="why", steps=200, provenance={"commit": "ab12"})
    process.log(range(51), **{"train/loss": 0.25})
    run = process.run
    assert (run.status, run.progress, run.items.count(), run.notes) == ("running", 0.25, 0, "why")
    assert [tag.name for tag in run.tags.all()] == ["ablation"]
    page = member.get(f"/runs/{run.pk}/").text
    assert "<dt>optimizer.lr</dt><dd>0.0003</dd>" in page and "&lt;b&gt;x" in page
    assert "hunter2" not in page + str(run.params) and "priority" not in page
    assert "Waiting for" not in page + member.get("/runs/").text

    process.send(end={"status": "succeeded"})
    assert "Step 50, train/loss 0.25" in member.get("/runs/").text
    download = zipfile.ZipFile(io.BytesIO(member.get(f"/runs/{run.pk}/download").getvalue()))
    assert b"train/loss,50,0.25" in download.read("metrics.csv")
    Deletion([process.run]).carry_out()
    assert not LoggedTraining.objects.exists() and process.send().status_code == 410


def test_it_cannot_be_launched_cloned_or_retried(member):
    (process := Process(member)).send(end={"status": "failed", "error": "Boom"})
    replies = [
        post(member, "runs", kind="logged"),
        *(post(member, f"runs/{process.id}/{to}") for to in ("clone", "retry")),
    ]
    assert [reply.status_code for reply in replies] == [422, 422, 409]
    assert all("Rollyard cannot start" in reply.json()["detail"] for reply in replies)
    assert member.get("/launch/logged/").status_code == 404 and Run.objects.count() == 1


def test_a_name_that_is_taken_gets_the_number_of_its_run(member, colleague):
    synthetic.checkpoint("act@100")
    first, second, third = Process(member), Process(colleague), Process(member, name="act")
    assert [each.run.params["name"] for each in (first, second, third)] == [
        "gru",
        f"gru#{second.id}",
        f"act#{third.id}",
    ]


def test_only_the_owner_or_an_administrator_writes(member, colleague, admin_user):
    process = Process(member, resume="key")
    assert Process(colleague, resume="key").id != process.id
    assert post(colleague, "trainings", resume=process.id).status_code == 403
    process.client = colleague
    assert process.log([1], loss=1).status_code == 403 and process.points() == {}
    colleague.force_login(admin_user)
    assert process.log([1], loss=1).status_code == 200 and process.points() == {1: 1}


def test_a_request_whose_reply_was_lost_can_be_sent_again(member):
    process, again = Process(member, attempt="a"), Process(member, attempt="a")
    for each in (process, again):
        each.log([None, None], loss=1)
    assert Run.objects.count() == 1 and process.points() == {0: 1, 1: 1}


def test_values_without_a_step_join_the_latest_and_go_on_after_a_resume(member):
    process = Process(member, resume="key")
    process.log([100], loss=1)
    process.log([None], accuracy=2)
    Process(member, resume="key").log([None], loss=3)
    assert (process.points(), process.points("accuracy")) == ({100: 1, 101: 3}, {100: 2})


def test_steps_that_are_done_again_leave_no_stale_tail(member):
    first = Process(member, resume="key")
    first.log([0], parameters=9)
    first.log(range(0, 100, 10), loss=1)
    first.log([40, 95], validation=1)
    first.log([1, 2], by_epoch=1)
    first.log([5000, 9000], by_frame=1)
    first.log([90], spike="nan")
    second = Process(member, resume=first.id)
    second.log([0], parameters=9)
    second.log([50, 60], loss=2)
    assert second.points() == {0: 1, 10: 1, 20: 1, 30: 1, 40: 1, 50: 2, 60: 2}
    kept = {name: sorted(second.points(name)) for name in ("validation", "by_epoch", "by_frame")}
    assert kept == {"validation": [40], "by_epoch": [1, 2], "by_frame": [5000, 9000]}
    assert "NaN" not in member.get(f"/runs/{first.id}/").text and second.run.result["steps"] == 60


@pytest.mark.parametrize(("goes_on_at", "expected"), [(30, {0: 2, 10: 1, 20: 1, 30: 2}), (10, {0: 2, 10: 2})])
def test_a_baseline_at_step_0_does_not_erase_the_curve_that_is_resumed(member, goes_on_at, expected):
    Process(member, resume="key").log(range(0, 50, 10), loss=1)
    (second := Process(member, resume="key")).log([0], loss=2)
    assert len(second.points()) == 5
    second.log([goes_on_at], loss=2)
    assert second.points() == expected


def test_a_zombie_writes_nothing_but_a_spool_fills_in_earlier_steps(member):
    first, second = Process(member, resume="key"), Process(member, resume="key")
    second.log([2, 3], loss=2)
    assert first.log([1, 9], loss=1).status_code == first.send(end={"status": "succeeded"}).status_code == 409
    assert second.points() == {2: 2, 3: 2}
    first.log(range(9), late=True, loss=1)
    first.send(late=True, end={"status": "failed"})
    assert (second.points(), second.run.status) == ({0: 1, 1: 1, 2: 2, 3: 2}, "running")


def test_an_attempt_that_is_heard_of_late_does_not_take_the_run_from_its_successor(member):
    second = Process(member, job=job(1))
    first = Process(member, job=job(0), age=3600, late=True)
    assert first.id == second.id and (first.send().status_code, second.send().status_code) == (409, 200)


def test_a_requeued_job_resumes_each_of_its_own_runs(member, colleague):
    def begun(restart, seed, **more):
        return Process(member, job=job(restart), config={"seed": seed, **more}).id

    zero, one, twin = begun(0, 0, out="a"), begun(0, 1, out="a"), begun(0, 1, out="a")
    assert len({zero, one, twin}) == 3
    strangers = [
        Process(colleague, job=job(1)),
        Process(member, job=job(1, "8")),
        Process(member, job=job(1), name="b"),
    ]
    assert {begun(1, 2, out="b"), *(each.id for each in strangers)}.isdisjoint({zero, one, twin})
    assert [begun(1, 1, out="b"), begun(1, 1, out="b"), begun(1, 0, out="b")] == [one, twin, zero]
    assert begun(1, 0, out="b") != zero


def test_a_requeued_job_leaves_a_finished_training_with_other_settings_alone(member):
    (done := Process(member, job=job(0), config={"lr": 1})).send(end={"status": "succeeded"})
    assert Process(member, job=job(1), config={"lr": 2}).id != done.id


def test_a_requeued_sweep_that_starts_over_resumes_only_the_training_that_was_cut_short(member):
    def begun(restart, lr):
        return Process(member, job=job(restart), config={"lr": lr, "out": f"runs/{restart}"})

    (done := begun(0, lr=1)).send(end={"status": "succeeded"})
    preempted = begun(0, lr=2)
    assert begun(1, lr=1).id not in (done.id, preempted.id)
    assert begun(1, lr=2).id == preempted.id


def test_a_recipe_cannot_take_the_name_before_the_first_checkpoint(member):
    process = Process(member)
    with pytest.raises(BadParameters, match=f"Run {process.id} gives this name"):
        outputs.require_free_steps("gru")


def test_a_silent_run_says_so_and_comes_back(member, settings):
    quiet, lively = Process(member), Process(member)
    LoggedTraining.objects.filter(pk=quiet.id).update(
        seen_at=timezone.now() - timedelta(seconds=settings.SILENT_SECONDS + 1)
    )
    silence.mark_vanished()
    assert (quiet.run.status, lively.run.status) == ("failed", "running") and "vanished" in quiet.run.error
    quiet.send()
    assert (quiet.run.status, quiet.run.error, quiet.run.finished_at) == ("running", "", None)


def test_a_cancelled_run_takes_nothing_until_it_is_asked_for(member):
    process = Process(member, job=job(0))
    post(member, f"runs/{process.id}/cancel")
    assert process.log([1], loss=1).status_code == post(member, "trainings", name="gru", job=job(1)).status_code == 409
    assert (process.run.status, process.points()) == ("cancelled", {})
    assert Process(member, resume=process.id).run.status == "running"


@pytest.mark.parametrize(
    "wrong", [{"name": "a@b"}, {"dataset": "none"}, {"steps": -1}, {"tags": ["x" * 50]}, {"resume": 99}]
)
def test_a_wrong_setting_is_refused_at_once_but_costs_no_training_that_is_under_way(member, wrong):
    reply = post(member, "trainings", **wrong)
    assert (reply.status_code, list(reply.json()["errors"]), Run.objects.count()) == (422, list(wrong), 0)
    (warning,) = Process(member, late=True, **wrong).run.warnings
    assert next(iter(wrong)) in warning


def test_its_dataset_stays_while_it_trains(member):
    Output.objects.create(kind="dataset", name="demos", ready=True)
    dataset = Dataset.objects.create(name="demos", specs={}, task_counts={}, episode_count=0, step_count=0)
    assert Process(member, dataset="demos").run.dataset == dataset
    with pytest.raises(Refused, match="is active and needs this"):
        Deletion([dataset]).carry_out()


def test_reports_join_trainings_that_differ_only_in_their_seed(member, colleague):
    def evaluated(name, client=member, commit="aa", **config):
        run = Process(client, name=name, config=config, provenance={"commit": commit}).run
        info = {"backend": "client", "name": name}
        fields = {"run": run, "step": 30, "bytes": 0, "colour": 0, "info_json": info}
        return synthetic.evaluation(Checkpoint.objects.create(name=f"{run.params['name']}@30", **fields), "SF")

    same = [evaluated("gru", train={"seed": seed}, out=f"runs/seed{seed}") for seed in (0, 1, 2)]
    named = [evaluated(f"mlp-s{seed}", train={"seed": seed}) for seed in (1, 2)]
    apart = [
        evaluated("gru", train={"seed": 3}, out="runs/seed3", hidden=64),
        evaluated("gru", colleague, train={"seed": 4}, out="runs/seed4"),
        evaluated("gru", commit="bb", train={"seed": 5}, out="runs/seed5"),
        *(evaluated("unseeded") for _ in range(2)),
    ]
    found = methods.suggest([*same, *named, *apart])
    assert list(found.values()) == [same, named, *([each] for each in apart)]
    assert list(found)[:2] == ["gru@30", "mlp@30"]
    assert [methods.training_seed(each) for each in same] == [(0,), (1,), (2,)]
    assert list(methods.suggest(same[1:])) == ["gru@30"]


def test_the_best_checkpoint_is_starred(member):
    run = Process(member).run
    for step, outcomes in ((10, "SS"), (20, "SF")):
        synthetic.evaluation(synthetic.checkpoint(f"gru@{step}", training=run, step=step), outcomes, split="validation")
    page = member.get(f"/runs/{run.pk}/").text
    assert page.index("gru@10") < page.index("★ best") < page.index("gru@20")


def test_an_upload_is_told_from_the_policy_in_the_trainings_process_and_wins_a_tie(member):
    run = Process(member).run
    upload = {"backend": "recipe", "recipe": "mine", "config": {}, "step": 20, "lineage": {}}
    for name, step, file, outcomes in [
        ("gru@10", 10, None, "FF"),
        ("gru@10:v2", 10, "early.pt", "SF"),
        ("gru@20", 20, "ema.pt", "FF"),
        ("gru@20:v2", 20, "last.pt", "SS"),
        ("gru@20:v3", 20, None, "SS"),
    ]:
        made = synthetic.checkpoint(name, training=run, step=step)
        made.info_json = upload | {"file": file} if file else {"backend": "client", "name": name, "weights": None}
        made.path = made.path if file else ""
        made.save()
        synthetic.evaluation(made, outcomes, split="validation")
    rows = [row for row in member.get(f"/runs/{run.pk}/").text.split("<tr>") if "gru@" in row]
    assert ["training's process" in row for row in rows] == [True, False, False, False, True]
    assert ["last.pt" in row for row in rows] == ["★ best" in row for row in rows] == [False] * 3 + [True, False]
    (chart,) = member.get("/curves/data", {"run": run.pk}).json()["charts"]
    assert [(each["name"], each["x"], each["y"], each["best"]) for each in chart["series"]] == [
        ("gru, uploaded", [10, 20], [0.5, 1], 1),
        ("gru@20", [20], [0], None),
        ("gru, in its process", [10, 20], [0, 1], None),
    ]
    page = member.get(f"/checkpoints/{made.pk}/").text
    assert "last.pt" in page and "early.pt" not in page
    refusal = post(member, "runs", kind="evaluate", params={"policy": made.name, "benchmark": "toy/point"})
    assert refusal.json()["errors"]["policy"].endswith("at the same step: gru@20, gru@20:v2.")


def test_a_failed_validation_is_shown_until_another_succeeds(member):
    run = Process(member).run
    checkpoint = synthetic.checkpoint("gru@10", training=run, step=10)
    synthetic.evaluation(checkpoint, "E", split="validation", status="failed", error="No module named 'gru'")
    assert "No module named" in member.get(f"/runs/{run.pk}/").text
    synthetic.evaluation(checkpoint, "S", split="validation")
    assert "No module named" not in member.get(f"/runs/{run.pk}/").text


def test_a_long_curve_is_thinned_without_losing_its_spike(member):
    process = Process(member)
    process.log(range(2500), loss=1)
    process.log([1233], loss=9)
    process.log([2500], loss="inf")
    (chart,) = member.get("/curves/data", {"run": process.id}).json()["charts"]
    (series,) = chart["series"]
    spike = series["x"].index(1235)  # the last of four steps
    assert (len(series["x"]), series["x"][-1], chart["gaps"]) == (625, 2499, [2500])
    assert (series["band"][0][spike], series["y"][spike], series["band"][1][spike]) == (1, 3, 9)


def test_a_constant_stays_one_when_it_is_thinned(member):
    process = Process(member)
    process.log(range(1, 2500), lr=0.1)  # the first mean is of three values, and 0.1 * 3 / 3 is not 0.1
    (chart,) = member.get("/curves/data", {"run": process.id}).json()["charts"]
    assert set(chart["series"][0]["y"]) == {0.1}


def test_many_metrics_come_in_pages_and_can_be_searched(member):
    first, second = Process(member), Process(member)
    first.log([0], **{f"layer/{number:02}": 1 for number in range(30)}, **{"val/loss": -1})
    second.log([0], **{"val/loss": 1})

    def charts(**query):
        return member.get("/curves/data", {"run": [first.id, second.id], **query}).json()

    loss, *others = charts()["charts"]
    assert (loss["title"], loss["log"], len(others), charts()["more"], charts(limit=36)["more"]) == (
        "val/loss",
        False,
        11,
        19,
        0,
    )
    assert len({series["colour"] for series in loss["series"]}) == 2
    assert [chart["title"] for chart in charts(metric="ER/07")["charts"]] == ["layer/07"]
