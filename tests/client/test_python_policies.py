"""A Python policy behind the OpenPI protocol, asked by OpenPI's own client and by our rollout loop."""

import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import rollyard
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.base import PolicyUnusable
from policies.serving.remote import Endpoint, RemoteChunkPolicy
from rollyard.keys import EpisodeKey
from rollyard.policy import websocket_server
from rollyard.policy.instances import Instances
from rollyard.policy.websocket_server import Reported
from rollyard.policy.weights import check_for_changes, weights_hash
from rollyard.recording import Recording
from tests.support.helpers import remote
from tests.support.own_server import specs_of
from tests.support.python_policies import Still

STATE = {"observation/state": np.zeros(2)}


@contextmanager
def hosting(policy, **traits):
    with websocket_server.listen(Instances(policy, traits).connect, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def returning(result):
    return type("Constant", (Still,), {"act": lambda self, obs: result})


def test_each_connection_has_its_own_instance_which_is_reset_before_an_episode():
    class Counter:
        def __init__(self):
            self.history = []  # a buffer of its own, and no declaration

        def reset(self):
            self.count = 0

        def act(self, obs):
            self.count += 1
            obs["state"] += 1  # which must be writable
            return [self.count, obs["images"]["wrist_image"].shape[0]]

    request = STATE | {"observation/wrist_image": np.zeros((6, 8, 3), np.uint8)}
    with hosting(Counter, image_size=4) as url:
        one, two = WebsocketClientPolicy(url), WebsocketClientPolicy(url)
        asked = [(one, {}), (one, {}), (two, {}), (one, {}), (one, {"reset": True}), (two, {})]
        answers = [client.infer(request | more)["actions"].tolist() for client, more in asked]
    assert answers == [[[count, 4]] for count in (1, 2, 1, 3, 1, 2)]


@pytest.mark.parametrize(
    ("result", "actions"),
    [
        (0.5, [[0.5]]),
        ((1, 2), [[1, 2]]),
        (np.float64([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (torch.ones(1, 2, 1, requires_grad=True).bfloat16(), [[1], [1]]),
        ({"actions": torch.tensor([1, 2]), "latents": torch.zeros(1, 3)}, [[1, 2]]),
        (None, "no array of numbers"),
        ("left", "no array of numbers"),
        ({"action": [1]}, r"keys \['action'\]"),
        ((torch.zeros(2), torch.zeros(2)), "returned a pair"),
    ],
)
def test_what_act_may_return(result, actions):
    with hosting(returning(result)) as url:
        if isinstance(actions, str):
            with pytest.raises(RuntimeError, match=actions):
                WebsocketClientPolicy(url).infer(STATE)
        else:
            assert WebsocketClientPolicy(url).infer(STATE)["actions"].tolist() == actions


def test_a_whole_number_picks_a_discrete_choice():
    with Instances(returning(2), {}).connect() as connection:
        assert connection.answer(STATE | {"rollyard": {"action_names": ["choice_0", "choice_1", "choice_2"]}})[
            "actions"
        ].tolist() == [[0, 0, 1]]
        with pytest.raises(ValueError, match="only 0 to 1"):
            connection.answer(STATE | {"rollyard": {"action_names": ["choice_0", "choice_1"]}})


@pytest.mark.parametrize("scores", [[2.0, 5.0], [-3.0, -1.0], [-np.inf, 0.0], [0.2, 0.8]])
def test_the_highest_score_of_a_choice_stays_the_highest_within_the_bounds(scores):
    with Instances(returning(scores), {}).connect() as connection:
        reply = connection.answer(STATE | {"rollyard": {"action_names": ["choice_0", "choice_1"]}})
    assert np.clip(reply["actions"], 0, 1).argmax() == 1


@pytest.mark.parametrize(("cameras", "rendered"), [((), [5]), (None, [0, 1, 2, 3, 4, 5])])
def test_nothing_is_rendered_for_a_policy_without_cameras(toy, tmp_path, cameras, rendered):
    settings = EpisodeSettings(EpisodeKey(task="never", split="test", seed=0, index=0), max_steps=5)
    with hosting(type("Looking", (Still,), {"cameras": cameras})) as url, closing(remote(url)) as policy:
        assert run_episode(toy, policy, settings, tmp_path).outcome == "failure"
    assert Recording(tmp_path).info.frame_steps == {"front": rendered}  # the last is the episode's poster


@pytest.mark.parametrize("traits", [{}, {"repeatable": True}, {"connections": 3}])
def test_repeating_and_serving_several_episodes_are_separate_promises(traits):
    with hosting(Still, **traits) as url, closing(remote(url)) as policy:
        assert policy.repeatable == ("repeatable" in traits)
        assert policy.rollyard_metadata.connections == traits.get("connections", 1)
        with closing(RemoteChunkPolicy(Endpoint(url), specs_of([], 2))) as outside_a_rollout:
            assert outside_a_rollout.may_keep_state


def test_a_history_is_never_made_of_the_wrong_steps_and_no_open_port_lacks_a_key():
    with hosting(Still, history=2) as url, pytest.raises(PolicyUnusable, match="only a rollout"):
        RemoteChunkPolicy(Endpoint(url), specs_of([], 2))
    with pytest.raises(rollyard.RollyardError, match="give an api_key"):
        rollyard.serve(Still, host="0.0.0.0")


def test_weights_are_told_apart_by_their_content(tmp_path):
    model, path = torch.nn.Linear(2, 2), tmp_path / "last.pt"
    path.write_bytes(b"one")
    first = [weights_hash(model), weights_hash(str(path)), weights_hash(tmp_path)]
    assert first == [weights_hash(model.state_dict()), weights_hash(path), weights_hash(str(tmp_path))]
    model.bias.data += 1
    path.write_bytes(b"two")
    assert not {weights_hash(model), weights_hash(str(path)), weights_hash(tmp_path)} & set(first)
    assert weights_hash("3f2a91c") == "3f2a91c"
    for mere_names in ("latest", "1000", [str(path)], {"actor": str(path)}):
        with pytest.raises(rollyard.RollyardError, match="hash"):
            weights_hash(mere_names)


def test_no_instance_is_built_from_weights_that_were_overwritten_meanwhile(tmp_path):
    (path := tmp_path / "last.pt").write_bytes(b"step 1")
    instances = Instances(Still, {}, check_built=check_for_changes(path))
    for _ in range(2):
        with instances.connect():
            pass
    path.write_bytes(b"step 20")
    with pytest.raises(Reported, match="has changed during the evaluation"), instances.connect():
        pass
