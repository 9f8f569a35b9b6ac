import json
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jobs.catalog import benchmarks
from jobs.catalog.virtualenvs import Installation
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.specs import Specs
from simulators.molmospaces import benchmark
from simulators.molmospaces.entry import ENTRY
from tests.simulators.serving import SIMULATORS, SOURCES, run_script
from tests.support.helpers import external_server, remote


def episode(house, number, seconds=20.0, cameras=("wrist_camera", "exo_camera_1")):
    placed = {"type": "exocentric", "pos": [0, 0, 1], "up": [0, 0, 1], "forward": [1, 0, 0], "fov": 60}
    return {
        "house_index": house,
        "scene_dataset": "procthor-10k",
        "robot": {"robot_name": "franka_droid", "init_qpos": {"arm": [0] * 7}},
        "img_resolution": [64, 36],
        "cameras": [{"name": name, **placed} for name in cameras],
        "task": {"task_horizon_sec": seconds},
        "language": {"task_description": f"Pick up cup {number}"},
    }


@pytest.fixture
def legacy(tmp_path):
    for house, number in ((2, 2), (2, 10), (10, 0)):
        (folder := tmp_path / "legacy" / f"house_{house}").mkdir(parents=True, exist_ok=True)
        (folder / f"episode_{number}.json").write_text(json.dumps(episode(house, number)))
    return tmp_path / "legacy"


def order(episodes):
    return [[each["house_index"], each["language"]["task_description"]] for each in episodes]


def test_the_legacy_layout_sorts_as_text_and_gives_way_to_benchmark_json(legacy):
    assert order(benchmark.read_episodes(legacy)) == [
        [10, "Pick up cup 0"],
        [2, "Pick up cup 10"],
        [2, "Pick up cup 2"],
    ]
    (legacy / "benchmark.json").write_bytes(b"\xef\xbb\xbf" + json.dumps([episode(7, 7)]).encode())
    assert order(benchmark.read_episodes(legacy)) == [[7, "Pick up cup 7"]]


def test_horizons_selections_and_camera_variants():
    horizons = [benchmark.horizon([episode(0, 0, each) for each in both]) for both in ((20, 20), (20, 30), (None, 20))]
    assert horizons == [303, None, None]
    for seconds in (0, -1, float("inf"), float("nan"), "20"):
        with pytest.raises(ValueError, match="task_horizon_sec must be a finite number"):
            benchmark.horizon([episode(0, 0, seconds)])
    assert (benchmark.selected(" 4, 0-2,1 ", 5), benchmark.selected("", 3)) == ([4, 0, 1, 2], [0, 1, 2])
    rich = episode(
        0, 0, cameras=("exo_camera_1", "randomized_zed2_analogue_1", "wrist_camera", "wrist_camera_zed_mini")
    )
    assert benchmark.cameras(rich, {"exterior": "first_found", "wrist": "wrist_camera"}) == {
        "exterior": "randomized_zed2_analogue_1",
        "wrist": "wrist_camera",
    }
    with pytest.raises(ValueError, match="no camera wrist_camera_zed_mini, only wrist_camera, exo_camera_1"):
        benchmark.cameras(episode(0, 0), {"exterior": "first_found", "wrist": "wrist_camera_zed_mini"})


def test_a_benchmark_is_checked_when_defined_and_no_episode_is_evaluated_twice(home, legacy):
    for config, cause in (
        ({"folder": str(legacy / "house_2")}, "config.folder: .* holds no list of episodes"),
        ({"folder": str(legacy), "episodes": "1-3"}, "config.episodes: '1-3' is not within the episodes 0-2"),
    ):
        with pytest.raises(BadParameters, match=cause):
            benchmarks.define("molmospaces", {"name": "cups"}, config)
    benchmarks.define("molmospaces", {"name": "cups"}, {"folder": str(legacy), "episodes": "0,2"})
    launch("install", {"simulator": "molmospaces"}, inline=True)
    params = {"benchmark": "cups", "policy": "zero", "episodes": 2}
    assert launch("evaluate", params, inline=True).items.count() == 2
    for field, change in (("episodes", {"episodes": 3}), ("seed", {"seed": 1}), ("benchmark", {"split": "validation"})):
        with pytest.raises(BadParameters, match=f"{field}: cups has only its 2 published test episodes"):
            launch("evaluate", params | change, inline=True)


@pytest.mark.slow
@pytest.mark.xdist_group("molmospaces")
@pytest.mark.parametrize("source", ["legacy", "sample"])
def test_order_horizon_config_and_the_droid_layout_are_the_packages_own(tmp_path, legacy, source):
    folder = (
        legacy
        if source == "legacy"
        else Path(os.environ.get("ROLLYARD_SAMPLES", ""), "molmospaces_benchmark/test_benchmark")
    )
    if not folder.exists():
        pytest.skip("needs ROLLYARD_SAMPLES")
    random = np.random.default_rng(0)
    images = {name: random.integers(256, size=(352, 624, 3), dtype=np.uint8) for name in ("exterior", "wrist")}
    state, chunk = random.random(8, np.float32), random.random((15, 8), np.float32)
    joints = {"names": [*"1234567", "grip"]}
    cameras = [{"name": name, "height": 352, "width": 624} for name in images]
    specs = Specs(cameras=cameras, state=joints, action=joints, control_dt=0.066)
    with (
        external_server(lambda request: {"actions": chunk}) as (url, requests),
        closing(remote(url, layout=ENTRY.layout)) as policy,
    ):
        session = policy.session(EpisodeKey(task="episodes", split="test", seed=0, index=0), specs)
        decision = session.act(Observation(0, "Pick up the Cup", state, images))

    (packages := Installation("molmospaces-without-assets", replace(ENTRY, assets=""), SIMULATORS)).ensure()
    np.savez(exchange := tmp_path / "exchange.npz", state=state, chunk=chunk, **images)
    settings = {
        "PYTHONPATH": SOURCES,
        "HOME": str(tmp_path),
        "MLSPACES_ASSETS_DIR": str(tmp_path / "assets"),
        "WANDB_MODE": "disabled",
    }
    printed = run_script(packages.folder / "bin/python", "molmo_check.py", folder, exchange, **settings)
    episodes = benchmark.read_episodes(folder)
    assert json.loads(printed.splitlines()[-1]) == {"order": order(episodes), "horizon": benchmark.horizon(episodes)}
    theirs = dict(np.load(exchange))
    np.testing.assert_array_equal(decision.actions, theirs.pop("actions"))
    assert (requests[0].pop("prompt"), set(requests[0])) == (theirs.pop("prompt"), set(theirs))
    for key, value in theirs.items():
        np.testing.assert_allclose(requests[0][key], value, rtol=1e-6, err_msg=key)
