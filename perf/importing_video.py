"""Imports 640 × 480 LeRobot video and trains on it: `python -m perf.importing_video --baseline CHECKOUT`.

The baseline is a checkout of a version that encodes every frame again, and runs in this virtualenv. Run it on a quiet
machine. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from episodes.loading.survey import Source
from jobs.storage.base import bytes_in
from perf import offline
from perf.importing import launch
from perf.site import ROLLYARD, exit_by, running
from policies.samples import Mixture

STEPS, EPISODES_PER_FILE, CAMERA = 400, 10, "observation.images.top"
BATCH, STEP_SECONDS, IMAGE_SIZE = 16, 0.1, 224
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"


def write_video(path: Path) -> None:
    """A camera that pans over a texture, in LeRobot's default encoding."""
    coarse = np.random.default_rng(0).integers(256, size=(24, 96, 3), dtype=np.uint8)
    scene = np.asarray(Image.fromarray(coarse).resize((1920, 480), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as file:
        options = {"g": "2", "crf": "30", "preset": "12"}
        stream = file.add_stream("libsvtav1", 30, options, width=640, height=480, pix_fmt="yuv420p")
        for frame in range(STEPS * EPISODES_PER_FILE):
            left = abs(3 * frame % 2560 - 1280)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + 640].copy(), "rgb24")))
        file.mux(stream.encode())


def write_dataset(root: Path, video: Path, files: int) -> int:
    """Returns its bytes. Each of its video files is a copy of this one."""

    def placed(name: str) -> Path:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    listed, rows = list[dict[str, float]](), np.arange(STEPS * EPISODES_PER_FILE)
    for number in range(files):
        name = _FILE.format(chunk_index=0, file_index=number)
        shutil.copyfile(video, placed(f"videos/{CAMERA}/{name}.mp4"))
        values = np.random.default_rng(number).normal(size=(len(rows), 6)).astype(np.float32).tolist()
        columns = {
            "observation.state": values,
            "action": values,
            "timestamp": rows % STEPS / 30,
            "task_index": 0 * rows,
        }
        columns["episode_index"] = number * EPISODES_PER_FILE + rows // STEPS
        pq.write_table(pa.table(columns), placed(f"data/{name}.parquet"))
        for place in range(EPISODES_PER_FILE):
            file = {"chunk_index": 0, "file_index": number}
            span = file | {"from_timestamp": place * STEPS / 30, "to_timestamp": (place + 1) * STEPS / 30}
            listed.append(
                {"episode_index": len(listed), "length": STEPS}
                | {f"data/{key}": value for key, value in file.items()}
                | {f"videos/{CAMERA}/{key}": value for key, value in span.items()}
            )
    pq.write_table(pa.Table.from_pylist(listed), placed("meta/episodes/chunk-000/file-000.parquet"))
    pq.write_table(pa.table({"task_index": [0], "task": ["pan"]}), placed("meta/tasks.parquet"))
    features = {name: {"dtype": "float32", "shape": [6]} for name in ("observation.state", "action")}
    info = {"codebase_version": "v3.0", "fps": 30, "total_episodes": len(listed)}
    info |= {"features": features | {CAMERA: {"dtype": "video", "shape": [480, 640, 3]}}}
    info |= {"data_path": f"data/{_FILE}.parquet", "video_path": f"videos/{{video_key}}/{_FILE}.mp4"}
    placed("meta/info.json").write_text(json.dumps(info))
    return bytes_in(root)


def import_inline(title: str, source: Path, home: Path, checkout: Path | None = None) -> tuple[float, float, float]:
    """(seconds, peak MB, stored bytes over the source's)."""
    subprocess.check_output([*ROLLYARD, "token", "perf"], env={**os.environ, "ROLLYARD_HOME": str(home)}, cwd=checkout)
    seconds, megabytes, result = launch(home, "import", f"path={source}", checkout=checkout)
    growth = bytes_in(home / "storage") / bytes_in(source)
    print(
        f"{title}: {result['frames']} frames in {seconds:.1f} s, {megabytes:.0f} MB, {growth:.2f}× the size", flush=True
    )
    return seconds, megabytes, growth


def import_on_all_slots(source: Path) -> None:
    with running(None) as site:
        site.wait_for_workers(1)
        began, run = time.monotonic(), site.launch("import", path=str(source))
        while (status := site.get(f"runs/{run}")["status"]) in ("queued", "running"):
            time.sleep(0.25)
        print(f"by a worker with a slot per core: {status} in {time.monotonic() - began:.1f} s", flush=True)


def loader_wait(home: Path) -> float:
    """The share of the time that a step of fixed length waits, after the first pass. A GPU's step takes no core."""
    source = Source("video", sorted(file.parent for file in home.rglob("episode.json")))
    data = Mixture([source], print)
    one_pass = sum(each.samples for each in data.episodes) // BATCH
    job = offline.job_for("tiny", source, home, 2 * one_pass, batch_size=BATCH, buffer_bytes=2**28)
    waits = []
    with closing(data.loader(job, data.fit_transforms(IMAGE_SIZE, 8), 16)) as loader:
        began = time.perf_counter()
        for _ in loader.batches(0, job.steps):
            waits.append(time.perf_counter() - began)
            time.sleep(STEP_SECONDS)
            began = time.perf_counter()
    first, later = (float(np.mean(part)) / STEP_SECONDS for part in (waits[1:one_pass], waits[one_pass:]))
    print(f"the loader: {waits[0]:.1f} s for the first batch, then {first:.1%} of a step in the first pass of", end=" ")
    print(f"{one_pass} steps, and {later:.1%} after it", flush=True)
    return later


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, required=True)
    baseline = parser.parse_args().baseline
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_video(scratch / "video.mp4")
        for files in (1, 4, 40):
            size = write_dataset(scratch / f"{files}-files", scratch / "video.mp4", files)
            print(f"{files * EPISODES_PER_FILE} episodes take {size / 1e6:.0f} MB")
        old = import_inline("the baseline", scratch / "4-files", scratch / "old", baseline)
        new = import_inline("this version", scratch / "4-files", scratch / "new")
        large = import_inline("ten times the data", scratch / "40-files", scratch / "large")
        import_on_all_slots(scratch / "40-files")
        import_inline("for the loader", scratch / "1-files", scratch / "small")
        exit_by(
            {
                f"ten times as fast: {old[0] / new[0]:.1f}×": old[0] >= 10 * new[0],
                "at most 1.5 times the size": new[2] <= 1.5,
                "ten times the data in ten times as long": large[0] <= 10 * new[0],
                "in the same memory": large[1] <= 1.1 * new[1],
                "the loader waits under 5%": loader_wait(scratch / "small") < 0.05,
            }
        )


if __name__ == "__main__":
    main()
