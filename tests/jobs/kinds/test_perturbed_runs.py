"""`evaluate` and `collect` under a condition, as whole runs."""

import h5py
import numpy as np
import pytest

from jobs.catalog import distributions, testbeds
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Benchmark, Episode, Run
from jobs.recipes import config
from jobs.recipes.presets import Preset
from simulators.perturbations.registry import factors
from tests.support.export_fixtures import recordings_of
from tests.support.helpers import run_now

pytestmark = pytest.mark.usefixtures("runs_in_process")


def done(kind, **params):
    run = run_now(kind, **params)
    assert (run.status, run.error, run.result.get("errors", 0)) == ("succeeded", "", 0)
    return run


@pytest.mark.parametrize(
    ("benchmark", "perturb", "cause"),
    [
        ("toy/point", "lihgt:0.5", r"Did you mean light\?$"),
        ("toy/point", "blur:much", "blur takes a number from 0 to 20"),
        ("toy/point", "light:0.5", "The simulator of toy/point does not offer the factor light.$"),
        ("toy/point", "blur:0..2", "Only collect draws"),
        ("metaworld/demo", "freeze:top", "has no camera 'top'. It has corner, wrist"),
    ],
)
def test_a_launch_says_what_is_wrong_with_its_condition(records, benchmark, perturb, cause):
    with pytest.raises(BadParameters, match=cause) as refusal:
        launch("evaluate", {"policy": "zero", "benchmark": benchmark, "perturb": perturb})
    assert list(refusal.value.errors) == ["perturb"]


def test_a_launch_stores_the_canonical_condition_and_outlives_its_factor(records, member):
    params = {"policy": "zero", "benchmark": "metaworld/reach"}
    run = launch("evaluate", params | {"perturb": {"prompt": "Swap", "freeze": "Wrist"}}, inline=True)
    assert run.perturb == run.params["perturb"] == "freeze:wrist,prompt:swap"
    assert run.title == "Evaluate zero on metaworld/reach, under freeze:wrist,prompt:swap"
    assert launch("evaluate", params | {"perturb": " "}, inline=True) in Run.evaluations()
    run.update(perturb="gone:1", params=run.params | {"perturb": "gone:1"})
    assert Run.objects.get(pk=run.pk).parameters.perturb == "gone:1"
    assert member.get(f"/runs/{run.pk}/").status_code == 200


def test_a_perturbed_preset_is_a_changed_one(records, monkeypatch):
    preset = Preset(name="ours", title="Ours", benchmark="toy/point", layout="rollyard", episodes=2)
    monkeypatch.setattr(config, "find_preset", lambda name: preset)
    run = launch("evaluate", {"policy": "zero", "preset": "ours", "perturb": "Blur: 1"}, inline=True)
    assert (run.title, run.perturb) == ("Evaluate zero with a changed preset ours, under blur:1", "blur:1")
    assert preset.departures(run.params) == ["it is perturbed by blur:1"]


def test_the_usual_action_noise_is_small_where_it_is_in_metres():
    def usual(control):
        benchmark = Benchmark(name="ours", simulator="robosuite", tasks=["Lift"], config={"control": control})
        return factors.get("action_noise").grid(testbeds.testbed_of(benchmark))

    assert (*usual("native"), *usual("cartesian")) == (0.3, 0.01)


def test_the_cameras_of_an_undeclared_simulator_are_learnt_from_its_runs(home):
    params = {"policy": "zero", "benchmark": "toy/point", "episodes": 1, "perturb": "blank:top"}
    assert "This episode has no camera 'top'. It has front" in run_now("evaluate", **params).error
    done("evaluate", **params | {"perturb": None})
    with pytest.raises(BadParameters, match="toy/point has no camera 'top'"):
        launch("evaluate", params)


def test_data_collected_under_ranges_export_replay_and_are_no_copies(home):
    common = {"benchmark": "toy/point", "episodes": 3, "noise": 0, "frame_stride": 3}
    done("collect", name="clean", **common)
    varied = done("collect", name="varied", perturb="brightness:0.4..0.9,occlusion:0.02", **common)
    levels = [float(each.info.perturb.split(",")[0].removeprefix("brightness:")) for each in recordings_of("varied")]
    assert len(set(levels)) == 3 and varied.title.endswith("under brightness:0.4..0.9,occlusion:0.02")
    assert distributions.duplicates(list(Episode.objects.all())) == []

    exported = done("export", dataset="varied", format="hdf5")
    assert exported.warnings == []  # of replayed frames that differ from the recorded ones
    with h5py.File(exported.result["path"]) as file:
        names = []
        file.visit(names.append)
        videos = [file[name][:] for name in names if getattr(file[name], "ndim", 0) == 4]
    for frames, level in zip(videos, levels, strict=True):
        assert set(frames[..., 0].max((1, 2))) <= {np.rint(255 * level), 128}
    done("replay", episodes=[varied.episodes.earliest("pk").pk])


def test_the_preflight_does_not_object_to_what_was_asked_for(home, example_plug_in):
    where = {"benchmark": "toy/point", "episodes": 1}
    done("collect", name="data", **where)
    done("train", dataset="data", name="ours", preset="linear", steps=2)
    run = done("evaluate", policy="ours", perturb="blank:front,state_noise:5,prompt:empty", **where)
    assert {check["verdict"] for check in run.preflight} <= {"ok", "unchecked"}


@pytest.mark.ci
def test_the_preflight_stops_a_real_mismatch_unless_the_condition_mends_it(home, example_plug_in):
    where = {"benchmark": "arena/conveyor", "episodes": 1, "max_steps": 8}
    deprived, training = "blank:wrist,state:none", {"dataset": "data", "preset": "linear", "steps": 2}
    done("collect", name="data", perturb=deprived, **where)
    assert "The state is out of range" in run_now("train", check_against="arena/conveyor", **training).error
    done("train", name="deprived", **training)
    stopped = run_now("evaluate", policy="deprived", perturb="blur:1", **where)
    assert {"State range", "Image: wrist"} <= {
        each["name"] for each in stopped.preflight if each["verdict"] == "mismatch"
    }
    passed = done("evaluate", policy="deprived", perturb=deprived, **where)
    assert {check["verdict"] for check in passed.preflight} <= {"ok", "unchecked"}
