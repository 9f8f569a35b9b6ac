"""Defining a benchmark by API and command, and who may serve an environment as one."""

import json
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.utils import timezone

from jobs.catalog import served_environments
from jobs.catalog.deletion import Deletion
from jobs.errors import BadParameters, RunFailed
from jobs.launch.launching import launch
from jobs.models import Benchmark, Episode, Run, Tunnel
from jobs.serving import tunnels
from jobs.serving.simulator import SimulatorHandle

pytestmark = pytest.mark.usefixtures("records")

OFFER = {"name": "lab", "tasks": ["reach", "push"], "metric": "return"}


def post(client, route, **body):
    return client.post(f"/api/v1/{route}", body, content_type="application/json")


def offer(client, **changes):
    return post(client, "environments", **OFFER | changes)


def test_the_api_defines_a_benchmark_once_and_checks_the_allowlist(member):
    body = {"name": "mine", "simulator": "metaworld", "tasks": ["reach"], "config": {"resolution": 64}}
    made = post(member, "benchmarks", **body, metric="return")
    assert (made.status_code, made.json()["config"]["resolution"], made.json()["success_rule"]) == (201, 64, "at_end")
    assert Benchmark.objects.get(name="mine").creator.username == "member"
    assert "mine" in [each["name"] for each in member.get("/api/v1/benchmarks").json()["items"]]
    far = {"simulator": "remote", "tasks": [], "config": {"url": "ws://gpu-9.invalid:1", "tasks": "a"}}
    for changes, field in (
        ({"name": "mine"}, "name"),
        ({"simulator": "metaword"}, "simulator"),
        ({"simulator": "serve_env"}, "simulator"),
        ({"tasks": ["reech"]}, "tasks"),
        ({"config": {"resolution": 1}}, "config.resolution"),
        (far, "config.url"),
        ({"simulator": "gymnasium", "tasks": [], "config": {"env_id": "os:X-v0"}}, "config.env_id"),
    ):
        refused = post(member, "benchmarks", **body | {"name": "other"} | changes)
        assert (refused.status_code, list(refused.json()["errors"])) == (422, [field])
    assert not Benchmark.objects.filter(name="other").exists()


def test_the_command_reads_lists_and_a_file(tmp_path, capsys):
    (file := tmp_path / "mine.toml").write_text('name = "mine"\n[config]\nresolution = 32\n')
    call_command("define_benchmark", "metaworld", "--file", file, "tasks=reach,push", "config.cameras=corner,top")
    made = json.loads(capsys.readouterr().out)
    assert (made["tasks"], made["config"]["cameras"], made["config"]["resolution"], made["success_rule"]) == (
        ["reach", "push"],
        ["corner", "top"],
        32,
        "ever",
    )
    with pytest.raises(BadParameters, match="resolution: Unknown parameter"):
        call_command("define_benchmark", "metaworld", "name=other", "tasks=reach", "resolution=32")


@pytest.mark.parametrize(
    ("metric", "given", "success"),
    [
        ("return", {}, "none"),
        ("return", {"threshold": -200}, "return"),
        ("return", {"success": "info"}, "info"),
        ("success", {}, "return"),
    ],
)
def test_a_gymnasium_benchmark_that_is_ranked_by_return_needs_no_threshold(member, metric, given, success):
    config = {"env_id": "Pendulum-v1", **given}
    made = post(member, "benchmarks", name="swing", simulator="gymnasium", metric=metric, config=config)
    assert made.json()["config"]["success"] == success


