"""The factors that are applied on our side of the env protocol, in the episode loop on a real env server."""

from contextlib import closing
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.ndimage import gaussian_filter

from jobs.processes.servers import start_env_server
from jobs.rollout.loop import run_episode
from jobs.rollout.replay import replay_frames
from jobs.rollout.settings import EpisodeSettings
from policies.base import Decision, Needs, Policy, PolicyError, Session
from policies.baselines import ExpertPolicy, NoisyPolicy
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from rollyard.specs import VectorSpec
from simulators.client import SimulatorError
from simulators.perturbations.client import PerturbedClient
from simulators.perturbations.factor import Testbed
from simulators.perturbations.registry import factors
from simulators.remote.entry import RemoteConfig

CAMERAS = ("left", "right")
GENERIC = {name: factor for name, factor in factors.loaded().items() if not factor.in_simulator}
GRID = [
    f"{name}:{level}"
    for name, factor in GENERIC.items()
    for level in factor.grid(Testbed("gallery", ["red", "blue"], CAMERAS))
]


class Looking(Policy, Session):
    """Each of its inputs changes its actions."""

    def __init__(self, chunk=2, fails_at=None):
        self.first_needs, self.chunk, self.fails_at, self.seen = Needs(CAMERAS), chunk, fails_at, []

    def session(self, key, specs):
        self.key = key
        return self

    def act(self, observation):
        self.seen.append(observation)
        if observation.step == self.fails_at:
            raise PolicyError("It fell over")
        pixels = sum(float(each.std()) for each in observation.images.values())
        action = np.sin([pixels + sum(observation.prompt.encode()), 1 + observation.state.sum()]) / 2
        return Decision(np.tile(action, (self.chunk, 1)), self.first_needs)


@pytest.fixture(scope="module")
def url():
    with closing(start_env_server("gallery_simulator:Gallery", {})) as server:
        yield server.url


@pytest.fixture
def env(url):
    with closing(PerturbedClient(url, {})) as client:
        yield client


@pytest.fixture
def roll_out(env, tmp_path):
    numbers = count()

    def roll_out(perturb="", policy=None, task="red", index=0, **more):
        folder = tmp_path / str(next(numbers))
        run_episode(env, policy or Looking(), settings(perturb, task, index, **more), folder)
        return Recording(folder)

    return roll_out


def settings(perturb="", task="red", index=0, **more):
    return EpisodeSettings(EpisodeKey(task=task, split="test", seed=0, index=index), perturb=perturb, **more)


def contents(recording):
    info, columns = recording.info, ("state", "sim_state", "action", "label")
    frames = {(camera, step): pixels.tobytes() for camera in CAMERAS for step, pixels in recording.frames(camera)}
    numbers = [None if (column := recording.column(name)) is None else column.tobytes() for name in columns]
    return info.model_dump(exclude={"perturb", "metrics"}), numbers, frames


def watch(env, token, steps=3):
    """All that a policy could see, while it stands still."""
    start = env.reset(token)
    frames = [env.observe(CAMERAS), *(env.step(np.zeros((1, 2), "f"), CAMERAS)[0] for _ in range(steps))]
    return start, frames


def pictures(env, perturb, camera="left", index=0):
    return np.array([frame.images[camera] for frame in watch(env, settings(perturb, index=index).token())[1]])


@pytest.mark.parametrize("name", GENERIC)
def test_a_neutral_level_gives_the_control_bit_for_bit(env, roll_out, name):
    neutral = roll_out(f"{name}:{GENERIC[name].neutral}")
    assert contents(neutral) == contents(roll_out()) and neutral.info.perturb.startswith(name)
    # So does the factor's own code, which levels near the neutral one reach.
    forced = settings().token() | {"perturb": {name: GENERIC[name].neutral}, "perturb_seed": 1}
    (start, frames), actions = watch(env, forced), np.float32([[0.3, -0.7]])
    assert (disturbed := env.disturbed(actions)) is None or np.array_equal(disturbed, actions)
    control, expected = watch(env, settings().token())
    assert start.prompt == control.prompt
    for frame, other in zip(frames, expected, strict=True):
        assert_array_equal([*frame.images.values()], [*other.images.values()])
        assert (frame.state.tobytes(), frame.prompt) == (other.state.tobytes(), other.prompt)


