"""A benchmark's own prompts, in place of those that its simulator gives."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollyard.env import protocol
from simulators.client import EnvClient, Frame, Start

PROMPTS = "prompts"  # in an episode's conditions: a hash of all the benchmark's, if it has any


class PromptedClient(EnvClient):
    """A task's prompt holds for its whole episode, even where the simulator would change its own."""

    def __init__(self, url: str, prompts: Mapping[str, str], **options: Any) -> None:
        super().__init__(url, **options)
        self._prompts, self._replaced = prompts, False
        digest = hashlib.sha256(json.dumps(prompts, sort_keys=True).encode()).hexdigest()[:12]
        self._conditions = {PROMPTS: digest} if prompts else {}

    def tasks(self) -> list[dict[str, Any]]:
        own = {task: {protocol.PROMPT: prompt} for task, prompt in self._prompts.items()}
        return [record | own.get(record[protocol.NAME], {}) for record in super().tasks()]

    def reset(self, token: dict[str, Any]) -> Start:
        start, task = super().reset(token), token.get(protocol.TASK, "")
        self._replaced = task in self._prompts
        prompt, conditions = self._prompts.get(task, start.prompt), start.conditions | self._conditions
        return replace(start, prompt=prompt, conditions=conditions, frame=self._prompted(start.frame))

    def observe(self, cameras: Sequence[str], *, expert: bool = False) -> Frame:
        return self._prompted(super().observe(cameras, expert=expert))

    def step(self, actions: np.ndarray, cameras: Sequence[str] = (), *, expert: bool = False) -> list[Frame]:
        return [self._prompted(frame) for frame in super().step(actions, cameras, expert=expert)]

    def _prompted(self, frame: Frame) -> Frame:
        return replace(frame, prompt=None) if self._replaced else frame
