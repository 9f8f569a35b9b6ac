"""The episode loop, against a real env server and a real policy server."""

import time
from contextlib import closing
from dataclasses import replace

import av
import numpy as np
import pytest

from jobs.catalog.episode_records import total_reward
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.base import Decision, Needs, Policy, PolicyUnusable, Session
from policies.baselines import ExpertPolicy, NoisyPolicy, ZeroPolicy
from policies.samples import encode
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from tests.support.helpers import closed_port, constant, external_server, remote
from tests.support.training import mixture


@pytest.fixture
def roll_out(toy, tmp_path):
    def roll_out(policy, task="never", index=0, **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        run_episode(toy, policy, EpisodeSettings(key(task, index), **settings), folder)
        return Recording(folder)

    return roll_out


def key(task="never", index=0):
    return EpisodeKey(task=task, split="test", seed=0, index=index)


def numbered_chunks(horizon):
    """Action i of reply n is (n, i) / 100."""
    replies = iter(range(100))
    return lambda _: {"actions": np.stack([np.full(horizon, next(replies)), np.arange(horizon)], 1) / 100}


def numbers(actions):
    return np.rint(actions * 100).astype(int).tolist()


class Spy(Policy, Session):
    def __init__(self, privileged=False, needs=Needs()):  # noqa: B008
        self.privileged, self.first_needs, self.seen = privileged, needs, []

    def session(self, key, specs):
        return self

    def act(self, observation):
        self.seen.append(observation)
        return Decision(np.zeros((8, 2)), self.first_needs)


def test_success_on_the_last_step_counts_and_costs_no_extra_inference(roll_out):
    with external_server(constant([0, 0], horizon=8)) as (url, requests), closing(remote(url)) as policy:
        info = roll_out(policy, "goal-at-20", max_steps=20).info
    assert (info.outcome, info.steps, len(requests)) == ("success", 20, 3)
    assert info.frame_steps == {"front": [0, 8, 16, 20]}


def test_ever_and_at_the_end_disagree_and_say_which_counted(roll_out):
    ever, at_end = (roll_out(ZeroPolicy(), "goal-5-to-7", success_rule=rule) for rule in ("ever", "at_end"))
    assert (ever.info.outcome, ever.info.steps, ever.info.conditions["success_rule"]) == ("success", 5, "ever")
    assert (at_end.info.outcome, at_end.info.steps, at_end.info.conditions["success_rule"]) == ("failure", 20, "at_end")
    assert (np.flatnonzero(at_end.column("goal_met")) + 1).tolist() == [5, 6, 7]


def test_a_goal_met_at_reset_is_flagged_and_is_no_success(roll_out):
    info = roll_out(ExpertPolicy(), "solved").info
    assert (info.solved_at_reset, info.outcome, info.score, info.frame_steps) == (True, "failure", 0, {"front": [0]})


def test_policies_meet_the_same_starts_however_long_their_episodes_last(roll_out):
    quick, endless = (
        [roll_out(policy, "point", index).info for index in range(4)] for policy in (ExpertPolicy(), ZeroPolicy())
    )
    assert max(info.steps for info in quick) < min(info.steps for info in endless)
    assert [info.start_hash for info in quick] == [info.start_hash for info in endless]
    assert len({info.start_hash for info in quick}) == 4


def test_an_episode_never_inherits_actions(roll_out):
    with external_server(numbered_chunks(10)) as (url, _), closing(remote(url)) as policy:
        first, second = (roll_out(policy, max_steps=3) for _ in range(2))
    assert numbers(first.actions) == [[0, 0], [0, 1], [0, 2]]
    assert numbers(second.actions) == [[1, 0], [1, 1], [1, 2]]


def test_two_sessions_at_once_keep_their_own_chunks(toy):
    specs = toy.reset({"task": "never", "seed": 0}).specs
    seen = Observation(0, "", np.zeros(2), {"front": np.zeros((32, 32, 3), np.uint8)})
    with external_server(numbered_chunks(4)) as (url, _), closing(remote(url, execute=2, delay=1)) as policy:
        a, b = policy.session(key(), specs), policy.session(key(index=1), specs)
        executed = [numbers(session.act(seen).actions) for session in (a, b, a, b)]
    assert executed == [[[0, 0], [0, 1]], [[1, 0], [1, 1]], [[0, 2], [2, 1]], [[1, 2], [3, 1]]]


def test_a_delay_executes_the_old_chunk_first_and_each_action_knows_its_origin(roll_out):
    with external_server(numbered_chunks(8)) as (url, _), closing(remote(url, execute=3, delay=2)) as policy:
        recording = roll_out(policy, max_steps=9)
    expected = [[0, 0], [0, 1], [0, 2], [0, 3], [0, 4], [1, 2], [1, 3], [1, 4], [2, 2]]
    assert numbers(recording.actions) == expected
    assert np.stack([recording.column("chunk"), recording.column("offset")], 1).tolist() == expected


def test_a_frame_stride_changes_no_action_and_shows_the_policy_nothing_more(roll_out):
    spy = Spy()
    recording = roll_out(spy, frame_stride=3)
    assert [observation.step for observation in spy.seen] == [0, 8, 16]
    assert not any(observation.images for observation in spy.seen)
    stamps = [(step, int(pixels[0, 16, 1])) for step, pixels in recording.frames("front")]
    assert stamps == [(step, step) for step in (0, 3, 6, 9, 12, 15, 18, 20)]


def test_simulator_state_is_recorded_but_reaches_only_a_policy_that_declared_it(roll_out):
    plain, declared = Spy(), Spy(privileged=True)
    assert roll_out(plain).column("sim_state").shape == roll_out(declared).column("sim_state").shape == (21, 3)
    assert [(seen.sim_state, seen.expert_action) for seen in plain.seen] == [(None, None)] * 3
    assert all(seen.sim_state is not None for seen in declared.seen)
    with pytest.raises(PolicyUnusable, match="privileged"):
        roll_out(Spy(needs=Needs(expert_action=True)))


def test_a_external_server_gets_only_plain_openpi_keys(roll_out):
    with external_server(constant([0, 0])) as (url, requests), closing(remote(url)) as policy:
        roll_out(policy)
        assert not policy.repeatable
    assert set(requests[0]) == {"observation/image", "observation/state", "prompt"}


def test_red_stays_top_left_and_blue_bottom_right_everywhere(roll_out):
    with external_server(constant([0, 0])) as (url, requests), closing(remote(url)) as policy:
        recording = roll_out(policy)
    with av.open(str(recording.folder / "videos/front.mp4")) as video:
        watched = next(video.decode(video=0)).to_ndarray(format="rgb24")
    transforms = mixture([recording]).fit_transforms(image_size=64, max_prompt_words=8)
    batch = encode(recording, transforms, horizon=4)["images"][0, 0]
    stored, sent = next(recording.frames("front"))[1], requests[0]["observation/image"]
    for pixels in (stored, sent, watched, batch):
        np.testing.assert_allclose(pixels[2, 2], [255, 0, 0], atol=12)
        np.testing.assert_allclose(pixels[-3, -3], [0, 0, 255], atol=12)
    live = transforms.inputs(Observation(0, "", np.zeros(2), {"front": sent}))["images"][0]
    np.testing.assert_array_equal(batch, live)


def test_noise_is_executed_within_bounds_and_the_label_stays_clean(roll_out):
    noisy, again, clean = (
        roll_out(policy, "point") for policy in (*[NoisyPolicy(ExpertPolicy(), 0.5)] * 2, ExpertPolicy())
    )
    np.testing.assert_array_equal(noisy.actions, again.actions)
    np.testing.assert_array_equal(noisy.labels[0], clean.actions[0])
    assert np.abs(noisy.actions - noisy.labels).max() > 0.1
    np.testing.assert_allclose(np.diff(noisy.states, axis=0), 0.1 * noisy.actions, atol=1e-6)
    assert np.abs(noisy.actions).max() <= 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"actions": np.zeros((8, 3))}, "shape (8, 3)"),
        ({"actions": np.zeros((0, 2))}, "shape (0, 2)"),
        ({"actions": np.full((8, 2), np.nan)}, "NaN"),
        ({"actions": "left"}, "not an array of numbers"),
        ({"action": np.zeros(2)}, "no 'actions'"),
        ("Traceback: out of memory", "out of memory"),
        (b"\xc1", "malformed"),
        (None, "no answer in 1 s"),
    ],
)
def test_a_bad_reply_is_an_error_with_its_cause_and_spoils_no_later_episode(roll_out, reply, cause):
    replies = iter([constant([0.5, 0])(None), reply])
    with external_server(lambda request: next(replies, constant([0, 0])(request))) as (url, _):
        policy = remote(url, timeout=1)
        spoiled, following = roll_out(policy), roll_out(policy)
        policy.close()
    assert (spoiled.info.outcome, spoiled.info.score, spoiled.info.steps) == ("error", None, 8)
    assert cause in spoiled.info.error
    assert (following.info.outcome, following.info.steps) == ("failure", 20)


