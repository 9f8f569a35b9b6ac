"""The shipped recipes of OpenPI's forks, unchanged, against a stand-in that has each fork's habits."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from jobs.errors import BadParameters
from jobs.kinds.common.recipes import mapping_for
from jobs.models import Checkpoint
from jobs.recipes import commands, config, contents
from jobs.storage import storage
from rollyard.policy.mapping import MappingError
from rollyard.shims.openpi_runs import in_work_folder, servable
from tests.jobs.recipes import fork_stand_in
from tests.jobs.recipes.setting_up import HERE
from tests.support.helpers import run_now
from tests.support.stamping import specs_of

RECIPES = ("openpi", "kinder-openpi", "openpi-comet")
FRACTION, PREALLOCATE = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture
def fork(home, runs_in_process, set_up, tmp_path):
    def check_out(recipe, package):
        for folder in (f"{package}/training", "scripts"):
            (tmp_path / folder).mkdir(parents=True)
        shutil.copy(HERE / "fork_stand_in.py", tmp_path / package / "training/config.py")
        head = f"from {package}.training import config\n"
        (tmp_path / "scripts/train.py").write_text(f"{head}main = config.train")
        statistics = f"{head}main = lambda name: config.write_statistics(config.get_config(name))"
        (tmp_path / "scripts/compute_norm_stats.py").write_text(statistics)
        set_up(**{recipe: {"python": sys.executable, "directory": tmp_path}})

    return check_out


def stored(name, file):
    return (storage().local_path(Checkpoint.objects.get(name=name).path) / "weights" / file).read_text()


def test_kinder_keeps_the_final_weights_of_any_step_count_from_data_with_one_camera(fork):
    fork("kinder-openpi", "kinder_openpi")
    run_now("collect", benchmark="toy/point", episodes=1, frame_stride=1, name="points")
    for steps, kept in [(1, [0]), (5000, [4999]), (10_000, [5000, 9999])]:
        run = run_now("train", recipe="kinder-openpi", dataset="points", steps=steps, name=f"pi{steps}")
        assert (run.error, sorted(run.checkpoints.values_list("step", flat=True))) == ("", kept)
        assert stored(f"pi{steps}", "params") == f"{steps} updates"
        assert run.warnings == []  # so its statistics were read


def test_comet_is_found_where_it_saves_and_never_trains_another_config(fork, tmp_path):
    fork("openpi-comet", "openpi")
    assert run_now("train", recipe="openpi-comet", steps=3, name="pi").error == ""
    assert stored("pi", "params") == "3 updates" and not (tmp_path / "assets").exists()
    assert stored("pi", "preallocated") == "true"
    assert "has no config named 'pi05_typo'" in run_now("train", recipe="openpi-comet", config="pi05_typo").error

    (own := tmp_path / "assets/pi05_b1k-base").mkdir(parents=True)
    (own / "norm_stats.json").write_text(inherited := fork_stand_in.STATISTICS.replace("[1, 1]", "[7, 7]"))
    assert run_now("train", recipe="openpi-comet", steps=3, name="heir").error == ""
    assert stored("heir", "assets/norm_stats.json") == inherited


@pytest.mark.parametrize("shim", [["kinder_train"], ["comet_train", "train"]], ids=["kinder", "comet"])
def test_a_trainer_that_was_given_a_gpu_never_trains_on_the_cpu(shim):
    command = [sys.executable, "-m", f"rollyard.shims.{shim[0]}", *shim[1:], "job.json", "work"]
    given = os.environ | {"ROLLYARD_GPUS": "1", "JAX_PLATFORMS": "cpu"}
    assert "was given a GPU" in subprocess.run(command, env=given, capture_output=True, text=True, check=False).stderr


@pytest.mark.parametrize("name", RECIPES)
def test_a_trainer_takes_nine_tenths_of_the_gpu_and_a_server_only_what_it_uses(name, set_up, monkeypatch):
    def memory(**changes):
        set_up(**{name: {"python": sys.executable, **changes}})
        recipe = config.find(name, "train")
        started = [commands.invocation(recipe, ["x"], {}, more) for more in (recipe.train.environment, None)]
        return [(each.environment[FRACTION], each.environment[PREALLOCATE]) for each in started]

    monkeypatch.setenv(PREALLOCATE, "false")  # as a worker does
    assert memory() == [("0.9", "true"), ("0.9", "false")]
    assert memory(environment={FRACTION: "0.95"})[0] == ("0.95", "true")


@pytest.mark.parametrize("name", RECIPES)
def test_a_checkpoint_without_statistics_is_refused(name, set_up):
    set_up(**{name: {"python": sys.executable}})
    rules = config.find(name, "serve").checkpoints
    assert "cannot be served without" in contents.unmet_need(rules, ["params/_METADATA"])
    assert contents.unmet_need(rules, ["params/_METADATA", "assets/behavior-1k/demos/norm_stats.json"]) is None


def test_kinder_is_served_every_camera_under_the_key_that_it_was_trained_with(set_up):
    set_up(**{"kinder-openpi": {"python": sys.executable}})
    recipe = config.find("kinder-openpi", "train")

    def sent(trained, live, action=11):
        mapping = mapping_for(recipe, {}, specs := specs_of(11, action, trained), recipe.train)
        return {each.key[-1]: each.camera for each in mapping.fitted(specs_of(11, action, live), specs).cameras}

    every = ("base", "wrist", "overview")
    assert (
        sent(every[:2], every) == sent(("image", "hand"), every) == {"base_0_rgb": "base", "left_wrist_0_rgb": "wrist"}
    )
    assert sent(("base", "overview"), every) == {"base_0_rgb": "base", "left_wrist_0_rgb": "overview"}
    with pytest.raises(MappingError, match="needs 3 cameras for observation → right_wrist_0_rgb"):
        sent(every, every[:2])
    with pytest.raises(BadParameters, match="returns 11 action values, and the dataset's have 14"):
        sent(every, every, action=14)


def test_the_save_before_the_final_one_stays_and_a_mixture_is_served_with_its_first_dataset():
    def kept(steps):
        return in_work_folder(fork_stand_in.Config("x", num_train_steps=steps), Path("work")).keep_period

    assert [kept(steps) for steps in (5000, 10_002, 30_000)] == [None, 10_000, 25_000]
    assert servable(replace(fork_stand_in.Config("x"), data=["first", "second"])).data == "first"
