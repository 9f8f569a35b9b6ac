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

from policies.base import Chunk, ChunkPolicy, PolicyUnusable, blank_observation, checked_actions
from policies.checkpoint import load_model
from policies.chunking import GUIDED, ChunkSession, Schedule
from policies.correction.session import Correction
from policies.serving import behavior
from policies.serving.batching import BatchedChunkPolicy
from policies.serving.clients import ServerMetadata
from policies.serving.layouts import LAYOUTS, OWN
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

    def __init__(self, planner: ChunkPolicy, serving: Serving) -> None:
        self._planner, self._serving = planner, serving
        self._mapping = serving.mapping.fitted(planner.specs)
        self._requests = 0

    def metadata(self) -> dict[str, Any]:
        named = {"model": self._serving.model} if self._serving.model else {}
        if not self._planner.repeatable:
            return named
        return named | {openpi.ROLLYARD: self._rollyard_metadata().model_dump(mode="json", exclude_defaults=True)}

    def _rollyard_metadata(self) -> ServerMetadata:
        planner, mapping = self._planner, self._mapping
        return ServerMetadata(
            specs=planner.specs,
            camera_keys={str(each.camera): "/".join(each.key) for each in mapping.cameras},
            mapping=None if self._serving.mapping == OWN else mapping,
            horizon=planner.horizon,
            execute=planner.execute,
            takes_guide=planner.takes_guide,
            batch=planner.batch,
        )

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        began = time.perf_counter()
        step = (request.get(openpi.ROLLYARD) or {}).get(openpi.STEP, self._requests)
        self._requests += 1
        chunk = self._chunk(request, self._observation(self._mapping, request, step))
        return {openpi.ACTIONS: chunk.actions, **chunk.extras, openpi.POLICY_TIMING: websocket_server.timing(began)}

    def _chunk(self, request: dict[str, Any], seen: Observation) -> Chunk:
        if (sent := (request.get(openpi.ROLLYARD) or {}).get(openpi.GUIDE)) is not None:
            guide = Guide(
                checked_actions(sent["remainder"], self._planner.specs.action.size),
                int(sent["delay"]),
                float(sent["strength"]),
            )
            if not 0 <= guide.delay <= len(guide.remainder) <= self._planner.horizon:
                raise ValueError("a guide needs 0 ≤ delay ≤ its rows ≤ the horizon")
            seen = replace(seen, guide=guide)
        return self._plan(request, seen)

    def _observation(self, mapping: ObservationMapping, request: dict[str, Any], step: int) -> Observation:
        prompt = request.get(openpi.PROMPT, self._serving.prompt)
        seen, size = mapping.unpack(request, step, prompt), self._planner.specs.state.size
        if seen.state.shape != (size,) or not np.isfinite(seen.state).all():
            raise ValueError(f"the state must be {size} finite numbers, not {seen.state.size}: {seen.state}")
        return seen

    def _plan(self, request: dict[str, Any], seen: Observation) -> Chunk:
        latents = bool((request.get(openpi.ROLLYARD) or {}).get(openpi.LATENTS) or self._serving.correction)
        return self._planner.infer_chunk(seen, websocket_server.noise_key(request), latents=latents)


class _QueueingConnection(OpenPIConnection):
    """Keeps the chunks to itself, in a queue of its connection and environment."""

    def __init__(self, planner: ChunkPolicy, serving: Serving) -> None:
        super().__init__(planner, serving)
        self._players: list[behavior.ActionQueue] = []
        self._request: dict[str, Any] = {}

    def _player(self) -> behavior.ActionQueue:
        specs, serving = self._planner.specs, self._serving

        def infer_chunk(seen: Observation) -> Chunk:
            return self._plan(self._request, seen)

        session = ChunkSession(infer_chunk, specs.camera_names, specs.action, serving.schedule, self._planner.execute)
        return behavior.ActionQueue(serving.correction.wrap(session) if serving.correction else session)


