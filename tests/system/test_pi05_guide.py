"""The commands of docs/pi05.md, with a small π0.5, on data from OpenPI's converter and on the real LIBERO."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from jobs.models import Run
from simulators.libero.tasks import TASKS
from tests import ROOT
from tests.jobs.recipes.setting_up import write_recipes
from tests.simulators.serving import SIMULATORS, installed, run_script
from tests.support.helpers import MANAGE
from tests.support.peers.small_openpi import small_checkout

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("openpi")]

PEERS = ROOT / "tests/support/peers"
SMALL = {
    "train": {"steps": 2, "batch_size": 2, "num_workers": 0},
    "evaluate": {"episodes": 1, "max_steps": 6},
}


@pytest.fixture
def converted(home, tmp_path, monkeypatch):
    """Steps 1 and 2 of the guide, and the folder that OpenPI's converter has written."""
    checkout, libero = small_checkout("ROLLYARD_OPENPI", tmp_path), installed("libero")
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "recipes.toml", openpi=checkout.recipe)))
    monkeypatch.setenv("ROLLYARD_SIMULATORS", str(SIMULATORS))
    task, rows = TASKS["spatial-0"], tmp_path / "rows.npz"
    settings = {"LIBERO_CONFIG_PATH": str(libero.folder / "libero")}
    run_script(libero.folder / "bin/python", PEERS / "libero_record.py", rows, f"{task.folder}/{task.file}", **settings)
    converter = Path(os.environ["ROLLYARD_OPENPI"], "examples/libero/convert_libero_data_to_lerobot.py")
    checkout.run(PEERS / "openpi_convert_libero.py", converter, rows)
    (info,) = tmp_path.glob("hugging-face/lerobot/*/*/meta/info.json")
    assert json.loads(info.read_text())["fps"] == 10
    return info.parents[1]


def guide():
    """The parameters of each command, by its kind."""
    lines = re.findall(r"^rollyard launch .*", (ROOT / "docs/pi05.md").read_text(), re.MULTILINE)
    commands = [shlex.split(line.removesuffix(" --wait"))[2:] for line in lines]
    return {kind: dict(pair.split("=") for pair in pairs) for kind, *pairs in commands}


def typed(kind, values):
    pairs = [f"{name}={value}" for name, value in (values | SMALL.get(kind, {})).items() if value is not None]
    done = subprocess.run([*MANAGE, "launch", kind, *pairs, "--inline"], capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stderr
    return Run.objects.filter(kind=kind).latest("pk")


def test_the_guide_runs_to_its_end_and_uncorrected_data_are_stopped_before_the_training(converted):
    commands = guide()
    assert list(commands) == ["import", "train", "evaluate"]
    commands["import"]["path"] = converted

    typed("import", commands["import"] | {"name": "raw", "orientation": None, "rate": None})
    stopped = typed("train", commands["train"] | {"dataset": "raw", "name": "early", "check_against": None})
    assert "would not fit libero/spatial" in stopped.error and not stopped.metrics.exists(), stopped.error
    assert "import the data again with orientation=mirror" in stopped.error and "add rate=20" in stopped.error

    imported, training, evaluation = (typed(kind, values) for kind, values in commands.items())
    assert [(run.status, run.error) for run in (imported, training, evaluation)] == [("succeeded", "")] * 3
    assert (evaluation.result["episodes"], evaluation.result["errors"], evaluation.waived) == (10, 0, [])
    for run in (training, evaluation):
        verdicts = {check["name"]: check["verdict"] for check in run.preflight}
        assert (verdicts["Image: image"], verdicts["Control rate"]) == ("ok", "ok"), run.preflight
    assert not evaluation.log.filter(text__contains="could not be warmed up").exists()
