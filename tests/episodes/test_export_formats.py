"""What each writer puts on disk, read back without Rollyard's code."""

import json
import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from episodes.formats import export_statistics
from episodes.formats.exporting import Demo, ExportError, recorded_frames, survey
from episodes.formats.hdf5.write import write_hdf5
from episodes.formats.lerobot import write as write_lerobot
from episodes.formats.rlds import write as write_rlds
from episodes.formats.rlds.layouts import kinder_specs
from tests.support.export_fixtures import CAMERAS, make, record, write
from tests.support.export_oracles import json_lines, read_lerobot, read_rlds

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
VERSIONS = ["v3.0", "v2.1"]


def assert_lerobot_holds(episodes, root):
    info, found = read_lerobot(root)
    rows = sum(made.steps for made in episodes)
    assert (info["total_episodes"], info["total_frames"]) == (len(episodes), rows)
    assert_array_equal(np.concatenate([each["index"] for each in found]), range(rows))
    for number, (made, each) in enumerate(zip(episodes, found, strict=True)):
        assert each["task"] == set(each["entry"]["tasks"]) == {made.prompt}
        assert (set(each["episode_index"]), each["entry"]["length"]) == ({number}, made.steps)
        assert_array_equal(each["frame_index"], range(made.steps))
        assert_array_equal(each["observation.state"], made.states[:-1])
        assert_array_equal(each["action"], made.labels)
        assert_array_equal(each["next.reward"], made.rewards)
        assert np.flatnonzero(each["next.done"]).tolist() == [made.steps - 1]
        assert_array_equal(each["next.success"], each["next.done"] & (made.outcome == "success"))
        for name, frames in made.frames.items():
            assert_array_equal(each[f"observation.images.{name}"], frames[:-1])
    return info


def assert_describes(statistics, values):
    expected = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    for name, figure in (expected | {name: np.quantile(values, q, axis=0) for name, q in QUANTILES.items()}).items():
        assert_allclose(np.ravel(statistics[name]), figure, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("dt", "fps"), [(0.0125, 80), (1001 / 30000, 30000 / 1001), (0.08, 12.5)])
def test_lerobot_keeps_every_value_and_pixel(tmp_path, version, dt, fps):
    episodes = make(cameras={"front": (48, 64), "odd": (19, 27)})
    info = assert_lerobot_holds(
        episodes, write(write_lerobot.write_lerobot, tmp_path, episodes, dt=dt, version=version)
    )
    assert (info["codebase_version"], info["fps"], info["total_tasks"]) == (version, fps, 2)
    assert info["features"]["action"] == {"dtype": "float32", "shape": [2], "names": ["a0", "a1"]}
    assert info["features"]["observation.images.odd"]["shape"] == [19, 27, 3]


@pytest.mark.parametrize("version", VERSIONS)
def test_lerobot_rolls_over_into_further_files_and_chunks(tmp_path, monkeypatch, version):
    limits = {"_CHUNK_SIZE": 2, "_DATA_FILE_MB": 4e-4, "_VIDEO_FILE_SECONDS": 0.3, "_EPISODES_PER_FILE": 2}
    for name, value in limits.items():
        monkeypatch.setattr(write_lerobot, name, value)
    episodes = make([4, 5, 3, 7, 2, 6, 4])
    root = write(write_lerobot.write_lerobot, tmp_path, episodes, version=version)
    assert_lerobot_holds(episodes, root)
    assert {file.suffix for file in root.rglob("chunk-001/**/*")} >= {".parquet", ".mp4"}


