"""A served environment, through a real dashboard and its workers."""

import math
import os
import re
import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from scipy import stats

import rollyard
from rollyard.keys import EpisodeKey
from tests import ROOT
from tests.support.lab_envs import Reach, towards_the_goal
from tests.support.peers.environments import python_of
from tests.support.proxy import CuttableProxy

SCRIPT = """
import rollyard
from tests.support.lab_envs import Reach
rollyard.serve_env(Reach, name="env-restarted", metric="return", cameras=[])
"""


def episodes_of(site, run):
    return site.api(f"episodes?run={run.id}")["items"]


def native_reset(episode):
    key = EpisodeKey(**{name: episode[name] for name in ("task", "split", "seed", "index")})
    return (env := Reach()), env.reset(seed=key.reset_seed() % 2**31)[0]


def test_the_expert_is_collected_over_a_link_that_drops_and_frames_are_filled_in_by_replay(site, monkeypatch, capsys):
    steps_until_the_cut = math.inf

    def expert(obs):
        nonlocal steps_until_the_cut
        if (steps_until_the_cut := steps_until_the_cut - 1) == 0:
            proxy.cut()
        return towards_the_goal(obs)

    with closing(CuttableProxy(site.url)) as proxy:
        monkeypatch.setenv("ROLLYARD_URL", proxy.url)
        with rollyard.serve_env({"near": Reach, "far": Reach}, name="env-reach", expert=expert, block=False):
            monkeypatch.setenv("ROLLYARD_URL", site.url)
            steps_until_the_cut = 3
            collect = rollyard.launch("collect", benchmark="env-reach", name="env-demos", episodes=1, noise=0)
            export = rollyard.launch("export", dataset="env-demos", format="hdf5").wait()
    assert "Connected again" in capsys.readouterr().err
    episodes = episodes_of(site, collect)
    assert [each["outcome"] for each in episodes] == ["success"] * 2
    for episode in episodes:
        (env, seen), steps = native_reset(episode), 0
        while not seen["is_success"]:
            seen, steps = env.step(towards_the_goal(seen))[0], steps + 1
        assert episode["steps"] == steps
    assert (export.result["replayed_episodes"], export.fields["warnings"]) == (2, [])


def test_a_run_waits_for_a_killed_process_and_other_code_is_ranked_apart(site):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "client")])}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=env, stderr=subprocess.PIPE, text=True) as first:
        try:
            assert any("Serving env-restarted" in line for line in first.stderr)
        finally:
            first.kill()
    run = rollyard.launch("evaluate", benchmark="env-restarted", policy="zero", episodes=2)
    assert "env-restarted to connect" in run.refresh().fields["queued_for"]
    with rollyard.serve_env(Reach, name="env-restarted", metric="return", cameras=[], block=False):
        run.wait()
    (row,) = site.api("leaderboard?benchmark=env-restarted")["groups"][0]["rows"]
    distances = [native_reset(episode)[0].distance for episode in episodes_of(site, run)]
    assert row["value"] == pytest.approx(-30 * np.mean(distances))
    assert row["interval"] == pytest.approx(stats.ttest_1samp(-30 * np.array(distances), 0).confidence_interval())

    # Its initial states are the same, and so are the episodes of `zero`. Only the code tells the two apart.
    with rollyard.serve_env(partial(Reach, speed=0.2), name="env-restarted", cameras=[], metric="return", block=False):
        rollyard.launch("evaluate", benchmark="env-restarted", policy="zero", episodes=2).wait()
    groups = site.api("leaderboard?benchmark=env-restarted")["groups"]
    assert [(each["earlier_code"], each["rows"][0]["runs"] == [run.id]) for each in groups] == [(0, 0), (1, 1)]
    one, other = (each["fingerprint"] for each in groups)
    assert {name for name in one if one[name] != other[name]} == {"simulator_version"}


@pytest.mark.slow
def test_a_python_policy_meets_an_environment_that_does_not_repeat(site):
    class Unseeded(Reach):
        def reset(self, seed=None, options=None):
            return super().reset()

    class Greedy:
        repeatable = True

        def reset(self): ...

        def act(self, obs):
            return np.clip(10 * (obs["state"][:2] - obs["state"][2:]), -1, 1)

    with rollyard.serve_env(Unseeded, name="env-unseeded", cameras=[], repeatable=False, connections=2, block=False):
        zero = rollyard.launch("evaluate", policy="zero", benchmark="env-unseeded", episodes=3)
        assert rollyard.evaluate(Greedy, "env-unseeded", name="env-greedy", episodes=3).successes == 3
        assert "does not repeat" in zero.wait().fields["warnings"][0]
    (board,) = site.api("leaderboard?benchmark=env-unseeded")["groups"]
    assert [(row["value"], row["repeatable"]) for row in board["rows"]] == [(1, False), (0, False)]
    assert all(row["rank"] for row in board["rows"])


@pytest.mark.slow
def test_a_served_environment_is_replayed_and_trained_on_by_grpo(site):
    with rollyard.serve_env(Reach, name="env-tuned", expert=towards_the_goal, metric="return", block=False):
        with pytest.raises(rollyard.RollyardError, match="Another process of tester is serving 'env-tuned'"):
            rollyard.serve_env(Reach, name="env-tuned", metric="return", block=False)
        collect = rollyard.launch("collect", benchmark="env-tuned", name="env-tuned", episodes=3).wait()
        assert rollyard.launch("replay", episodes=[episodes_of(site, collect)[0]["id"]]).wait().result["replays"] == 1
        rollyard.launch("train", dataset="env-tuned", name="env-tuned", steps=2, batch_size=4)
        small = {"iterations": 1, "groups": 1, "group_size": 2, "batch_size": 4, "validation_episodes": 0}
        tuned = rollyard.launch("reinforce", policy="env-tuned", benchmark="env-tuned", **small).wait()
    assert (tuned.result["useful_groups"], tuned.result["errors"]) == (1, 0)


@pytest.mark.slow
def test_the_pusht_example_collects_trains_and_evaluates(site):
    env = os.environ | {"PYTHONPATH": str(ROOT / "client")}  # the virtualenv is kept, and its own copy may be older
    small = ["--demonstrations", "20", "--steps", "500", "--episodes", "5"]
    command = [python_of("pusht"), ROOT / "examples/pusht/pusht_pipeline.py", *small]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    assert re.search(r"cameras \(guessed\): pixels \(96×96\)\n  state \(guessed\): agent_pos \(2\)", done.stderr)
    (board,) = site.api("leaderboard?benchmark=pusht")["groups"]
    scores = {row["policy"]: row["value"] for row in board["rows"]}
    assert set(scores) == {"expert", "zero", "pusht-tiny"} and scores["expert"] > 0.9 > scores["zero"]
    assert "pymunk==6.11.1" in board["fingerprint"]["packages"] and board["fingerprint"]["control_dt"] == 0.1
