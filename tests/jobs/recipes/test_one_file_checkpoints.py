"""A tool that saves each checkpoint as a single file, and has a server of its own."""

import sys

import pytest

from jobs.queue import lifecycle
from jobs.storage import storage
from rollyard.recording import Recording
from tests.support.helpers import run_now, work
from tests.support.uploading import write_files

TRAIN = b"""
import pathlib, sys, time
out, resumed = pathlib.Path(sys.argv[1]), sys.argv[2:]
out.mkdir(exist_ok=True)
for step in range(int(pathlib.Path(resumed[0]).read_text()) + 1 if resumed else 1, 4):
    (file := out / f"ckpt_{step}.pt").write_text("half of ")
    if step == 2 and not resumed:
        time.sleep(1.2)  # Rollyard looks twice meanwhile
        sys.exit("the disk went away")
    file.write_text(str(step))
"""
SERVE = b"""
import pathlib, sys, rollyard
action = [int(pathlib.Path(sys.argv[1]).read_text()) / 4, 0]
rollyard.serve(type("Policy", (), {"reset": lambda self: None, "act": lambda self, obs: action}), port=int(sys.argv[2]))
"""


@pytest.mark.usefixtures("home", "runs_in_process")
def test_only_whole_files_are_registered_or_resumed_from_and_the_server_gets_the_file(set_up, tmp_path):
    train = ["train.py", "{work}/out"]
    recipe = {
        "python": sys.executable,
        "directory": write_files(tmp_path / "tool", {"train.py": TRAIN, "serve.py": SERVE}),
        "train": {"command": train, "resume": [*train, "{latest}"], "output": "out"},
        "checkpoints": {"name": r"ckpt_(?P<step>\d+)\.pt", "finished": ["."]},
        "serve": {"command": ["serve.py", "{checkpoint}", "{port}"]},
    }
    set_up(files=recipe)
    run = run_now("train", recipe="files", name="m")
    assert (run.status, [each.name for each in run.checkpoints.all()]) == ("failed", ["m@1"]), run.error
    lifecycle.retry(run)
    run = work(run)
    saved = {each.name: storage().local_path(each.path) / "weights" / each.file_name for each in run.checkpoints.all()}
    assert {name: file.read_text() for name, file in saved.items()} == {"m@1": "1", "m@2": "2", "m": "3"}

    assert run_now("register", recipe="files", path=str(saved["m@2"]), name="copy").checkpoints.get().step == 2
    evaluation = run_now("evaluate", policy="copy", benchmark="toy/brief", episodes=1)
    assert Recording(storage().local_path(evaluation.episodes.get().path)).actions[0].tolist() == [0.5, 0]
