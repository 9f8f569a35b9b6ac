"""Every way to lay a training over hosts and devices, on real processes, against one process with one device."""

import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.checkpoint import load_model
from policies.layout import Layout
from rollyard.policy.observation import Observation
from tests import ROOT
from tests.support.training import demonstrations, fit, numbered

pytestmark = pytest.mark.xdist_group("mesh")
STEPS = 8


@pytest.fixture(scope="module")
def recordings(toy_url, tmp_path_factory):
    return demonstrations(toy_url, tmp_path_factory.mktemp("demonstrations"), 24)


@pytest.fixture(scope="module")
def alone(recordings, tmp_path_factory):
    return fit(recordings, tmp_path_factory.mktemp("alone"), steps=STEPS)


def on_hosts(recordings, scratch, hosts, devices, **options):
    """Each rank's (metrics by step, log)."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    given = {"folders": [str(each.folder) for each in recordings], "scratch": str(scratch), "steps": STEPS, **options}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.training", json.dumps(given | {"cluster": [hosts, rank, address]})],
            env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(hosts)
    ]
    try:
        outputs = [rank.communicate(timeout=400) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * hosts, outputs
    return [
        ({int(step): found for step, found in json.loads(out.splitlines()[-1]).items()}, log) for out, log in outputs
    ]


def losses(metrics):
    return [*(metrics[step]["loss"] for step in range(1, STEPS + 1)), metrics[STEPS]["validation_loss"]]


def actions(folder, recordings):
    seen = Observation(0, "do point", np.zeros(2, np.float32), {"front": next(recordings[0].frames("front"))[1]})
    return load_model(folder).infer_chunk(seen, 0).actions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "hosts", "devices", "group", "accumulate"),
    [
        ("data-parallel", 2, 1, 1, 1),
        ("intra-host FSDP", 2, 2, 2, 2),
        ("cross-host FSDP", 4, 2, 4, 1),  # two groups of two hosts
        ("pure FSDP", 2, 2, 0, 1),
    ],
)
def test_each_mode_matches_one_process(recordings, alone, tmp_path, mode, hosts, devices, group, accumulate):
    for metrics, log in on_hosts(recordings, tmp_path, hosts, devices, fsdp_devices=group, accumulate=accumulate):
        np.testing.assert_allclose(losses(metrics), losses(alone.metrics), rtol=0, atol=1e-4)
        print(mode, "differs by", np.abs(np.subtract(losses(metrics), losses(alone.metrics))).max())
        assert f"{mode} on {hosts} × {devices} cpu, {16 // hosts} samples a step here" in log
        held, in_all = map(float, re.search(r"holds ([\d.]+) of ([\d.]+) MB", log).groups())
        assert held / in_all == pytest.approx(1 / (group or hosts * devices), abs=0.03)
    assert losses(alone.metrics)[0] - losses(alone.metrics)[-2] > 0.01  # so that equal losses mean equal updates
    trained = actions(tmp_path / f"step-{STEPS}", recordings)
    np.testing.assert_allclose(trained, actions(alone.folders[-1], recordings), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "group"), [(2, 1), (4, 2)])
def test_a_rank_that_takes_a_minute_longer_to_compile_is_waited_for(recordings, alone, tmp_path, hosts, group):
    for metrics, _ in on_hosts(recordings, tmp_path, hosts, 1, fsdp_devices=group, last_rank_late_by=60):
        np.testing.assert_allclose(losses(metrics), losses(alone.metrics), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_bfloat16_changes_the_rounding_and_little_else(recordings, alone, tmp_path):
    halved = fit(recordings, tmp_path, steps=STEPS, bfloat16=True)
    assert 1e-6 < np.abs(np.subtract(losses(halved.metrics), losses(alone.metrics))).max() < 0.01
    assert actions(halved.folders[0], recordings).dtype == np.float32


@pytest.mark.parametrize("lacking", [{"cameras": []}, {"state_size": 0}])
@pytest.mark.slow
def test_data_without_cameras_or_without_state_train(tmp_path, lacking):
    trained = fit([numbered(tmp_path, number, 20, **lacking) for number in range(2)], tmp_path, steps=30)
    assert trained.metrics[30]["loss"] < trained.metrics[1]["loss"]
    assert any("no validation loss" in warning for warning in trained.warnings)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(0, 70), st.integers(1, 300), st.integers(1, 4))
def test_a_layout_is_taken_whole_or_refused_with_the_nearest_valid_one(hosts, each, group, batch, passes):
    def groups_fit(size):
        """Laid out host by host, no group takes a part of a host and reaches beyond it."""
        if hosts * each % size:
            return False
        members = np.repeat(range(hosts), each).reshape(-1, size)
        return all(len(set(row)) == 1 or len(set(row)) * each == size for row in members)

    layout, size = Layout(hosts, each, group, batch, passes), group or hosts * each
    for problem, asked, valid in [
        (layout.group_problem(), size, [n for n in range(1, 65) if groups_fit(n)]),
        (layout.batch_problem(), batch, [n for n in range(1, 600) if n % (hosts * each * passes) == 0]),
    ]:
        assert (problem is None) == (asked in valid)
        if problem:
            offered = int(re.search(r"=(\d+)\.$", problem)[1])
            assert (offered in valid, abs(offered - asked)) == (True, min(abs(n - asked) for n in valid))
