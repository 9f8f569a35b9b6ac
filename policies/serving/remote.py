"""Policies that ask a policy server, whether Rollyard's own or an external one."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from functools import partial

from policies.base import (
    MAX_ACTION_HORIZON,
    STARTS_PER_EPISODE,
    Chunk,
    ChunkPolicy,
    ConnectionLost,
    Policy,
    PolicyUnusable,
    Session,
    blank_observation,
)
from policies.checks import CAMERAS, Check, Waiver
from policies.chunking import GUIDED, ChunkSession, Schedule
from policies.serving.clients import CLIENTS, ServerMetadata
from policies.serving.history import HistorySession
from policies.serving.layouts import OWN
from policies.serving.link import Dialling, Link
from policies.serving.metadata import Metadata
from rollyard.keys import EpisodeKey
from rollyard.policy import openpi
from rollyard.policy.mapping import CameraKey, MappingError, ObservationMapping
from rollyard.policy.observation import Observation
from rollyard.specs import Specs, VectorSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """A server, and what is known of it beyond its own metadata."""

    url: str
    protocol: str = "openpi"
    mapping: ObservationMapping = OWN
    specs: Specs | None = None  # of its training data
    api_key: str = field(default="", repr=False)
    key_parameter: str | None = None  # the query parameter that carries the key, in place of a header
    stateless: bool = False  # as its owner declares
    known_alive: bool = False  # it answered a moment ago, so silence means that it is busy or restarting
    has_died: Callable[[], bool] = lambda: False
    waiver: Waiver = field(default_factory=Waiver)
    title: str = ""  # what messages call it, in place of its address
    dialling: Dialling | None = None
    # Gets the metadata of every connection, and its `rollyard` field if it has one. It may raise PolicyUnusable.
    on_metadata: Callable[[Metadata, ServerMetadata | None], None] = lambda metadata, ours: None


class RemotePolicy(Policy):
    """A server without Rollyard's metadata may keep state, so each episode gets a connection of its own."""

    def __init__(self, endpoint: Endpoint, schedule: Schedule | None = None, timeout: float = 120.0) -> None:
        """Connects at once. `timeout` is the seconds that one reply may take."""
        self._endpoint, self._schedule = endpoint, schedule or Schedule()
        self.asks_for_latents = True  # in its sessions, so that they are recorded
        link = Link(
            endpoint.url, timeout, endpoint.api_key, endpoint.known_alive, endpoint.has_died, endpoint.key_parameter
        )
        link.title, link.dialling = endpoint.title or link.title, endpoint.dialling
        self._client = CLIENTS[endpoint.protocol](link)
        self._connect()
        self.batch = self.rollyard_metadata.batch if self.rollyard_metadata else 1
        self.repeatable = bool(self.rollyard_metadata and self.rollyard_metadata.repeatable and self.batch == 1)

    @property
    def rollyard_metadata(self) -> ServerMetadata | None:
        return self._client.rollyard_metadata

    @property
    def trained(self) -> Specs | None:
        return (self.rollyard_metadata and self.rollyard_metadata.specs) or self._endpoint.specs

    @property
    def names_its_keys(self) -> bool:
        return self.rollyard_metadata is not None and self.rollyard_metadata.specs is not None

    @property
    def mapping(self) -> ObservationMapping:
        if not ((metadata := self.rollyard_metadata) and self.names_its_keys):
            return (metadata and metadata.mapping) or self._endpoint.mapping
        cameras = tuple(CameraKey(key=(key,), camera=name) for name, key in (metadata.camera_keys or {}).items())
        return metadata.mapping or OWN.model_copy(update={"cameras": cameras, "other_cameras": None})

    @property
    def history(self) -> int:
        return (self.rollyard_metadata and self.rollyard_metadata.history) or 1

    @property
    def usual_execute(self) -> int | None:
        if self._client.schedules_itself:
            return None
        return (self.rollyard_metadata and self.rollyard_metadata.execute) or self.mapping.execute

    def mapping_for(self, specs: Specs) -> ObservationMapping:
        """Raises PolicyUnusable if the policy cannot run on these."""
        trained = self.trained
        if trained and (problems := spec_mismatches(trained, specs, cameras=self.names_its_keys)):
            raise PolicyUnusable(f"The policy does not fit this benchmark. {' '.join(problems)}")
        try:
            mapping = self.mapping.fitted(specs, trained)
        except MappingError as error:
            raise PolicyUnusable(str(error)) from error
        if objections := self._endpoint.waiver.objections(self.check_requests(specs)):
            raise PolicyUnusable(f"The policy does not fit this benchmark. {' '.join(objections)}")
        return mapping

    def check_requests(self, specs: Specs) -> list[Check]:
        checks = self._client.check_requests(self.mapping.fitted(specs, self.trained), specs)
        # Known training data say which cameras it needs. Any other was masked in training too.
        return [each for each in checks if not (self.trained and each.name == CAMERAS)]

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        self.begin_episode()
        mapping = self.mapping_for(specs)
        if self._schedule.mode == GUIDED and not (self.rollyard_metadata and self.rollyard_metadata.takes_guide):
            raise PolicyUnusable(f"This policy has no {GUIDED}: only Rollyard's flow policy has.")

        def infer_chunk(seen: Observation) -> Chunk:
            if seen.step == 0:
                self._client.begin(key.task, seen.prompt)
            return self.ask(mapping, specs.action, seen, key.noise_key(seen.step), self.asks_for_latents)

        session = ChunkSession(infer_chunk, mapping.camera_names, specs.action, self._schedule, self.usual_execute)
        return HistorySession(session, self.history) if self.history > 1 else session

    def begin_episode(self) -> None:
        link = self._client.link
        if not (link.is_open if self.rollyard_metadata else link.is_fresh):
            self._connect()

    def ask(
        self, mapping: ObservationMapping, action: VectorSpec, seen: Observation, noise_key: int, latents: bool = True
    ) -> Chunk:
        request = mapping.pack(seen)
        if self.rollyard_metadata and self.rollyard_metadata.stateful:
            earlier = {openpi.EARLIER: list(map(mapping.pack, seen.earlier))}
            request[openpi.ROLLYARD] = earlier if seen.step else {openpi.ACTION_NAMES: action.names}
        if self.rollyard_metadata and not latents:  # they cost some models a second pass
            request.setdefault(openpi.ROLLYARD, {})[openpi.LATENTS] = False
        chunk = self._client.ask(request, seen, noise_key, *mapping.reply_sizes(action.size))
        return replace(chunk, actions=mapping.actions(chunk.actions, action.size))

    def end_episode(self) -> None:
        self._client.link.expect_silence(linger=not self.rollyard_metadata)
        self._client.end()
        if not self.rollyard_metadata:
            self.close()

    def close(self) -> None:
        self._client.link.close()

    def _connect(self) -> None:
        self._client.connect()
        try:
            self._endpoint.on_metadata(self._client.metadata, self.rollyard_metadata)
        except BaseException:
            self.close()
            raise


