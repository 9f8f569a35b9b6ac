"""Answers one client's requests, and decides when its episode is over and whether it succeeded."""

from typing import Any

import numpy as np

from rollyard.env import commands, events, protocol
from rollyard.env.base import Scene, Simulator

Message = dict[str, Any]


class RequestHandler:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._scene: Scene | None = None
        self._step_limit = self._steps = 0
        self._rule = protocol.EVER
        self._done = False

    def answer(self, request: Message) -> Message:
        command = request.get(protocol.CMD)
        if command == protocol.TASKS:
            return {protocol.TASKS: self._simulator.tasks(request.get(protocol.SPEC) or {})}
        if command == protocol.RESET:
            return self._reset(request)
        if command == protocol.STEP:
            return self._step(request)
        if command == protocol.OBSERVE:
            return self._observe(request, self._cameras(request))
        if command == protocol.CLOSE:
            return {protocol.OK: True}
        known = ", ".join((protocol.TASKS, protocol.RESET, protocol.STEP, protocol.OBSERVE, protocol.CLOSE))
        raise ValueError(f"unknown command {command!r}; known: {known}")

    @property
    def scene(self) -> Scene:
        if self._scene is None:
            raise RuntimeError("no episode is under way: reset first")
        return self._scene

    def _reset(self, request: Message) -> Message:
        self._scene = None
        token = request.get(protocol.TOKEN)
        if not isinstance(token, dict):
            raise TypeError(f"the reset token must be a map with '{protocol.TASK}' and '{protocol.SEED}'")
        self._rule = token.get(protocol.SUCCESS_RULE, protocol.EVER)
        if self._rule not in (protocol.EVER, protocol.AT_END):
            raise ValueError(f"success_rule must be '{protocol.EVER}' or '{protocol.AT_END}', not {self._rule!r}")
        scene = self._simulator.reset(token)
        if levels := token.get(protocol.PERTURB):
            self._simulator.perturb(levels, token[protocol.PERTURB_SEED])
        step_limit = scene.horizon if token.get(protocol.MAX_STEPS) is None else token[protocol.MAX_STEPS]
        if step_limit is None:
            raise ValueError(f"this task has no step limit of its own: set {protocol.MAX_STEPS}")
        if type(step_limit) is not int or step_limit < 1:
            raise ValueError(f"{protocol.MAX_STEPS} must be a positive whole number, not {step_limit!r}")
        self._scene, self._step_limit, self._steps, self._done = scene, step_limit, 0, False
        rules = {protocol.HORIZON: step_limit, protocol.SUCCESS_RULE: self._rule}
        meta = {
            protocol.PROMPT: scene.prompt,
            protocol.SPECS: scene.specs,
            protocol.START_HASH: scene.start_hash,
            protocol.CONDITIONS: {**scene.conditions, **rules},
            protocol.STAGES: events.checked_stages(scene.stages),
        }
        frame = self._observe(request, self._cameras(request))
        return {**frame, protocol.META: meta, protocol.ROBOT_META: {}, protocol.GOAL_MET: bool(scene.goal_met)}

    def _step(self, request: Message) -> Message:
        cameras = self._cameras(request)
        if self._done:
            raise RuntimeError("the episode is over: reset first")
        several = protocol.ACTIONS in request
        actions: list[np.ndarray | commands.ArmCommand]
        if not several and isinstance(canonical := request.get(protocol.ACTION), dict):
            if not self._simulator.arm_joints:
                size = len(self.scene.specs["action"]["names"])
                raise ValueError(f"this simulator takes no arm commands: an action must be {size} numbers")
            actions = [commands.parse(canonical, self._simulator.arm_joints)]
        else:
            actions = list(self._checked(request[protocol.ACTIONS] if several else [request.get(protocol.ACTION)]))
        frames = []
        for count, action in enumerate(actions, start=1):
            verdict = self._advance(action)
            last = self._done or count == len(actions)
            frames.append({**self._observe(request, cameras if last else []), **verdict})
            if last:
                break
        return {protocol.FRAMES: frames} if several else frames[0]

    def _advance(self, action: np.ndarray | commands.ArmCommand) -> Message:
        simulator = self._simulator
        try:
            result = simulator.step(action) if isinstance(action, np.ndarray) else simulator.command(action)
        except Exception:
            self._scene = None  # its state is unknown now, so only a reset may follow
            raise
        self._steps += 1
        goal_met = bool(result.goal_met)
        ends_here = goal_met and self._rule == protocol.EVER
        self._done = bool(ends_here or result.terminated or self._steps >= self._step_limit)
        success = self._done and goal_met
        began = result.events and events.checked_names(result.events, "events", events.MOST_EVENT_NAMES)
        return {
            protocol.DONE: self._done,
            protocol.SUCCESS: success,
            protocol.GOAL_MET: goal_met,
            protocol.REWARD: float(result.reward),
            protocol.SCORE: float(success if result.score is None else result.score),
            **({protocol.EVENTS: began} if began else {}),
        }

    def _observe(self, request: Message, cameras: list[str]) -> Message:
        frame = {protocol.OBS: self._simulator.observe(cameras), protocol.CONTROL_DT: self.scene.specs["control_dt"]}
        if (prompt := self._simulator.prompt()) is not None:
            frame[protocol.PROMPT] = prompt
        if truth := self._simulator.truth():
            frame[protocol.TRUTH] = truth
        if positions := self._simulator.positions():
            frame[protocol.POSITIONS] = _plain(positions)
        if request.get(protocol.EXPERT):
            frame[protocol.EXPERT_ACTION] = self._simulator.expert_action()
        return frame

    def _cameras(self, request: Message) -> list[str]:
        known = [camera["name"] for camera in self.scene.specs["cameras"]]
        asked = request.get(protocol.RENDER, known)
        if not isinstance(asked, list) or any(name not in known for name in asked):
            raise ValueError(f"cannot render {asked!r}; give a list of these cameras: {', '.join(known)}")
        return asked

    def _checked(self, sent: Any) -> np.ndarray:
        size = len(self.scene.specs["action"]["names"])
        actions = np.asarray(sent)
        if actions.dtype.kind not in "fiu" or actions.ndim != 2 or actions.shape[1] != size or not len(actions):
            raise ValueError(f"an action must be {size} numbers; got {actions.dtype} of shape {actions.shape[1:]}")
        if not np.isfinite(actions).all():
            raise ValueError("the action holds NaN or infinity")
        return actions.astype(np.float32)


def _plain(positions: Any) -> dict[str, list[float]]:
    try:
        return {name: [float(x), float(y), float(z)] for name, (x, y, z) in positions.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"positions must map each name to x, y and z; got {positions!r:.200}") from None
