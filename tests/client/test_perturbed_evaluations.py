"""A member's own policy in their own environment, under a condition."""

import numpy as np
import pytest

import rollyard
from tests.support.lab_envs import Reach


@pytest.mark.ci
def test_a_python_policy_gets_only_the_change_and_the_result_is_on_no_board(site, capsys):
    seen = []

    class Watching:
        def reset(self): ...

        def act(self, obs):
            seen.append(obs)
            return np.ones(2)

    prompts = {"near": "go near", "far": "go far"}
    with rollyard.serve_env(dict.fromkeys(prompts, Reach), name="env-perturbed", prompt=prompts, block=False):
        with pytest.raises(
            rollyard.RollyardError, match=r"env-perturbed has no camera 'roof'\. It has .*wrist"
        ):  # before any run
            rollyard.stress(Watching, "env-perturbed", factors="swap:roof")
        condition = "prompt:swap,freeze:wrist,state:none"
        result = rollyard.evaluate(Watching, "env-perturbed", episodes=1, max_steps=4, perturb=condition)
    assert (result.episodes, result.errors) == (2, 0)
    assert [obs["prompt"] for obs in seen[-8::4]] == ["go far", "go near"]
    assert len({obs["images"]["wrist"].tobytes() for obs in seen}) == 1 and seen[0]["images"]["wrist"].any()
    assert not any(obs["state"].any() for obs in seen[-8:])
    assert "so no leaderboard counts it" in capsys.readouterr().err
    assert site.api("leaderboard?benchmark=env-perturbed")["groups"] == []
