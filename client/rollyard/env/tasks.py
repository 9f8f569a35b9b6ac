"""A user's environments as one simulator, with a task for each."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from websockets.sync.client import ClientConnection

from rollyard import codec
from rollyard.console import say
from rollyard.env import protocol, resets
from rollyard.env.base import Scene, Simulator, Transition
from rollyard.env.handler import RequestHandler
from rollyard.env.trial import CheckedEnv, Task
from rollyard.scrubbing import scrub

_SEEDS = 2**31  # many environments hand theirs to NumPy's legacy generator, or to C
_LONGEST_TRACEBACK = 6000  # characters


class Tasks(Simulator):
    """Holds one environment at a time, since two may share global state."""

    def __init__(self, tasks: Mapping[str, Task], conditions: Mapping[str, Any], *, repeatable: bool) -> None:
        self._tasks, self._conditions, self._repeatable = tasks, conditions, repeatable
        self._current: CheckedEnv | None = None

    def serve(self, connection: ClientConnection) -> None:
        """Answers one worker. The user's exception goes to it with its traceback, and ends only that episode."""
        handler = RequestHandler(self)
        try:
            for frame in connection:
                try:
                    reply = codec.encode(handler.answer(codec.decode(frame)))
                except Exception as error:  # noqa: BLE001 (both ends are told)
                    say(f"An episode ended in an error. {type(error).__name__}: {error}")
                    reply = codec.encode({protocol.ERROR: _traceback_of(error)})
                    self.close()  # its state is unknown, so the next episode gets a new one
                connection.send(reply)
        finally:
            self.close()

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: name, protocol.HORIZON: task.setup.step_limit} for name, task in self._tasks.items()]

    def reset(self, token: dict[str, Any]) -> Scene:
        name, seed = resets.task_and_seed(token, self._tasks, "This environment")
        task = self._tasks[name]
        if self._current is None or self._current.setup is not task.setup:
            self.close()
            self._current = CheckedEnv(task.make_env(), task.setup)
        scene = self._current.reset({protocol.SEED: seed % _SEEDS})
        if unlike := [part for part, spec in scene.specs.items() if spec != task.specs[part]]:
            raise ValueError(f"The {unlike[0]} changed from {task.specs[unlike[0]]} to {scene.specs[unlike[0]]}.")
        can_end_at_once = task.judged_at_reset and token.get(protocol.SUCCESS_RULE) != protocol.AT_END
        return replace(
            scene,
            conditions=dict(self._conditions),
            start_hash=scene.start_hash if self._repeatable else "",  # a leaderboard pairs only equal or unknown ones
            goal_met=can_end_at_once and bool(task.setup.success(self._current.moment)),
        )

    def step(self, action: np.ndarray) -> Transition:
        return self._env.step(action)

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        return self._env.observe(cameras)

    def prompt(self) -> str | None:
        return self._env.prompt()

    def positions(self) -> dict[str, list[float]]:
        return self._env.positions()

    def expert_action(self) -> np.ndarray:
        return self._env.expert_action()

    def close(self) -> None:
        env, self._current = self._current, None
        try:
            if env is not None:
                env.close()
        except Exception:  # noqa: BLE001 (no episode depends on it, and the next ones must still be served)
            say(f"The environment failed to close.\n{traceback.format_exc().strip()}")

    @property
    def _env(self) -> CheckedEnv:
        if self._current is None:
            raise RuntimeError("no episode is under way: reset first")
        return self._current


def _traceback_of(error: Exception) -> str:
    """From the user's first frame on, without secrets, and as text that any database stores."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    text = scrub("".join(traceback.format_exception(type(error), error, frames))).strip().replace("\0", "")
    if len(text) > _LONGEST_TRACEBACK:
        text = f"{text[: _LONGEST_TRACEBACK // 2]} … {text[-_LONGEST_TRACEBACK // 2 :]}"
    return text.encode(errors="replace").decode()
