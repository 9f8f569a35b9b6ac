"""One conformance suite for every back end: JAX, torch, and the example plug-in, which is really installed."""

import os
import pkgutil
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from scipy import stats

from episodes.registry import Registry
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from jobs.storage import storage
from policies import checkpoint
from policies.base import Chunks, PolicyError
from policies.registry import BackendEntry, backends, find_preset
from policies.reinforcement import grpo
from policies.reinforcement.chunks import ChunkActor
from policies.reinforcement.contract import Tuning
from policies.samples import observations
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from tests import ROOT
from tests.support.checkpoints import evaluate
from tests.support.helpers import rollyard, run_now
from tests.support.training import Observer, job_for

pytestmark = pytest.mark.xdist_group("back ends")
STEPS = {"tiny": 500, "act": 200, "linear": 500}  # too few for `act` to solve the task


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site-packages")
    source = shutil.copytree(ROOT / "examples/plugin", target / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([*pip, target, source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        patch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{target}")
        patch.setitem(vars(backends), "_plug_ins", Registry(backends.what, backends.group, BackendEntry, {})._plug_ins)
        yield target


@pytest.fixture(scope="module")
def recordings(point_demonstrations):
    return point_demonstrations


def fit(preset, recordings, scratch, **options):
    entry = backends.get(find_preset(preset)[0])
    pkgutil.resolve_name(entry.trainer)(job_for(recordings, scratch, preset, **options), observer := Observer())
    return observer


def first_loss(preset, recordings, scratch, **options):
    """Stops at the first checkpoint. A training of one step has another schedule, which JAX would compile anew."""
    (observer := Observer()).saved = mock.Mock(side_effect=InterruptedError)
    job = job_for(recordings, scratch, preset, steps=STEPS[preset], save_steps=[1], **options)
    with pytest.raises(InterruptedError):
        pkgutil.resolve_name(backends.get(find_preset(preset)[0]).trainer)(job, observer)
    return observer.metrics[1]["loss"]


@pytest.fixture(scope="module", params=STEPS)
def preset(request, installed):
    return request.param


@pytest.fixture(scope="module")
def trained(request, preset, recordings, tmp_path_factory):
    if preset == "tiny":
        return request.getfixturevalue("tiny")
    size = {"image_size": 8} if preset == "linear" else {}
    return fit(
        preset,
        recordings,
        tmp_path_factory.mktemp(preset),
        steps=STEPS[preset],
        save_steps=[STEPS[preset] - 10, STEPS[preset]],
        model={"execute": 2, **size},
    )


@pytest.fixture
def batch(recordings):
    frames = np.stack([next(each.frames("front"))[1] for each in recordings[:3]])
    return {"images": {"front": frames}, "state": np.zeros((3, 2), np.float32), "prompt": ["do point", "", "new words"]}


@pytest.mark.parametrize("preset", ["tiny", pytest.param("act", marks=pytest.mark.slow), "linear"], indirect=True)
def test_it_learns_to_find_the_goal_in_the_picture(preset, trained, recordings, toy, tmp_path):
    if preset == "act":
        trained = fit(preset, recordings, tmp_path / "longer", steps=900, model={"execute": 2})
    recorded = list(evaluate(trained.folders[-1], toy, tmp_path))
    assert sum(each.info.outcome == "success" for each in recorded) >= 15
    assert "prefix_z" in recorded[0].info.streams


def test_rows_of_a_batch_are_pure_and_independent_and_latents_change_nothing(trained, batch):
    model = checkpoint.load_model(trained.folders[-1])
    whole = model.infer(batch, [1, 2, 3], latents=True)
    assert whole.actions.shape == (3, model.horizon, 2) and len(whole.latents) == 3
    np.testing.assert_array_equal(whole.actions, model.infer(batch, [1, 2, 3], latents=False).actions)
    for row, key in enumerate([1, 2, 3]):
        seen = Observation(0, batch["prompt"][row], batch["state"][row], {"front": batch["images"]["front"][row]})
        alone = model.infer_chunk(seen, key, latents=True)
        np.testing.assert_allclose(alone.actions, whole.actions[row], atol=1e-4)
        np.testing.assert_allclose(alone.extras["prefix_z"], whole.latents[row], atol=1e-4)


def test_resuming_gives_the_same_weights_and_fine_tuning_starts_from_them(preset, trained, recordings, batch, tmp_path):
    def actions(folder):
        return checkpoint.load_model(folder).infer(batch, [1, 2, 3], latents=False).actions

    config = dict(type(find_preset(preset)[1].config)(**checkpoint.read_info(trained.folders[-2]).config))
    resumed = fit(
        preset, recordings, tmp_path / "resumed", steps=STEPS[preset], model=config, resume_from=trained.folders[-2]
    )
    assert list(resumed.metrics) == [step for step in trained.metrics if step > STEPS[preset] - 10]
    for step, name in [*((step, "loss") for step in resumed.metrics), (STEPS[preset], "validation_loss")]:
        assert resumed.metrics[step][name] == trained.metrics[step][name]
    assert checkpoint.read_info(trained.folders[-2]).samples_seen == (STEPS[preset] - 10) * 16
    np.testing.assert_array_equal(actions(resumed.folders[0]), actions(trained.folders[-1]))
    loss = first_loss(preset, recordings, tmp_path / "tuned", init_from=trained.folders[-1])
    assert loss < trained.metrics[min(trained.metrics)]["loss"] / 2


def explored(actor, toy, folder, index, count, steps):
    for sample in range(count):
        key = EpisodeKey(task="never", split="train", seed=0, index=index, sample=sample)
        run_episode(toy, actor, EpisodeSettings(key, steps), folder / f"{index}-{sample}")
        yield Recording(folder / f"{index}-{sample}")


def test_under_grpo_the_ratio_starts_at_one_and_only_executed_actions_are_scored(trained, toy, tmp_path):
    actor = ChunkActor(trained.folders[-1], Tuning(1e-4, 0.3))
    (recording,) = explored(actor, toy, tmp_path, 0, 1, steps=5)
    rows, each_action = actor.transitions(recording), recording.stream("action_log_probs")[1]
    assert rows["old_log_prob"] == pytest.approx(
        [each_action[0, :2].sum(), each_action[1, :2].sum(), each_action[2, 0]]
    )
    np.testing.assert_allclose(actor.log_probs(rows), rows["old_log_prob"], atol=2e-4)
    before, meddled = actor.log_probs(rows), rows["draw"].copy()
    last = meddled[:, -1] if meddled.ndim == 4 else meddled
    last[:, 2:] += 1
    last[2, 1] += 1
    np.testing.assert_array_equal(actor.log_probs(rows | {"draw": meddled}), before)
    last[1, 1] += 1
    assert (actor.log_probs(rows | {"draw": meddled}) != before).tolist() == [False, True, False]


def test_antithetic_samples_of_a_group_explore_in_opposite_directions(trained, toy, tmp_path):
    group = list(explored(ChunkActor(trained.folders[-1], Tuning(1e-4, 1.0)), toy, tmp_path, 0, 4, steps=1))
    first, second, third, fourth = (each.stream("draw")[1].ravel()[-32:] for each in group)
    assert np.abs(first + second - third - fourth).mean() < 0.3 * np.abs(first - third).mean()


def test_exploring_adds_about_the_noise_that_was_asked_for(trained, recordings):
    info = checkpoint.read_info(trained.folders[-1])
    seen = info.transforms.inputs(next(observations(recordings[0], ["front"])))
    inputs = {name: np.repeat(values[None], 200, 0) for name, values in seen.items()}
    chunks = ChunkActor(trained.folders[-1], Tuning(1e-4, 1.0))._model.explore(inputs, np.random.default_rng(0))[0]
    assert chunks.std(0).mean() == pytest.approx(1.0, abs=0.1)


def test_grpo_moves_the_actions_to_what_is_rewarded_and_resumes_exactly(
    preset, trained, toy, batch, tmp_path, monkeypatch
):
    """The demonstrations move right at first. Here, moving left is paid."""
    monkeypatch.setattr(grpo, "step_rewards", lambda recording, _: -np.float64(recording.actions[:, 0]))
    tuning = Tuning({"tiny": 5e-4, "act": 3e-4, "linear": 3e-3}[preset], 0.5)
    actor, objective = ChunkActor(trained.folders[-1], tuning), grpo.Objective(epochs=2, batch_size=16)
    for index in range(12):
        group = list(explored(actor, toy, tmp_path, index, 16, steps=1))
        grpo.update(actor, [group], objective, np.random.default_rng(0))
    (folder := tmp_path / "tuned").mkdir()
    actor.save(folder)
    shutil.copy(trained.folders[-1] / "checkpoint.json", folder)
    before, after = (
        checkpoint.load_model(each).infer(batch, [1, 2, 3], latents=False).actions[:, 0].mean(0)
        for each in (trained.folders[-1], folder)
    )
    assert after[0] < before[0] - 0.3

    (resumed := ChunkActor(trained.folders[-1], tuning)).resume(folder)
    # As many rows as in a minibatch, which is compiled already.
    rows = {name: np.repeat(values, objective.batch_size, 0) for name, values in actor.transitions(group[0]).items()}
    for each in (actor, resumed):
        each.ascend(rows, np.full(objective.batch_size, 1 / objective.batch_size))
    np.testing.assert_array_equal(resumed.log_probs(rows), actor.log_probs(rows))


def test_a_checkpoint_without_its_weights_refuses_to_load(trained, tmp_path):
    shutil.copy(trained.folders[-1] / "checkpoint.json", tmp_path)
    with pytest.raises(checkpoint.CheckpointError, match=str(tmp_path)):
        checkpoint.load_model(tmp_path)


def test_the_plug_in_is_trained_and_evaluated_by_runs_and_its_log_probabilities_are_recorded(installed, home):
    run_now("collect", benchmark="toy/point", episodes=4, name="points")
    with pytest.raises(BadParameters, match="trains on one device"):
        launch("train", {"dataset": "points", "preset": "linear", "hosts": 2})
    assert run_now("train", dataset="points", preset="linear", steps=5, name="line").status == "succeeded"
    run = run_now("evaluate", policy="line", benchmark="toy/point", episodes=1, mode="temporal_ensemble")
    assert (run.execution, run.repeatable) == ({"mode": "temporal_ensemble"}, True)
    recorded = Recording(storage().local_path(run.episodes.get().path))
    steps, log_probs = recorded.stream("log_prob")
    noise = 0.02 * np.random.default_rng(recorded.info.key.noise_key(0)).standard_normal((16, 2))
    assert steps.tolist() == list(range(recorded.info.steps))
    assert log_probs[0] == pytest.approx(stats.norm.logpdf(noise, scale=0.02).sum())


def test_a_back_end_that_returns_nonsense_is_named(trained, batch, monkeypatch):
    model = checkpoint.load_model(trained.folders[-1])
    seen = Observation(0, "", batch["state"][0], {"front": batch["images"]["front"][0]})
    for actions, cause in [(np.zeros((16, 2)), r"shape \(16, 2\)"), (np.full((1, 16, 2), np.nan), "NaN")]:
        monkeypatch.setattr(model, "infer", lambda *_, latents, actions=actions: Chunks(actions))
        with pytest.raises(PolicyError, match=cause):
            model.infer_chunk(seen, 0)


def test_broken_plug_ins_are_shown_hide_no_other_and_are_tried_again(
    installed, tmp_path, monkeypatch, own_home, caplog
):
    (info := tmp_path / "broken-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 0\n")
    points = ["flaky = flaky_plug_in:ENTRY", "wrong = os:sep", "lazy = lazy_plug_in:ENTRY"]
    (info / "entry_points.txt").write_text("\n".join(["[rollyard.policies]", *points]))
    (tmp_path / "flaky_plug_in.py").write_text("import os\nos.environ['MENDED']\nfrom rollyard_linear import ENTRY")
    (tmp_path / "lazy_plug_in.py").write_text(
        "from policies.registry import BackendEntry\nENTRY = BackendEntry('absent_framework:Model', 'os:getcwd', {})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("policy back end", "rollyard.policies", BackendEntry, backends.built_in)
    loaded, errors = registry.load_all()
    assert (set(loaded), set(errors)) == ({"flow", "act", "linear", "lazy"}, {"flaky", "wrong"})
    assert "'flaky' failed to load" in caplog.text
    said = rollyard("doctor", env=own_home | {"PYTHONPATH": f"{own_home['PYTHONPATH']}{os.pathsep}{tmp_path}"}).stdout
    assert all(cause in said for cause in ("KeyError: 'MENDED'", "os:sep is no BackendEntry", "'absent_framework'"))
    monkeypatch.setenv("MENDED", "1")
    assert "flaky" in registry.loaded()
