"""The policy server: `python -m policies.serving.server CHECKPOINT_FOLDER --port N`."""

import argparse
import logging
import secrets
import time
from collections import deque
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from episodes import codec
from policies.base import Chunk, Model, Observation
from policies.checkpoint import load_model
from policies.serving import openpi

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 * 2**20


class OpenPIConversation:
    """One connection: each observation is answered with a whole chunk."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._camera_keys = openpi.camera_keys(model.specs.camera_names)

    def greeting(self) -> dict[str, Any]:
        model = self._model
        offer = openpi.Advertisement(
            specs=model.specs, camera_keys=self._camera_keys, horizon=model.horizon, execute=model.execute
        )
        return {openpi.ROLLYARD: offer.model_dump(mode="json")}

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        began = time.perf_counter()
        chunk = self._plan(request)
        return {openpi.ACTIONS: chunk.actions, **chunk.extras, openpi.POLICY_TIMING: _timing(began)}

    def _plan(self, request: dict[str, Any]) -> Chunk:
        needed = [*self._camera_keys.values(), openpi.STATE, openpi.PROMPT]
        if missing := [key for key in needed if key not in request]:
            raise ValueError(f"the request lacks {', '.join(missing)}; this policy needs {', '.join(needed)}")
        state = np.asarray(request[openpi.STATE], np.float32)
        if state.shape != (self._model.specs.state.size,) or not np.isfinite(state).all():
            raise ValueError(f"{openpi.STATE} must be {self._model.specs.state.size} finite numbers, not {state}")
        if not isinstance(request[openpi.PROMPT], str):
            raise TypeError(f"{openpi.PROMPT} must be text")
        images = {camera: np.asarray(request[key]) for camera, key in self._camera_keys.items()}
        options = request.get(openpi.ROLLYARD) or {}
        return self._model.plan(
            Observation(0, request[openpi.PROMPT], state, images),
            options.get(openpi.NOISE_KEY, secrets.randbits(63)),
            latents=bool(options.get(openpi.LATENTS)),
        )


class BehaviorConversation(OpenPIConversation):
    """One connection: each observation is answered with one action, from this connection's own queue."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._queue: deque[np.ndarray] = deque()

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        if "reset" in request:
            self._queue.clear()
            return None  # the client does not wait for an answer to a reset
        if not self._queue:
            self._queue.extend(self._plan(request).actions[: self._model.execute])
        return {"action": self._queue.popleft()}


PROTOCOLS = {"openpi": OpenPIConversation, "behavior": BehaviorConversation}


def open_server(model: Model, protocol: str, host: str, port: int) -> Server:
    """Compiles the model, then listens. Call `serve_forever` on the result."""
    blank = {camera.name: np.zeros((camera.height, camera.width, 3), np.uint8) for camera in model.specs.cameras}
    model.plan(Observation(0, "", np.zeros(model.specs.state.size, np.float32), blank), 0)
    return serve(
        lambda connection: _talk(connection, PROTOCOLS[protocol](model)),
        host,
        port,
        process_request=_health_check,
        max_size=MAX_REQUEST_BYTES,
        compression=None,
        ping_interval=None,
    )


def serve_model(model: Model, protocol: str, host: str, port: int) -> None:
    """Prints the address once it is listening, and serves until interrupted."""
    with open_server(model, protocol, host, port) as server:
        print(f"ws://{host}:{server.socket.getsockname()[1]}", flush=True)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            logger.info("Stopped")


def _talk(connection: ServerConnection, conversation: OpenPIConversation) -> None:
    try:
        connection.send(codec.encode(conversation.greeting()))
        for frame in connection:
            began = time.perf_counter()
            try:
                reply = conversation.answer(codec.decode(frame))
            except Exception as error:  # OpenPI's way: the cause as text, then close 1011
                logger.exception("A request to the policy failed")
                connection.send(f"{type(error).__name__}: {error}")
                connection.close(CloseCode.INTERNAL_ERROR, "See the previous frame.")
                return
            if reply is not None:
                connection.send(codec.encode({**reply, openpi.SERVER_TIMING: _timing(began)}))
    except ConnectionClosed as error:
        logger.info("A client left without closing: %s", error)


def _timing(began: float) -> dict[str, float]:
    return {openpi.INFER_MS: (time.perf_counter() - began) * 1000}


def _health_check(connection: ServerConnection, request: Request) -> Response | None:
    return connection.respond(HTTPStatus.OK, "OK\n") if request.path == "/healthz" else None


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a checkpoint folder in the OpenPI protocol, on loopback.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s policy server: %(message)s")
    serve_model(load_model(args.checkpoint), "openpi", "127.0.0.1", args.port)


if __name__ == "__main__":
    main()
