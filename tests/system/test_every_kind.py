"""One tiny run of every kind and variant, each in a real process, on what the runs before it made."""

import os
import shutil
import sys

import pytest

from jobs.kind import run_kinds
from jobs.launch.launching import launch
from jobs.models import Run
from simulators.registry import simulators
from tests.jobs.recipes.behavior_stand_in import write_result
from tests.jobs.recipes.setting_up import EYES, HERE, TOOL, toml, write_recipes
from tests.support import tiny_vlms
from tests.support.helpers import run_now, run_processes, wait_until, workers

TOY = {"benchmark": "toy/point"}
ONE_UPDATE = {"groups": 2, "group_size": 2, "iterations": 1, "batch_size": 4, "epochs": 1, "validation_episodes": 0}


def of(kind):
    return Run.objects.filter(kind=kind).earliest("pk")


def folder(name):
    return lambda root: str(root / name)


# Each is a kind, its parameters, and part of its result. A function is called with the folder that `tools` fills.
FROM_DATA = [
    ("collect", {**TOY, "episodes": 3, "frame_stride": 1, "name": "points"}, {"episodes": 3}),
    ("train", {"dataset": "points", "preset": "act", "steps": 2, "name": "base"}, {"checkpoint": "base"}),
    ("correct", {"policy": "base", "dataset": "points", "steps": 2, "name": "head"}, {"checkpoint": "head"}),
    ("reinforce", {"policy": "base", **TOY, **ONE_UPDATE, "reward": "simulator", "name": "rl"}, {"checkpoint": "rl"}),
    ("evaluate", {"policy": "head", **TOY, "episodes": 1}, {"episodes": 1, "errors": 0}),
    ("stress", {"policy": "head", **TOY, "episodes": 1, "factors": "blur:2"}, {"episodes": 2, "reused": 1}),
    ("replay", {"episodes": lambda _: [of("collect").episodes.first().pk]}, {"replays": 1}),
    ("latents", {"runs": lambda _: [of("evaluate").pk]}, {}),
    ("export", {"dataset": "points", "format": "hdf5"}, {"episodes": 3}),
    ("import", {"path": lambda _: of("export").result["path"], "name": "again"}, {"episodes": 3}),
    ("amend", {"dataset": "again", "rate": 12.5}, {"corrected": 3}),
    ("train", {"recipe": "tool", "dataset": "again", "steps": 2, "name": "mean"}, {"checkpoint": "mean"}),
]
WITH_OTHER_TOOLS = [
    ("collect", {"benchmark": "arena/waypoints", "episodes": 2, "perceive_every": 20, "name": "tour"}, {"episodes": 2}),
    (
        "train",
        {"dataset": "tour", "vlm": tiny_vlms.idefics, "image_size": 32, "steps": 2, "name": "walk"},
        {"checkpoint": "walk"},
    ),
    ("evaluate", {"policy": "walk", "benchmark": "arena/waypoints", "episodes": 1, "max_steps": 2}, {"errors": 0}),
    ("register", {"recipe": "tool", "path": folder("experiment")}, {"checkpoints": 1}),
    ("evaluate", {"recipe": "behavior", "policy": "zero", "tasks": "radio", "instances": "0"}, {"episodes": 1}),
    ("evaluate", {"results": folder("results"), "policy": "last year"}, {"successes": 1}),
    ("evaluate", {"preset": "paper", "policy": "expert"}, {"successes": 1}),
    ("install", {"simulator": "bare"}, {"simulator": "bare"}),
]
BARE = """
from dataclasses import replace
from pathlib import Path
import toy_simulator
ENTRY = replace(toy_simulator.ENTRY, adapter="bare_simulator:Bare", pins=Path(__file__).with_name("pins.txt"))
"""


def test_every_kind_and_variant_has_a_run_here():
    for name in run_kinds.built_in:
        kind = run_kinds.get(name)
        if not kind.on_workers:  # it has no process of ours, and tests/client runs the user's
            continue
        covered = {
            next((variant for variant in kind.variants if variant in params), None)
            for each, params, _ in FROM_DATA + WITH_OTHER_TOOLS
            if each == name
        }
        required = {parameter for parameter, field in kind.params.model_fields.items() if field.is_required()}
        plain = set() if required & set(kind.variants) else {None}
        assert covered == {*kind.variants, *plain}, name


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Recipes, a plug-in simulator, and folders that other tools left."""
    (evaluator := tmp_path / "omnigibson/eval").mkdir(parents=True)
    shutil.copy(HERE / "behavior_stand_in.py", evaluator / "eval.py")
    recipes = {"tool": TOOL, "behavior": {"python": sys.executable, "directory": tmp_path}}
    file = write_recipes(tmp_path / "recipes.toml", {"eyes": EYES}, **recipes)
    preset = {"title": "Paper", **TOY, "layout": "rollyard", "episodes": 1, "unpublished": "None."}
    file.write_text(f"{file.read_text()}\npresets.paper = {toml(preset)}")
    monkeypatch.setenv("ROLLYARD_RECIPES", str(file))
    write_result(tmp_path / "results", "metrics", "radio_1_0", 1.0, 3)
    files = {
        "experiment/step_2/done": "",
        "plugin/bare_entry.py": BARE,
        "plugin/pins.txt": "",
        "plugin/bare-0.dist-info/METADATA": "Name: bare\nVersion: 0\n",
        "plugin/bare-0.dist-info/entry_points.txt": "[rollyard.simulators]\nbare = bare_entry:ENTRY\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "plugin")
    monkeypatch.setitem(simulators._plug_ins, "bare", "bare_entry:ENTRY")  # this process has looked already
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "plugin"), prepend=os.pathsep)
    monkeypatch.setenv("ROLLYARD_SIMULATORS", str(tmp_path / "simulators"))
    return tmp_path


@pytest.mark.ci
@pytest.mark.parametrize("runs", [FROM_DATA, WITH_OTHER_TOOLS], ids=["from data", "with other tools"])
def test_each_run_succeeds_and_has_a_page(home, member, tools, runs):
    for kind, given, expected in runs:
        run = run_now(kind, **{name: value(tools) if callable(value) else value for name, value in given.items()})
        assert (run.status, run.error) == ("succeeded", ""), (kind, given)
        assert {name: run.result.get(name) for name in expected} == expected, (kind, run.result)
        assert member.get(f"/runs/{run.pk}/").status_code == 200


@pytest.mark.ci
def test_a_killed_training_resumes_and_takes_each_step_once(home, runs_in_process):
    run_now("collect", **TOY, episodes=3, name="points")
    run = launch(
        "train", {"dataset": "points", "steps": 200, "save_every": 50, "batch_size": 4, "name": "m"}, inline=True
    )
    with workers(run):
        wait_until(run.checkpoints.exists)
        run_processes()[0].kill()
    assert (run.status, run.error) == ("succeeded", "")
    assert run.log.filter(text__regex="from step (50|100|150)").count() == 1
    assert list(run.checkpoints.order_by("step").values_list("name", flat=True)) == ["m@50", "m@100", "m@150", "m"]
    assert list(run.metrics.filter(name="loss").order_by("step").values_list("step", flat=True)) == [*range(1, 201)]