def test_lerobot_statistics_are_those_of_all_rows(tmp_path):
    episodes = make(smooth=True)
    root = write(write_lerobot.write_lerobot, tmp_path, episodes, version="v2.1")
    overall, own = json.loads((root / "meta/stats.json").read_text()), json_lines(root / "meta/episodes_stats.jsonl")
    assert_describes(overall["action"], np.concatenate([made.labels for made in episodes], dtype=float))
    assert_describes(own[2]["stats"]["observation.state"], episodes[2].states[:-1].astype(float))
    pixels, seen = np.concatenate([m.frames["wrist"][:-1] for m in episodes]), overall["observation.images.wrist"]
    assert_describes(seen, pixels.reshape(-1, 3) / 255)
    assert (np.shape(seen["mean"]), seen["count"], overall["action"]["count"]) == ((3, 1, 1), [38], [38])


def test_statistics_past_the_sample_keep_exact_moments_and_fair_quantiles(monkeypatch):
    monkeypatch.setattr(export_statistics, "_SAMPLE_ROWS", 5000)
    values, pool = np.linspace([0, 1e6], [1, 1e6 + 1], 200_000), export_statistics.VectorPool(2)
    for block in np.array_split(values, 300):
        pool.add(block)
    found = pool.describe()
    assert_allclose([found[name] for name in ("min", "max", "mean")], [[0, 1e6], [1, 1e6 + 1], [0.5, 1e6 + 0.5]], 1e-12)
    assert_allclose(found["std"], values.std(0), 1e-6)
    assert_allclose([found[name][0] for name in QUANTILES], list(QUANTILES.values()), atol=0.02)


def test_values_that_are_not_finite_are_written_and_left_out_of_the_statistics(tmp_path):
    [made], warnings = make([6], {}), []
    made.states[2, 0], made.states[:, 1] = np.inf, np.nan
    root = write(write_lerobot.write_lerobot, tmp_path, [made], warnings=warnings)
    assert assert_lerobot_holds([made], root)["video_path"] is None
    mean = json.loads((root / "meta/stats.json").read_text())["observation.state"]["mean"]
    assert_allclose(mean, [made.states[[0, 1, 3, 4, 5], 0].mean(), 0, made.states[:6, 2].mean()], 1e-5)
    assert warnings == ["There is NaN or infinity in 1 of the 1 episodes. It is written as it is."]


def test_a_column_that_only_some_episodes_have_is_left_out_with_a_warning(tmp_path):
    episodes, warnings = make([3, 4], {}), []
    episodes[0].rewards, episodes[1].outcome = None, None
    info, _ = read_lerobot(write(write_lerobot.write_lerobot, tmp_path, episodes, warnings=warnings))
    assert not {"next.reward", "next.success"} & info["features"].keys()
    assert warnings == [
        f"Only 1 of the 2 episodes have {name}, so the export has none." for name in ("rewards", "outcomes")
    ]


def test_lossy_frames_are_close_and_in_their_places(tmp_path):
    episodes = make(smooth=True)
    info, videos = read_lerobot(write(write_lerobot.write_lerobot, tmp_path / "a", episodes, crf=23))
    _, records = read_rlds(write(write_rlds.write_rlds, tmp_path / "b", episodes, quality=95))
    assert info["features"]["observation.images.front"]["info"]["video.pix_fmt"] == "yuv420p"
    for made, video, jpeg in zip(episodes, videos, records, strict=True):
        for frames in (video["observation.images.front"], jpeg["steps/observation/front_image"]):
            assert 0 < np.abs(frames - made.frames["front"][:-1].astype(int)).mean((1, 2, 3)).max() < 4


def test_generic_rlds_keeps_every_value_and_pixel_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(write_rlds, "_SHARD_BYTES", 100_000)
    episodes = make([13, 1, 24, 2])
    info, found = read_rlds(write(write_rlds.write_rlds, tmp_path, episodes))
    assert info["splits"][0]["shardLengths"] == ["1", "2", "1"]
    for number, (made, each) in enumerate(zip(episodes, found, strict=True)):
        last, success = np.arange(made.steps) == made.steps - 1, made.outcome == "success"
        expected = {
            **{f"steps/observation/{name}_image": made.frames[name][:-1] for name in CAMERAS},
            "steps/observation/state": made.states[:-1],
            "steps/action": made.labels,
            "steps/executed_action": made.actions,
            "steps/reward": made.rewards,
            "steps/discount": np.ones(made.steps),
            "steps/is_first": last[::-1],
            "steps/is_last": last,
            "steps/is_terminal": last & success,
            "steps/language_instruction": [made.prompt] * made.steps,
            "episode_metadata/episode_id": [number],
            "episode_metadata/task": [f"task-{number % 2}"],
            "episode_metadata/success": [success],
        }
        np.testing.assert_equal(each, expected)


