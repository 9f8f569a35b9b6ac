"""The policy server: `python -m policies.serving.server CHECKPOINT_FOLDER --port N`."""

import argparse
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from websockets.sync.server import Server

from policies.base import Chunk, Observation, Planner, PolicyUnusable, blank_observation
from policies.checkpoint import load_model
from policies.chunking import ChunkSession, Schedule
from policies.serving import behavior, listening, openpi
from policies.serving.clients import Advertisement
from policies.serving.layouts import LAYOUTS, OWN
from policies.serving.mapping import KeyMapping


@dataclass(frozen=True)
class Serving:
    mapping: KeyMapping = OWN  # of the requests
    schedule: Schedule = field(default_factory=Schedule)  # where the server keeps the chunks
    prompt: str | None = None  # for requests that have none
    api_key: str | None = field(default=None, repr=False)


class OpenPIConversation:
    """Each observation is answered with a whole chunk."""

    def __init__(self, planner: Planner, serving: Serving) -> None:
        self._planner, self._serving = planner, serving
        self._mapping = serving.mapping.fitted(planner.specs)
        self._requests = 0

    def greeting(self) -> dict[str, Any]:
        planner, mapping = self._planner, self._mapping
        if not planner.repeatable:
            return {}
        offer = Advertisement(
            specs=planner.specs,
            camera_keys={str(each.camera): "/".join(each.key) for each in mapping.cameras},
            mapping=None if self._serving.mapping == OWN else mapping,
            horizon=planner.horizon,
            execute=planner.execute,
        )
        return {openpi.ROLLYARD: offer.model_dump(mode="json", exclude_defaults=True)}

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        began = time.perf_counter()
        step = (request.get(openpi.ROLLYARD) or {}).get(openpi.STEP, self._requests)
        self._requests += 1
        chunk = self._plan(request, self._observation(self._mapping, request, step))
        return {openpi.ACTIONS: chunk.actions, **chunk.extras, openpi.POLICY_TIMING: listening.timing(began)}

    def _observation(self, mapping: KeyMapping, request: dict[str, Any], step: int) -> Observation:
        prompt = request.get(openpi.PROMPT, self._serving.prompt)
        seen, size = mapping.unpack(request, step, prompt), self._planner.specs.state.size
        if seen.state.shape != (size,) or not np.isfinite(seen.state).all():
            raise ValueError(f"the state must be {size} finite numbers, not {seen.state.size}: {seen.state}")
        return seen

    def _plan(self, request: dict[str, Any], seen: Observation) -> Chunk:
        latents = bool((request.get(openpi.ROLLYARD) or {}).get(openpi.LATENTS))
        return self._planner.plan(seen, listening.noise_key(request), latents=latents)


class BehaviorConversation(OpenPIConversation):
    """Each observation is answered with one action, from a queue of its connection and environment."""

    def __init__(self, planner: Planner, serving: Serving) -> None:
        super().__init__(planner, serving)
        self._players: list[behavior.Player] = []
        self._request: dict[str, Any] = {}

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        if behavior.RESET in request:
            self._players = []
            return None
        self._request = request
        mapping = LAYOUTS["behavior"].fitted(self._planner.specs) if behavior.PROPRIO in request else self._mapping
        parts, batched = behavior.environments(request)
        self._players = self._players or [self._player() for _ in parts]
        if len(parts) != len(self._players):
            raise ValueError(f"the episode began with {len(self._players)} environments; reset to have {len(parts)}")
        pairs = [
            (player, self._observation(mapping, part, 0)) for player, part in zip(self._players, parts, strict=True)
        ]
        moves = [[player.move(seen)] for player, seen in pairs]
        # The client replays a chunk blindly, so one is offered only if it ends before the next plan is due.
        more = behavior.chunk_size(request) - 1
        for (player, seen), made in zip(pairs, moves, strict=True):
            made += [player.move(seen) for _ in range(more if more <= player.queued else 0)]
        actions = np.array([[move.action for move in made] for made in moves])
        actions = actions if batched else actions[0]
        reply = {behavior.ACTION: actions[..., 0, :]}
        return reply | {behavior.ACTION_CHUNK: actions} if len(moves[0]) > 1 else reply

    def _player(self) -> behavior.Player:
        specs, schedule = self._planner.specs, self._serving.schedule

        def plan(seen: Observation) -> Chunk:
            return self._plan(self._request, seen)

        return behavior.Player(ChunkSession(plan, specs.camera_names, specs.action, schedule, self._planner.execute))


PROTOCOLS = {"openpi": OpenPIConversation, "behavior": BehaviorConversation}


def open_server(planner: Planner, protocol: str, host: str, port: int, serving: Serving | None = None) -> Server:
    """Compiles the model, then listens. Call `serve_forever` on the result."""
    serving = serving or Serving()
    if missing := set(planner.specs.camera_names) - set(serving.mapping.fitted(planner.specs).camera_names):
        raise PolicyUnusable(f"The key mapping '{serving.mapping.name}' has no key for the camera {min(missing)}.")
    if problem := serving.schedule.problem(planner.horizon, planner.execute):
        raise PolicyUnusable(problem)
    planner.plan(blank_observation(planner.specs), 0)

    @contextmanager
    def conversation() -> Iterator[OpenPIConversation]:
        with planner.for_one_client() as own:
            yield PROTOCOLS[protocol](own, serving)

    return listening.listen(conversation, host, port, serving.api_key)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a checkpoint folder in the OpenPI protocol, on loopback.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s policy server: %(message)s")
    listening.announce_and_serve(open_server(load_model(args.checkpoint), "openpi", listening.LOOPBACK, args.port))


if __name__ == "__main__":
    main()
