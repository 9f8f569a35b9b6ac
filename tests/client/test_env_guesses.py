"""What `serve_env` makes of an environment, before any dashboard is asked."""

import threading
from contextlib import closing, contextmanager
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from websockets.sync.server import serve

from rollyard import RollyardError
from rollyard.env.handler import RequestHandler
from rollyard.env.serving import prepare
from rollyard.env.trial import Options
from simulators.client import EnvClient, SimulatorError
from tests.support.lab_envs import Duck, Reach, towards_the_goal


def prepared(make_env, *, prompt=None, expert=None, metric=None, **options):
    return prepare(make_env, "lab", Options(**options), prompt=prompt, expert=expert, metric=metric)


def started(benchmark, *, task="lab", seed=7, **request):
    handler = RequestHandler(benchmark.simulator())
    return handler, handler.answer({"cmd": "reset", "token": {"task": task, "seed": seed}, **request})


@contextmanager
def connected(benchmark):
    with serve(lambda connection: benchmark.simulator().serve(connection), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with closing(EnvClient(f"ws://127.0.0.1:{server.socket.getsockname()[1]}")) as env:
            yield env


def test_a_dict_observation_is_taken_apart_and_the_guesses_are_said(capsys):
    benchmark = prepared(Reach)
    _, reset = started(benchmark)
    native, _ = Reach().reset(seed=7)
    assert reset["meta"]["specs"]["state"]["names"] == ["goal_0", "goal_1", "position_0", "position_1"]
    np.testing.assert_array_equal(reset["obs"]["state"], np.r_[native["goal"], native["position"]])
    np.testing.assert_array_equal(reset["obs"]["wrist"], native["wrist"].transpose(1, 2, 0))
    assert (reset["meta"]["task"], reset["meta"]["conditions"]["horizon"], reset["control_dt"]) == (
        "reach the goal",
        30,
        0.05,
    )
    said = capsys.readouterr().err
    for line in (
        "cameras (guessed): wrist (24×16)",
        "state (guessed): goal (2), position (2)",
        "hidden from policies (guessed): is_success",
        "instruction (guessed): obs['instruction'], at first 'reach the goal'",
        "success (guessed): info['is_success']",
        "step limit (guessed): 30, its own",
        "rate (guessed): 20 Hz, from render_fps",
        "metric (guessed): success",
    ):
        assert line in said


def test_what_is_named_is_used_in_that_order():
    benchmark = prepared(Reach, cameras=[], state=["position", "goal"], prompt="go there", rate=5, max_steps=9)
    _, reset = started(benchmark)
    meta = reset["meta"]
    assert (meta["specs"]["cameras"], meta["specs"]["state"]["names"][0]) == ([], "position_0")
    assert (meta["task"], meta["conditions"]["horizon"], reset["control_dt"]) == ("go there", 9, 0.2)
    assert benchmark.conditions != prepared(Reach, cameras=[], state=["position"], prompt="go there").conditions


def test_a_plain_box_without_success_earns_its_native_return_up_to_the_truncation():
    make = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=12)
    benchmark, native = prepared(make), make()
    handler, reset = started(benchmark, seed=2**62 + 5)
    frames = handler.answer({"cmd": "step", "actions": np.ones((20, 1))})["frames"]
    native.reset(seed=5)
    assert (benchmark.metric, reset["meta"]["specs"]["cameras"], reset["control_dt"]) == ("return", [], 0.05)
    assert [frame["reward"] for frame in frames] == [native.step(np.float32([1]))[1] for _ in range(12)]
    assert (frames[-1]["done"], frames[-1]["success"]) == (True, False)


def test_a_discrete_action_is_the_highest_score_and_an_experts_choice_is_one_hot():
    make = partial(gymnasium.make, "CartPole-v1", max_episode_steps=5)
    handler, reset = started(prepared(make, expert=lambda obs: 1), expert=True)
    (native := make()).reset(seed=7)
    assert reset["expert_action"].tolist() == [0, 1]
    stepped = handler.answer({"cmd": "step", "action": [0.9, 0.2]})
    np.testing.assert_array_equal(stepped["obs"]["state"], native.step(0)[0])


