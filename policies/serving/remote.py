"""A Policy that asks a server in the OpenPI protocol: ours or anyone's."""

import socket
import struct
import time
from dataclasses import replace
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.uri import parse_uri

from episodes import codec
from episodes.keys import EpisodeKey
from episodes.specs import Specs
from policies.base import Chunk, Observation, Policy, PolicyError, PolicyUnusable, Session
from policies.chunking import ChunkSession
from policies.serving import openpi
from policies.serving.layouts import LAYOUTS

CONNECT_SECONDS = 10.0
MAX_REPLY_BYTES = 64 * 2**20


class NoGreeting(PolicyUnusable):
    """Something listens at the address but stays silent: it is busy, or no policy server."""


class RemotePolicy(Policy):
    def __init__(
        self,
        url: str,
        *,
        execute: int | None = None,
        delay: int = 0,
        timeout: float = 120.0,
        known_alive: bool = False,
        layout: str = "rollyard",
    ) -> None:
        """Connects at once. `timeout` is the seconds that one reply may take.

        OpenPI greets nobody while it infers, so a server that is `known_alive` gets as long for its greeting.
        """
        self.url, self._execute, self._delay, self._timeout = url, execute, delay, timeout
        self._known_alive, self._layout = known_alive, layout
        self._socket: ClientConnection | None = None
        self.advertisement: openpi.Advertisement | None = None
        self._connected()
        self.repeatable = self.advertisement is not None

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        self._connected()
        if self.advertisement is None:
            return self._foreign_session(specs)
        if problems := spec_mismatches(self.advertisement.specs, specs):
            raise PolicyUnusable(f"The policy does not fit this benchmark. {' '.join(problems)}")
        keys = self.advertisement.camera_keys

        def plan(observation: Observation) -> Chunk:
            request: dict[str, Any] = {keys[camera]: pixels for camera, pixels in observation.images.items()}
            request |= {openpi.STATE: observation.state, openpi.PROMPT: observation.prompt}
            request[openpi.ROLLYARD] = {openpi.NOISE_KEY: key.noise_key(observation.step), openpi.LATENTS: True}
            return _checked_chunk(self._ask(request), specs.action.size)

        return ChunkSession(plan, tuple(keys), self._execute or self.advertisement.execute, self._delay)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _foreign_session(self, specs: Specs) -> Session:
        layout = LAYOUTS[self._layout]
        try:
            cameras = tuple(layout.cameras(specs))
        except ValueError as error:
            raise PolicyUnusable(f"The layout '{self._layout}' needs {error}, which this benchmark lacks.") from error

        def plan(observation: Observation) -> Chunk:
            chunk = _checked_chunk(self._ask(layout.request(observation, cameras)), specs.action.size)
            return replace(chunk, actions=layout.actions(chunk.actions))

        return ChunkSession(plan, cameras, self._execute or layout.execute, self._delay)

    def _connected(self) -> ClientConnection:
        if self._socket is not None:
            return self._socket
        advice = "Check that it is running, and that the workers can reach this address."
        try:
            address = parse_uri(self.url)
            stream = socket.create_connection((address.host, address.port), CONNECT_SECONDS)
        except (OSError, WebSocketException, UnicodeError) as error:
            raise PolicyUnusable(f"Cannot reach the policy server at {self.url}: {error}. {advice}") from error
        # Without this, a server that has stopped reading would block a large request for ever.
        seconds, fraction = divmod(self._timeout, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(seconds), int(fraction * 1e6)))
        patience = max(self._timeout, CONNECT_SECONDS) if self._known_alive else CONNECT_SECONDS
        try:
            # No pings: OpenPI infers on its event loop and would miss them. Replies have a deadline instead.
            self._socket = connect(
                self.url,
                sock=stream,
                open_timeout=patience,
                close_timeout=1,
                ping_interval=None,
                max_size=MAX_REPLY_BYTES,
                compression=None,
                proxy=None,
            ).__enter__()  # it outlives this call, and `close` ends it
            offered = codec.decode(self._socket.recv(patience)).get(openpi.ROLLYARD)
            self.advertisement = None if offered is None else openpi.Advertisement.model_validate(offered)
        except (OSError, ValueError, WebSocketException) as error:
            self.close()
            stream.close()
            kind = NoGreeting if isinstance(error, TimeoutError) else PolicyUnusable
            raise kind(f"No OpenPI greeting from the policy server at {self.url}: {error}. {advice}") from error
        self._known_alive = True
        return self._socket

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        connection, deadline = self._connected(), time.monotonic() + self._timeout
        try:
            connection.send(codec.encode(request))
            reply = connection.recv(max(0, deadline - time.monotonic()))
            if not isinstance(reply, str):
                return codec.decode(reply)
            problem = f"failed: {reply.strip()[-2000:]}"
        except (OSError, WebSocketException) as error:
            late = isinstance(error, TimeoutError) or time.monotonic() >= deadline
            problem = f"gave no answer in {self._timeout:g} s" if late else f"closed the connection: {error}"
        except codec.CodecError as error:
            problem = f"sent a malformed reply: {error}"
        self.close()  # a late reply must never answer the next observation
        raise PolicyError(f"The policy server at {self.url} {problem}")


def spec_mismatches(trained: Specs, live: Specs) -> list[str]:
    """The ways in which a policy trained on `trained` certainly cannot run on `live`."""
    problems = []
    if missing := [name for name in trained.camera_names if name not in live.camera_names]:
        problems.append(f"It needs the camera {', '.join(missing)}; the benchmark has {', '.join(live.camera_names)}.")
    for what, theirs, ours in (("state", trained.state, live.state), ("action", trained.action, live.action)):
        if theirs.size != ours.size:
            problems.append(f"Its {what} has {theirs.size} values; the simulator's has {ours.size}.")
    return problems


def _checked_chunk(reply: dict[str, Any], size: int) -> Chunk:
    if openpi.ACTIONS not in reply:
        raise PolicyError(f"The policy's reply has no '{openpi.ACTIONS}', only {list(reply)[:10]}")
    actions = _numbers(reply, openpi.ACTIONS)
    if actions.ndim != 2 or actions.shape[1] != size or not len(actions):
        raise PolicyError(f"The policy's actions have shape {actions.shape}; the simulator needs (steps, {size})")
    latent = {} if reply.get(openpi.PREFIX_Z) is None else {openpi.PREFIX_Z: _numbers(reply, openpi.PREFIX_Z)}
    return Chunk(actions, latent)


def _numbers(reply: dict[str, Any], name: str) -> np.ndarray:
    try:
        values = np.asarray(reply[name], np.float32)
    except (TypeError, ValueError) as error:
        raise PolicyError(f"The policy's '{name}' is not an array of numbers: {error}") from error
    if not np.isfinite(values).all():
        raise PolicyError(f"The policy's '{name}' holds NaN or infinity")
    return values
