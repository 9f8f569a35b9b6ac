"""An external env server behind the Simulator contract, so that ours can add the step limit and specs that it lacks."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException

from rollyard import codec
from rollyard.env import commands, protocol, resets
from rollyard.env.base import Scene, Simulator, Transition
from rollyard.env.resets import listed
from simulators.connecting import open_env


class Remote(Simulator):
    """Holds one connection for its whole life: Positronic's server takes only one, and exits when it ends."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._control = config, config["control"]
        try:
            self._socket = open_env(config["url"])
        except (OSError, WebSocketException) as error:
            raise SystemExit(f"Cannot reach the env server at {config['url']}: {error}") from error
        found = self._ask({protocol.CMD: protocol.TASKS, protocol.SPEC: json.loads(config["spec"])})[protocol.TASKS]
        self._records = {record[protocol.NAME]: record for record in found}
        if unknown := [name for name in listed(config["tasks"]) if name not in self._records]:
            some = ", ".join(list(self._records)[:20])
            raise SystemExit(f"The env server at {config['url']} has no task '{unknown[0]}'. It has: {some}")
        self._renders_on_demand: bool | None = None  # the first reset finds out
        self._seen: dict[str, Any] = {}
        self._prompt: str | None = None
        self._truth: dict[str, float] = {}
        self._positions: dict[str, Sequence[float]] = {}

    @property
    def arm_joints(self) -> int:
        return len(self._seen.get(protocol.JOINT_POS, ()))

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return list(self._records.values())

    def reset(self, token: dict[str, Any]) -> Scene:
        task, seed = resets.task_and_seed(token, self._records, "The env server")
        # Many simulators seed NumPy's legacy generator, which takes 32 bits.
        theirs = self._records[task] | token | {protocol.SEED: seed % 2**32} | json.loads(self._config["token"])
        reply = self._reset(theirs)
        meta, self._prompt = reply.get(protocol.META) or {}, None
        self._remember(reply)
        specs = {"cameras": resets.camera_specs(_picture_shapes(reply))} | dict(meta.get(protocol.SPECS) or {})
        specs["control_dt"] = specs.get("control_dt") or float(_required(reply, protocol.CONTROL_DT))
        if self._control != protocol.NATIVE:
            specs["action"] = commands.vector_spec(self._control, self.arm_joints)
        elif "action" not in specs:
            if not (size := self._config.get("action_size")):
                advice = "Define the benchmark with an action size, or with one of the arm commands."
                raise ValueError(f"The env server describes no action space. {advice}")
            specs["action"] = {"names": resets.numbered("action", size)}
        shown = {camera["name"]: camera for camera in specs["cameras"]}
        specs["cameras"] = [shown[name] for name in self._present(listed(self._config["cameras"]) or shown, shown)]
        if "state" not in specs or self._config["state"]:
            names = [name for key in self._state_keys() for name in resets.numbered(key, np.size(self._seen[key]))]
            specs["state"] = {"names": names}
        conditions, seconds = meta.get(protocol.CONDITIONS, {}), self._records[task].get(protocol.HORIZON_SECONDS)
        start = [np.asarray(value) for _, value in sorted(self._seen.items())]
        return Scene(
            prompt=str(meta.get(protocol.PROMPT) or self._records[task].get(protocol.PROMPT) or task),
            specs=specs,
            horizon=conditions.get(protocol.HORIZON) or (round(seconds / specs["control_dt"]) if seconds else None),
            start_hash=meta.get(protocol.START_HASH) or resets.hash_of(*start),
            conditions=(conditions or {"simulator": self._config["url"]}) | {"control": self._control},
            goal_met=bool(reply.get(protocol.GOAL_MET)),
            stages=meta.get(protocol.STAGES) or (),
        )

    def step(self, action: np.ndarray) -> Transition:
        if self._control == protocol.NATIVE:
            return self._send(action)
        return self.command(commands.from_vector(self._control, action))

    def command(self, command: commands.ArmCommand) -> Transition:
        return self._send(command.as_message())

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        if cameras and self._renders_on_demand:
            self._seen = self._ask({protocol.CMD: protocol.OBSERVE, protocol.RENDER: list(cameras)})[protocol.OBS]
        state = np.concatenate([np.ravel(self._seen[key]) for key in self._state_keys()]).astype(np.float32)
        keys = [*self._present(cameras, self._seen), *({protocol.SIM_STATE} & set(self._seen))]
        return {protocol.STATE: state, **{key: np.asarray(self._seen[key]) for key in keys}}

    def prompt(self) -> str | None:
        return self._prompt

    def truth(self) -> dict[str, float]:
        return self._truth

    def positions(self) -> dict[str, Sequence[float]]:
        return self._positions

    def close(self) -> None:
        self._socket.close()

    def _reset(self, token: dict[str, Any]) -> dict[str, Any]:
        request = {protocol.CMD: protocol.RESET, protocol.TOKEN: token}
        reply = self._ask(request | self._rendering)
        if self._renders_on_demand is None:
            self._renders_on_demand = not _picture_shapes(reply) and self._can_observe(reply)
            if not self._renders_on_demand and not _picture_shapes(reply):  # it may have obeyed `render`
                return self._ask(request)
        return reply

    def _can_observe(self, reset: dict[str, Any]) -> bool:
        """Asks only a server that has held back the cameras of its specs. Another may not survive the question."""
        if not ((reset.get(protocol.META) or {}).get(protocol.SPECS) or {}).get("cameras"):
            return False
        return protocol.ERROR not in self._exchange({protocol.CMD: protocol.OBSERVE, protocol.RENDER: []})

    @property
    def _rendering(self) -> dict[str, Any]:
        return {} if self._renders_on_demand is False else {protocol.RENDER: []}

    def _send(self, action: Any) -> Transition:
        reply = self._ask({protocol.CMD: protocol.STEP, protocol.ACTION: action} | self._rendering)
        self._remember(reply)
        done = bool(_required(reply, protocol.DONE))
        verdict = reply.get(protocol.GOAL_MET, reply.get(protocol.SUCCESS))
        if verdict is None and done and not self._config["done_is_success"]:
            raise ValueError("The env server ended the episode with no verdict. Does done mean success there?")
        goal_met = done if verdict is None else bool(verdict)
        reward, score = reply.get(protocol.REWARD, 0.0), reply.get(protocol.SCORE)
        return Transition(goal_met, reward, terminated=done, score=score, events=reply.get(protocol.EVENTS) or ())

    def _remember(self, frame: dict[str, Any]) -> None:
        """A new instruction comes in the frame, or from Positronic's servers in a replacement of `meta`."""
        self._seen, self._truth = _required(frame, protocol.OBS), frame.get(protocol.TRUTH) or {}
        self._positions = frame.get(protocol.POSITIONS) or {}
        if instruction := frame.get(protocol.PROMPT) or (frame.get(protocol.META) or {}).get(protocol.PROMPT):
            self._prompt = str(instruction)

    def _state_keys(self) -> list[str]:
        usual = [protocol.STATE] if protocol.STATE in self._seen else [protocol.JOINT_POS, protocol.GRIP]
        if protocol.SIM_STATE in (keys := listed(self._config["state"]) or usual):
            raise ValueError(f"{protocol.SIM_STATE} is privileged, and cannot be a policy's state")
        return self._present(keys, self._seen)

    @staticmethod
    def _present(keys: Any, known: Any) -> list[str]:
        if missing := [key for key in keys if key not in known]:
            raise ValueError(f"The env server sends no '{missing[0]}', only {', '.join(known)}")
        return list(keys)

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if protocol.ERROR in (reply := self._exchange(request)):
            raise RuntimeError(f"The env server at {self._config['url']} says: {reply[protocol.ERROR]}")
        return reply

    def _exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            self._socket.send(codec.encode(request))
            return codec.decode(self._socket.recv())  # the worker's deadline ends this process if it hangs
        except (OSError, WebSocketException) as error:
            raise SystemExit(f"Lost the env server at {self._config['url']}: {error}") from error


def _picture_shapes(frame: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: np.shape(value) for key, value in _required(frame, protocol.OBS).items() if np.ndim(value) == 3}


def _required(reply: dict[str, Any], key: str) -> Any:
    if key not in reply:
        raise ValueError(f"The env server's reply has no '{key}', only {', '.join(map(str, reply)) or 'nothing'}")
    return reply[key]
