"""Policy servers with scripted habits. They use OpenPI's encoder and share no code with Rollyard."""

import threading
from contextlib import contextmanager, suppress

import msgpack
import numpy as np
from openpi_client import msgpack_numpy
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from jobs.storage import storage
from rollyard.recording import Recording


class Scripted:
    """`act(server, request)` returns the actions, or None after answering by itself. A thread per connection."""

    def __init__(self, act, metadata=None, protocol="openpi"):
        self.act, self.metadata, self.protocol = act, metadata or {}, protocol
        self.requests = []  # a list of observations for each connection
        self.steps = 0  # since the last reset, on any connection
        self.here = threading.local()
        self.port, self._server = 0, None

    @property
    def url(self):
        return f"ws://127.0.0.1:{self.port}"

    @property
    def used(self):
        return [each for each in self.requests if each]

    def start(self):
        self._server = serve(self._talk, "127.0.0.1", self.port, max_size=None, compression=None)
        self.port = self._server.socket.getsockname()[1]
        self._listening = threading.Thread(target=self._server.serve_forever, daemon=True)
        self._listening.start()

    def stop_listening(self):
        """From within a connection, which a shutdown would wait for."""
        threading.Thread(target=self._server.shutdown, args=(False,), daemon=True).start()
        self._listening.join()

    def close(self):
        self._server.shutdown()

    def reply(self, actions):
        actions = np.float32(actions)
        if self.protocol == "vla_eval":
            reply = self.here.message | {"type": "action", "payload": {"actions": actions.tolist()}}
        else:
            reply = {"actions": actions} if self.protocol == "openpi" else {"action": actions[0]}
        self.here.connection.send(msgpack_numpy.packb(reply))

    def _talk(self, connection):
        self.here.connection, self.here.requests = connection, []
        self.requests.append(self.here.requests)
        with suppress(ConnectionClosed):
            if self.protocol != "vla_eval":
                connection.send(msgpack_numpy.packb(self.metadata))
            for frame in connection:
                self._receive(msgpack_numpy.unpackb(frame))

    def _receive(self, message):
        self.here.message = message
        if message.get("type") == "hello":
            self.here.connection.send(msgpack.packb(message | {"payload": {"protocol_version": 1, **self.metadata}}))
        elif "reset" in message or message.get("type") == "episode_start":
            self.steps = 0
        elif message.get("type") != "episode_end":
            self.here.requests.append(message)
            self.steps += 1
            if (actions := self.act(self, message)) is not None:
                self.reply(actions)


@contextmanager
def scripted(act, metadata=None, protocol="openpi"):
    server = Scripted(act, metadata, protocol)
    server.start()
    try:
        yield server
    finally:
        server.close()


def still(server, request):
    return np.zeros((8, 2))


def counting(server, request):
    """One action, which says how many observations its connection has seen."""
    return [[len(server.here.requests) / 100, 0]]


def counts(recording):
    return np.rint(100 * recording.actions[:, 0]).astype(int).tolist()


def recordings(run):
    return [Recording(storage().local_path(each.path)) for each in run.episodes.order_by("index")]
