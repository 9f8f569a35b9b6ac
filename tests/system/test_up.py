"""`rollyard up`, `doctor`, and the start script's helpers, as real processes."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from tests import ROOT
from tests.support.helpers import Site, alive, closed_port, command_of, rollyard, wait_until


def under_way(site, episodes=8):
    run = site.launch("evaluate", policy="zero", benchmark="toy/slow", episodes=episodes)
    wait_until(lambda: site.api(f"episodes?run={run}")["count"])
    return run


def indices(site, run):
    return [episode["index"] for episode in site.api(f"episodes?run={run}")["items"]]


def test_ctrl_c_leaves_no_process_and_the_next_start_goes_on(own_home):
    with Site(own_home) as site:
        assert "a private" in site.output
        run = under_way(site, episodes=30)
        processes = site.descendants()
        assert len(processes) >= 4  # broker, worker, run, simulator
        assert "already running" in rollyard("up", "--port", "0", env=own_home).stderr
        processes = site.descendants()
    assert (site.process.returncode, alive(processes)) == (0, [])
    assert not list(Path(own_home["ROLLYARD_HOME"], "scratch").iterdir())
    with Site(own_home) as site:
        assert (site.ended(run)["status"], indices(site, run)) == ("succeeded", list(range(30)))


def test_without_redis_the_broker_is_sqlite_and_episodes_spread_over_slots(own_home, tmp_path):
    with Site(own_home | {"PATH": str(tmp_path)}) as site:
        assert "a SQLite broker" in site.output
        run = under_way(site, episodes=30)
        wait_until(lambda: sum("jobs.worker.runner" in command_of(each) for each in alive(site.descendants())) == 2)
        assert (site.ended(run)["status"], indices(site, run)) == ("succeeded", list(range(30)))


def test_a_given_broker_is_used_and_a_flushed_message_is_sent_again(own_home, tmp_path):
    with closed_port() as port:
        program = shutil.which("redis-server") or shutil.which("valkey-server")
    broker = subprocess.Popen([program, "--port", str(port), "--bind", "127.0.0.1", "--save", ""], cwd=tmp_path)
    env = own_home | {"CELERY_BROKER_URL": f"redis://127.0.0.1:{port}/0"}
    try:
        wait_until(lambda: "answers" in rollyard("doctor", env=env).stdout)
        assert (
            rollyard("launch", "evaluate", "policy=zero", "benchmark=toy/point", "episodes=1", env=env).returncode == 0
        )
        assert redis.Redis("127.0.0.1", port).llen("rollyard") == 1
        redis.Redis("127.0.0.1", port).flushall()
        with Site(env) as site:
            assert site.ended(1)["status"] == "succeeded"
    finally:
        broker.kill()
        broker.wait()


def test_nothing_outlives_a_killed_up_and_neither_web_nor_worker_loads_a_framework(own_home):
    site = Site(own_home)
    try:
        under_way(site, episodes=100)
        for page in ("/", "/launch/", "/runs/1/", "/episodes/1/", "/leaderboards/", "/api/v1/openapi.json"):
            site.fetch(page)
        processes = site.descendants()
        (worker,) = [each for each in processes if "worker" in command_of(each) and "-I" not in command_of(each)]
        for process in (worker, psutil.Process(site.process.pid)):
            libraries = " ".join(mapping.path for mapping in process.memory_maps())
            assert "/numpy/" in libraries
            assert not [name for name in ("/jaxlib/", "/torch/", "/mujoco/") if name in libraries]
    finally:
        site.process.kill()
        site.process.wait()
    wait_until(lambda: not alive(processes), 30)


def test_a_storm_of_signals_cannot_deadlock_a_process_that_waits_to_be_stopped():
    script = """
import signal, threading
from jobs.processes.interpreter import handler_that_sets
stopping = threading.Event()
signal.signal(signal.SIGALRM, handler_that_sets(stopping))
signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
for _ in range(500_000):
    stopping.wait(0)
signal.setitimer(signal.ITIMER_REAL, 0)
print(stopping.wait(30))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True, timeout=60) == "True\n"


def test_a_taken_port_is_explained(own_home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = rollyard("up", "--port", str(taken.getsockname()[1]), env=own_home)
    assert result.returncode == 1
    assert "Try another --port" in result.stderr


def test_doctor_passes_here_and_names_each_fault_with_its_cure(own_home, tmp_path):
    healthy = rollyard("doctor", env=own_home)
    assert (healthy.returncode, healthy.stdout.count("ok  ")) == (0, 7), healthy.stdout
    plugin = tmp_path / "broken-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: broken\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[rollyard.simulators]\nbroken = no_such_module:ENTRY\n")
    with closed_port() as port:
        faults = {"MUJOCO_GL": "nonsense", "CELERY_BROKER_URL": f"redis://:secret@127.0.0.1:{port}"}
        sick = rollyard(
            "doctor", env=own_home | faults | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{own_home['PYTHONPATH']}"}
        )
    assert sick.returncode == 1
    assert "rendering, broker, plug-ins" in sick.stderr
    assert all(cure in sick.stdout for cure in ("apt-get install", "CELERY_BROKER_URL", "no_such_module"))
    assert "secret" not in sick.stdout


@pytest.mark.parametrize("may_install", [True, False])
def test_a_missing_library_is_installed_or_named(tmp_path, may_install):
    """With stand-ins for the system's programs, since a test must not change the machine."""
    programs = {
        "id": f"echo {0 if may_install else 1000}",
        "sudo": "exit 1",
        "apt-get": f'echo "$@" >>{tmp_path}/installed',
        "python": f"test -f {tmp_path}/installed && echo osmesa",
    }
    (tmp_path / "bin").mkdir()
    for name, script in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    script = f'set -eu; source {ROOT}/bin/lib.sh; VENV={tmp_path}; ensure_renderer; echo "$MUJOCO_GL"'
    result = subprocess.run(
        ["bash", "-c", script],
        env={"PATH": f"{tmp_path}/bin:{os.defpath}"},
        capture_output=True,
        text=True,
        check=False,
    )
    if may_install:
        assert (result.stdout, "libosmesa6" in (tmp_path / "installed").read_text()) == ("osmesa\n", True)
    else:
        assert result.returncode == 1
        assert "sudo apt-get install -y libegl1 libgl1 libgl1-mesa-dri libosmesa6" in result.stderr


def test_the_env_server_imports_only_numpy_msgpack_and_websockets():
    script = (
        "import sys; before = set(sys.modules); import rollyard.env.server; "
        "print(*sorted({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if "cython" not in name] == ["msgpack", "numpy", "rollyard", "websockets"]


def test_the_migrations_match_the_models(own_home):
    assert rollyard("makemigrations", "--check", "--dry-run", env=own_home).stdout == "No changes detected\n"
