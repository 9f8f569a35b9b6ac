"""The env server: `python -m rollyard.env.server module:Adapter --config JSON --port N`.

It needs only numpy, msgpack and websockets, so it can run in a simulator's own virtualenv.
"""

import argparse
import asyncio
import errno
import json
import logging
import os
import pkgutil
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from rollyard import api_keys, codec
from rollyard.env import protocol
from rollyard.env.base import Simulator
from rollyard.env.handler import RequestHandler

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 * 2**20


async def serve_simulator(build: Callable[[], Simulator], host: str, port: int) -> None:
    """Gives each connection its own simulator, and prints the address once it is listening.

    Simulators run on the event loop's thread, because GL contexts are tied to one thread.
    """
    unused = [build()]  # a simulator that cannot start fails here, before anyone connects

    async def handle(connection: ServerConnection) -> None:
        with closing(unused.pop() if unused else build()) as simulator:
            handler = RequestHandler(simulator)
            try:
                async for frame in connection:
                    await connection.send(_reply(handler, frame))
            except ConnectionClosed as error:
                logger.info("A client left without closing: %s", error)

    def admit(connection: ServerConnection, request: Request) -> Response | None:
        if api_keys.has_key("".join(request.headers.get_all(api_keys.HEADER)), os.environ.get(protocol.KEY_VARIABLE)):
            return None
        return connection.respond(HTTPStatus.UNAUTHORIZED, f"{api_keys.ADVICE}\n")

    async with serve(
        handle, host, port, process_request=admit, max_size=MAX_REQUEST_BYTES, compression=None, ping_interval=None
    ) as server:
        print(f"ws://{host}:{next(iter(server.sockets)).getsockname()[1]}", flush=True)
        await server.serve_forever()


def _reply(handler: RequestHandler, frame: bytes | str) -> bytes:
    try:
        return codec.encode(handler.answer(codec.decode(frame)))
    except Exception as error:  # the client is told, and the connection survives
        logger.exception("A request to the simulator failed")
        return codec.encode({protocol.ERROR: f"{type(error).__name__}: {error}"})


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a simulator adapter in the env protocol.")
    parser.add_argument("adapter", help="module:Class")
    parser.add_argument("--config", type=json.loads, default={}, help="the adapter's config, as JSON")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    args = parser.parse_args()
    if not api_keys.is_loopback(args.host) and not os.environ.get(protocol.KEY_VARIABLE):
        parser.error(f"other machines could reach {args.host}, so set {protocol.KEY_VARIABLE} first")
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s env server: %(message)s")
    adapter = pkgutil.resolve_name(args.adapter)
    try:
        asyncio.run(serve_simulator(lambda: adapter(args.config), args.host, args.port))
    except KeyboardInterrupt:
        logger.info("Stopped")
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EACCES) or error.filename:
            raise
        raise SystemExit(f"Cannot listen on {args.host}, port {args.port}: {error}. Try another --port.") from error


if __name__ == "__main__":
    main()
