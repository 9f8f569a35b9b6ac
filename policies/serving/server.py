"""The policy server: `python -m policies.serving.server CHECKPOINT_FOLDER --port N`."""

import argparse
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from websockets.sync.server import Server

from policies.base import Chunk, ChunkPolicy, Model, PolicyUnusable, blank_observation, checked_actions
from policies.checkpoint import load_model
from policies.chunking import GUIDED, ChunkSession, Schedule
from policies.correction.session import Correction
from policies.serving import behavior
from policies.serving.batching import BatchedChunkPolicy
from policies.serving.clients import ServerMetadata
from policies.serving.layouts import LAYOUTS, OWN
from policies.serving.one_thread import OneThreadModel
from rollyard.errors import DeviceUnavailable
from rollyard.policy import openpi, websocket_server
from rollyard.policy.mapping import ObservationMapping
from rollyard.policy.observation import Guide, Observation


@dataclass(frozen=True)
class Serving:
    mapping: ObservationMapping = OWN  # of the requests
    schedule: Schedule = field(default_factory=Schedule)  # where the server keeps the chunks
    prompt: str | None = None  # for requests that have none
    api_key: str | None = field(default=None, repr=False)
    correction: Correction | None = None
    model: str | None = None  # named in the metadata, so that clients notice a restart with another
    turn: Callable[[], AbstractContextManager[object]] = nullcontext  # held for as long as a client is connected


class OpenPIConnection:
    """Each observation is answered with a whole chunk."""

    def __init__(self, policy: ChunkPolicy, serving: Serving) -> None:
        self._policy, self._serving = policy, serving
        self._mapping = serving.mapping.fitted(policy.specs)
        self._requests = 0

    def metadata(self) -> dict[str, Any]:
        named = {"model": self._serving.model} if self._serving.model else {}
        if not self._policy.repeatable:
            return named
        return named | {openpi.ROLLYARD: self._rollyard_metadata().model_dump(mode="json", exclude_defaults=True)}

    def _rollyard_metadata(self) -> ServerMetadata:
        policy, mapping = self._policy, self._mapping
        return ServerMetadata(
            specs=policy.specs,
            camera_keys={str(each.camera): "/".join(each.key) for each in mapping.cameras},
            mapping=None if self._serving.mapping == OWN else mapping,
            horizon=policy.horizon,
            execute=policy.execute,
            takes_guide=policy.takes_guide,
            batch=policy.batch,
        )

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        began = time.perf_counter()
        step = websocket_server.options(request).get(openpi.STEP, self._requests)
        self._requests += 1
        chunk = self._chunk(request, self._observation(self._mapping, request, step))
        return {openpi.ACTIONS: chunk.actions, **chunk.extras, openpi.POLICY_TIMING: websocket_server.timing(began)}

    def _chunk(self, request: dict[str, Any], seen: Observation) -> Chunk:
        if (sent := websocket_server.options(request).get(openpi.GUIDE)) is not None:
            remainder = checked_actions(sent["remainder"], self._policy.specs.action.size)
            guide = Guide(remainder, int(sent["delay"]), float(sent["strength"]))
            if not 0 <= guide.delay <= len(guide.remainder) <= self._policy.horizon:
                raise ValueError("a guide needs 0 ≤ delay ≤ its actions ≤ the action horizon")
            seen = replace(seen, guide=guide)
        return self._infer(request, seen)

    def _observation(self, mapping: ObservationMapping, request: dict[str, Any], step: int) -> Observation:
        prompt = request.get(openpi.PROMPT, self._serving.prompt)
        seen, size = mapping.unpack(request, step, prompt), self._policy.specs.state.size
        if seen.state.shape != (size,) or not np.isfinite(seen.state).all():
            raise ValueError(f"the state must be {size} finite numbers, not {seen.state.size}: {seen.state}")
        return seen

    def _infer(self, request: dict[str, Any], seen: Observation) -> Chunk:
        latents = bool(websocket_server.options(request).get(openpi.LATENTS) or self._serving.correction)
        return self._policy.infer_chunk(seen, websocket_server.noise_key(request), latents=latents)


class _QueueingConnection(OpenPIConnection):
    """Keeps the chunks to itself, in a queue of its connection and environment."""

    def __init__(self, policy: ChunkPolicy, serving: Serving) -> None:
        super().__init__(policy, serving)
        self._queues: list[behavior.ActionQueue] = []
        self._request: dict[str, Any] = {}

    def _new_queue(self) -> behavior.ActionQueue:
        specs, serving = self._policy.specs, self._serving

        def infer_chunk(seen: Observation) -> Chunk:
            return self._infer(self._request, seen)

        session = ChunkSession(infer_chunk, specs.camera_names, specs.action, serving.schedule, self._policy.execute)
        return behavior.ActionQueue(serving.correction.wrap(session) if serving.correction else session)