GREY = np.arange(16 * 20, dtype=np.uint8).reshape(16, 20)
RGB = np.stack([GREY, GREY // 2, GREY // 3], -1)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (RGB, RGB),
        (RGB.transpose(2, 0, 1), RGB),
        (np.dstack([RGB, GREY]), RGB),
        (np.float32(RGB / 255), RGB),
        (GREY, np.dstack([GREY] * 3)),
        (GREY[None], np.dstack([GREY] * 3)),
    ],
    ids=["rgb", "channels first", "rgba", "float", "grey", "grey first"],
)
def test_pictures_become_rgb(given, shown):
    _, reset = started(prepared(partial(Duck, camera={"top": given}), max_steps=3))
    np.testing.assert_array_equal(reset["obs"]["camera.top"], shown)
    assert reset["obs"]["state"].tolist() == [7]


def test_depth_maps_and_frame_stacks_are_neither_cameras_nor_state(capsys):
    seen = {"depth": np.ones((40, 40), np.float32), "stack": np.zeros((4, 20, 20), np.uint8), "pose": np.eye(3)}
    specs = started(prepared(partial(Duck, **seen)))[1]["meta"]["specs"]
    assert (specs["cameras"], len(specs["state"]["names"])) == ([], 10)
    said = capsys.readouterr().err
    assert "hidden from policies (guessed): depth, stack" in said and "1000, since it declares none" in said


class Drawn(Duck):
    def render(self):
        return RGB


class OnlyPixels(Duck):
    def observe(self):
        return RGB + np.uint8(self.start)


def test_render_and_a_whole_observation_can_be_the_camera():
    np.testing.assert_array_equal(started(prepared(Drawn, max_steps=2))[1]["obs"]["render"], RGB)
    benchmark = prepared(OnlyPixels, max_steps=2)
    one, other = (started(benchmark, seed=seed)[1] for seed in (1, 2))
    assert (one["obs"]["image"].shape, one["obs"]["state"].size) == ((16, 20, 3), 0)
    assert one["meta"]["start_hash"] != other["meta"]["start_hash"]


def test_a_goal_that_holds_at_the_reset_is_reported_unless_only_the_end_counts():
    simulator = prepared(partial(Duck, success=True), max_steps=2).simulator()
    scenes = [simulator.reset({"task": "lab", "seed": 1, "success_rule": rule}) for rule in ("ever", "at_end")]
    assert [(scene.goal_met, scene.specs["state"]["names"]) for scene in scenes] == [(True, ["x"]), (False, ["x"])]


class Counting:
    def __init__(self):
        self.calls = 0

    def act(self, obs):
        self.calls += 1
        return towards_the_goal(obs) * min(self.calls, 1)


class Scripted(Reach):
    def scripted(self):
        return towards_the_goal(self.seen())


@pytest.mark.parametrize(
    "expert",
    [
        towards_the_goal,
        lambda o: towards_the_goal(o),  # noqa: PLW0108
        lambda env: towards_the_goal(env.seen()),
        lambda env, obs, gain=10: np.clip(gain * (env.goal - obs["position"]), -1, 1),
        Scripted.scripted,
        Counting,
    ],
)
def test_an_expert_gets_what_its_parameters_are_named_after(expert):
    handler, frame = started(prepared(Scripted, expert=expert), expert=True)
    while not frame.get("done"):
        frame = handler.answer({"cmd": "step", "action": frame["expert_action"], "expert": True})
    assert frame["success"]


class Unseeded(Reach):
    def reset(self, seed=None, options=None):
        return super().reset()


class RandomlyBuilt(Reach):
    def __init__(self):
        super().__init__(np.random.default_rng().uniform(0.1, 0.2))


class Sharing(Reach):
    def reset(self, seed=None, options=None):
        Sharing.seed = seed
        return super().reset(seed)

    def step(self, action):
        return super().step(action * Sharing.seed)


class OldGym(Duck):
    def reset(self, seed):
        return super().reset(seed)[0]


class Buttons(Duck):
    action_space = spaces.MultiBinary(3)


