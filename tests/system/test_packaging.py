"""Rollyard as it is installed, outside the checkout. The git install takes what is committed."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests import ROOT
from tests.support import helpers
from tests.support.helpers import Site, wait_until

pytestmark = pytest.mark.slow


def install(folder, *arguments, borrowing):
    """`borrowing` takes the dependencies from the tests' own virtualenv, but not its editable Rollyard."""
    venv.create(folder)
    if borrowing:
        next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
    for each in arguments:
        subprocess.run([*pip, *each], check=True)
    return str(folder / "bin/rollyard")


@pytest.fixture
def outside(own_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {name: value for name, value in own_home.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(source, wheel, outside, tmp_path, monkeypatch):
    what = wheel if source == "wheel" else f"git+file://{ROOT}"
    program = install(tmp_path / "venv", ["--no-deps", "--ignore-installed", what], borrowing=True)
    monkeypatch.setattr(helpers, "MANAGE", [program])
    with Site(outside, "--demo") as site:
        episode = wait_until(lambda: site.api("episodes")["items"])[0]
        assert site.fetch(episode["video_url"])[4:8] == b"ftyp"
        assets = set(re.findall(r'"(/static/[^"]+)"', site.fetch(f"/episodes/{episode['id']}/").decode()))
        assert len(assets) > 5 and all(site.fetch(each) for each in assets)
        mapped = {
            each.cmdline()[0] for each in helpers.alive(site.descendants()) if "jobs.worker.runner" in each.cmdline()
        }
        assert mapped == {str(tmp_path / "venv/bin/python")}
        if os.environ.get("ROLLYARD_WHOLE_DEMO"):
            assert {site.ended(run["id"], 1200)["status"] for run in site.api("runs")["items"]} == {"succeeded"}


def test_a_web_host_needs_no_jax_torch_or_mujoco(wheel, outside, tmp_path):
    program = install(tmp_path / "venv", ["-r", ROOT / "requirements-web.txt"], ["--no-deps", wheel], borrowing=False)
    assert not [each for name in ("jax", "torch", "mujoco") for each in tmp_path.glob(f"venv/lib/*/*/{name}")]
    with subprocess.Popen([program, "web", "--port", "0"], env=outside, stdout=subprocess.PIPE, text=True) as web:
        site = Site.__new__(Site)
        try:
            site.url = web.stdout.readline().strip()
            site.token = subprocess.check_output([program, "token", "ada"], env=outside, text=True).strip()
            site.launch("collect", benchmark="metaworld/reach", name="data")
            site.launch("train", dataset="data", name="policy")
            site.launch("reinforce", policy="policy", benchmark="arena/conveyor")
            for page in ("/", "/runs/1/", "/launch/train/?vlm=", "/launch/import/", "/simulators/", "/workers/"):
                assert b"</html>" in site.fetch(page)
        finally:
            web.send_signal(signal.SIGINT)
