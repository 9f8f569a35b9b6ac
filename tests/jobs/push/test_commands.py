"""The whole way, with real homes, commands and HTTP."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from jobs.models import Run
from tests.support.helpers import MANAGE, constant, external_server, rollyard, run_now
from webapp.access import member_named
from webapp.models import ApiToken


@pytest.fixture
def dashboard(home):
    """Serves this process's database. Yields the variables that name it."""
    with subprocess.Popen([*MANAGE, "web", "--port", "0"], stdout=subprocess.PIPE, text=True) as web:
        try:
            token = ApiToken.issue(member_named("mia"), scopes=["read", "evaluate"])
            yield {"ROLLYARD_URL": web.stdout.readline().strip(), "ROLLYARD_TOKEN": token}
        finally:
            web.terminate()


def succeeds(*arguments, env):
    done = rollyard(*map(str, arguments), env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.ci
def test_an_evaluation_from_a_node_without_a_network_pairs_with_a_local_one(
    example_plug_in, dashboard, own_home, runs_in_process, member, tmp_path
):
    definition = {"simulator": "toy", "name": "lab", "tasks": ["point", "point-too"], "config": {"width": 48}}
    assert member.post("/api/v1/benchmarks", definition | {"max_steps": 15}, "application/json").status_code == 201
    run_now("collect", benchmark="lab", episodes=3, name="data")
    run_now("train", dataset="data", preset="linear", steps=20, batch_size=8, name="ours")
    local = run_now("evaluate", policy="ours", benchmark="lab", episodes=3)

    login = os.environ | dashboard | {"ROLLYARD_HOME": str(tmp_path / "unused"), "DATABASE_URL": ""}
    node = own_home | {"DATABASE_URL": ""}
    succeeds("pull", "ours", "--benchmark", "lab", "--to", tmp_path / "inputs", env=login)
    succeeds("pull", "--from", tmp_path / "inputs", env=node)
    succeeds("launch", "evaluate", "policy=ours", "benchmark=lab", "episodes=3", "--inline", env=node | dashboard)
    succeeds("push", "--to", tmp_path / "results", env=node)
    said = succeeds("push", "--from", tmp_path / "results", env=login)
    run = Run.objects.get(reported_by="mia")
    assert f"is now {dashboard['ROLLYARD_URL']}/runs/{run.pk}/" in said and not list(tmp_path.glob("unused/*.sqlite3"))

    same = ("task", "index", "start_hash", "content_hash", "outcome", "steps", "total_reward")
    assert set(run.episodes.values_list(*same)) == set(local.episodes.values_list(*same))
    compared = member.get(f"/api/v1/compare?a={run.pk}&b={local.pk}").json()
    assert (compared["pairs"], compared["only_a"], compared["only_b"]) == (6, 0, 0)
    ((row,),) = (group["rows"] for group in member.get("/api/v1/leaderboard?benchmark=lab").json()["groups"])
    assert (row["policy"], row["runs"], row["reported_by"]) == ("ours", [local.pk, run.pk], ["mia"])
    assert run.preflight and run.log.exists() and run.provenance.exists() and run.platforms == local.platforms

    shutil.copytree(node["ROLLYARD_HOME"], tmp_path / "copy")
    copy = node | dashboard | {"ROLLYARD_HOME": str(tmp_path / "copy")}
    assert succeeds("pull", "ours", env=copy) == "This home already has ours.\n"
    succeeds("launch", "evaluate", "policy=ours", "benchmark=lab", "episodes=1", "seed=1", "--inline", env=copy)
    first, second = succeeds("push", env=copy).splitlines()
    assert "is already" in first and "is now" in second and local.checkpoint.used_by.count() == 3


@pytest.mark.ci
def test_a_run_that_a_time_limit_stopped_is_finished_in_a_copy_of_its_home(own_home, tmp_path):
    first, stopped = own_home | {"DATABASE_URL": ""}, threading.Event()
    second = first | {"ROLLYARD_HOME": str(tmp_path / "next")}

    def answer(request):
        if stopped.is_set() or not recordings(first):
            return constant([1, 1])(request)
        stopped.set()
        return job.terminate()  # and the second episode gets no reply

    def recordings(env):
        return {file.parent.name for file in Path(env["ROLLYARD_HOME"]).glob("storage/runs/1/*/episode.json")}

    with external_server(answer) as (url, _):
        command = [*MANAGE, "launch", "evaluate", f"policy={url}", "benchmark=toy/pair", "episodes=2", "--inline"]
        with subprocess.Popen(command, env=first, stdout=subprocess.PIPE) as job:
            assert json.load(job.stdout)["status"] == "cancelled"
        shutil.copytree(first["ROLLYARD_HOME"], second["ROLLYARD_HOME"])
        run = json.loads(succeeds("retry", 1, "--inline", env=second))
    assert (run["status"], run["result"]["episodes"], run["result"]["errors"]) == ("succeeded", 4, 0)
    assert set() < recordings(first) < recordings(second)
    succeeds("push", "--to", tmp_path / "results", env=second)
