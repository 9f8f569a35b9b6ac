"""Serves a Python policy on a port, in the OpenPI protocol. It needs only numpy, msgpack and websockets."""

import os
from collections.abc import Sequence
from functools import partial

from rollyard import api_keys
from rollyard.errors import RollyardError
from rollyard.policy import websocket_server
from rollyard.policy.instances import Instances, PolicyFactory
from rollyard.policy.model_thread import ModelThread

KEY_VARIABLE = "ROLLYARD_POLICY_KEY"


def serve(
    policy: PolicyFactory,
    *,
    port: int = 8000,
    host: str = websocket_server.LOOPBACK,
    api_key: str | None = None,
    cameras: Sequence[str] | None = None,
    history: int | None = None,
    image_size: int | None = None,
    repeatable: bool | None = None,
    connections: int | None = None,
) -> None:
    """Prints its address, and serves until Ctrl-C. The policy and its keywords are as for `rollyard.evaluate`.

    A new connection begins an episode, and so does a request with `"reset": True`. Unless `connections`
    is above 1, the policy runs on the calling thread, however many clients take turns at it.
    """
    api_key = api_key or os.environ.get(KEY_VARIABLE)
    if not api_key and not api_keys.is_loopback(host):
        raise RollyardError(f"Other machines could reach {host}, so give an api_key, or set {KEY_VARIABLE}.")
    inputs = {"cameras": cameras, "history": history, "image_size": image_size}
    instances = Instances(policy, {**inputs, "repeatable": repeatable, "connections": connections})
    thread = ModelThread()
    connect = partial(instances.connect, thread.run if instances.traits.connections == 1 else None)
    try:
        server = websocket_server.listen(connect, host, port, api_key)
    except OSError as error:
        raise RollyardError(f"Cannot listen on {host}, port {port}: {error}. Try another port.") from None
    thread.serve(server)
