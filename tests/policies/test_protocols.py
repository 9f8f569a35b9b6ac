"""Key mappings, API keys, and the BEHAVIOR and vla-eval wires, each against a peer that shares no code with us."""

import io
import logging
import threading
import zipfile
from contextlib import closing

import msgpack
import numpy as np
import pytest
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import InvalidStatus
from websockets.sync.server import serve

from jobs.models import Checkpoint
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.base import Chunks, Model, PolicyUnusable
from policies.chunking import Schedule
from policies.serving.layouts import LAYOUTS
from rollyard.keys import EpisodeKey
from rollyard.policy.mapping import MappingError, ObservationMapping
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from tests.jobs.recipes.behavior_stand_in import observation
from tests.support.helpers import external_server, remote, run_now
from tests.support.own_server import served, specs_of, talking

KEY = "s3cret-K3y"


class Echo(Model):
    """Row r of a chunk holds the first state value, r, the prompt's length, and each camera's top left red."""

    horizon, execute = 6, 4

    def __init__(self, specs):
        self.specs = specs

    def infer(self, observations, noise_keys, *, latents):
        reds = [frames[0, 0, 0, 0] for frames in observations["images"].values()]
        rows = [[observations["state"][0, 0], row, len(observations["prompt"][0]), *reds] for row in range(6)]
        return Chunks(np.pad(rows, ((0, 0), (0, 23)))[None, :, : self.specs.action.size])


