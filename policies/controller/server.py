"""The feature server: `python -m policies.controller.server SPEC_AS_JSON [ADAPTER]`. See docs/protocols.md."""

import hashlib
import json
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import waitress
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from policies.base import PolicyUnusable
from policies.controller.features import Features, FeatureSpec, pack_bfloat16, unpack_frame
from policies.correction.info import identity_of
from policies.serving.batching import Coalescer
from rollyard import api_keys
from rollyard.errors import DeviceUnavailable
from rollyard.policy.websocket_server import LOOPBACK

MAX_REQUEST_BYTES, MAX_PIXELS = 16 * 2**20, 2048 * 2048
USUAL_BATCH, USUAL_CACHE = 16, 4096

Encode = Callable[[Sequence[np.ndarray], Sequence[str]], list[Features]]


class _FeatureRequest(BaseModel):
    frame: str  # a PNG or JPEG, in base64
    name: Annotated[str, Field(min_length=1, max_length=500)]


class Batcher:
    """Encodes in batches, and remembers the latest answers."""

    def __init__(self, encode: Encode, batch_size: int, cache_size: int) -> None:
        self._cache_size, self._lock = cache_size, threading.Lock()
        self._cache: OrderedDict[tuple[Any, ...], Future[Features]] = OrderedDict()
        self._coalescer = Coalescer[tuple[np.ndarray, str], Features](
            lambda asked: encode([frame for frame, _ in asked], [name for _, name in asked]), batch_size
        )

    def ask(self, frame: np.ndarray, name: str) -> Features:
        key = (hashlib.sha256(frame.tobytes()).digest(), frame.shape, name)
        with self._lock:
            answer = self._cache.pop(key, None)
            if answer is None or (answer.done() and answer.exception()):
                answer = self._coalescer.submit((frame, name))
            self._cache[key] = answer
            if len(self._cache) > self._cache_size:
                self._cache.popitem(last=False)
        return answer.result()


def open_server(
    encode: Encode,
    info: dict[str, Any],
    host: str = LOOPBACK,
    port: int = 0,
    api_key: str | None = None,
    batch_size: int = USUAL_BATCH,
    cache_size: int = USUAL_CACHE,
) -> Any:
    """A waitress server. Call `run` on it."""
    batcher = Batcher(encode, batch_size, cache_size)

    def answer(request: dict[str, Any]) -> tuple[HTTPStatus, dict[str, Any]]:
        route = request["REQUEST_METHOD"], request["PATH_INFO"]
        if route == ("GET", "/healthz"):
            return HTTPStatus.OK, {}
        if not api_keys.has_key(request.get("HTTP_AUTHORIZATION", ""), api_key):
            return HTTPStatus.UNAUTHORIZED, {"error": api_keys.ADVICE}
        if route == ("GET", "/info"):
            return HTTPStatus.OK, info
        if route != ("POST", "/feat"):
            return HTTPStatus.NOT_FOUND, {"error": "There are POST /feat, GET /info and GET /healthz."}
        try:
            asked = _FeatureRequest.model_validate_json(request["wsgi.input"].read())
            frame = unpack_frame(asked.frame, MAX_PIXELS)
        except ValidationError as error:
            causes = [f"{'.'.join(map(str, each['loc'])) or 'body'}: {each['msg']}" for each in error.errors()]
            return HTTPStatus.BAD_REQUEST, {"error": "; ".join(causes)}
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            return HTTPStatus.BAD_REQUEST, {"error": f"frame: cannot read it as a PNG or JPEG in base64: {error}"}
        found = batcher.ask(frame, asked.name)
        base = {} if found.base is None else {"base": pack_bfloat16(found.base)}
        return HTTPStatus.OK, {"feat": pack_bfloat16(found.feat), **base, "tokens": found.tokens}

    def application(request: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        status, reply = answer(request)
        start(f"{status.value} {status.phrase}", [("Content-Type", "application/json")])
        return [json.dumps(reply).encode()]

    threads = max(4, 2 * batch_size)
    return waitress.create_server(
        application, host=host, port=port, threads=threads, max_request_body_size=MAX_REQUEST_BYTES
    )


def serve(spec: FeatureSpec, adapter: Path | None, **settings: Any) -> None:
    """Loads the model, prints the address, and serves until interrupted."""
    from policies.controller.encoder import Encoder  # brings torch, which the `rollyard` command must not import

    encoder = Encoder(spec, adapter)
    width = len(encoder.ask(np.zeros((spec.image_size, spec.image_size, 3), np.uint8), "nothing").feat)
    info = spec.model_dump() | {"adapter": identity_of(adapter) if adapter else "", "width": width}
    server = open_server(encoder.ask_all, info, **settings)
    print(f"http://{server.effective_host}:{server.effective_port}", flush=True)
    server.run()


if __name__ == "__main__":
    try:
        serve(FeatureSpec.model_validate_json(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
    except (PolicyUnusable, DeviceUnavailable) as problem:
        sys.exit(" ".join(str(problem).split()))
