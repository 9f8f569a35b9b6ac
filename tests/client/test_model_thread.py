"""A model that works only on the thread that first ran it, as one does that torch has compiled with CUDA graphs."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from policies.base import Chunks, Model
from policies.serving.batching import BatchedChunkPolicy
from policies.serving.server import open_server
from tests.support.own_server import specs_of

MINE = """
import threading, time, numpy as np

GRAPHS, OUTPUT = threading.local(), np.zeros(2)
GRAPHS.recorded = True

class Mine:
    def __init__(self):
        assert GRAPHS.recorded

    def reset(self):
        self.calls = 0

    def act(self, obs):
        assert GRAPHS.recorded
        if obs["state"][0] < 0:
            print("busy", flush=True)
            time.sleep(600)
        self.calls += 1
        OUTPUT[:] = obs["state"][0], self.calls
        return OUTPUT

class Several(Mine):
    connections = 3

def load(path):
    return Several()

def load_with_torch(path):
    import torch
    return Mine()
"""
SERVE = ["-c", "import mine, rollyard; rollyard.serve(mine.Mine, port=0)"]


def shim(loader):
    return ["-m", "rollyard.shims.loader_serve", f"mine:{loader}", ".", "--port=0"]


@contextmanager
def started(arguments, folder, **variables):
    (folder / "mine.py").write_text(MINE)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=os.environ | variables, **pipes) as server:
        try:
            yield server, server.stdout.readline().strip()
        finally:
            server.kill()


def episodes(url, clients=3):
    def episode(number):
        client = WebsocketClientPolicy(url)
        request = {"observation/state": np.full(2, number, np.float32), "prompt": ""}
        return [client.infer(request)["actions"][0].tolist() for _ in range(5)]

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(episode, range(clients)))


@pytest.mark.parametrize("arguments", [SERVE, shim("load")], ids=["serve", "loader"])
def test_every_connection_is_served_on_the_thread_that_loaded_the_model_until_ctrl_c(arguments, tmp_path):
    with started(arguments, tmp_path, ROLLYARD_GPUS="1") as (server, url), ThreadPoolExecutor(1) as pool:
        assert episodes(url) == [[[number, call] for call in range(1, 6)] for number in range(3)]
        interrupted = pool.submit(WebsocketClientPolicy(url).infer, {"observation/state": -np.ones(2)})
        assert server.stdout.readline() == "busy\n"
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0 and interrupted.exception(60)


def test_a_loader_whose_torch_sees_no_gpu_does_not_serve_from_the_cpu(tmp_path):
    with started(shim("load_with_torch"), tmp_path, ROLLYARD_GPUS="1", CUDA_VISIBLE_DEVICES="") as (server, url):
        assert not url
        assert 'environment = { ROLLYARD_GPUS = "0" }' in server.stderr.read() and server.wait() == 1


class Noting(Model):
    specs, horizon, execute = specs_of([], 2), 1, 1

    def __init__(self):
        self.threads = []

    def infer(self, observations, noise_keys, *, latents):
        self.threads.append(threading.current_thread())
        return Chunks(np.zeros((len(noise_keys), 1, self.specs.action.size)))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_back_end_is_warmed_up_on_the_one_thread_that_serves_it(batch):
    model = Noting()
    with open_server(BatchedChunkPolicy(model, batch) if batch > 1 else model, "openpi", "127.0.0.1", 0) as server:
        warm_ups = len(model.threads)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        episodes(f"ws://127.0.0.1:{server.socket.getsockname()[1]}")
    assert 0 < warm_ups < len(model.threads) and len(set(model.threads)) == 1
