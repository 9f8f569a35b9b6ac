"""The trivial model of perf.libero, served either way: `python idle_model.py rollyard|vla-eval PORT`.

It prints the time of each inference, with a mark on each episode's first.
"""

import sys
import time
from contextlib import nullcontext
from typing import Any

import numpy as np

CHUNK = 8


def infer_chunk(first: bool) -> dict[str, Any]:
    print(int(first), time.time(), flush=True)
    return {"actions": np.tile(np.array([0, 0, 0, 0, 0, 0, -1], np.float32), (CHUNK, 1))}


def serve_for_rollyard(port: int) -> None:
    from rollyard.policy.websocket_server import LOOPBACK, listen

    class Connection:
        def metadata(self) -> dict[str, Any]:
            return {"rollyard": {"horizon": CHUNK, "execute": CHUNK}}

        def answer(self, request: dict[str, Any]) -> dict[str, Any]:
            return infer_chunk(request["rollyard"]["step"] == 0)

    listen(lambda: nullcontext(Connection()), LOOPBACK, port).serve_forever()


def serve_for_vla_eval(port: int) -> None:
    from vla_eval.model_servers.predict import PredictModelServer
    from vla_eval.model_servers.serve import serve

    class Server(PredictModelServer):
        def predict(self, obs: dict[str, Any], ctx: Any) -> dict[str, Any]:
            return infer_chunk(ctx.step == 0)

        def get_action_spec(self) -> dict[str, Any]:
            return {}

        def get_observation_spec(self) -> dict[str, Any]:
            return {}

    serve(Server(chunk_size=CHUNK), "127.0.0.1", port)


if __name__ == "__main__":
    {"rollyard": serve_for_rollyard, "vla-eval": serve_for_vla_eval}[sys.argv[1]](int(sys.argv[2]))