def episode(toy, policy, folder, steps=5):
    return run_episode(
        toy, policy, EpisodeSettings(EpisodeKey(task="never", split="test", seed=0, index=0), steps), folder
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_mapping_survives_serialisation_and_unpacks_what_it_packs(name):
    mapping = LAYOUTS[name]
    assert ObservationMapping.model_validate_json(mapping.model_dump_json()) == mapping
    cameras = ["base", "wrist", "overview", *(["corner"] if name == "lerobot_metaworld" else [])]
    specs = specs_of(cameras, {"aloha": 14, "lerobot_metaworld": 4}.get(name, 8))
    fitted, random = mapping.fitted(specs), np.random.default_rng(0)
    assert ObservationMapping.model_validate_json(fitted.model_dump_json()).fitted(specs) == fitted
    images = {camera: random.integers(0, 256, (224, 224, 3), np.uint8) for camera in fitted.camera_names}
    seen = Observation(0, "go", np.arange(specs.state.size, dtype=np.float32), images)
    back = fitted.unpack(msgpack_numpy.unpackb(msgpack_numpy.packb(fitted.pack(seen))), prompt="go")
    np.testing.assert_equal(vars(back), vars(seen))


def test_aloha_gets_nested_channels_first_frames_by_camera_name():
    specs = specs_of(["cam_left_wrist", "cam_high"], 14)
    images = {"cam_high": np.full((48, 64, 3), [9, 0, 0], np.uint8), "cam_left_wrist": np.zeros((48, 64, 3), np.uint8)}
    request = LAYOUTS["aloha"].fitted(specs).pack(Observation(0, "Transfer cube", np.zeros(14), images))
    assert set(request) == {"images", "state", "prompt"} and set(request["images"]) == set(images)
    high = request["images"]["cam_high"]
    assert (high.shape, high[:, 112, 112].tolist(), high[0, 27, 0], high[0, 28, 0]) == ((3, 224, 224), [9, 0, 0], 0, 9)
    with pytest.raises(MappingError, match="'aloha' needs 14 state values"):
        LAYOUTS["aloha"].fitted(specs_of(["cam_high"], 8))


def test_a_policy_keeps_its_training_cameras_by_name_or_else_by_position():
    trained = specs_of(["corner", "wrist"], 8)
    assert LAYOUTS["libero"].fitted(specs_of(["wrist", "top", "corner"], 8), trained).camera_names == (
        "corner",
        "wrist",
    )
    assert LAYOUTS["rollyard"].fitted(specs_of(["a", "b", "c"], 8), trained).camera_names == ("a", "b")
    with pytest.raises(MappingError, match="needs the camera corner, wrist"):
        LAYOUTS["lerobot"].fitted(specs_of(["a", "b"], 8), trained)
    with pytest.raises(ValueError, match="the key a is used twice"):
        ObservationMapping(name="clash", state=[{"key": "a"}], prompt=["a", "b"])


def test_a_server_with_the_libero_mapping_undoes_its_mirror():
    frame = np.zeros((224, 224, 3), np.uint8)
    frame[0, -1] = 77
    request = {
        "observation/image": frame,
        "observation/wrist_image": frame,
        "observation/state": np.ones(8),
        "prompt": "",
    }
    with served(Echo(specs_of(["a", "b"], 8, 5)), mapping=LAYOUTS["libero"]) as url, talking(url) as ask:
        assert ask(request)["actions"][0].tolist() == [1, 0, 0, 77, 77]


def test_the_behavior_server_takes_both_forms_with_a_queue_per_connection_and_environment():
    model = Echo(specs_of(["x", "y", "z"], 256, 23))
    with served(model, "behavior", prompt="five!") as url, talking(url) as old, talking(url) as new:
        assert old(observation(10, False))["action"][:6].tolist() == [10, 0, 5, 40, 120, 200]
        two = {key: np.concatenate([value, observation(30, True)[key]]) for key, value in observation(20, True).items()}
        assert new(two)["action"][:, :2].tolist() == [[20, 0], [30, 0]]
        assert old(observation(11, False))["action"][:2].tolist() == [10, 1]
        assert "action_chunk" not in new(two | {"__action_chunk_size__": 4})  # it would pass the next inference
        reply = new(two | {"__action_chunk_size__": 2})
        assert reply["action_chunk"][:, :, :2].tolist() == [[[20, 2], [20, 3]], [[30, 2], [30, 3]]]
        np.testing.assert_array_equal(reply["action"], reply["action_chunk"][:, 0])
        old({"reset": True}), old({"reset": True})
        assert old(observation(12, False))["action"][:2].tolist() == [12, 0]
        assert "must be 256 finite numbers, not 61" in old(observation(0, False) | {"robot_r1::proprio": np.zeros(61)})
    with (
        served(model, "behavior", prompt="", schedule=Schedule("temporal_ensemble", growth=0)) as url,
        talking(url) as ask,
    ):
        assert [ask(observation(step, False))["action"][0] for step in (10, 20, 60)] == [10, 15, 30]


@pytest.mark.parametrize("protocol", ["behavior", "behavior_2026"])
def test_our_behavior_client_and_server_act_as_the_openpi_pair_does(toy, tmp_path, protocol):
    model, executed = Echo(specs_of(["front"], 2)), []
    for client, server in [("openpi", "openpi"), (protocol, "behavior")]:
        with served(model, server) as url, closing(remote(url, protocol=client)) as policy:
            for again in "ab":
                assert episode(toy, policy, tmp_path / client / again).outcome == "failure"
        executed.append(Recording(tmp_path / client / "b").actions.tolist())
    assert executed == [[[0, 0], [0, 1], [0, 1], [0, 1], [0, 0]]] * 2


@pytest.mark.parametrize(("protocol", "shape"), [("behavior", (2,)), ("behavior_2026", (1, 2))])
def test_the_behavior_client_resets_each_episode_and_checks_each_action(toy, tmp_path, protocol, shape):
    replies = iter([np.ones((1, 2))] * 2 + [np.ones((2, 2))])

    def answer(request):
        return None if "reset" in request else {"action": next(replies, np.zeros(2))}

    with (
        external_server(answer) as (url, requests),
        closing(remote(url, layout="behavior", protocol=protocol)) as policy,
    ):
        spoilt, whole = (episode(toy, policy, tmp_path / name) for name in "ab")
    assert (spoilt.steps, whole.steps, whole.outcome) == (2, 5, "failure") and "shape (2, 2)" in spoilt.error
    assert [place for place, each in enumerate(requests) if "reset" in each] == [0, 4]
    assert requests[1]["robot_r1::proprio"].shape == shape


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"type": "error", "payload": {"error": "observation_failed: KeyError"}}, "observation_failed"),
        ({"seq": 1}, "answered request 4 with action 1"),
        ({"payload": None}, "malformed"),
        ({"payload": {"actions": [0, 0, 0]}}, "shape (3,)"),
        ({"payload": {"actions": ["1", "2"]}}, "not an array of numbers"),
        ({"payload": {"actions": {"__ndarray__": True, "data": b"x", "dtype": "O", "shape": [1]}}}, "malformed"),
    ],
)
def test_a_bad_vla_eval_reply_is_an_error_and_spoils_no_later_episode(toy, tmp_path, change, cause):
    changes, heard = iter([{}, change]), []
    action = {"__ndarray__": True, "data": np.float32([1, 0]).tobytes(), "dtype": "<f4", "shape": [2]}

    def talk(connection):
        for frame in connection:
            heard.append(message := msgpack.unpackb(frame))
            if message["type"] == "hello":
                connection.send(msgpack.packb(message | {"payload": {"protocol_version": 1}}))
            elif message["type"] == "observation":
                reply = message | {"type": "action", "payload": {"actions": action}} | next(changes, {})
                connection.send(msgpack.packb(reply))

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        with closing(remote(url, layout="vla_eval", protocol="vla_eval")) as policy:
            spoilt, whole = (episode(toy, policy, tmp_path / name) for name in "ab")
    assert (spoilt.outcome, spoilt.steps, whole.outcome, whole.steps) == ("error", 1, "failure", 5)
    assert cause in spoilt.error
    assert [each["type"] for each in heard[:3]] == ["hello", "episode_start", "observation"]
    assert set(heard[2]["payload"]) == {"images", "states", "task_description"}