class CorrectedConnection(_QueueingConnection):
    """OpenPI's protocol for a head, which must see every step: each chunk has one row."""

    def _rollyard_metadata(self) -> ServerMetadata:
        return super()._rollyard_metadata().model_copy(update={"horizon": 1, "execute": 1, "takes_guide": False})

    def _chunk(self, request: dict[str, Any], seen: Observation) -> Chunk:
        self._request = request
        if not self._players or seen.step == 0 or request.get(behavior.RESET):
            self._players = [self._player()]
        return Chunk(self._players[0].move(seen).action[None])


class BehaviorConnection(_QueueingConnection):
    """Each observation is answered with one action."""

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        if behavior.RESET in request:
            self._players = []
            return None
        self._request = request
        mapping = LAYOUTS["behavior"].fitted(self._planner.specs) if behavior.PROPRIO in request else self._mapping
        parts, batched = behavior.environments(request)
        if len(parts) > 1 and self._planner.may_keep_state:
            raise ValueError(
                "this policy's server may remember its last observations, so it plays one environment at a time. "
                "If it keeps no state between requests, raise `connections` where it is registered or in its recipe"
            )
        if len(parts) > 1 and self._planner.horizon == 1:
            raise ValueError("this policy may remember its last observations, so give each environment a connection")
        self._players = self._players or [self._player() for _ in parts]
        if len(parts) != len(self._players):
            raise ValueError(f"the episode began with {len(self._players)} environments; reset to have {len(parts)}")
        pairs = [
            (player, self._observation(mapping, part, 0)) for player, part in zip(self._players, parts, strict=True)
        ]
        moves = [[player.move(seen)] for player, seen in pairs]
        # The client replays a chunk blindly, so one is offered only if it ends before the next plan is due.
        # A head leaves none queued, because it needs each step's observation.
        more = behavior.chunk_size(request) - 1
        for (player, seen), made in zip(pairs, moves, strict=True):
            made += [player.move(seen) for _ in range(more if more <= player.queued else 0)]
        actions = np.array([[move.action for move in made] for made in moves])
        actions = actions if batched else actions[0]
        reply = {behavior.ACTION: actions[..., 0, :]}
        return reply | {behavior.ACTION_CHUNK: actions} if len(moves[0]) > 1 else reply


PROTOCOLS = {"openpi": OpenPIConnection, "behavior": BehaviorConnection}


def open_server(planner: ChunkPolicy, protocol: str, host: str, port: int, serving: Serving | None = None) -> Server:
    """Compiles the model, then listens. Call `serve_forever` on the result."""
    serving = serving or Serving()
    if missing := set(planner.specs.camera_names) - set(serving.mapping.fitted(planner.specs).camera_names):
        raise PolicyUnusable(f"The key mapping '{serving.mapping.name}' has no key for the camera {min(missing)}.")
    if problem := serving.schedule.problem(planner.horizon, planner.execute):
        raise PolicyUnusable(problem)
    if serving.schedule.mode == GUIDED and not planner.takes_guide:
        raise PolicyUnusable(f"This policy has no {GUIDED}: only Rollyard's flow policy has.")
    talk = CorrectedConnection if serving.correction and protocol == "openpi" else PROTOCOLS[protocol]
    planner.infer_episode(lambda: [blank_observation(planner.specs)], int)

    @contextmanager
    def conversation() -> Iterator[OpenPIConnection]:
        with serving.turn(), planner.for_one_client() as own:
            yield talk(own, serving)

    return websocket_server.listen(conversation, host, port, serving.api_key)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a checkpoint folder in the OpenPI protocol, on loopback.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    parser.add_argument("--batch", type=int, default=1, help="the most requests to compute together")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s policy server: %(message)s")
    model = load_model(args.checkpoint)
    planner = BatchedChunkPolicy(model, args.batch) if args.batch > 1 else model
    websocket_server.announce_and_serve(open_server(planner, "openpi", websocket_server.LOOPBACK, args.port))


if __name__ == "__main__":
    main()
