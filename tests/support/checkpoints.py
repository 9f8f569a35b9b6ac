"""Serves a checkpoint's folder in a process of its own, and evaluates it on the toy simulator."""

import threading
from contextlib import closing, contextmanager

from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.checkpoint import load_model
from policies.serving.server import open_server
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from tests.support.helpers import remote


@contextmanager
def served(folder, protocol="openpi"):
    with open_server(load_model(folder), protocol, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


def evaluate(folder, toy, tmp_path, indices=range(20)):
    with served(folder) as port, closing(remote(f"ws://127.0.0.1:{port}")) as policy:
        for index in indices:
            settings = EpisodeSettings(EpisodeKey(task="point", split="test", seed=0, index=index))
            run_episode(toy, policy, settings, tmp_path / f"{port}-{index}")
            yield Recording(tmp_path / f"{port}-{index}")
