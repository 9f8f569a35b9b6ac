"""The PyTorch example, in a virtualenv that holds only torch and the client, within a repository of the user's own."""

import os
import re
import shutil
import subprocess

import pytest

import rollyard
from tests import ROOT
from tests.support.virtualenvs import with_the_client

EXAMPLE, BENCHMARK = ROOT / "examples/recurrent_policy.py", "metaworld/drawer-close"


def test_at_most_ten_of_its_lines_mention_rollyard():
    lines = EXAMPLE.read_text().splitlines()
    assert 4 <= sum(bool(re.search(r"rollyard|\brun\b", line, re.IGNORECASE)) for line in lines) <= 10


@pytest.mark.ci
def test_each_of_its_checkpoints_is_ranked_above_zero(site, tmp_path):
    python, episodes = with_the_client(tmp_path / "venv", "torch"), 8
    for own in ("jobs", "policies"):
        (tmp_path / own).mkdir()
        (tmp_path / own / "__init__.py").write_text("raise ImportError('this belongs to the user')")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert subprocess.run([python, "-c", "import django"], env=environment, capture_output=True, check=False).returncode
    collecting = rollyard.launch("collect", benchmark=BENCHMARK, episodes=6, frame_stride=1000, name="drawers")
    for split in ("validation", "test"):
        zero = rollyard.launch("evaluate", policy="zero", benchmark=BENCHMARK, episodes=episodes, split=split)
    collecting.wait()
    arguments = ["drawers", "--episodes", str(episodes), "--steps", "80", "--save-every", "40"]
    subprocess.run([python, shutil.copy(EXAMPLE, tmp_path), *arguments], env=environment, cwd=tmp_path, check=True)
    zero.wait()

    (training,) = [run for run in site.api("runs")["items"] if run["params"].get("name") == "gru"]
    losses = [point["value"] for point in site.api(f"runs/{training['id']}/metrics?name=loss")["items"]]
    assert (training["status"], len(losses)) == ("succeeded", 80) and losses[-1] < losses[0] / 2
    for split, checkpoints in (("validation", ["gru@40", "gru@80"]), ("test", ["gru@80"])):
        (board,) = site.api(f"leaderboard?benchmark={BENCHMARK}&split={split}")["groups"]
        ranks = {row["policy"]: row["rank"] for row in board["rows"]}
        assert set(ranks) == {"zero", *checkpoints} and all(ranks[name] < ranks["zero"] for name in checkpoints)
