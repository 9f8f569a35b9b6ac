"""Finds an environment's cameras, state, instruction and success, where its user has not named them."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollyard.env import protocol
from rollyard.env.reporting import Source
from rollyard.env.spaces import Part, as_array, instruction_among, parts_of
from rollyard.env.wrapped import RENDER, Camera, Moment, text_of, unwrapped
from rollyard.errors import RollyardError

Reader = Callable[[Moment], Any]

_SUCCESS_KEYS = ("is_success", "success")
_INSTRUCTION_KEYS = ("instruction", "language_instruction", "prompt", "mission")
_TERMINATED = "terminated"
# What the benchmark judges by, or calls privileged. A goal's position is not among them: many policies need it.
_NOT_FOR_POLICIES = re.compile(
    r"(.*\.)?((is_)?(success|done|terminated|truncated|terminal|last)|rewards?|sim_state|privileged.*)", re.IGNORECASE
)
_LARGEST_GRID = 1024  # numbers in a 2-D or 3-D array that is still taken for state, and not for a depth map
_SMALLEST_SIDE = 16  # pixels of a grey or float picture, which could otherwise be any table of numbers
_ARGUMENTS = ("obs", "env", "info", "reward", "terminated", "truncated")


class Guesser:
    """Each method takes what the user gave, or None, and adds a line to `said` about what it chose."""

    def __init__(self, first: Moment) -> None:
        self._first, self.said = first, dict[str, str]()
        self._parts = list(parts_of(getattr(first.env, "observation_space", None), first.obs))
        self._values = {part.name: as_array(part.of(first.obs)) for part in self._parts}

    def cameras(self, given: Sequence[str] | None) -> dict[str, Camera]:
        if given is None:
            found = [Camera(part) for part in self._parts if self._looks_like_a_picture(part)]
            found = found or ([Camera()] if self._renders() else [])
        else:
            found = [camera for name in given for camera in self._cameras_named(name)]
        cameras, shown = {}, []
        for camera in found:
            name, source = _camera_name(camera.part), camera.part.name if camera.part else "render()"
            pixels = self._values[source] if camera.part else as_array(self._first.env.render())
            scale = _scale(pixels, camera.part.space if camera.part else None)
            if scale is None or not _has_picture_shape(pixels):
                advice = "" if camera.part else ' Make the environment with render_mode="rgb_array".'
                raise RollyardError(f"cameras: {source} gives {_described(pixels)}, which is no picture.{advice}")
            if name in cameras:
                raise RollyardError(f"cameras: two of them would be named '{name}'.")
            cameras[name] = Camera(camera.part, scale)
            height, width, _ = cameras[name].picture(self._first).shape
            shown.append(f"{name} ({width}×{height})")
        hint = ', so there are no videos. render_mode="rgb_array" adds render()' if given is None else ""
        self.say("cameras", ", ".join(shown) or f"none{hint}", guessed=given is None)
        return cameras

    def state(
        self, given: Sequence[str] | None, cameras: Mapping[str, Camera], judged_by: Collection[Any]
    ) -> tuple[list[Part], list[Part]]:
        """The parts that policies see, and the other numbers."""
        numbers = [part for part in self._parts if self._is_vector(part)]
        if given is None:
            chosen = [
                part for part in numbers if not (_NOT_FOR_POLICIES.fullmatch(part.name) or part.name in judged_by)
            ]
        else:
            chosen = [part for name in given for part in self._named("state", name)]
        for part in chosen:
            if self._values[part.name].dtype.kind not in "fiub":
                raise RollyardError(f"state: '{part.name}' holds no numbers.")
        sizes = [f"{part.name} ({len(part.vector(self._first.obs))})" for part in chosen]
        self.say("state", ", ".join(sizes) or "none", guessed=given is None)
        seen = {part.name for part in (*chosen, *(camera.part for camera in cameras.values())) if part}
        if unseen := [name for name, value in self._values.items() if name not in seen and value.dtype.kind != "U"]:
            self.say("hidden from policies", ", ".join(unseen), guessed=given is None)
        return chosen, [part for part in numbers if part.name not in seen]

    def instruction(self, given: str | None, task: str) -> tuple[Reader, str]:
        """Its reader, and where that looks."""
        texts, info = [part for part in self._parts if isinstance(part.of(self._first.obs), str)], self._first.info
        keys = [key for key in (_INSTRUCTION_KEYS if given is None else [given]) if isinstance(info.get(key), str)]
        reader: Reader
        if parts := instruction_among(texts) if given is None else [part for part in texts if part.name == given]:
            reader, source = text_of(parts), " and ".join(f"obs[{part.name!r}]" for part in parts)
        elif keys:
            reader, source = lambda moment: moment.info.get(keys[0]), f"info[{keys[0]!r}]"
        elif given is None:
            reader, source = lambda moment: task, "the task's name"
        elif " " in given:
            reader, source = lambda moment: given, "fixed text"
        else:
            known = ", ".join(part.name for part in texts) or "none"
            raise RollyardError(
                f"prompt: neither the observation nor the info has a text '{given}'. The observation's texts: {known}. "
                "Give a key, or an instruction of several words."
            )
        self.say("instruction", f"{source}, at first {reader(self._first)!r}", guessed=given is None)
        return reader, source

    def success(self, given: Any, info_keys: Collection[str]) -> tuple[Reader | None, str]:
        """Its reader, if it has one, and where that looks. `info_keys` are those of a whole episode."""
        found: tuple[Reader | None, str] = (None, "none")
        if given is None:
            if keys := [key for key in _SUCCESS_KEYS if key in info_keys or key in self._values]:
                found = self._reader("success", keys[0], info_keys)
        elif given is not False:
            found = self._reader("success", given, info_keys)
        hint = ", since the info has no is_success or success" if given is None and not found[0] else ""
        self.say("success", found[1] + hint, guessed=given is None)
        return found

    def score(self, given: Any, info_keys: Collection[str]) -> tuple[Reader | None, str]:
        if given is None:
            return None, "none"
        reader, source = self._reader("score", given, info_keys)
        self.say("score", source)
        return lambda moment: float(reader(moment)), source

    def reported(self, option: str, given: Mapping[str, Source], info_keys: Collection[str]) -> dict[str, Reader]:
        """The readers of `stages`, `events` or `positions`."""
        if given:
            self.say(option, ", ".join(given))
        return {name: self._reader(option, source, info_keys)[0] for name, source in given.items()}

    def say(self, topic: str, text: str, *, guessed: bool = False) -> None:
        self.said[f"{topic} (guessed)" if guessed else topic] = text

    def _reader(self, option: str, given: Any, info_keys: Collection[str]) -> tuple[Reader, str]:
        if callable(given):
            return calling(option, given), "a function"
        if given in info_keys:  # some environments report it only when it holds, or only at the end
            return lambda moment: moment.info.get(given, False), f"info[{given!r}]"
        if parts := [part for part in self._parts if part.name == given]:
            return lambda moment: as_array(parts[0].of(moment.obs)).squeeze(), f"obs[{given!r}]"
        if given == _TERMINATED:
            return lambda moment: moment.terminated, _TERMINATED
        raise RollyardError(
            f"{option}: in a whole episode, neither the info nor the observation had {given!r}. The info had: "
            f"{', '.join(sorted(map(str, info_keys))) or 'nothing'}. "
            f"For a key that is rarely there, give `lambda info: info.get({given!r}, False)`."
        )

    def _named(self, option: str, name: str) -> list[Part]:
        """The name of a nested map stands for all that is in it."""
        if found := [part for part in self._parts if f"{part.name}.".startswith(f"{name}.")]:
            return found
        raise RollyardError(f"{option}: the observation has no '{name}'. It has: {', '.join(self._values)}.")

    def _cameras_named(self, name: str) -> list[Camera]:
        if found := [Camera(part) for part in self._parts if _camera_name(part) == name]:
            return found
        return [Camera()] if name == RENDER else [Camera(part) for part in self._named("cameras", name)]

    def _renders(self) -> bool:
        """Any other render mode might open a window."""
        env = self._first.env
        if hasattr(env, "render_mode"):
            return env.render_mode == "rgb_array"
        return hasattr(env, "render") and _has_picture_shape(as_array(env.render()))

    def _looks_like_a_picture(self, part: Part) -> bool:
        pixels = self._values[part.name]
        if not _has_picture_shape(pixels) or _scale(pixels, part.space) is None:
            return False
        first, middle, last = np.atleast_3d(pixels).shape
        # With four channels first, it is more likely a stack of grey frames than RGBA.
        channels, side = (last, min(first, middle)) if last in (1, 3, 4) else (first % 4, min(middle, last))
        if pixels.dtype == np.uint8:
            return channels >= 3 or (channels == 1 and side >= _SMALLEST_SIDE)
        return channels == 3 and side >= _SMALLEST_SIDE

    def _is_vector(self, part: Part) -> bool:
        value = self._values[part.name]
        is_small = value.ndim < 2 or value.size <= _LARGEST_GRID
        return value.dtype.kind in "fiub" and is_small and not self._looks_like_a_picture(part)


def calling(option: str, function: Callable[..., Any]) -> Reader:
    """Gives a function what its parameters are named after. One of any other name gets the observation."""
    usual = {"observation": "obs", "environment": "env"}
    parameters = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD, each.VAR_POSITIONAL)
    ]
    names = [usual.get(each.name, each.name) for each in parameters if each.default is each.empty]
    if parameters and parameters[-1].kind is parameters[-1].VAR_POSITIONAL and len(names) > 1:
        names.pop()
    names = [name if name in (*_ARGUMENTS, "self") else "obs" for name in names]
    if len(set(names)) < len(names):
        raise RollyardError(f"{option}: name the function's parameters after what they take: {', '.join(_ARGUMENTS)}.")
    return lambda now: function(*(unwrapped(now.env) if name == "self" else getattr(now, name) for name in names))


def _camera_name(part: Part | None) -> str:
    """It becomes a file's name, and a key beside the state's."""
    if part is None or not part.path:
        return "image" if part else RENDER
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", part.name).lstrip("_.-")[:100] or "image"
    return f"{name}_image" if name in (protocol.STATE, protocol.SIM_STATE) else name


def _has_picture_shape(pixels: np.ndarray) -> bool:
    has_channels = pixels.ndim == 3 and not {pixels.shape[0], pixels.shape[2]}.isdisjoint((1, 3, 4))
    return pixels.dtype.kind in "fiu" and (has_channels or pixels.ndim == 2)


def _scale(pixels: np.ndarray, space: Any) -> int | None:
    """255 for values of 0 to 1, 1 for values of 0 to 255, and None for any others."""
    if pixels.dtype == np.uint8:
        return 1
    if pixels.dtype.kind not in "fiu" or not pixels.size:
        return None
    bounds = np.min(getattr(space, "low", -np.inf)), np.max(getattr(space, "high", np.inf))
    low, high = bounds if np.isfinite(bounds).all() else (pixels.min(), pixels.max())
    if not 0 <= low <= high <= 255:
        return None
    return 255 if high <= 1 and pixels.dtype.kind == "f" else 1


def _described(value: np.ndarray) -> str:
    if value.dtype.kind not in "fiu" or not value.size:
        return f"{value.tolist()!r:.50}"
    return f"{value.dtype} of shape {value.shape}, from {value.min():g} to {value.max():g}"