class RemoteChunkPolicy(ChunkPolicy):
    """An OpenPI server's chunks, for observations of these specs. Step 0 begins an episode. Close it after use."""

    def __init__(self, endpoint: Endpoint, specs: Specs, horizon: int | None = None) -> None:
        if CLIENTS[endpoint.protocol].schedules_itself:
            raise PolicyUnusable(f"A server in the {endpoint.protocol} protocol gives single actions, and no chunks.")
        self._policy = RemotePolicy(endpoint, timeout=3600)
        if self._policy.history > 1:
            self.close()
            raise PolicyUnusable("This policy looks at a history of steps, which only a rollout can give it.")
        mapping = self._policy.mapping_for(specs)
        cameras = {camera.name: camera for camera in specs.cameras}
        self.specs = specs.model_copy(update={"cameras": tuple(cameras[name] for name in mapping.camera_names)})
        self._ask = partial(self._policy.ask, mapping, specs.action)
        self.horizon = horizon or len(self.infer_episode(lambda: [blank_observation(self.specs)], int)[0].actions)
        if self.horizon > MAX_ACTION_HORIZON:
            raise PolicyUnusable(f"The server's chunks have {self.horizon:,} actions, above {MAX_ACTION_HORIZON:,}.")
        self.execute = 1 if self.horizon == 1 else self._policy.usual_execute or self.horizon
        ours, self.batch = self._policy.rollyard_metadata, self._policy.batch
        self.repeatable = bool(ours and ours.repeatable and not ours.stateful)
        self.may_keep_state = not (self.repeatable or endpoint.stateless)
        self._again = partial(RemoteChunkPolicy, replace(endpoint, known_alive=True), specs, self.horizon)

    def infer_chunk(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        if observation.step == 0:
            self._policy.begin_episode()
        chunk = self._ask(observation, noise_key, latents)
        return chunk if latents else Chunk(chunk.actions)

    def infer_episode(
        self, observations: Callable[[], Iterable[Observation]], noise_key: Callable[[int], int]
    ) -> dict[int, Chunk]:
        def once() -> dict[int, Chunk]:
            self._policy.begin_episode()
            chunks = {seen.step: self._ask(seen, noise_key(seen.step)) for seen in observations()}
            self._policy.end_episode()
            return chunks

        for _ in range(STARTS_PER_EPISODE - 1):
            try:
                return once()
            except ConnectionLost as error:
                logger.warning("%s. The episode starts again.", error)
        return once()

    def for_one_client(self) -> AbstractContextManager[ChunkPolicy]:
        return closing(self._again())

    def close(self) -> None:
        self._policy.close()


def spec_mismatches(trained: Specs, live: Specs, *, cameras: bool = True) -> list[str]:
    """The ways in which a policy trained on `trained` certainly cannot run on `live`."""
    problems = []
    if cameras and (missing := [name for name in trained.camera_names if name not in live.camera_names]):
        problems.append(f"It needs the camera {', '.join(missing)}; the benchmark has {', '.join(live.camera_names)}.")
    for what, theirs, ours in (("state", trained.state, live.state), ("action", trained.action, live.action)):
        if theirs.size != ours.size:
            problems.append(f"Its {what} has {theirs.size} values; the simulator's has {ours.size}.")
    return problems
