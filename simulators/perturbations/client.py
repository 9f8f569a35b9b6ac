"""The client of the env protocol that applies a token's factors to what comes back from any simulator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rollyard.env import protocol
from simulators.client import EnvClient, Frame, SimulatorError, Start
from simulators.perturbations import tokens
from simulators.perturbations.effect import Effect
from simulators.perturbations.factor import CAMERA, INSTRUCTION, STATE, BadCondition, Input
from simulators.perturbations.paraphrasing import plain
from simulators.prompted import PromptedClient


class PerturbedClient(PromptedClient):
    """It changes no action by itself, so that a replay can send the executed ones."""

    benchmark_tasks: Sequence[str] = ()  # from which another task's instruction is taken first
    _episode: "_Episode | None" = None  # None while nothing is changed on this side

    def reset(self, token: dict[str, Any]) -> Start:
        self._episode = None
        try:
            effects, token = tokens.effects_of(token), tokens.for_simulator(token)
            for effect in effects:
                effect.prepare(_OtherEpisodes(self, token))
            start = super().reset(token)
            stilled = {camera for effect in effects for camera in effect.stilled(start.specs.camera_names)}
        except BadCondition as error:
            raise SimulatorError(f"The episode cannot be perturbed. {str(error).rstrip('.')}.") from error
        if not effects:
            return start
        self._episode = _Episode(effects, start, super().observe(sorted(stilled)).images if stilled else {})
        return replace(start, prompt=self._episode.prompt(start.prompt), frame=self._episode.shown(start.frame, ()))

    def observe(self, cameras: Sequence[str], *, expert: bool = False) -> Frame:
        if (episode := self._episode) is None:
            return super().observe(cameras, expert=expert)
        return episode.shown(super().observe(episode.live(cameras), expert=expert), cameras)

    def step(self, actions: np.ndarray, cameras: Sequence[str] = (), *, expert: bool = False) -> list[Frame]:
        if (episode := self._episode) is None:
            return super().step(actions, cameras, expert=expert)
        *earlier, last = super().step(actions, episode.live(cameras), expert=expert)
        return [*(episode.advanced(frame, ()) for frame in earlier), episode.advanced(last, cameras)]

    def disturbed(self, actions: np.ndarray) -> np.ndarray | None:
        return self._episode.disturbed(actions) if self._episode else None

    @property
    def altered(self) -> set[Input]:
        """The inputs whose latest value is not the true one. A camera that is no longer rendered counts as such."""
        return {each for each, differs in self._episode.differs.items() if differs} if self._episode else set()


@dataclass
class _Episode:
    effects: Sequence[Effect]
    start: Start
    stills: Mapping[str, np.ndarray]  # the first frame of each camera that is not rendered again
    step: int = 0
    differs: dict[Input, bool] = field(default_factory=dict)  # from the truth, when it was last shown

    def live(self, cameras: Sequence[str]) -> list[str]:
        return [camera for camera in cameras if camera not in self.stills]

    def advanced(self, frame: Frame, cameras: Sequence[str]) -> Frame:
        self.step += 1
        return self.shown(frame, cameras)

    def shown(self, frame: Frame, cameras: Sequence[str]) -> Frame:
        state, rendered = frame.state, {**frame.images, **self.stills}
        for effect in self.effects:
            state = _like(state, effect.state(state, self.step), effect)
        images = {camera: self._image(rendered[camera], camera) for camera in cameras}
        self.differs[Input(STATE)] = not np.array_equal(state, frame.state)
        for camera, pixels in images.items():
            stale = camera in self.stills and self.step > 0
            self.differs[Input(CAMERA, camera)] = stale or not np.array_equal(pixels, rendered[camera])
        prompt = None if frame.prompt is None else self.prompt(frame.prompt)
        return replace(frame, state=state, images=images, prompt=prompt)

    def prompt(self, true: str) -> str:
        prompt = true
        for effect in self.effects:
            prompt = effect.prompt(prompt)
        self.differs[Input(INSTRUCTION)] = prompt != true
        return prompt

    def disturbed(self, actions: np.ndarray) -> np.ndarray | None:
        if not (acting := [effect for effect in self.effects if type(effect).action is not Effect.action]):
            return None
        spec = self.start.specs.action
        for effect in acting:
            changed = [effect.action(action, spec, step) for step, action in enumerate(actions, self.step)]
            actions = _like(actions, np.array(changed), effect)
        return actions

    def _image(self, pixels: np.ndarray, camera: str) -> np.ndarray:
        for effect in self.effects:
            pixels = _like(pixels, effect.image(pixels, camera, self.step), effect)
        return pixels


def _like(original: np.ndarray, changed: np.ndarray, effect: Effect) -> np.ndarray:
    if changed.shape != original.shape or (original.dtype == np.uint8 and changed.dtype != np.uint8):
        unlike = f"{changed.dtype} of shape {changed.shape} for {original.dtype} of shape {original.shape}"
        raise SimulatorError(f"The factor {effect.factor} gave {unlike}.")
    return changed.astype(original.dtype, copy=False)


@dataclass
class _OtherEpisodes:
    env: PerturbedClient
    token: dict[str, Any]  # of the episode that is about to begin, as its simulator gets it

    def frames_of_another_episode(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        other = self.token | {protocol.SEED: int(random.integers(2**63))}
        if (index := other.get(protocol.FIXED_START)) is not None:  # where the published states ignore the seed
            other[protocol.FIXED_START] = index - 1 if index else 1
        return self.env.observe(self.env.reset(other).specs.camera_names).images

    def other_instructions(self, random: np.random.Generator) -> Iterator[str]:
        """A task with its simulator's instruction in common with this one asks the same, whatever its prompt says."""
        own, given, original = (
            self.token[protocol.TASK],
            _prompts(self.env.tasks()),
            _prompts(EnvClient.tasks(self.env)),
        )
        same = {plain(text) for text in (self._instruction(own, given), original.get(own)) if text}
        others = sorted(given.keys() - {own})
        shuffled = [others[place] for place in random.permutation(len(others))]
        for task in sorted(shuffled, key=lambda task: task not in self.env.benchmark_tasks):
            text = self._instruction(task, given)
            if text.strip() and same.isdisjoint([plain(text), plain(original.get(task) or text)]):
                yield text

    def _instruction(self, task: str, listed: Mapping[str, str | None]) -> str:
        """A member's environment tells it only at a reset."""
        return listed.get(task) or self.env.reset(self.token | {protocol.TASK: task}).prompt


def _prompts(records: Sequence[Mapping[str, Any]]) -> dict[str, str | None]:
    return {record[protocol.NAME]: record.get(protocol.PROMPT) for record in records}
