"""A training's data are checked against its benchmark before the first step, and the advice really corrects them."""

import re
import shlex
from dataclasses import replace

import h5py
import numpy as np
import pytest
from toy_simulator import picture

from jobs.catalog.virtualenvs import Installation
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Benchmark, Requirement, Run
from simulators.registry import simulators
from tests.jobs.recipes.setting_up import EYES, TOOL, write_recipes
from tests.support.helpers import run_now, work

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("home", "runs_in_process", "example_plug_in")]


@pytest.fixture
def imported(tmp_path):
    """Imports demonstrations of toy/point that a lab has recorded in its own way."""

    def make(name, stored=lambda frames: frames, camera="front", state=2, action=0.5, prompt="do point", **settings):
        with h5py.File(path := tmp_path / f"{name}.hdf5", "w") as file:
            for demo in range(4):
                frames = np.stack([picture((32, 32), (0.3 + demo / 10, 0.5), step) for step in range(6)])
                file[f"data/demo_{demo}/obs/{camera}"] = stored(frames)
                file[f"data/demo_{demo}/obs/hand"] = np.linspace(np.zeros(state), np.full(state, 0.6), 6)
                file[f"data/demo_{demo}/actions"] = np.linspace([action, 0.1], [action + 0.4, 0.5], 6)
        read = {"cameras": f"obs/{camera}", "state": "obs/hand", "orientation": "as_stored", "rate": 20}
        run = run_now("import", path=str(path), name=name, prompt=prompt, **read | settings)
        assert run.status == "succeeded", run.error
        return name

    return make


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "recipes.toml", {"eyes": EYES}, tool=TOOL)))
    return {"recipe": "tool"}


def train(dataset, **more):
    return run_now("train", dataset=dataset, **({"steps": 2} if "recipe" in more else LINEAR) | more)


def mirrored(frames):
    return frames[:, :, ::-1]


def settings_in(text):
    return dict(re.findall(r"\b(orientation|channels|rate)=(\w+)", text))


LINEAR = {"preset": "linear", "steps": 2}


@pytest.mark.parametrize(
    ("stored", "read", "advice"),
    [
        (mirrored, {"rate": 10}, {"orientation": "mirror", "rate": "20"}),
        (mirrored, {"orientation": "rotate_180"}, {"orientation": "mirror"}),
        (lambda frames: frames[:, ::-1, :, ::-1], {}, {"orientation": "flip_vertically", "channels": "bgr"}),
    ],
)
def test_nothing_is_trained_and_importing_as_advised_mends_it(imported, member, stored, read, advice):
    stopped = train(imported("first", stored, **read), check_against="toy/point")
    assert (stopped.status, stopped.metrics.count(), stopped.checkpoints.count()) == ("failed", 0, 0)
    assert settings_in(stopped.error) == advice, stopped.error
    assert "Live front" in member.get(f"/runs/{stopped.pk}/").text
    again = train(imported("again", stored, **read | advice), check_against="toy/point")
    assert (again.status, {check["verdict"] for check in again.preflight} & {"mismatch"}) == ("succeeded", set())


def test_validating_checks_too_and_the_rate_is_corrected_by_the_command_that_is_given(imported):
    stopped = train(imported("slow", rate=10), validate_on="toy/point")
    _, _, kind, *pairs = shlex.split(re.search(r"rollyard launch .*", stopped.error)[0])
    corrected = run_now(kind, **dict(pair.split("=") for pair in pairs)).result["dataset"]
    assert train(corrected, validate_on="toy/point").status == "succeeded"

    waiver = shlex.split(re.search(r"ignore_mismatch=(.*)\.", stopped.error)[1])[0]
    intended = train("slow", validate_on="toy/point", validation_episodes=1, ignore_mismatch=waiver, name="slow")
    validation = work(Run.objects.get(policy="slow"))
    assert [(run.status, run.waived) for run in (intended, validation)] == [("succeeded", ["Control rate"])] * 2


def test_cameras_go_by_name_for_our_models_and_by_the_mapping_for_a_recipe(imported, tool):
    name = imported("renamed", camera="outside")
    assert "The policy needs outside; the benchmark has front" in train(name, check_against="toy/point").error
    assert train(name, check_against="toy/point", **tool).status == "succeeded"


@pytest.mark.parametrize(("recorded", "cause"), [({"state": 3}, "State size: "), ({"action": 90}, "Action range: ")])
def test_a_recipe_prepares_nothing_for_data_that_do_not_fit(imported, tool, recorded, cause):
    stopped = train(imported("other", **recorded), check_against="toy/point", **tool)
    assert cause in stopped.error and not Run.objects.filter(kind="export").exists()


def test_a_simulators_own_mapping_and_prompts_name_the_benchmark(imported, tool, monkeypatch):
    entry = replace(simulators.get("toy"), layout="eyes")
    monkeypatch.setattr(simulators, "loaded", lambda known=simulators.loaded(): known | {"toy": entry})  # noqa: B008
    refusal = train(imported("toy", rate=10), **tool).error
    assert "would not fit toy/point" in refusal and "set check_against" in refusal
    assert train(imported("robot", rate=10, prompt="fold the shirt"), **tool).status == "succeeded"

    Benchmark.objects.create(name="mine", simulator="toy", config={"height": 48, "width": 48}, tasks=["point"])
    assert run_now("collect", benchmark="mine", episodes=2, frame_stride=1, name="collected").status == "succeeded"
    unchecked = train("collected", **tool)
    assert unchecked.status == "succeeded" and not unchecked.preflight, unchecked.error


def test_without_the_simulator_an_earlier_episode_stands_in_or_the_run_says_so(imported, monkeypatch):
    run_now("evaluate", policy="zero", benchmark="toy/brief", episodes=1)
    name = imported("slow", rate=10)
    asked = launch("train", LINEAR | {"dataset": name, "check_against": "toy/point"}, inline=True)
    known, unknown = (
        launch("train", LINEAR | {"dataset": name, "validate_on": each}, inline=True)
        for each in ("toy/brief", "toy/point")
    )
    simulator = Requirement("simulator", "toy")
    assert simulator in asked.requires and simulator not in known.requires
    monkeypatch.setattr(Installation, "ready", False)
    assert "trained at 10 Hz" in work(known).error and "cannot be checked against toy/point" in work(asked).error
    unknown = work(unknown)
    assert unknown.status == "succeeded" and "were not checked against toy/point" in unknown.warnings[0]
    with pytest.raises(BadParameters, match=r"check_against: .*toy/point"):
        launch("train", {"dataset": name, "check_against": "toy/pont"})
