"""A web host and two worker hosts in network namespaces, on real PostgreSQL, Redis and SeaweedFS."""

import io
import os
import zipfile

import pytest

from perf import faults
from perf.lab import lab, lacking
from perf.tunnel import Comparison

pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("lab")]


@pytest.fixture(scope="module")
def site():
    if absent := lacking():
        pytest.skip(f"needs {', '.join(absent)}")
    with lab(os.environ.get("ROLLYARD_LAB_KEEP")) as built:
        yield built


def test_collect_train_and_evaluate_cross_the_hosts(site):
    """Each step is made to read what the other worker wrote."""

    def only_on(worker, kind, **params):
        site.sql(f"UPDATE jobs_worker SET draining = (name != '{worker}')")
        run = site.ended(site.launch(kind, **params))
        assert run["status"] == "succeeded", run["error"]
        assert site.sql(
            f"SELECT DISTINCT split_part(holder, '/', 1) FROM jobs_workitem WHERE run_id = {run['id']}"
        ) == [worker]
        return run

    collected = only_on("worker-1", "collect", benchmark="toy/point", episodes=6, name="points")
    only_on("worker-2", "train", dataset="points", preset="act", steps=5, name="probe")
    evaluation = only_on("worker-1", "evaluate", policy="probe", benchmark="toy/point", episodes=2)
    assert (evaluation["result"]["episodes"], evaluation["result"]["errors"]) == (2, 0)
    assert site.api("leaderboard?benchmark=toy/point")["groups"][0]["rows"][0]["policy"] == "probe"
    episode = site.api(f"episodes?run={evaluation['id']}")["items"][0]
    assert site.fetch(episode["video_url"], None, "--range", "4-7") == b"ftyp"
    for page in ("", "workers", "datasets/1", "checkpoints/1", "leaderboards", f"episodes/{episode['id']}", "runs/2"):
        assert b"</html>" in site.fetch(f"/{page}/".replace("//", "/"))

    (download := site.folder / "points.zip").write_bytes(site.fetch(collected["download_url"]))
    preview = site.fetch("/launch/import/", None, "-F", f"file=@{download}", "-w", "%{redirect_url}").decode()
    uploaded = next(iter((site.folder / "web/storage/uploads").glob("*/*")))
    assert "preview" in preview
    assert only_on("worker-2", "import", path=str(uploaded), name="again")["result"]["episodes"] == 6
    assert len(zipfile.ZipFile(io.BytesIO(site.fetch("/datasets/2/download"))).namelist()) > 6
    assert not [file for host in ("worker-1", "worker-2") for file in site.folder.glob(f"{host}/storage/runs/*")]

    wanting = site.launch("evaluate", policy="zero", benchmark="toy/point", gpus=2)
    assert site.api(f"runs/{wanting}")["queued_for"] == "a worker with 2 GPUs"
    site.api(f"runs/{wanting}/cancel", {})


def test_a_bucket_sets_aside_what_the_database_forgets_and_gives_it_back(site):
    site.sql("UPDATE jobs_worker SET draining = false")
    run = site.ended(site.launch("evaluate", policy="expert", benchmark="toy/point", episodes=1))
    site.sql(f"CREATE TABLE forgotten AS SELECT * FROM jobs_artifact WHERE run_id = {run['id']}")
    site.sql(f"DELETE FROM jobs_artifact WHERE run_id = {run['id']}")
    (path,) = site.sql("SELECT path FROM forgotten")
    assert site.rollyard("web", "tidy") == f"Set aside {path}"
    assert site.rollyard("worker-1", "tidy") == ""
    site.sql("INSERT INTO jobs_artifact SELECT * FROM forgotten")
    site.rollyard("worker-2", "token", "anybody")
    assert site.rollyard("web", "tidy") == ""
    assert any(
        name.endswith("steps.parquet")
        for name in zipfile.ZipFile(io.BytesIO(site.fetch(run["download_url"]))).namelist()
    )


def test_a_client_that_accepts_no_connections_gets_the_episodes_of_a_direct_one_although_its_link_is_cut(site):
    site.sql("UPDATE jobs_worker SET draining = false")
    comparison = Comparison(site, {"benchmark": "toy/slow", "episodes": 20, "max_steps": 10}, chunk=2)
    direct, tunnelled = comparison.direct(), comparison.tunnelled(cut=True)
    assert tunnelled.episodes == direct.episodes and tunnelled.workers == 2
    assert len({each.split()[-1] for each in direct.episodes}) == 20 and "error" not in str(direct.episodes)


def test_one_fault_of_each_kind_loses_and_doubles_nothing(site):
    site.sql("UPDATE jobs_worker SET draining = false")
    if "probe" not in [each["name"] for each in site.api("checkpoints")["items"]]:
        faults.prepare(site)
    findings = faults.campaign(site, faults.shuffled(len(faults.FAULTS), seed=1), seed=1, episodes=30)
    assert findings.problems == [] and set(findings.injected) == set(faults.FAULTS)