@pytest.mark.parametrize("condition", GRID)
def test_a_factor_pairs_repeats_replays_and_leaves_nothing_behind(env, roll_out, condition):
    control, policy = roll_out(), Looking()
    perturbed = roll_out(condition, policy)
    assert (perturbed.info.error, perturbed.info.perturb, perturbed.info.flaws) == ("", condition, [])
    assert not np.array_equal(perturbed.actions, control.actions)
    assert policy.key == control.info.key
    assert (perturbed.info.start_hash, perturbed.info.conditions) == (control.info.start_hash, control.info.conditions)

    replayed = list(replay_frames(env, perturbed))
    for seen in policy.seen:
        assert (seen.prompt, *seen.state) == (perturbed.info.prompt_at(seen.step), *perturbed.states[seen.step])
        for camera in CAMERAS:
            assert_array_equal(dict(perturbed.frames(camera))[seen.step], seen.images[camera])
            assert_array_equal(replayed[seen.step][camera], seen.images[camera])

    assert roll_out(condition, Looking(fails_at=2)).info.outcome == "error"
    assert contents(roll_out()) == contents(control)
    assert contents(roll_out(condition)) == contents(perturbed)


def test_a_remote_server_is_perturbed_alike_and_learns_nothing_of_it(url, tmp_path):
    config = RemoteConfig(url=url, tasks="red").model_dump()
    everything = settings("action_noise:0.1,freeze:left,noise:0.1,prompt:swap,state_noise:0.1,swap:right")
    with closing(PerturbedClient(url, {})) as env:
        direct = run_episode(env, Looking(), everything, tmp_path / "direct")
    with (
        closing(start_env_server("simulators.remote.adapter:Remote", config)) as server,
        closing(PerturbedClient(server.url, {})) as env,
    ):
        env.benchmark_tasks = ["red"]
        remote = run_episode(env, Looking(), everything, tmp_path / "remote")
    assert (remote.error, remote.steps, remote.content_hash) == ("", 8, direct.content_hash)


def test_a_failed_reset_leaves_nothing_behind(env, roll_out):
    control = roll_out()
    assert "has no camera 'top'. It has left, right" in roll_out("noise:0.2,freeze:top").info.error
    assert contents(roll_out()) == contents(control)
    for foreign in ({"perturb": ["blur"]}, {"perturb": {"blur": 1e9}}, {"perturb": {"gone": 1}}):
        with pytest.raises(SimulatorError, match="cannot be perturbed"):
            env.reset(settings("blur:1").token() | foreign)


def test_draws_depend_on_neither_what_was_rendered_nor_the_other_factors(env):
    noisy = pictures(env, "noise:0.05")
    env.reset(settings("noise:0.05,state_noise:1,blank:right,action_noise:1").token())
    (*_, late) = env.step(np.zeros((3, 2), "f"), ["left"])
    assert_array_equal(late.images["left"], noisy[3])
    assert_array_equal(env.observe(["left"]).images["left"], noisy[3])
    assert_array_equal(late.state, watch(env, settings("state_noise:1").token())[1][3].state)

    def noise(camera="left", index=0):
        return pictures(env, "noise:0.05", camera, index) - pictures(env, "", camera, index).astype(float)

    streams = [*noise()[:2], noise("right")[0], noise(index=1)[0]]
    assert np.abs(np.corrcoef([each.ravel() for each in streams]) - np.eye(4)).max() < 0.05
    assert np.std(streams) == pytest.approx(0.05 * 255, rel=0.02)


