"""The client's side of each policy protocol. A client turns one request into one checked chunk."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Literal

import msgpack
import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from policies.base import Chunk, ConnectionLost
from policies.checks import CAMERAS, Check
from policies.serving import behavior, replies, vla_eval
from policies.serving.link import Link
from policies.serving.metadata import Metadata, storable
from rollyard import codec
from rollyard.policy import openpi
from rollyard.policy.mapping import ObservationMapping
from rollyard.policy.observation import Observation
from rollyard.policy.traits import LONGEST_HISTORY
from rollyard.specs import Specs

ProtocolName = Literal["openpi", "behavior", "behavior_2026", "vla_eval"]


class ServerMetadata(BaseModel):
    """What a server says under `rollyard` in its metadata. By default it promises to be stateless and repeatable."""

    horizon: PositiveInt | None = None
    execute: PositiveInt | None = None
    specs: Specs | None = None
    camera_keys: dict[str, str] | None = None
    mapping: ObservationMapping | None = None  # where it is not Rollyard's own
    no_latents: str = ""  # why it cannot give prefix_z
    cameras_needed: tuple[str, ...] = ()  # request keys, for a server that would mask a missing camera
    takes_guide: bool = False
    batch: PositiveInt = 1  # above 1, results vary in their last bits with who else is asking
    repeatable: bool = True  # an episode is a function of its observations and noise keys
    stateful: bool = False  # a connection remembers its episode, and forgets it at step 0
    connections: PositiveInt | None = None  # episodes that it takes at once; None is any number
    history: int | None = Field(None, ge=1, le=LONGEST_HISTORY)  # it wants the observations of this many steps


class Client(ABC):
    title: str
    schedules_itself = False  # the server keeps the chunks, and hands out single actions
    rollyard_metadata: ServerMetadata | None = None

    def __init__(self, link: Link) -> None:
        self.link = link
        self.metadata: Metadata = {}  # from the latest connection

    def connect(self) -> None:
        self.link.close()
        self.link.open(self.title, self._read_metadata, self._hello())

    def check_requests(self, mapping: ObservationMapping, specs: Specs) -> list[Check]:
        """Whether the server gets what its metadata asks for."""
        needed = self.rollyard_metadata.cameras_needed if self.rollyard_metadata else ()
        sent = ["/".join(each.key) for each in mapping.cameras]
        if missing := [key for key in needed if key not in sent]:
            given = ", ".join(sent) or "no camera"
            return [Check(CAMERAS, "mismatch", f"The policy needs {', '.join(missing)}; it would get {given}.")]
        return [Check(CAMERAS, "ok", f"The policy gets {', '.join(needed)}.")] if needed else []

    def begin(self, task: str, prompt: str) -> None:  # noqa: B027 (optional)
        """Before an episode's first request."""

    def end(self) -> None:  # noqa: B027 (optional)
        """After an episode's last reply."""

    @abstractmethod
    def ask(self, request: dict[str, Any], seen: Observation, noise_key: int, *sizes: int) -> Chunk:
        """`request` is `seen` in the server's keys. The reply's actions must have one of these `sizes`."""

    def _hello(self) -> bytes | None:
        return None

    def _read_metadata(self, frame: bytes | str) -> None:
        sent = codec.decode(frame)
        self.metadata, ours = storable(sent, self.link.without_key), sent.get(openpi.ROLLYARD)
        self.rollyard_metadata = None if ours is None else ServerMetadata.model_validate(ours)

    def _exchange(self, request: dict[str, Any], seen: Observation, noise_key: int) -> dict[str, Any]:
        options: dict[str, Any] = {openpi.NOISE_KEY: noise_key, openpi.LATENTS: True, openpi.STEP: seen.step}
        if seen.guide:
            options[openpi.GUIDE] = vars(seen.guide)
        ours = {openpi.ROLLYARD: options | request.get(openpi.ROLLYARD, {})} if self.rollyard_metadata else {}
        # An external server does not say which encoding it reads, and would take the other's arrays for maps.
        return self.link.ask(codec.encode(request | ours, either_encoding=not ours), codec.decode)


class OpenPIClient(Client):
    title = "OpenPI"

    def ask(self, request: dict[str, Any], seen: Observation, noise_key: int, *sizes: int) -> Chunk:
        reply = self._exchange(request, seen, noise_key)
        return Chunk(replies.chunk(reply, *sizes), replies.extras(reply))