def test_only_its_creator_or_an_administrator_serves_under_a_name(member, admin_user, django_user_model):
    first = offer(member).json()
    again = offer(member, tasks=["push", "reach"], connections=3, config={"expert": True}).json()
    assert (again["id"], again["connections"]) == (first["id"], 3) and again["key"] != first["key"]
    member.force_login(django_user_model.objects.create_user("other"))
    refused = offer(member)
    assert refused.status_code == 403 and "Only member, who created it, or an administrator" in refused.json()["detail"]
    assert Tunnel.objects.get().client_key == again["key"]
    member.force_login(admin_user)
    assert offer(member).status_code == 200
    benchmark = Benchmark.objects.get(name="lab")
    assert (benchmark.creator.username, benchmark.tunnel.owner) == ("member", admin_user)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "toy/point"}, "is built in"),
        ({"tasks": ["reach"]}, "tasks=['push', 'reach'], not ['reach']"),
        ({"metric": "success"}, "metric='return', not 'success'"),
        ({"max_steps": 5}, "max_steps=None, not 5"),
        ({"name": "new", "tasks": ["../x"]}, "should match pattern"),
        ({"connections": 1000}, "less than or equal to 64"),
    ],
)
def test_a_name_keeps_its_definition(member, changes, cause):
    key = offer(member).json()["key"]
    refused = offer(member, **changes)
    assert refused.status_code == 422 and cause in refused.json()["detail"]
    assert Tunnel.objects.get().client_key == key


def test_a_second_process_is_refused_only_while_the_first_is_connected(member):
    offer(member)
    assert "not connected" in member.get("/benchmarks/?simulator=serve_env").text
    Tunnel.objects.update(connected=True, seen_at=timezone.now())
    page = member.get("/benchmarks/?simulator=serve_env").text
    assert "Served by member" in page and ">connected<" in page
    assert offer(member).status_code == 409
    Tunnel.objects.update(seen_at=timezone.now() - timedelta(minutes=2))
    assert offer(member).status_code == 200
    Deletion([Benchmark.objects.get(name="lab")]).carry_out()
    assert not Tunnel.objects.exists()


def test_a_run_records_the_code_that_serves_its_environment(member):
    offer(member, provenance={"commit": "a" * 40})
    served_environments.record_code(run := launch("evaluate", {"benchmark": "lab", "policy": "zero"}, inline=True))
    assert run.provenance.get(role="environment").summary["commit"] == "a" * 40


def test_the_form_defines_no_served_benchmark(member):
    reply = member.post("/benchmarks/new/serve_env/", {"name": "lab"})
    assert "rollyard.serve_env(" in reply.text and not Benchmark.objects.filter(name="lab").exists()


def test_runs_that_a_served_environment_cannot_do_are_refused(member):
    offer(member, config={"repeatable": False})
    with pytest.raises(BadParameters, match=r"no scripted expert\. Give rollyard\.serve_env one"):
        launch("collect", {"benchmark": "lab"}, inline=True)
    with pytest.raises(BadParameters, match="lab does not repeat"):
        launch("reinforce", {"benchmark": "lab", "policy": "zero"}, inline=True)
    run = launch("evaluate", {"benchmark": "lab", "policy": "zero"}, inline=True)
    episode = Episode.objects.create(run=run, task="reach", index=0, bytes=0, steps=3, frames=0)
    for changes, cause in (({}, "has no camera"), ({"frames": 2}, "does not repeat")):
        Episode.objects.update(**changes)
        with pytest.raises(BadParameters, match=cause):
            launch("replay", {"episodes": [episode.pk]}, inline=True)
    Episode.objects.update(start_hash="a")
    assert Run.objects.get(pk=launch("replay", {"episodes": [episode.pk]}, inline=True).pk).benchmark.name == "lab"


def test_work_that_cannot_wait_for_an_environment_says_that_it_is_away(member, monkeypatch):
    def away(tunnel, dial):
        raise tunnels.TunnelUnavailable

    offer(member)
    monkeypatch.setattr(tunnels, "connect", away)
    handle = SimulatorHandle().use(Benchmark.objects.get(name="lab"))
    with pytest.raises(RunFailed, match="environment lab, which is not connected"):
        handle.client_or_failure()
    Tunnel.objects.update(connected=True, seen_at=timezone.now())
    with pytest.raises(tunnels.TunnelUnavailable):  # it is only busy, so the work goes back to the queue
        handle.client_or_failure()


def test_a_changed_expert_is_not_pooled_with_the_first(member):
    def settings_with(code):
        assert offer(member, config={"expert": bool(code), "expert_code": code}).status_code == 200
        return served_environments.expert_settings(Benchmark.objects.get(name=OFFER["name"]))

    assert [settings_with(code) for code in ("", "aa", "bb", "aa")] == [{}, {}, {"code": "bb"}, {}]
