"""An external env server behind the Simulator contract, so that ours can add the step limit and specs that it lacks."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException

from rollyard import codec
from rollyard.env import commands, protocol
from rollyard.env.base import Scene, Simulator, Transition
from simulators import resets
from simulators.connecting import open_env
from simulators.resets import listed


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
        self._extended = False  # whether it knows Rollyard's extensions
        self._seen: dict[str, Any] = {}
        self._prompt: str | None = None
        self._truth: dict[str, float] = {}

    @property
    def arm_joints(self) -> int:
        return len(self._seen.get(protocol.JOINT_POS, ()))

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return list(self._records.values())

    def reset(self, token: dict[str, Any]) -> Scene:
        task, seed = resets.task_and_seed(token, self._records, "The env server")
        # Many simulators seed NumPy's legacy generator, which takes 32 bits.
        theirs = self._records[task] | token | {protocol.SEED: seed % 2**32} | json.loads(self._config["token"])
        reply = self._ask({protocol.CMD: protocol.RESET, protocol.TOKEN: theirs, protocol.RENDER: []})
        meta, self._prompt = reply[protocol.META], None
        self._remember(reply)
        self._extended = protocol.SPECS in meta
        specs = dict(meta[protocol.SPECS]) if self._extended else self._guessed_specs(reply[protocol.CONTROL_DT])
        if self._control != protocol.NATIVE:
            specs["action"] = commands.vector_spec(self._control, self.arm_joints)
        elif not self._extended:
            raise ValueError("The env server describes no action space. Choose one of the canonical commands.")
        shown = {camera["name"]: camera for camera in specs["cameras"]}
        specs["cameras"] = [shown[name] for name in self._present(listed(self._config["cameras"]) or shown, shown)]
        if not self._extended or self._config["state"]:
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
        )

    def step(self, action: np.ndarray) -> Transition:
        if self._control == protocol.NATIVE:
            return self._send(action)
        return self.command(commands.from_vector(self._control, action))

    def command(self, command: commands.ArmCommand) -> Transition:
        return self._send(command.as_message())

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        if cameras and self._extended:
            self._seen = self._ask({protocol.CMD: protocol.OBSERVE, protocol.RENDER: list(cameras)})[protocol.OBS]
        state = np.concatenate([np.ravel(self._seen[key]) for key in self._state_keys()]).astype(np.float32)
        others = {key: self._seen[key] for key in (*cameras, protocol.SIM_STATE) if key in self._seen}
        return {protocol.STATE: state, **others}

    def prompt(self) -> str | None:
        return self._prompt

    def truth(self) -> dict[str, float]:
        return self._truth

    def close(self) -> None:
        self._socket.close()

    def _send(self, action: Any) -> Transition:
        reply = self._ask({protocol.CMD: protocol.STEP, protocol.ACTION: action, protocol.RENDER: []})
        self._remember(reply)
        done = bool(reply[protocol.DONE])
        verdict = reply.get(protocol.GOAL_MET, reply.get(protocol.SUCCESS))
        if verdict is None and done and not self._config["done_is_success"]:
            raise ValueError("The env server ended the episode with no verdict. Does done mean success there?")
        goal_met = done if verdict is None else bool(verdict)
        return Transition(goal_met, reply.get(protocol.REWARD, 0.0), terminated=done, score=reply.get(protocol.SCORE))

    def _remember(self, frame: dict[str, Any]) -> None:
        """A new instruction comes in the frame, or from Positronic's servers in a replacement of `meta`."""
        self._seen, self._truth = frame[protocol.OBS], frame.get(protocol.TRUTH) or {}
        if instruction := frame.get(protocol.PROMPT) or (frame.get(protocol.META) or {}).get(protocol.PROMPT):
            self._prompt = str(instruction)

    def _guessed_specs(self, control_dt: float) -> dict[str, Any]:
        pictures = {key: np.shape(value) for key, value in self._seen.items() if np.ndim(value) == 3}
        return {"cameras": resets.camera_specs(pictures), "control_dt": float(control_dt)}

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
        try:
            self._socket.send(codec.encode(request))
            reply = codec.decode(self._socket.recv())  # the worker's deadline ends this process if it hangs
        except (OSError, WebSocketException) as error:
            raise SystemExit(f"Lost the env server at {self._config['url']}: {error}") from error
        if protocol.ERROR in reply:
            raise RuntimeError(f"The env server at {self._config['url']} says: {reply[protocol.ERROR]}")
        return reply
