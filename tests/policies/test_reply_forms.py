"""Replies with a batch axis, with a single action, or in the encoding of the real msgpack-numpy package."""

import pickle
import threading
from contextlib import closing, contextmanager

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from openpi_client import msgpack_numpy as openpi_encoding
from websockets.sync.server import serve

from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.base import PolicyError
from policies.serving import replies
from rollyard import codec
from rollyard.keys import EpisodeKey
from rollyard.policy.connection import PolicyConnection
from rollyard.policy.traits import Traits
from rollyard.recording import Recording
from tests.support.helpers import remote

A, B = [0.125, 0.25], [0.5, -0.75]


@contextmanager
def replying(reply, encoding, protocol):
    """A server that knows only this encoding. Yields its address, and the observations as it has read them."""
    heard = []

    def talk(connection):
        if protocol != "vla_eval":
            connection.send(encoding.packb({}))
        for message in map(encoding.unpackb, connection):
            if (kind := message.get("type")) == "hello":
                connection.send(encoding.packb(message))
            elif kind == "observation":
                connection.send(encoding.packb(message | {"type": "action", "payload": reply}))
            elif not kind and "reset" not in message:
                heard.append(message)
                connection.send(encoding.packb(reply))

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}", heard


def rolled_out(toy, folder, reply, encoding=openpi_encoding, protocol="openpi"):
    settings = EpisodeSettings(EpisodeKey(task="never", split="test", seed=0, index=0), 4)
    with (
        replying(reply, encoding, protocol) as (url, heard),
        closing(remote(url, protocol=protocol)) as policy,
    ):
        run_episode(toy, policy, settings, folder / "episode")
    return Recording(folder / "episode"), heard


@pytest.mark.parametrize("encoding", [openpi_encoding, msgpack_numpy], ids=["openpi", "msgpack-numpy"])
@pytest.mark.parametrize(
    ("protocol", "key", "sent", "executed"),
    [
        ("openpi", "actions", [A, B], [A, B, A, B]),
        ("openpi", "actions", [[A, B]], [A, B, A, B]),
        ("openpi", "actions", A, [A] * 4),
        ("vla_eval", "actions", [[A, B]], [A, B, A, B]),
        ("vla_eval", "actions", A, [A] * 4),
        ("behavior", "action", A, [A] * 4),
        ("behavior_2026", "action", [[A]], [A] * 4),
    ],
)
def test_every_form_is_executed_as_it_was_meant(toy, tmp_path, encoding, protocol, key, sent, executed):
    recording, _ = rolled_out(toy, tmp_path, {key: np.float32(sent)}, encoding, protocol)
    assert (recording.info.error, recording.actions.tolist()) == ("", executed)


@pytest.mark.parametrize("encoding", [openpi_encoding, msgpack_numpy], ids=["openpi", "msgpack-numpy"])
def test_a_server_of_either_encoding_reads_the_requests_and_its_latents_lose_their_batch_axis(toy, tmp_path, encoding):
    reply = {"actions": np.float64([[A, B]]), "prefix_z": np.float16([[1, 2, 3]]), "log_prob": np.float32([-2])}
    recording, heard = rolled_out(toy, tmp_path, reply, encoding)
    np.testing.assert_array_equal([each["observation/state"] for each in heard], recording.states[[0, 2]])
    assert heard[0]["observation/image"].dtype == np.uint8
    assert recording.stream("prefix_z")[1].tolist() == [[1, 2, 3]] * 2
    assert recording.stream("log_prob")[1].tolist() == [-2] * 2


def test_a_single_action_is_asked_for_at_every_step_whatever_the_mapping_usually_executes(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("policies.serving.remote.RemotePolicy.usual_execute", 5)
    recording, heard = rolled_out(toy, tmp_path, {"actions": np.float32(A)})
    assert (recording.info.error, recording.actions.tolist(), len(heard)) == ("", [A] * 4, 4)


@pytest.mark.parametrize(
    ("shape", "size", "steps"),
    [((), 1, 1), ((1,), 1, 1), ((1, 1), 1, 1), ((1, 1, 1), 1, 1), ((3, 1), 1, 3), ((1, 3, 1), 1, 3), ((1, 3), 3, 1)],
)
def test_axes_of_one_are_told_apart(shape, size, steps):
    assert replies.chunk({"actions": np.ones(shape)}, size).shape == (steps, size)


@pytest.mark.parametrize(
    ("shape", "size"), [((3,), 1), ((1, 3), 1), ((4,), 2), ((), 2), ((2, 3, 2), 2), ((3, 1, 2), 2), ((1, 0, 2), 2)]
)
def test_no_other_shape_is_folded_into_a_chunk(shape, size):
    with pytest.raises(PolicyError) as told:
        replies.chunk({"actions": np.ones(shape)}, size)
    assert f"shape {shape}" in str(told.value)


def test_a_map_in_place_of_the_actions_is_named_by_its_keys():
    with pytest.raises(PolicyError, match=r"a map with the keys \['arm', 'gripper'\]"):
        replies.chunk({"actions": {"arm": np.ones(2), "gripper": np.ones(1)}}, 3)


@pytest.mark.parametrize(
    "value",
    [
        np.float32(0.5),
        np.True_,
        np.int64(-3),
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.ones((0, 2)),
        np.array(2.5),
    ],
)
def test_msgpack_numpy_s_numbers_keep_their_types(value):
    received = codec.decode(msgpack_numpy.packb({"a": value}))["a"]
    assert type(received) is type(value)
    np.testing.assert_array_equal(received, value, strict=True)


@pytest.mark.parametrize(
    "value", [np.array([A, None], object), np.zeros(2, [("x", "f4")]), np.array(["a"]), np.complex64(1)]
)
def test_all_else_in_that_encoding_is_refused_by_name_and_never_unpickled(value, monkeypatch):
    frame = msgpack_numpy.packb({"a": value})
    monkeypatch.setattr(pickle, "loads", pytest.fail)
    with pytest.raises(codec.CodecError, match="msgpack-numpy's encoding only numbers"):
        codec.decode(frame)


def test_a_pickle_that_claims_a_numeric_type_is_no_array():
    entries = {b"nd": True, b"type": "|u1", b"kind": b"O", b"shape": [5], b"data": pickle.dumps(1)}
    with pytest.raises(codec.CodecError, match="msgpack-numpy"):
        codec.decode(msgpack.packb({"a": entries}))


@pytest.mark.parametrize(("result", "chunk"), [(A, [A]), ([A], [A]), ([[A, B]], [A, B]), (0.5, [[0.5]])])
def test_a_python_policy_may_return_the_same_forms(result, chunk):
    class Mine:
        def reset(self):
            pass

        def act(self, obs):
            return {"actions": np.array(result), "latents": np.ones((1, 3))}

    connection = PolicyConnection(Mine(), Traits.of(Mine(), {}), lambda work: work(), print)
    reply = connection.answer({"observation/state": np.zeros(2)})
    assert (reply["actions"].tolist(), reply["prefix_z"].shape) == (chunk, (3,))