def test_a_late_reply_never_answers_the_next_episode(roll_out):
    answer = numbered_chunks(20)

    def late_at_first(request):
        reply = answer(request)
        time.sleep(1.5 * (reply["actions"][0, 0] == 0))
        return reply

    with external_server(late_at_first) as (url, _), closing(remote(url, timeout=1)) as policy:
        assert roll_out(policy).info.outcome == "error"
        assert numbers(roll_out(policy).actions)[0] == [1, 0]


@pytest.mark.slow
def test_a_server_that_blocks_for_45_seconds_is_waited_for(roll_out):
    pauses = iter([45])

    def compiles_first(request):
        time.sleep(next(pauses, 0))
        return constant([0, 0])(request)

    with external_server(compiles_first) as (url, _), closing(remote(url)) as policy:
        info = roll_out(policy, "goal-at-20").info
    assert (info.outcome, info.error) == ("success", "")


def test_an_unreachable_server_is_named():
    with closed_port() as port, pytest.raises(PolicyUnusable, match=f"ws://127.0.0.1:{port}"):
        remote(f"ws://127.0.0.1:{port}")


def test_executing_more_than_a_chunk_holds_stops_the_run(roll_out):
    with external_server(constant([0, 0], horizon=4)) as (url, _), closing(remote(url, execute=5)) as policy:  # noqa: SIM117
        with pytest.raises(PolicyUnusable, match="5 actions of a chunk that has 4"):
            roll_out(policy)


