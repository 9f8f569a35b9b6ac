"""LeRobot datasets as its recorders write them, made without any of Rollyard's code."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

TOP = "observation.images.top"
AV1 = ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"})  # LeRobot's default
H264 = ("libx264", {"crf": "5", "g": "2"})
_SHARED = "chunk-{chunk_index:03d}/file-{file_index:03d}"


def placed(root, name):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def table(root, name, rows):
    pq.write_table(pa.Table.from_pylist(rows), placed(root, name), row_group_size=50)


def encode(path, frames, codec=H264, *, fps=30, pixels="yuv420p"):
    with av.open(str(path), "w") as file:
        height, width = frames[0].shape[:2]
        stream = file.add_stream(codec[0], fps, codec[1], width=width, height=height, pix_fmt=pixels)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24" if frame.ndim == 3 else pixels)))
        file.mux(stream.encode())


def decoded(path):
    """Every frame, from the first to the last, with no seeking."""
    with av.open(str(path)) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def moving_texture(count, height=64, width=96, seed=0):
    """Each frame differs from all others, and can be predicted from its neighbours."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 4, (width + 3 * count) // 4 + 1, 3), dtype="u1")
    wide = coarse.repeat(4, 0).repeat(4, 1)
    return [np.ascontiguousarray(wide[:, 3 * step : 3 * step + width]) for step in range(count)]


def rows_of(episode, length, *, clock=30, offset=0):
    return [
        {
            **dict.fromkeys(("observation.state", "action"), [offset + episode + step / 10] * 2),
            "timestamp": step / clock,
            "frame_index": step,
            "episode_index": episode,
            "task_index": 0,
        }
        for step in range(length)
    ]


def describe(root, version, features=None, **more):
    vectors = {name: {"dtype": "float32", "shape": [2]} for name in ("observation.state", "action")}
    info = {"codebase_version": version, "fps": 30, "features": vectors | (features or {})} | more
    placed(root, "meta/info.json").write_text(json.dumps(info))


def video_file(root, key=TOP):
    return placed(root, f"videos/{key}/chunk-000/file-000.mp4")


def v3(root, lengths, *, spans=None, cameras=None, clock=30, fps=30):
    """All episodes share one table and one video per camera, which the caller writes. `spans` count its frames."""
    cameras = {TOP: {"dtype": "video", "shape": [64, 96, 3]}} if cameras is None else cameras
    ends = np.cumsum([0, *(spans or lengths)]) / fps
    table(
        root, "data/chunk-000/file-000.parquet", [r for e, n in enumerate(lengths) for r in rows_of(e, n, clock=clock)]
    )
    listed = []
    for episode, length in enumerate(lengths):
        span = {"chunk_index": 0, "file_index": 0, "from_timestamp": ends[episode], "to_timestamp": ends[episode + 1]}
        listed.append({"episode_index": episode, "length": length, "data/chunk_index": 0, "data/file_index": 0})
        listed[-1] |= {f"videos/{key}/{name}": value for key in cameras for name, value in span.items()}
    table(root, "meta/episodes/chunk-000/file-000.parquet", listed)
    table(root, "meta/tasks.parquet", [{"task_index": 0, "task": "fold the towel"}])
    paths = {"data_path": f"data/{_SHARED}.parquet", "video_path": f"videos/{{video_key}}/{_SHARED}.mp4"}
    describe(root, "v3.0", cameras, total_episodes=len(lengths), total_frames=sum(lengths), **paths)
    return root


def v2(root, rows, tasks=("sort the blocks",), features=None):
    """One episode."""
    table(root, "data/chunk-000/episode_000000.parquet", rows)
    lines = (json.dumps({"task_index": index, "task": task}) for index, task in enumerate(tasks))
    placed(root, "meta/tasks.jsonl").write_text("\n".join(lines))
    placed(root, "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": len(rows)}))
    describe(root, "v2.1", features)
    return root
