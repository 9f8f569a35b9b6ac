"""Lists, labels, benchmarks defined in the browser, and deleting."""

import pytest
from django.conf import settings

from jobs.catalog.deletion import Deletion
from jobs.errors import Refused
from jobs.launch.launching import launch
from jobs.models import Benchmark, Checkpoint, Dataset, Episode, Output, Run
from tests.support.helpers import run_now
from tests.support.synthetic import checkpoint, evaluation

pytestmark = pytest.mark.usefixtures("runs_in_process")


def bytes_on_disk():
    return sum(file.stat().st_size for file in settings.MEDIA_ROOT.rglob("*") if file.is_file())


def act(member, name, action, records=(), **more):
    return member.post(
        f"/bulk/{name}/", {"action": action, "selected": [each.pk for each in records], **more}, follow=True
    )


def listed(member, address):
    return list(member.get(address).context["list"]["page"])


def test_search_filters_tags_and_archive(records, member):
    a, b = evaluation("alpha", "SF"), evaluation("beta", "E", status="failed")
    act(member, "runs", "tag", [a, b], tags="paper, <b>é</b>")
    act(member, "runs", "untag", [b], tags="paper")
    act(member, "runs", "annotate", [b], tags="<b>é</b>", notes="Grip slips")
    assert listed(member, "/runs/?q=ALPHA") == listed(member, "/runs/?tag=paper") == [a]
    assert listed(member, "/runs/?status=failed") == listed(member, "/runs/?q=slips+grip") == [b]
    assert "<b>é" not in member.get("/runs/").text
    assert "frees no disk" in act(member, "runs", "archive", [a]).text
    assert len(listed(member, "/runs/")) == 2
    act(member, "runs", "archive", [a], confirmed=1)
    assert (listed(member, "/runs/"), listed(member, "/runs/?archived=1")) == ([b], [a])
    act(member, "runs", "restore", [a])
    assert listed(member, "/runs/?sort=id") == [a, b]


def test_an_empty_selection_is_not_everything(records, member):
    evaluation("a", "SSF" * 20)
    assert "Select some episodes first" in act(member, "episodes", "tag", tags="x", query="").text
    act(member, "episodes", "tag", tags="x", everything=1, query="outcome=success")
    assert Episode.objects.filter(tags__name="x").count() == 40


@pytest.mark.parametrize("query", ["run=x", "run=" + "9" * 30, "selected=1,²", "dataset=-1"])
def test_nonsense_in_the_address_is_explained(records, member, query):
    response = member.get(f"/episodes/?{query}")
    assert (response.status_code, "must be a whole number" in response.text) == (400, True)


def test_a_benchmark_defined_in_the_browser_is_evaluated_by_its_own_rules(home, member):
    form = {
        "name": "strict",
        "tasks": ["goal-5-to-7"],
        "max_steps": 9,
        "success_rule": "at_end",
        "config.width": 127,
        "config.height": 95,
    }
    for spoiled in (
        {"tasks": []},
        {"tasks": ["fly"]},
        {"max_steps": 0},
        {"name": "toy/point"},
        {"config.width": "wide"},
    ):
        assert member.post("/benchmarks/new/toy/", form | spoiled).context["errors"].keys() == spoiled.keys()
    assert member.post("/benchmarks/new/toy/", form).status_code == 302
    run = run_now("evaluate", policy="zero", benchmark="strict", episodes=1)
    assert (run.result["successes"], run.result["steps"], run.fingerprint["cameras"]) == (0, 9, ["front 127×95"])

    other = run_now("evaluate", policy="expert", benchmark="toy/point", episodes=1)
    refused = act(member, "episodes", "dataset", [run.episodes.get(), other.episodes.get()], dataset_name="mixed")
    assert ("cannot be one dataset" in refused.text, Output.objects.exists()) == (True, False)
    assert Deletion([run.benchmark]).blocked


def test_deleting_says_what_depends_on_it_and_frees_what_it_said(home, member):
    collect = run_now("collect", benchmark="toy/point", episodes=4, name="all")
    act(member, "episodes", "dataset", collect.episodes.all()[:1], dataset_name="one")
    everything, one = Dataset.objects.order_by("pk")
    trained = checkpoint("trained", dataset=everything)

    dependents = act(member, "runs", "delete", [collect]).context["deletion"].dependents
    assert [(each.record, each.blocks) for each in dependents] == [(one, True), (trained, True)]
    assert "Nothing was deleted" in act(member, "runs", "delete", [collect], confirmed=1).text
    Deletion([trained]).carry_out()

    before, promised = bytes_on_disk(), Deletion([everything]).bytes_freed
    act(member, "datasets", "delete", [everything], confirmed=1)
    assert before - bytes_on_disk() == promised > 0
    assert list(Episode.objects.all()) == list(one.episodes.all())
    assert member.get(f"/runs/{collect.pk}/").status_code == 200
    assert launch("collect", {"benchmark": "toy/point", "name": "all"}, inline=True).params["name"] == "all"

    assert Deletion([one]).bytes_freed == bytes_on_disk() > 0
    Deletion([one, collect]).carry_out()
    assert (bytes_on_disk(), Episode.objects.count()) == (0, 0)


def test_a_deleted_checkpoints_results_stay_apart_from_a_namesakes(records, member):
    old = checkpoint("policy")
    evaluation(old, "SS")
    waiting = launch("evaluate", {"policy": "policy", "benchmark": "toy/point"})
    with pytest.raises(Refused, match="is active and needs this"):
        Deletion([old]).carry_out()
    Run.objects.filter(pk=waiting.pk).update(status="cancelled")
    Deletion([old]).carry_out()
    evaluation(checkpoint("policy"), "FF")
    rows = member.get("/api/v1/leaderboard?benchmark=toy/point").json()["groups"][0]["rows"]
    assert [(row["policy"], row["value"]) for row in rows] == [(f"policy (deleted #{old.pk})", 1), ("policy", 0)]
    assert Checkpoint.objects.count() == 1


def test_a_built_in_benchmark_cannot_be_deleted(records):
    with pytest.raises(Refused, match="built in"):
        Deletion([Benchmark.objects.get(name="toy/point")]).carry_out()
