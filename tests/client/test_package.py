"""The client as pip installs it, used from a repository of somebody else's. The git install takes what is committed."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests import ROOT

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
EXTRAS = [each for extra in PROJECT["optional-dependencies"].values() for each in extra]

WITHOUT_EXTRAS = """
import importlib.metadata, importlib.util, sys
import numpy as np
import jobs, policies, rollyard

assert jobs.OWNER == policies.OWNER == "the user"
assert not any(importlib.util.find_spec(name) for name in ("django", "webapp", "episodes", "pandas", "av"))
files = [str(file) for file in importlib.metadata.files("rollyard-client")]
assert {file.split("/")[0] for file in files if ".dist-info" not in file} == {"rollyard"}
assert "rollyard/py.typed" in files and all(getattr(rollyard, name) for name in rollyard.__all__)


class Still:
    image_size = 16

    def reset(self): ...

    def act(self, obs):
        assert obs["images"]["front"].shape == (16, 16, 3)
        return np.zeros((2, 2), np.float32)


name = sys.argv[1]
rollyard.launch("collect", benchmark="toy/point", episodes=2, name=name, tags=[name], notes="mine").wait()
data = rollyard.dataset(name)
assert [len(each.states) - len(each.labels) for each in data] == [1, 1]
run = rollyard.init(name, {"hidden": 32, "optimizer": {"lr": 0.001}, "seed": 2**60 + 1}, tags=[name], dataset=data)
run.log({"loss": np.float32(0.5)}, step=30)
result = run.evaluate(Still, "toy/never", step=30, episodes=2, max_steps=4)
run.finish()
table = rollyard.episodes(run)
assert (result.episodes, result.errors, [row["steps"] for row in table]) == (2, 0, [4, 4])
assert table.recording(table[0]["id"]).actions.tolist() == [[0, 0]] * 4
for needs, advice in ((table.to_pandas, "[pandas]"), (lambda: list(data[0].frames("front")), "[video]")):
    try:
        sys.exit(f"{needs()} needed no extra")
    except ModuleNotFoundError as error:
        assert advice in str(error), error
print(run.id)
"""

WITH_EXTRAS = """
import json, sys
import numpy as np
import rollyard

name = sys.argv[1]
table = rollyard.episodes(tag=name)
frame = table.to_pandas()
assert frame.groupby("policy")["success"].mean().to_dict() == {"expert": 1, f"{name}@30": 0}
assert frame["step"].isna().tolist() == [True, True, False, False] and frame["tags"].tolist() == [[name]] * 4
columns = ["step", "config.hidden", "config.optimizer.lr", "config.seed"]
assert [frame[column][3] for column in columns] == [30, 32, 0.001, 2**60 + 1]
assert frame["created_at"].is_monotonic_increasing
nothing = table[:0].to_pandas()
assert len(nothing) == 0 and list(nothing) == [column for column in frame if not column.startswith("config.")]
recording = table.recording(frame.id[0])
frames = dict(recording.frames("front"))
assert list(frames) == recording.info.frame_steps["front"] and frames[0].shape == (32, 32, 3)
assert np.array_equal(dict(recording.frames("front", max(frames)))[max(frames)], frames[max(frames)])
print(json.dumps([sys.version_info[:2], int(np.__version__[0])]))
"""


@pytest.mark.parametrize("versions", ["lowest", "newest"])
def test_it_installs_alone_and_does_a_whole_loop(versions, site, tmp_path):
    lowest = versions == "lowest"
    if not (interpreter := shutil.which("python3.10") if lowest else sys.executable):
        pytest.skip("python3.10 is not on the PATH")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done

    for own in ("jobs", "policies"):
        (tmp_path / own).mkdir()
        (tmp_path / own / "__init__.py").write_text("OWNER = 'the user'")
    pins = [each.replace(">=", "==") for each in (*PROJECT["dependencies"], *EXTRAS)] if lowest else []
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    run(interpreter, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "--constraint", "pins.txt"]

    run(*install, ROOT / "client" if lowest else f"git+file://{ROOT}#subdirectory=client")
    used = run(python, "-c", WITHOUT_EXTRAS, versions)
    assert "100%" in used.stderr and f"{site.url}/runs/{int(used.stdout)}/" in used.stderr
    (point,) = site.api(f"runs/{int(used.stdout)}/metrics?name=loss")["items"]
    assert (point["step"], point["value"]) == (30, 0.5)

    run(*install, f"{ROOT}/client[pandas,video]")
    found = json.loads(run(python, "-c", WITH_EXTRAS, versions).stdout)
    assert found == ([[3, 10], 1] if lowest else [list(sys.version_info[:2]), 2])
