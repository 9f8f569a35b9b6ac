"""Turns a source's episodes into recordings that share their specs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import numpy as np

from episodes.formats import key_choice
from episodes.formats.key_choice import Choice
from episodes.formats.read_rollyard import copy_recording, read_recording
from episodes.formats.sources import Source, SourceEpisode, SourceError, Warnings
from episodes.recorder import Recorder
from rollyard.recording import EpisodeInfo, upright_rgb
from rollyard.specs import MAX_STEPS, CameraSpec, Specs

Imported = Iterator[tuple[Path, EpisodeInfo]]

_TASK_LENGTH = 200


class _LeftOut(Exception):
    """Says why an episode does not fit."""


def copy_recordings(folders: Sequence[Path], target: Path, warnings: Warnings) -> Imported:
    specs = None
    for number, folder in enumerate(folders):
        original = read_recording(folder)
        if original.info.outcome == "error" or original.info.steps < 1:
            warnings.about(folder.name, "Left out, for an error or no steps")
        elif original.info.specs != (specs := specs or original.info.specs):
            warnings.about(folder.name, "Left out, for other cameras, state, actions or rate than the first episode's")
        else:
            _require_length(folder.name, original.info.steps)
            yield target / f"{number:06}", copy_recording(original, target / f"{number:06}")


class Converter:
    def __init__(self, source: Source, choice: Choice, default_task: str) -> None:
        self._source, self._choice, self._default_task = source, choice, default_task
        self._warnings, self._cameras = source.warnings, key_choice.camera_names(source, choice.cameras)
        self._specs: Specs | None = None  # the first episode's

    def convert(self, target: Path) -> Imported:
        with closing(self._source.episodes()) as episodes:
            for number, episode in enumerate(episodes):
                try:
                    yield target / f"{number:06}", self._record(episode, target / f"{number:06}")
                except _LeftOut as reason:
                    self._warnings.about(episode.label, f"Left out, for {reason}")

    def _record(self, episode: SourceEpisode, folder: Path) -> EpisodeInfo:
        actions, states = self._actions_and_states(episode)
        rewards = _per_step(episode, self._source.reward_key, len(actions))
        sim_states = _per_step(episode, self._source.sim_state_key, len(states))
        with ExitStack() as opened:
            streams, sizes = {}, {}
            for key in self._cameras:
                frames = episode.frames(key)
                streams[key], sizes[key] = _peek(opened.enter_context(closing(frames)) if frames else iter(()), key)
            recorder = Recorder(folder, self._shared_specs(sizes))
            short = set()
            for step, state in enumerate(states):
                recorder.add_observation(state, None if sim_states is None else sim_states[step])
                for key, stream in streams.items():
                    pixels = next(stream, None)
                    if pixels is None:
                        if step < len(actions):  # the final observation may lack its frame
                            short.add(key)
                    elif pixels.shape[:2] != sizes[key]:
                        raise SourceError(f"Cannot read {key} in {episode.label}: its frames change size.")
                    else:
                        recorder.add_frames(
                            {self._cameras[key]: upright_rgb(pixels, self._choice.orientation, self._choice.channels)}
                        )
                if step < len(actions):
                    recorder.add_action(actions[step], reward=None if rewards is None else float(rewards[step, 0]))
        for key in sorted(short):
            self._warnings.about(episode.label, f"Some steps have no frame of {key}")
        return recorder.finish(self._describe(episode))

    def _actions_and_states(self, episode: SourceEpisode) -> tuple[np.ndarray, np.ndarray]:
        """The states may have one row more: the final observation."""
        actions = [self._vector(episode, key) for key in self._choice.action]
        states = [self._vector(episode, key) for key in self._choice.state]
        steps = min(map(len, (*actions, *states)))
        if not steps:
            raise _LeftOut("having no steps")
        _require_length(episode.label, steps)
        if any(len(part) > steps for part in actions) or any(len(part) > steps + 1 for part in states):
            self._warnings.about(episode.label, "Cut to the shortest of its keys, which differ in length")
        rows = steps + 1 if states and all(len(part) > steps for part in states) else steps
        empty = np.zeros((rows, 0), np.float32)
        return np.hstack([part[:steps] for part in actions]), np.hstack([empty, *(part[:rows] for part in states)])

    def _vector(self, episode: SourceEpisode, key: str) -> np.ndarray:
        values, size = episode.vector(key), self._source.keys[key].size
        if values is None or values.dtype.kind not in "fiub":
            raise _LeftOut(f"having no {key}")
        if len(values) and values.shape[1] != size:
            raise _LeftOut(f"{key} having {values.shape[1]} values where the first episode's has {size}")
        with np.errstate(over="ignore"):  # what overflows is flagged as not finite
            return values.astype(np.float32)

    def _shared_specs(self, sizes: dict[str, tuple[int, ...]]) -> Specs:
        cameras = tuple(
            CameraSpec(name=self._cameras[key], height=height, width=width) for key, (height, width) in sizes.items()
        )
        self._specs = self._specs or Specs(
            cameras=cameras,
            state=key_choice.vector_spec(self._source, self._choice.state),
            action=key_choice.vector_spec(self._source, self._choice.action),
            control_dt=1 / self._choice.rate,
        )
        if cameras != self._specs.cameras:
            raise _LeftOut("frames of another size than the first episode's")
        return self._specs

    def _describe(self, episode: SourceEpisode) -> EpisodeInfo:
        key = self._choice.prompt_key
        texts = list(dict.fromkeys(filter(None, episode.texts(key) if key in self._source.keys else ())))
        if len(texts) > 1:
            self._warnings.about(episode.label, "The prompt changes on the way, and the first is kept")
        prompt = texts[0] if texts else self._choice.prompt
        if not prompt:
            self._warnings.about(episode.label, "Without a prompt")
        task = " ".join((episode.task or prompt).replace("\0", " ").split()) or self._default_task
        return EpisodeInfo(
            task=task[:_TASK_LENGTH],
            prompt=prompt,
            outcome=episode.outcome,
            lossy_frames=episode.lossy,
            source={"format": self._source.title, "episode": episode.label, **asdict(self._choice)},
        )


def _require_length(label: str, steps: int) -> None:
    if steps > MAX_STEPS:
        raise SourceError(f"{label} has {steps:,} steps, and an episode may have at most {MAX_STEPS:,}. Split it.")


def _per_step(episode: SourceEpisode, key: str, rows: int) -> np.ndarray | None:
    """An optional column, or None unless it covers the whole episode."""
    values = episode.vector(key) if key else None
    return values if values is not None and len(values) >= rows and values.size else None


def _peek(frames: Iterator[np.ndarray | None], key: str) -> tuple[Iterator[np.ndarray | None], tuple[int, ...]]:
    """The same frames, and their (height, width)."""
    for absent, pixels in enumerate(frames):
        if pixels is not None and pixels.size:
            return chain([None] * absent, [pixels], frames), pixels.shape[:2]
    raise _LeftOut(f"having no frames of {key}")
