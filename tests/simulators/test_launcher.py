import logging
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from jobs.catalog.virtualenvs import Installation, InstallFailed
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.processes.servers import ENV_SERVER, start_env_server
from jobs.queue import backlog
from simulators.client import EnvClient
from simulators.registry import simulators
from tests.support.helpers import constant, external_server, run_now


def toy_with(tmp_path, pins):
    (tmp_path / "pins.txt").write_text(pins)
    return Installation("toy", replace(simulators.get("toy"), pins=tmp_path / "pins.txt"), tmp_path / "cache")


@pytest.mark.slow
def test_two_installers_build_once_and_only_the_env_server_rides_along(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    pins = "\ufeff# for the toy\r\npydantic\r\npydantic-core  # its engine\r\nannotated-types\r\n\r\n"
    entry = replace(simulators.get("metaworld"), pins=tmp_path / "pins.txt")
    entry.pins.write_text(pins)
    both, fractions = [Installation("bare", entry, tmp_path / "cache") for _ in range(2)], []
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.ensure(fractions.append), both))
    assert (caplog.text.count("Successfully installed"), caplog.text.count("waiting for it")) == (1, 1)
    assert (fractions == sorted(fractions), len(fractions), both[1].ready) == (True, 7, True)
    for module, found in (
        ("rollyard.env.protocol", True),
        ("rollyard.codec", True),
        ("jobs", False),
        ("django", False),
    ):
        done = subprocess.run(both[0].command(module), capture_output=True, text=True, check=False)
        assert (f"No module named {module}" not in done.stderr, done.returncode == 0) == (found, found)


@pytest.mark.slow
def test_a_plug_in_runs_in_a_virtualenv_of_its_own(tmp_path):
    (tmp_path / "pins.txt").write_text("")
    entry = replace(simulators.get("toy"), adapter="bare_simulator:Bare", pins=tmp_path / "pins.txt")
    (installation := Installation("bare", entry, tmp_path / "cache")).ensure()
    with (
        closing(start_env_server(entry.adapter, {}, installation.command(ENV_SERVER))) as server,
        closing(EnvClient(server.url)) as env,
    ):
        assert env.tasks() == [{"name": str(installation.folder)}]


def test_a_failed_install_says_why_and_is_not_ready(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    installation = toy_with(tmp_path, "no-such-simulator==1.0")
    with pytest.raises(InstallFailed, match=r"(?s)Installing packages failed for Toy.*no-such-simulator"):
        installation.ensure()
    assert not installation.ready
    assert toy_with(tmp_path, "no-such-simulator==1.1").folder != installation.folder


def test_a_simulator_must_be_installed_or_on_its_way_before_a_launch(home):
    params = {"benchmark": "kinder/Motion2D-p0", "policy": "expert"}
    with pytest.raises(BadParameters, match=r"benchmark: KinDER is not installed.*rollyard install kinder"):
        launch("evaluate", params, inline=True)
    launch("install", {"simulator": "kinder"}, inline=True)
    run = launch("evaluate", params, inline=True)
    assert run.items.count() + backlog.unwritten(run) == 20
    with pytest.raises(BadParameters, match="has no scripted expert"):
        launch("evaluate", params | {"benchmark": "kinder/Shelf3D-o1"}, inline=True)


def test_a_hung_simulator_is_killed_and_its_episode_tried_again(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_HANGS_UNLESS", str(tmp_path / "hung once"))
    run = run_now("evaluate", benchmark="toy/goal-at-20", policy="zero", episodes=1, simulator_timeout=3)
    assert (run.result["successes"], run.items.get().attempts) == (1, 2)
    assert run.log.filter(text__contains="gave no answer in 3 s").exists()


def test_an_episode_deadline_must_cover_the_horizon_and_then_holds(home):
    run = run_now("evaluate", benchmark="toy/never", policy="zero", episodes=1, episode_timeout=0.9)
    assert "episode_timeout is 0.9 s, but the limit of 20 steps lasts 1 s" in run.error

    def slowly(request):
        time.sleep(0.4)
        return constant([0, 0], 1)(request)

    with external_server(slowly) as (url, _):
        run = run_now("evaluate", benchmark="toy/never", policy=url, episodes=1, episode_timeout=1)
    assert "The episode took more than its 1 s" in run.error
