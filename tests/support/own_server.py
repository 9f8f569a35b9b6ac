"""Rollyard's own policy server in a thread, and a bare client for it."""

import threading
from contextlib import contextmanager

from openpi_client import msgpack_numpy
from websockets.sync.client import connect

from policies.serving.server import Serving, open_server
from rollyard.specs import Specs


def specs_of(cameras, state, action=2):
    return Specs(
        cameras=[{"name": name, "height": 224, "width": 224} for name in cameras],
        state={"names": [*map(str, range(state - 1)), "grip"]},
        action={"names": list(map(str, range(action)))},
        control_dt=0.05,
    )


@contextmanager
def served(model, protocol="openpi", **serving):
    with open_server(model, protocol, "127.0.0.1", 0, Serving(**serving)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@contextmanager
def talking(url):
    def ask(request):
        socket.send(msgpack_numpy.packb(request))
        reply = None if "reset" in request else socket.recv(30)
        return msgpack_numpy.unpackb(reply) if isinstance(reply, bytes) else reply

    with connect(url, proxy=None) as socket:
        socket.recv()
        yield ask
