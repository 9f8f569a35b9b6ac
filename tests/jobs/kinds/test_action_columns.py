"""An export holds both the labels and the executed actions wherever they differ."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from episodes.formats.hdf5.write import write_hdf5
from episodes.formats.lerobot.write import write_lerobot
from tests.support.export_fixtures import make, write
from tests.support.helpers import run_now

pytestmark = pytest.mark.usefixtures("runs_in_process")


def test_an_export_of_noisy_data_explains_its_states(home):
    run_now("collect", benchmark="toy/point", episodes=1, noise=0.5, name="noisy")
    default, executed = (
        h5py.File(run_now("export", dataset="noisy", format="hdf5", cameras="none", **more).result["path"])[
            "data/demo_0"
        ]
        for more in ({}, {"actions": "executed"})
    )
    moves = np.diff(default["obs/state"], axis=0) / 0.1
    np.testing.assert_allclose(default["executed_actions"][:-1], moves, atol=1e-5)
    assert np.abs(default["actions"][:-1] - moves).max() > 0.05
    assert_array_equal(executed["actions"], default["executed_actions"])
    assert_array_equal(executed["label_actions"], default["actions"])


def test_lerobot_gets_the_column_in_every_episode_under_a_name_that_is_no_policy_output(tmp_path):
    noisy, other = make([3, 2], {})
    root = write(write_lerobot, tmp_path, [noisy, replace(other, labels=other.actions)])
    table = pq.read_table(root / "data/chunk-000/file-000.parquet")
    assert_array_equal(table["executed_action"].to_pylist(), [*noisy.actions, *other.actions])
    features = json.loads((root / "meta/info.json").read_text())["features"]
    assert [name for name in features if name.startswith("action")] == ["action"]
    assert features["executed_action"] == features["action"]


def test_clean_data_get_one_column(tmp_path):
    (made,) = make([3], {})
    with h5py.File(write(write_hdf5, tmp_path, [replace(made, labels=made.actions)])) as file:
        assert [name for name in file["data/demo_0"] if "action" in name] == ["actions"]