@pytest.mark.parametrize(
    ("make_env", "options", "cause"),
    [
        (Reach(), {}, "Give a function that makes the environment"),
        (dict, {}, "returned a dict, which has no reset"),
        (OldGym, {}, r"must return \(observation, info\)"),
        (type("FourResults", (Reach,), {"step": lambda *given: Reach.step(*given)[:4]}), {}, "step must return"),
        (Buttons, {}, "Only Box and Discrete actions"),
        (Reach, {"cameras": ["front"]}, "has no 'front'. It has: goal, instruction"),
        (Reach, {"cameras": ["goal"]}, "goal gives float32 of shape .* no picture"),
        (Reach, {"state": ["instruction"]}, "holds no numbers"),
        (Reach, {"state": [], "cameras": []}, "would see nothing"),
        (Reach, {"prompt": "instrution"}, "The observation's texts: instruction"),
        (Reach, {"success": "solved"}, "The info had: is_success"),
        (Reach, {"max_steps": 0}, "a whole number from 1"),
        (Reach, {"metric": "score"}, "with score="),
        (Reach, {"expert": lambda a, b: a}, "name the function's parameters"),
        (Duck, {"metric": "success", "max_steps": 2}, "Nothing says when an episode of lab succeeds"),
        (partial(gymnasium.make, "Pendulum-v1"), {"max_steps": 300}, "ends its episodes after 200 steps"),
        (Unseeded, {}, "when it was reset again, the same seed gave a different initial state"),
        (RandomlyBuilt, {}, "in a new instance, the same seed gave a different step 1"),
        (Sharing, {"connections": 2}, "disturb each other"),
        ({"a": Reach, "b": Duck}, {"max_steps": 2}, "differ in their cameras"),
        ({"a": Reach, "b": Reach}, {"prompt": {"a": "go there"}}, "one for each of the tasks a, b"),
    ],
)
def test_a_mistake_is_named_at_once(make_env, options, cause):
    with pytest.raises(RollyardError, match=cause):
        prepared(make_env, **options)


def test_what_does_not_repeat_can_be_served_as_such(capsys):
    _, reset = started(prepared(Unseeded, repeatable=False))
    assert (reset["meta"]["start_hash"], reset["meta"]["conditions"]["repeatable"]) == ("", False)
    shaky = prepared(Reach, expert=lambda obs: np.random.default_rng().uniform(-1, 1, 2))
    assert not shaky.tasks["lab"].expert_repeats and prepared(Reach, expert=Counting).tasks["lab"].expert_repeats
    assert "same episode" not in capsys.readouterr().err
    prepared(partial(Duck, x=np.zeros(1)), max_steps=2)
    assert "four seeds gave the same episode" in capsys.readouterr().err


def test_an_exception_ends_one_episode_and_only_one_instance_is_open_at_a_time():
    events = []

    class Fragile(Reach):
        def __init__(self, speed):
            super().__init__(speed)
            events.append("built")

        def step(self, action):
            if action[0] == -1:
                raise KeyError("the gripper fell off") from OSError("--pass" + "word hunter2")
            return super().step(action)

        def close(self):
            events.append("closed")

    benchmark = prepared({"slow": partial(Fragile, 0.1), "fast": partial(Fragile, 0.2)})
    with connected(benchmark) as env:
        env.reset({"task": "slow", "seed": 1})
        with pytest.raises(SimulatorError, match=r"(?s)Traceback.*in step\n.*raise KeyError.*fell off.$") as raised:
            env.step(np.float32([[-1, 0]]))
        assert "OSError: --password ***" in str(raised.value)
        for task, speed in (("slow", 0.1), ("fast", 0.2)):
            assert env.reset({"task": task, "seed": 1}).prompt == "reach the goal"
            assert env.step(np.float32([[1, 0]]))[0].state[2] == pytest.approx(speed)
        assert events == ["built", "closed"] * 6 + ["built"]


def test_an_experts_code_and_weights_have_a_version_apart_from_the_environments():
    def expert_of(weights):
        return lambda obs: weights[:2]

    one, same, other = (prepared(Reach, expert=expert_of(np.full(20_000, each))) for each in (0.1, 0.1, 0.2))
    assert one.expert_code == same.expert_code != other.expert_code
    assert one.conditions == other.conditions


def test_an_experts_action_is_clipped_since_it_becomes_a_label():
    simulator = prepared(Reach, expert=lambda obs: [7, -0.5]).simulator()
    simulator.reset({"task": "lab", "seed": 1})
    assert simulator.expert_action().tolist() == [1, -0.5]