def test_levels_of_pictures_have_their_units(env):
    clean = pictures(env, "")
    assert np.abs(pictures(env, "brightness:0.5") - clean / 2).max() <= 0.5
    blurred = gaussian_filter(clean[0].astype(float), (2.4, 2.4, 0), mode="nearest")  # 5% of 48 pixels
    assert np.abs(pictures(env, "blur:5")[0] - blurred)[6:-6, 6:-6].mean() < 1
    covered = (pictures(env, "occlusion:0.25") != clean).any(-1)
    assert covered.mean() == pytest.approx(0.25, abs=0.02) and (covered == covered[0]).all()
    ramp = pictures(env, "crop:0.5")[0, ..., 0]  # red rises evenly from left to right
    assert np.ptp(ramp) == pytest.approx(np.ptp(clean[0, ..., 0]) / 2, abs=3)


def test_a_camera_is_frozen_blank_or_that_of_another_episode(env):
    clean = pictures(env, "")
    assert not np.array_equal(clean[0], clean[1])
    assert_array_equal(pictures(env, "freeze:left"), [clean[0]] * 4)
    assert_array_equal(pictures(env, "swap:left"), [pictures(env, "", index=1)[0]] * 4)
    assert not pictures(env, "blank:all").any() and pictures(env, "blank:all,noise:0.1").any()
    assert_array_equal(pictures(env, "blank:right,freeze:right,swap:right"), clean)


def test_only_the_camera_that_was_asked_to_freeze_goes_unflagged(roll_out):
    assert roll_out("freeze:left", ExpertPolicy(), "stuck", frame_stride=1).info.flaws == ["frozen video: right"]


def test_action_noise_is_executed_and_recorded_beside_clean_labels(roll_out):
    one, several = (roll_out("action_noise:0.1", Looking(chunk), max_steps=300) for chunk in (1, 7))
    noise = one.actions - one.labels
    assert noise.std() == pytest.approx(0.1, rel=0.1)
    np.testing.assert_allclose(several.actions - several.labels, noise, atol=1e-6)
    np.testing.assert_allclose(np.diff(one.states, axis=0), 0.1 * one.actions, atol=1e-4)

    taught = roll_out("action_noise:2,state:none,blank:all,prompt:empty", NoisyPolicy(ExpertPolicy(), 0.2))
    assert np.abs(taught.actions).max() == 1 and not taught.states.any()
    np.testing.assert_allclose(taught.labels, np.clip(1 - taught.column("sim_state")[:-1], -1, 1), atol=1e-6)


def test_action_noise_replaces_its_share_of_discrete_choices():
    spec, effect = VectorSpec(names=("choice_0", "choice_1")), GENERIC["action_noise"].effect("action_noise", 0.4, 0)
    choices = [effect.action(np.float32([1, 0]), spec, step).argmax() for step in range(1000)]
    assert np.mean(choices) == pytest.approx(0.2, abs=0.04)  # half of the random choices are the policy's own


def test_an_instruction_that_changes_within_the_episode_is_perturbed_throughout(roll_out):
    def told(perturb):
        info = roll_out(perturb).info
        return [info.prompt, *info.prompts.values()]

    assert told("") == ["put the red cup on the shelf", "close the cupboard"]
    assert told("prompt:paraphrase") == ["place the red cup on the shelf", "shut the cupboard"]
    assert (told("prompt:empty"), len(told("prompt:swap"))) == ([""], 1)


@pytest.mark.parametrize(
    ("tasks", "prompts", "expected"),
    [
        (["red", "blue"], {}, {"fetch the blue cup"}),
        (["red", "red-again"], {}, {"fetch the blue cup", "wait"}),
        (["red", "stuck"], {}, {"wait"}),
        (["red", "blue"], {"blue": "the blue one"}, {"the blue one"}),
        (["red", "red-again"], {"red": "shelve it", "red-again": "stow it"}, {"fetch the blue cup", "wait"}),
    ],
)
def test_a_swapped_instruction_asks_for_something_else(url, tasks, prompts, expected):
    with closing(PerturbedClient(url, prompts)) as env:
        env.benchmark_tasks = tasks
        assert {env.reset(settings("prompt:swap", index=index).token()).prompt for index in range(12)} == expected