class BehaviorClient(Client):
    title = "BEHAVIOR"
    schedules_itself = True

    def begin(self, task: str, prompt: str) -> None:
        self.link.tell(codec.encode({behavior.RESET: True}))

    def ask(self, request: dict[str, Any], seen: Observation, noise_key: int, *sizes: int) -> Chunk:
        prompt = {openpi.PROMPT: seen.prompt} if self.rollyard_metadata else {}  # the protocol itself has none
        reply = self._exchange(self._framed({**seen.extras, **request}) | prompt, seen, noise_key)
        return Chunk(replies.single_action(reply, behavior.ACTION, *sizes), replies.extras(reply))

    def _framed(self, request: dict[str, Any]) -> dict[str, Any]:
        return request


class Behavior2026Client(BehaviorClient):
    def _framed(self, request: dict[str, Any]) -> dict[str, Any]:
        return {key: value[None] if isinstance(value, np.ndarray) else value for key, value in request.items()}


class VlaEvalClient(Client):
    title = "vla-eval"
    schedules_itself = True
    _PROTOCOL_VERSION = 1
    _sent = 0
    _steps = 0

    def check_requests(self, mapping: ObservationMapping, specs: Specs) -> list[Check]:
        return vla_eval.check_requests(self.metadata, mapping, specs)

    def end(self) -> None:
        with suppress(ConnectionLost):  # it has answered everything, and a lost connection ends the episode for it too
            self.link.tell(self._message("episode_end", {"metrics": {}, "steps": self._steps}))

    def begin(self, task: str, prompt: str) -> None:
        self.link.tell(self._message("episode_start", {"task": {"name": prompt, "task": task}}))
        self._steps = 0

    def ask(self, request: dict[str, Any], seen: Observation, noise_key: int, *sizes: int) -> Chunk:
        reply = self.link.ask(self._message("observation", request), _decode_vla_eval)
        self._steps = seen.step + 1
        if reply.get("type") == "error":
            raise self.link.failure(f"failed: {reply['payload'].get('error')}")
        if (reply.get("type"), reply.get("seq")) != ("action", self._sent):
            raise self.link.failure(f"answered request {self._sent} with {reply.get('type')} {reply.get('seq')}")
        return Chunk(replies.chunk(reply["payload"], *sizes))

    def _hello(self) -> bytes:
        self._sent = 0
        return self._message("hello", {"harness_version": "rollyard", "protocol_version": self._PROTOCOL_VERSION})

    def _read_metadata(self, frame: bytes | str) -> None:
        hello = _decode_vla_eval(frame)
        if hello.get("type") != "hello" or hello["payload"].get("protocol_version") != self._PROTOCOL_VERSION:
            raise ValueError(f"expected a hello of protocol version {self._PROTOCOL_VERSION}, got {str(hello)[:200]}")
        self.metadata = storable(hello["payload"], self.link.without_key)

    def _message(self, kind: str, payload: dict[str, Any]) -> bytes:
        self._sent += 1
        message = {"type": kind, "payload": payload, "seq": self._sent, "timestamp": time.time()}
        return msgpack.packb(message, default=_pack_vla_eval)


CLIENTS: dict[str, type[Client]] = {
    "openpi": OpenPIClient,
    "behavior": BehaviorClient,
    "behavior_2026": Behavior2026Client,
    "vla_eval": VlaEvalClient,
}


def _pack_vla_eval(array: np.ndarray) -> dict[str, Any]:
    """Its markers are text. Frames go as plain arrays, which saves both sides the PNG encoding."""
    return {"__ndarray__": True, "data": array.tobytes(), "dtype": array.dtype.str, "shape": array.shape}


def _decode_vla_eval(frame: bytes | str) -> dict[str, Any]:
    message = codec.decode(frame)
    if not isinstance(payload := message.get("payload"), dict):
        raise codec.CodecError(f"the message has no payload, only {list(message)[:10]}")
    actions = payload.get(openpi.ACTIONS)
    if isinstance(actions, dict) and "__ndarray__" in actions:
        payload[openpi.ACTIONS] = codec.decode_array(actions.get("data"), actions.get("dtype"), actions.get("shape"))
    return message
