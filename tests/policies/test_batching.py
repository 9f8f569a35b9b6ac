"""Batching across connections, asked by OpenPI's own client."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.storage import storage
from policies.base import Chunks, Model
from policies.serving.batching import BatchedChunkPolicy
from rollyard.recording import Recording
from tests.support.helpers import remote, run_now, wait_until, workers
from tests.support.own_server import served, specs_of


class Gated(Model):
    """A chunk holds its row's first state value and frame height. It fails on 13, and waits while the gate is shut."""

    horizon, execute, specs = 2, 2, specs_of(["front"], 2)

    def __init__(self):
        self.sizes, self.gate = [], threading.Event()
        self.gate.set()

    def infer(self, observations, noise_keys, *, latents):
        self.sizes.append(len(noise_keys))
        self.gate.wait()
        if 13 in (values := observations["state"][:, 0]):
            raise ValueError("unlucky")
        return Chunks(np.array([[[value, observations["images"]["front"].shape[1]]] * 2 for value in values]))


def crowd(values, sides):
    """What each client gets, and the sizes of the batches, when all but the first arrive while the model is busy."""
    policy = BatchedChunkPolicy(model := Gated(), 8)

    def ask(value, side):
        request = {"observation/state": np.float32([value, 0]), "prompt": ""}
        request["observation/image"] = np.zeros((side, side, 3), np.uint8)
        try:
            return WebsocketClientPolicy(url).infer(request)["actions"][0].tolist()
        except RuntimeError as error:
            return str(error)

    with served(policy) as url, ThreadPoolExecutor(len(values)) as clients:
        with closing(remote(url)) as client:
            assert (client.batch, client.repeatable) == (8, False)
        model.sizes.clear()
        model.gate.clear()
        try:
            first = clients.submit(ask, values[0], sides[0])
            wait_until(lambda: model.sizes)  # a lone request goes at once
            others = clients.map(ask, values[1:], sides[1:])
            wait_until(lambda: policy._coalescer._waiting.qsize() == len(values) - 1)
        finally:
            model.gate.set()
        return [first.result(), *others], model.sizes


def test_requests_that_queue_up_share_a_call_and_each_gets_its_own_answer():
    answers, sizes = crowd(range(12), [4] * 12)
    assert answers == [[value, 4] for value in range(12)]
    assert sizes == [1, 8, 4]


def test_neither_other_frames_nor_a_bad_request_spoil_a_batch():
    answers, _ = crowd([1, 2, 13, 4, 5], [4, 4, 4, 6, 4])
    assert "unlucky" in answers.pop(2)
    assert answers == [[1, 4], [2, 4], [4, 6], [5, 4]]


def test_a_batched_run_says_so_and_acts_like_a_plain_one(home, runs_in_process, example_plug_in, member):
    with pytest.raises(BadParameters, match="can be batched"):
        launch("evaluate", {"policy": "zero", "benchmark": "toy/point", "batch": 2})
    run_now("collect", benchmark="toy/point", episodes=2, name="points")
    run_now("train", dataset="points", preset="linear", steps=2, name="small")
    params = {"policy": "small", "benchmark": "toy/point", "episodes": 4, "max_steps": 20}
    plain, batched = run_now("evaluate", **params), launch("evaluate", params | {"batch": 2}, inline=True)
    with workers(batched, 2):
        pass
    assert (batched.status, batched.execution, batched.repeatable) == ("succeeded", {"batch": 2}, False)
    assert "computed in one batch" in member.get(f"/runs/{batched.pk}/").text
    ours, theirs = (
        [Recording(storage().local_path(each.path)).actions for each in run.episodes.order_by("index")]
        for run in (batched, plain)
    )
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=1e-4)