def test_a_server_with_a_key_admits_only_that_key(caplog):
    caplog.set_level(logging.INFO)
    request = {"observation/state": np.ones(2), "prompt": ""}
    with served(Echo(specs_of([], 2)), api_key=KEY) as url:
        assert WebsocketClientPolicy(url, api_key=KEY).infer(request)["actions"].shape == (6, 2)
        with pytest.raises(InvalidStatus, match="401"):
            WebsocketClientPolicy(url, api_key=KEY[:-1])
        for key, cause in [("", "wants an API key"), ("wrong", "refused the API key")]:
            with pytest.raises(PolicyUnusable, match=cause):
                remote(url, api_key=key)
    assert KEY not in caplog.text


def test_a_registered_server_is_ranked_by_name_and_its_key_shows_nowhere(home, member):
    def talk(connection):
        header = connection.request.headers["Authorization"]
        connection.send(msgpack.packb({"admitted": header}))
        for number, _ in enumerate(connection):
            connection.send(
                f"Bad day for {header}" if number == 1 else msgpack_numpy.packb({"actions": np.ones((9, 2))})
            )

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        form = {"name": "lab", "url": f"ws://127.0.0.1:{server.socket.getsockname()[1]}", "api_key": KEY}
        refused = member.post("/launch/server/", form | {"url": "gpu-1"})
        assert refused.status_code == 422 and KEY not in refused.text
        created = member.post("/api/v1/servers", form, "application/json")
        assert created.status_code == 201
        taken = member.post("/api/v1/servers", form, "application/json")
        run = run_now("evaluate", policy="lab", benchmark="toy/never", episodes=1, max_steps=10)
    lab = Checkpoint.objects.get()
    assert (run.checkpoint, taken.status_code) == (lab, 422)
    assert run.episodes.get().error.endswith("Bad day for Api-Key [key]")
    pages = [
        f"/checkpoints/{lab.pk}/",
        "/checkpoints/",
        f"/runs/{run.pk}/",
        "/api/v1/checkpoints",
        f"/api/v1/runs/{run.pk}",
    ]
    shown = [member.get(address) for address in pages]
    assert {each.status_code for each in shown} == {200} and not any(
        KEY in each.text for each in [*shown, created, taken]
    )
    downloads = [member.get(f"/{record}/download").getvalue() for record in (f"runs/{run.pk}", f"checkpoints/{lab.pk}")]
    of_run, of_server = (zipfile.ZipFile(io.BytesIO(each)) for each in downloads)
    assert of_server.namelist() == []  # a server has no files, so nothing of its record is exported
    contents = b"".join(map(of_run.read, of_run.namelist()))
    assert b"Bad day for Api-Key [key]" in contents and KEY.encode() not in contents
