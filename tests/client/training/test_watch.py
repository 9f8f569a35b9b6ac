"""`watch`, on folders as trainers write them."""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from torch.utils.tensorboard import SummaryWriter

from rollyard.__main__ import main
from rollyard.training.spool import Opening, Spool
from rollyard.training.watch import watcher
from rollyard.training.watch.folder import contents_of, step_in
from rollyard.training.watch.memory import Memory
from rollyard.training.watch.scalars import Scalars
from tests.support.helpers import MANAGE
from tests.support.training_scripts import checkpoints_of, points, runs_named

STEPS = {
    "ckpt_30.pt": 30,
    "000500": 500,
    "checkpoint-1500": 1500,
    "model100k.pth": 100_000,
    "policy_7.pt": 7,
    "epoch=3-step=400.ckpt": 400,
    "rl_model_2000_steps.zip": 2000,
    "epoch=0050-score=0.870.ckpt": 50,
    "policy_epoch_900_seed_0.ckpt": 900,
    "model.40.pt": 40,
    **dict.fromkeys(["last.pt", "last-v1.ckpt", "resnet18.pt", "best_seed_3.pt", "best_0.87.pt"]),
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def test_the_step_comes_from_the_name():
    assert {name: step_in(name) for name in STEPS} == STEPS


def test_checkpoints_are_told_from_what_lies_beside_them(tmp_path):
    wanted = ["a/ckpt_1.pt", "checkpoints/000500/pretrained_model/model.safetensors", "best_model.zip", "0/model_2.pt"]
    others = ["optimizer_1.pt", "evaluations.npz", "ckpt_2.pt.tmp", "9.orbax-checkpoint-tmp-1/a.pt", "wandb/m.pt"]
    write(tmp_path, dict.fromkeys([*wanted, *others, "0/events.out.tfevents.1.host"], b"x"))
    (tmp_path / "checkpoints/last").symlink_to("000500")

    def found(*patterns):
        return {str(each.relative_to(tmp_path)) for each in contents_of(tmp_path, patterns).checkpoints}

    assert found() == {"a/ckpt_1.pt", "checkpoints/000500", "best_model.zip", "0/model_2.pt"}
    assert found("*.npz") == {"evaluations.npz"}


def test_a_checkpoint_is_taken_only_once_it_is_whole_and_still(tmp_path, monkeypatch):
    clock, spool = SimpleNamespace(now=0), Spool(tmp_path / "unused", Opening("", "", "", 0, {}))
    monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=lambda: clock.now))
    background = SimpleNamespace(spool=spool, complain=None, note=None, warn=None, stopped=False)
    watching = watcher.Watcher(tmp_path, background, Memory(), patterns=[], settle_seconds=10, upload_settings={})
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", b"weights" * 9)
    whole = saved.getvalue()
    for clock.now, length in ((0, 40), (20, 40), (21, len(whole)), (30, None)):
        write(tmp_path, {"ckpt_5.pt": whole[:length]} if length and clock.now != 20 else {})
        watching.look()
        assert not spool.snapshots
    clock.now = 31
    assert not watching.look() and [each.path.read_bytes() for each in spool.snapshots] == [whole]
    spool.discard()
    background.stopped = True
    write(tmp_path, {"ckpt_6.pt": whole})
    assert not watching.look(settled=True) and not spool.snapshots


def test_a_restart_adds_only_what_is_new_and_an_emptied_folder_is_a_new_run(site, tmp_path):
    def watch(files):
        write(tmp_path / "watched", files)
        assert main(["watch", str(tmp_path / "watched"), "--once", "--settle", "0"]) == 0

    watch({"ckpt_10.pt": b"ten", "last.pt": b"ten"})
    watch({"last.pt": b"later"})
    watch({})
    assert checkpoints_of("watched") == {"watched@10": [b"ten"], "watched@11": [b"later"]}
    assert [run["status"] for run in runs_named("watched")] == ["succeeded"]
    shutil.rmtree(tmp_path / "watched")
    watch({"ckpt_10.pt": b"another training"})
    assert len(runs_named("watched")) == 2 and len(checkpoints_of("watched")) == 2


def test_it_runs_a_command_and_ends_as_that_does(site, tmp_path):
    script = "mkdir -p out/ema; echo 1 > out/ema/model_1.pt; echo > out/events.out.tfevents.1.host; exit 3"
    (tmp_path / "tensorboard.py").write_text("raise ImportError('not here')")
    command = [*MANAGE, "watch", "out", "--name", "wrapped", "--settle", "0.1", "--", "sh", "-c", script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
    (run,) = runs_named("wrapped")
    assert (done.returncode, run["error"]) == (3, "The script exited with the status 3."), done.stderr
    assert checkpoints_of("wrapped") == {"wrapped@1": [b"1\n"]} and "pip install tensorboard" in run["warnings"][0]
    assert b"<code>ema/model_1.pt</code>" in site.fetch(f"/runs/{run['id']}/")


def test_scalars_come_from_tensorboards_files_and_a_later_file_restarts_them(site, tmp_path):
    def train(version, steps):
        """Step N is logged at N seconds past the hour `version`, and the checkpoint is saved after the last."""
        with SummaryWriter(root / f"logs/version_{version}") as writer:
            for step in steps:
                writer.add_scalar("train/loss", version, step, 3600 * version + step, new_style=bool(step % 2))
                writer.add_text("sample", "no number", step, 3600 * version + step)
        write(root, {"last.pt": str(version).encode()})
        os.utime(root / "last.pt", (3600 * version + step + 0.5,) * 2)
        assert main(["watch", str(root), "--once", "--settle", "0"]) == 0

    with SummaryWriter((root := tmp_path / "boarded") / "logs/val") as writer:
        writer.add_scalar("norm", float("nan"), 3, walltime=1)
    train(1, range(12))
    train(2, range(5, 8))
    (run,) = runs_named("boarded")
    assert points(run["id"], "train/loss") == {step: 1 if step < 5 else 2 for step in range(8)}
    assert checkpoints_of("boarded") == {"boarded@11": [b"1"], "boarded@7": [b"2"]} and run["warnings"] == []
    assert b"<code>val/norm</code> first at step 3" in site.fetch(f"/runs/{run['id']}/")


def test_a_growing_event_file_is_followed_through_a_half_written_record(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("loss", step / 2, step)
    (file,), reading = tmp_path.iterdir(), Scalars(tmp_path, pytest.fail)
    whole, found = file.read_bytes(), []
    for length in (len(whole) - 9, len(whole)):
        file.write_bytes(whole[:length])
        found.append([row["values"]["loss"] for row in reading.new_rows([file])])
    assert found == [[0, 0.5], [1]]
