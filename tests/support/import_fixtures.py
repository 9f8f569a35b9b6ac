"""Other tools' files, written here as those tools write them, and an import that needs no database."""

import io
import json
import zipfile

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from episodes.formats import key_choice
from episodes.formats.detect import open_source
from episodes.formats.importing import Converter
from episodes.formats.sources import Warnings
from rollyard.recording import Recording

ROBOMIMIC = {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2, "robot0_joint_pos": 7, "object": 10}
LIBERO = {"ee_pos": 3, "ee_ori": 3, "ee_states": 6, "gripper_states": 2, "joint_states": 7}
KINDER = {"robot_state": 9, "env_state": 20}


def hdf5(path, vectors=ROBOMIMIC, cameras=("agentview_image",), *, demos=(0, 2, 10), steps=6, size=16, **attributes):
    """Returns {demo number: {key: values}}. Numbers are float64, and frames noise."""
    random, written = np.random.default_rng(len(demos)), {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(attributes)
        for number in demos:
            widths = {"actions": 7, "states": 5, **{f"obs/{name}": width for name, width in vectors.items()}}
            values = {key: random.normal(size=(steps, width)) for key, width in widths.items()}
            values |= {f"obs/{name}": random.integers(256, size=(steps, size, size, 3), dtype="u1") for name in cameras}
            written[number] = values = values | {"rewards": random.random(steps)}
            for key, array in values.items():
                file[f"data/demo_{number}/{key}"] = array
    return written


def lerobot_with_pictures(root, steps=40):
    """v2.1 with frames inside the Parquet files, as OpenPI's datasets have them."""
    random = np.random.default_rng(0)
    frames, actions = random.integers(256, size=(steps, 8, 12, 3), dtype="u1"), random.normal(size=(steps, 2))
    (root / "meta").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    features = {
        "image": {"dtype": "image", "shape": [3, 8, 12]},
        "state": {"dtype": "float32", "shape": [1]},
        "actions": {"dtype": "float64", "shape": [2], "names": {"motors": ["lift", "grip"]}},
    }
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "fps": 10, "features": features}))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "lift"}\n')
    (root / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": steps}))
    columns = {
        "image": [{"bytes": _png(frame), "path": "unused.png"} for frame in frames],
        "state": np.arange(steps, dtype="f4"),
        "actions": actions.tolist(),
        "task_index": [0] * steps,
    }
    pq.write_table(pa.table(columns), root / "data/chunk-000/episode_000000.parquet")
    return frames, actions


def _png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def zipped(folder, archive, inside=""):
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for path in sorted(folder.rglob("*")):
            file.write(path, inside + path.relative_to(folder).as_posix())
    return archive


def converted(path, target, **corrections):
    """(recordings, warnings)."""
    warnings = Warnings()
    source = open_source(str(path), target / "downloads", warnings, splits=corrections.get("splits"))
    source.survey()
    converter = Converter(source, key_choice.choose(source, corrections), "unnamed")
    return [Recording(folder) for folder, _ in converter.convert(target / "recordings")], warnings.sentences()


def stored_frames(recording, camera):
    if camera in recording.info.kept_frames:
        return np.array([pixels for _, pixels in recording.frames(camera)])
    with av.open(str(recording.folder / f"frames/{camera}.mp4")) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode()])
