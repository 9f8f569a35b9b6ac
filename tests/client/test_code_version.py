"""An environment's code version changes with what it runs, and with nothing else."""

import linecache
import optparse
import os
import subprocess
import sys
from types import ModuleType

import gymnasium
import pytest

from rollyard.env import code_version
from tests import ROOT

PROJECT = {
    "lab/__init__.py": "from lab import training\n",
    "lab/training.py": "RATE = 1\n",
    "lab/physics.py": "GRAVITY = 9.8\n",
    "lab/rewards.py": "BONUS = 1\n",
    "lab/scene.xml": "<box/>",
    "lab/envs.py": """
from lab import physics
class Ball:
    def __init__(self, size, scene): self.size = size  # metres
    def step(self, action):
        from .rewards import BONUS
        return physics.GRAVITY + BONUS
if __name__ == "__main__":
    import lab.training
""",
    "script.py": """
from argparse import Namespace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from lab.envs import Ball
HERE, SCALE, UNUSED = Path(__file__).parent, 2, 1
args = Namespace(size=3, name="mine")
@dataclass
class Noise:
    kinds: set = field(default_factory=lambda: {"a", "b", "c"})
class Scaled:
    def __init__(self, env, noise): self.env, self.noise = env, noise
    def step(self, action): return SCALE * self.env.step(action)
def unrelated(): return 1
def build(friction):
    return Scaled(Ball(args.size, SCENE if HERE else None), NOISE)
SCENE, NOISE = HERE / "lab/scene.xml", Noise()
make, connections = (lambda inner=partial(build, friction=0.5): inner()), 1
""",
}
PRINT = "from rollyard.env import code_version as v; print(v.digest({'task': v.of(make(), make)}))"


def written(folder, file=None, old="", new=""):
    assert file is None or old in PROJECT[file]
    (folder / "lab").mkdir(parents=True)
    for name, text in PROJECT.items():
        (folder / name).write_text(text.replace(old, new) if name == file else text)
    return folder


def version_in(folder, *, notebook=False):
    """As a notebook runs a cell, its source is only in `linecache`."""
    source, name = (folder / "script.py").read_text(), str(folder / ("cell-1.py" if notebook else "script.py"))
    if notebook:
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        main.__file__ = name
        try:
            exec(compile(source, name, "exec"), vars(main))  # noqa: S102
            return code_version.digest({"task": code_version.of(main.make(), main.make)})
        finally:
            for module in [each for each in sys.modules if each.partition(".")[0] == "lab"]:
                del sys.modules[module]


@pytest.mark.parametrize(
    ("file", "old", "new", "counts"),
    [
        ("lab/envs.py", "self.size = size", "self.size = -size", True),
        ("lab/physics.py", "9.8", "1.6", True),
        ("lab/rewards.py", "1", "2", True),
        ("lab/scene.xml", "box", "cup", True),
        ("script.py", "SCALE * self", "SCALE + self", True),
        ("script.py", "parent, 2, 1", "parent, 4, 1", True),
        ("script.py", "size=3", "size=4", True),
        ("script.py", "friction=0.5", "friction=0.6", True),
        ("script.py", '"c"', '"d"', True),
        ("lab/training.py", "1", "2", False),
        ("lab/envs.py", "# metres", "\n\n    # feet", False),
        ("script.py", "parent, 2, 1", "parent, 2, 5", False),
        ("script.py", "mine", "yours", False),
        ("script.py", "return 1", "return 2", False),
        ("script.py", "inner()), 1", "inner()), 8", False),
    ],
)
def test_an_edit_counts_only_if_the_environment_runs_it(tmp_path, file, old, new, counts):
    before, after = version_in(written(tmp_path / "here")), version_in(written(tmp_path / "there", file, old, new))
    assert (before != after) == counts


def test_another_process_and_a_notebook_agree(tmp_path):
    folder = written(tmp_path / "elsewhere", "script.py", "inner()), 1", f"inner()), 1\n{PRINT}")
    env = os.environ | {"PYTHONPATH": str(ROOT / "client"), "PYTHONHASHSEED": "5"}
    printed = subprocess.run(
        [sys.executable, folder / "script.py"], env=env, capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == version_in(written(tmp_path / "here"), notebook=True)


def test_an_installed_environment_counts_by_its_packages_and_arguments():
    one, same, other = (code_version.of(gymnasium.make("Pendulum-v1", g=g)) for g in (10, 10, 3))
    assert f"gymnasium=={gymnasium.__version__}" in one.packages
    assert one == same != other


def test_a_counter_is_no_setting():
    class Counted:
        def step(self):
            settings["steps"] += 1

    def version(size, steps):
        settings.update(size=size, steps=steps)
        before = code_version.of(env := Counted(), Counted.step)
        env.step()
        return before & code_version.of(env, Counted.step)

    settings = {}
    assert version(1, steps=0) == version(1, steps=50) != version(2, steps=0)


def test_a_setting_from_the_command_line_counts(monkeypatch):
    flags, config = optparse.Values(), ModuleType("lab_config")  # of an installed class, as absl's FLAGS is

    def versions(size, rate):
        monkeypatch.setattr(sys, "argv", ["script.py", str(size)])
        flags.size, flags.rate, config.SIZE, config.RATE = size, rate, size, rate
        readers = (lambda: flags.size, lambda: config.SIZE, lambda: sys.argv[1])
        return [code_version.of(None, reader) for reader in readers]

    assert versions(1, rate=1) == versions(1, rate=2)
    assert all(one != other for one, other in zip(versions(1, rate=1), versions(2, rate=1), strict=True))


def test_folders_of_one_name_are_told_apart_wherever_the_project_lies(tmp_path, monkeypatch):
    def version(project, assets):
        (tmp_path / project).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / project)
        return code_version.of(None, tmp_path / project / assets / "scenes")

    assert version("mine", "easy") == version("yours", "easy") != version("mine", "hard")