class CorrectedConnection(_QueueingConnection):
    """OpenPI's protocol for a head, which must see every step: each chunk has one action."""

    def _rollyard_metadata(self) -> ServerMetadata:
        return super()._rollyard_metadata().model_copy(update={"horizon": 1, "execute": 1, "takes_guide": False})

    def _chunk(self, request: dict[str, Any], seen: Observation) -> Chunk:
        self._request = request
        if not self._queues or seen.step == 0 or request.get(behavior.RESET):
            self._queues = [self._new_queue()]
        return Chunk(self._queues[0].move(seen).action[None])


class BehaviorConnection(_QueueingConnection):
    """Each observation is answered with one action."""

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        if behavior.RESET in request:
            self._queues = []
            return None
        self._request = request
        mapping = LAYOUTS["behavior"].fitted(self._policy.specs) if behavior.PROPRIO in request else self._mapping
        parts, batched = behavior.environments(request)
        if len(parts) > 1 and self._policy.may_keep_state:
            raise ValueError(
                "this policy's server may remember its last observations, so it serves one environment at a time. "
                "If it keeps no state between requests, raise `connections` where it is registered or in its recipe"
            )
        if len(parts) > 1 and self._policy.horizon == 1:
            raise ValueError("this policy may remember its last observations, so give each environment a connection")
        self._queues = self._queues or [self._new_queue() for _ in parts]
        if len(parts) != len(self._queues):
            raise ValueError(f"the episode began with {len(self._queues)} environments; reset to have {len(parts)}")
        pairs = [(queue, self._observation(mapping, part, 0)) for queue, part in zip(self._queues, parts, strict=True)]
        moves = [[queue.move(seen)] for queue, seen in pairs]
        # The client replays a chunk blindly, so one is sent only if it ends before the next inference is due.
        # A head leaves none queued, because it needs each step's observation.
        more = behavior.chunk_size(request) - 1
        for (queue, seen), made in zip(pairs, moves, strict=True):
            if more <= queue.queued:
                made += [queue.move(seen) for _ in range(more)]
        actions = np.array([[move.action for move in made] for made in moves])
        actions = actions if batched else actions[0]
        reply = {behavior.ACTION: actions[..., 0, :]}
        return reply | {behavior.ACTION_CHUNK: actions} if len(moves[0]) > 1 else reply


PROTOCOLS = {"openpi": OpenPIConnection, "behavior": BehaviorConnection}


def open_server(policy: ChunkPolicy, protocol: str, host: str, port: int, serving: Serving | None = None) -> Server:
    """Compiles the model, then listens. Call `serve_forever` on the result."""
    serving = serving or Serving()
    if missing := set(policy.specs.camera_names) - set(serving.mapping.fitted(policy.specs).camera_names):
        raise PolicyUnusable(f"The observation mapping '{serving.mapping.name}' has no key for camera {min(missing)}.")
    if serving.mapping.action_columns:
        raise PolicyUnusable(f"'{serving.mapping.name}' selects action columns, so it cannot be applied in reverse.")
    if problem := serving.schedule.problem(policy.horizon, policy.execute):
        raise PolicyUnusable(problem)
    if serving.schedule.mode == GUIDED and not policy.takes_guide:
        raise PolicyUnusable(f"This policy has no {GUIDED}: only Rollyard's flow policy has.")
    connection_type = CorrectedConnection if serving.correction and protocol == "openpi" else PROTOCOLS[protocol]
    if isinstance(policy, Model):
        policy = OneThreadModel(policy)
    policy.infer_episode(lambda: [blank_observation(policy.specs)], int)

    @contextmanager
    def connect() -> Iterator[OpenPIConnection]:
        with serving.turn(), policy.for_one_client() as own:
            yield connection_type(own, serving)

    return websocket_server.listen(connect, host, port, serving.api_key)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a checkpoint folder in the OpenPI protocol, on loopback.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    parser.add_argument("--batch", type=int, default=1, help="the most requests to compute together")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s policy server: %(message)s")
    try:
        model = load_model(args.checkpoint)
    except DeviceUnavailable as error:
        raise SystemExit(str(error)) from error
    policy = BatchedChunkPolicy(model, args.batch) if args.batch > 1 else model
    websocket_server.announce_and_serve(open_server(policy, "openpi", websocket_server.LOOPBACK, args.port))


if __name__ == "__main__":
    main()