def paying(monkeypatch, env, rewards):
    real, rewards = env.step, iter(rewards)
    monkeypatch.setattr(
        env, "step", lambda *given, **named: [replace(frame, reward=next(rewards)) for frame in real(*given, **named)]
    )


def test_a_return_is_summed_in_double_precision(roll_out, toy, monkeypatch):
    paying(monkeypatch, toy, np.array([2**24, 1, 1, -0.5], np.float32))
    assert total_reward(roll_out(ZeroPolicy(), max_steps=4).folder) == 2**24 + 1.5


@pytest.mark.parametrize("reward", [float("nan"), float("inf"), -float("inf"), 1e300])
def test_a_reward_that_cannot_be_averaged_makes_an_error_without_a_return(roll_out, toy, monkeypatch, reward):
    paying(monkeypatch, toy, [1.0, 1.0, reward, *[1.0] * 17])
    recording = roll_out(ZeroPolicy())
    assert (recording.info.outcome, recording.info.steps, total_reward(recording.folder)) == ("error", 2, None)
    assert f"reward for step 2 is {reward}" in recording.info.error


def test_an_episode_that_starts_at_its_goal_still_earns_a_return(roll_out):
    recording = roll_out(ZeroPolicy(), "solved", success_rule="at_end", for_return=True)
    assert (recording.info.steps, recording.info.solved_at_reset) == (20, False)
    assert total_reward(recording.folder) < 0


def test_the_highest_of_a_servers_logits_is_executed_although_both_are_clipped(toy, roll_out, monkeypatch):
    def as_discrete(token, reset=toy.reset):
        start = reset(token)
        action = start.specs.action.model_copy(update={"names": ("choice_0", "choice_1")})
        return replace(start, specs=start.specs.model_copy(update={"action": action}))

    monkeypatch.setattr(toy, "reset", as_discrete)
    (policy := Spy()).act = lambda _: Decision(np.array([[2, 5], [-3, -2], [5, 2], [0.25, 0.5]]), Needs())
    assert roll_out(policy, max_steps=4).actions.tolist() == [[0, 1], [0, 1], [1, 1], [0.25, 0.5]]
