"""Real small file systems, filled to the last block."""

import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
from django.db import connection

from jobs.launch.launching import launch
from jobs.models import Run
from jobs.queue import lifecycle
from tests.support.helpers import Site, alive, command_of, wait_until, work


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory(prefix="rollyard-disk-") as folder:
        command = ["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", folder]
        if not shutil.which("mount") or subprocess.run(command, capture_output=True, check=False).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        yield Path(folder)
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(2**20))


def page(site, path, body=None, content_type="application/x-www-form-urlencoded"):
    headers = {"Authorization": f"Bearer {site.token}", "Content-Type": content_type}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(site.url + path, body, headers), timeout=30)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read().decode()


@pytest.mark.ci
def test_a_full_home_fails_the_run_and_leaves_cancel_and_delete_working(own_home, small_disk):
    env = own_home | {"ROLLYARD_HOME": str(shutil.copytree(own_home["ROLLYARD_HOME"], small_disk / "home"))}
    with Site(env, "--slots", "1") as site:
        waiting = site.launch("evaluate", policy="zero", benchmark="toy/point", gpus=2)
        run = site.launch("evaluate", policy="zero", benchmark="toy/slow", episodes=8)
        wait_until(lambda: site.api(f"episodes?run={run}")["count"])
        processes = [each for each in site.descendants() if "jobs.worker.runner" in command_of(each)]
        fill(small_disk)
        failed = site.ended(run, 30)
        assert (failed["status"], alive(processes)) == ("failed", [])
        assert failed["error"].startswith("The disk is full") and len(failed["error"]) < 200
        assert page(site, "/healthz") == (503, "The disk is full.\n")
        assert site.ended(site.launch("evaluate", policy="zero", benchmark="toy/point"), 30)["error"] == failed["error"]
    fill(small_disk)
    with Site(env, "--slots", "1") as site:
        fill(small_disk)
        assert site.api(f"runs/{waiting}/cancel", {})["status"] == "cancelled"
        fill(small_disk)
        deleting = urlencode({"action": "delete", "selected": waiting, "confirmed": 1}).encode()
        assert (page(site, "/bulk/runs/", deleting)[0], page(site, f"/runs/{waiting}/")[0]) == (200, 404)
        (small_disk / "filler").unlink()
        assert page(site, "/healthz")[0] == 200
        site.api(f"runs/{run}/retry", {})
        assert site.ended(run)["result"]["episodes"] == 8
        assert len(list((small_disk / "home/reserve").iterdir())) == 6


@pytest.mark.ci
def test_a_full_storage_fails_runs_and_uploads_with_a_short_cause(own_home, small_disk):
    with Site(own_home | {"ROLLYARD_STORAGE": str(small_disk)}, "--slots", "1") as site:
        run = site.launch("evaluate", policy="zero", benchmark="toy/slow", episodes=30)
        wait_until(lambda: site.api(f"episodes?run={run}")["count"])
        fill(small_disk)
        error = site.ended(run, 30)["error"]
        assert error.startswith("The disk is full") and error.endswith(f"{small_disk}. Free some space, then retry.")
        assert len(error) < 200 and page(site, "/healthz")[0] == 503
        form = b'--e\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--e--' % bytes(2**20)
        status, text = page(site, "/launch/import/", form, "multipart/form-data; boundary=e")
        assert status == 507 and error in text


def test_no_error_is_longer_than_a_screen_and_both_its_ends_stay(records):
    run = launch("evaluate", {"policy": "zero", "benchmark": "toy/point"}, inline=True)
    lifecycle.fail(run.pk, f"What failed {'x' * 60_000} and why.")
    error = Run.objects.get().error
    assert len(error) <= 2000 and error.startswith("What failed") and error.endswith("and why.")


@pytest.mark.postgresql
def test_a_full_disk_on_postgresqls_server_fails_the_run(home, small_disk):
    if connection.vendor != "postgresql":
        pytest.skip("needs PostgreSQL on this machine")
    with connection.cursor() as cursor:
        cursor.execute("SHOW data_directory")
        (space := small_disk / "space").mkdir()
        shutil.chown(space, Path(cursor.fetchone()[0]).stat().st_uid)
        cursor.execute(f"CREATE TABLESPACE small LOCATION '{space}'")
        try:
            cursor.execute("TRUNCATE jobs_episode CASCADE")  # so that the next row needs a new page
            cursor.execute("ALTER TABLE jobs_episode SET TABLESPACE small")
            fill(small_disk)
            run = work(launch("evaluate", {"policy": "zero", "benchmark": "toy/point", "episodes": 1}, inline=True))
            assert run.error.startswith("The disk is full on the database's server")
            assert run.items.get().attempts == 1
        finally:
            (small_disk / "filler").unlink(missing_ok=True)
            cursor.execute("ALTER TABLE jobs_episode SET TABLESPACE pg_default")
            cursor.execute("DROP TABLESPACE small")