def test_an_episode_too_large_for_one_record_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(write_rlds, "_RECORD_BYTES", 100_000)
    with pytest.raises(ExportError, match="'task-0' episode of 13 steps take more"):
        write(write_rlds.write_rlds, tmp_path, make([13]))


@pytest.mark.parametrize(
    ("layout", "names", "chosen"),
    [
        ("twodim", ["wrist", "corner"], ["corner"]),
        ("twodim", ["wrist"], ["wrist"]),
        ("threedim", ["overview", "wrist", "base"], ["base", "wrist", "overview"]),
        ("threedim", ["eye_in_hand", "agentview", "side"], ["agentview", "eye_in_hand"]),
        ("threedim", ["left", "right"], None),
        ("twodim", [], None),
    ],
)
def test_kinder_takes_cameras_by_their_names_and_never_guesses_a_wrist(tmp_path, layout, names, chosen):
    specs, warnings = record(tmp_path, *make([1], dict.fromkeys(names, (8, 8)))).specs, []
    arguments = {"layout": f"planning_{layout}_dataset", "specs": specs, "in_order": False, "warn": warnings.append}
    if chosen is None:
        with pytest.raises(ExportError, match="Name the cameras in that order"):
            kinder_specs(**arguments)
    else:
        assert list(kinder_specs(**arguments).camera_names) == chosen
        assert any("left out" in warning for warning in warnings) == (len(chosen) < len(names))
        assert any("The action has 2 values" in warning for warning in warnings)


def test_hdf5_keeps_every_value_and_pixel_in_order(tmp_path):
    episodes = make([3, 1, 2] * 4)
    with h5py.File(write(write_hdf5, tmp_path, episodes)) as file:
        data = file["data"]
        assert list(data) == [f"demo_{number}" for number in range(12)]
        assert (data.attrs["total"], json.loads(data.attrs["env_args"])["env_kwargs"]) == (24, {"control_freq": 20})
        for made, demo in zip(episodes, data.values(), strict=True):
            assert (demo.attrs["num_samples"], demo.attrs["success"]) == (made.steps, made.outcome == "success")
            assert demo["language"][()].decode() == made.prompt
            assert_array_equal(demo["actions"], made.labels)
            assert_array_equal(demo["rewards"], made.rewards)
            assert_array_equal(demo["dones"], [0] * (made.steps - 1) + [1])
            seen = {"state": made.states[:-1], **{f"{name}_image": made.frames[name][:-1] for name in CAMERAS}}
            np.testing.assert_equal({key: values[()] for key, values in demo["obs"].items()}, seen)


@pytest.mark.parametrize("writer", [write_lerobot.write_lerobot, write_rlds.write_rlds, write_hdf5])
def test_a_writer_lets_go_of_each_episode(tmp_path, writer):
    [made] = make([8], {"front": (96, 96)})
    recording, held = record(tmp_path / "in", made), []

    def demos():
        for _ in range(24):
            held.append(tracemalloc.get_traced_memory()[0])
            yield Demo.of(recording, recorded_frames(recording, ["front"]), labels=True)

    tracemalloc.start()
    try:
        writer(tmp_path / "out", survey("made", recording.specs, [recording], pytest.fail), demos())
    finally:
        tracemalloc.stop()
    assert held[-1] - held[3] < 3 * made.frames["front"].nbytes  # keeping them would take 20
