"""An observation mapping says how cameras, state and prompt are named, resized and oriented in a request."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from rollyard.policy.observation import Observation, resize_with_padding
from rollyard.specs import Frozen, Specs

# One name, or a path through nested maps.
Key = Annotated[
    tuple[str, ...], Field(min_length=1), BeforeValidator(lambda key: [key] if isinstance(key, str) else key)
]

_CAMERA = "{camera}"
_FLIPPED_AXES = {"upright": (), "mirrored": (1,), "upside_down": (0,), "rotated_180": (0, 1)}


class MappingError(ValueError):
    """A benchmark, dataset or request that the mapping does not fit."""


class CameraKey(Frozen):
    key: Key
    camera: str | None = None
    position: NonNegativeInt | None = None  # among the cameras, where they are not called as the mapping says
    optional: bool = False

    @model_validator(mode="after")
    def _names_a_camera(self) -> "CameraKey":
        if self.camera is None and self.position is None:
            raise ValueError("give a camera or a position")
        return self


class StateKey(Frozen):
    """Holds the next `size` values of the state, or all that are left."""

    key: Key
    size: PositiveInt | None = None


class ObservationMapping(Frozen):
    name: str  # empty for a Python policy's, which nobody wrote
    cameras: tuple[CameraKey, ...] = ()
    other_cameras: Key | None = None  # the key of each camera that is not listed, with {camera} for its name
    state: tuple[StateKey, ...] = ()
    last_state_name: str | None = None  # tells apart states of one size
    prompt: Key | None = None
    lower_case_prompt: bool = False
    image_size: PositiveInt | None = None  # frames are fitted into this square, centred on black
    orientation: Literal["upright", "mirrored", "upside_down", "rotated_180"] = "upright"
    pixels: Literal["rgb", "rgba", "channels_first"] = "rgb"
    nil_keys: tuple[str, ...] = ()  # sent with no value
    reply_size: PositiveInt | None = None  # the columns of a reply, where they may be more than an action has
    action_columns: tuple[NonNegativeInt, ...] = ()  # those that make the action, in its order; else the first ones
    binary_gripper: bool = False  # the last action becomes 1 above 0.5, and else 0
    execute: PositiveInt | None = None  # as in the policy's own evaluation script

    @model_validator(mode="after")
    def _keys_do_not_collide(self) -> "ObservationMapping":
        keys = self._array_keys + [(name,) for name in self.nil_keys]
        keys += [key for key in (self.prompt, self.other_cameras) if key]
        for place, key in enumerate(keys):
            if any(other[: len(key)] == key for other in keys[:place] + keys[place + 1 :]):
                raise ValueError(f"the key {_shown(key)} is used twice")
        if self.other_cameras and not any(_CAMERA in part for part in self.other_cameras):
            raise ValueError(f"other_cameras must hold {_CAMERA}")
        if any(each.size is None for each in self.state[:-1]):
            raise ValueError("only the last part of the state may go without a size")
        return self

    @model_validator(mode="after")
    def _columns_lie_in_the_reply(self) -> "ObservationMapping":
        if self.action_columns and max(self.action_columns) >= (self.reply_size or 0):
            raise ValueError(f"action_columns count from 0, so they need a reply_size above {max(self.action_columns)}")
        return self

    @property
    def camera_names(self) -> tuple[str, ...]:
        """Complete only after `fitted`, which binds each key to a camera."""
        return tuple(str(each.camera) for each in self.cameras)

    def fitted(self, specs: Specs, trained: Specs | None = None) -> "ObservationMapping":
        """Binds each key to a camera of `specs`. A policy gets only the keys that it was `trained` with."""
        self._check_state(specs)
        if self.action_columns and len(self.action_columns) != specs.action.size:
            raise MappingError(
                f"The observation mapping '{self.name}' selects {len(self.action_columns)} action columns, "
                f"and the action has {specs.action.size} values."
            )
        cameras = self._bound(trained or specs)
        if not {each.camera for each in cameras} <= set(specs.camera_names):
            live = {each.key: each for each in self._bound(specs)}
            if missing := [str(each.camera) for each in cameras if each.key not in live]:
                raise self._lacks(f"the camera {', '.join(missing)}", specs)
            cameras = [live[each.key] for each in cameras]
        return self.model_copy(update={"cameras": tuple(cameras), "other_cameras": None})

    def pack(self, seen: Observation) -> dict[str, Any]:
        request: dict[str, Any] = dict.fromkeys(self.nil_keys)
        for each in self.cameras:
            _put(request, each.key, self._packed(seen.images[str(each.camera)]))
        start = 0
        for part in self.state:
            _put(request, part.key, seen.state[start : start + part.size if part.size else None])
            start += part.size or 0
        if self.prompt:
            _put(request, self.prompt, seen.prompt.lower() if self.lower_case_prompt else seen.prompt)
        return request

    def unpack(self, request: Mapping[str, Any], step: int = 0, prompt: str | None = None) -> Observation:
        """Undoes `pack`, except for the resizing. `prompt` is the default for requests that have none."""
        needed = self._array_keys
        if self.prompt and prompt is None:
            needed.append(self.prompt)
        if missing := [_shown(key) for key in needed if value_at(request, key) is None]:
            every = ", ".join(map(_shown, needed))
            raise MappingError(f"the request lacks {', '.join(missing)}; this policy needs {every}")
        given = value_at(request, self.prompt) if self.prompt else None
        text = prompt if given is None else given
        if not isinstance(text, str):
            raise MappingError("the prompt must be text" if text is not None else "the server was given no prompt")
        parts = [np.atleast_1d(np.asarray(value_at(request, part.key), np.float32)) for part in self.state]
        images = {str(each.camera): self._unpacked(each.key, value_at(request, each.key)) for each in self.cameras}
        return Observation(step, text, np.concatenate(parts) if parts else np.zeros(0, np.float32), images)

    def reply_sizes(self, size: int) -> tuple[int, ...]:
        """How many columns a reply may have, for an action of this size."""
        if self.reply_size and self.action_columns:
            return (self.reply_size,)
        return (size, self.reply_size) if self.reply_size and self.reply_size > size else (size,)

    def actions(self, chunk: np.ndarray, size: int) -> np.ndarray:
        """Takes (steps, one of the `reply_sizes`), and returns (steps, size)."""
        chunk = chunk[:, list(self.action_columns)] if self.action_columns else chunk[:, :size]
        if not self.binary_gripper:
            return chunk
        return np.column_stack([chunk[:, :-1], chunk[:, -1] > 0.5]).astype(np.float32)

    @property
    def _array_keys(self) -> list[tuple[str, ...]]:
        return [each.key for each in self.cameras] + [part.key for part in self.state]

    def _bound(self, specs: Specs) -> list[CameraKey]:
        bound = list(self._listed(specs))
        others = [name for name in specs.camera_names if name not in {each.camera for each in bound}]
        if template := self.other_cameras:
            bound += [
                CameraKey(key=tuple(part.replace(_CAMERA, name) for part in template), camera=name) for name in others
            ]
        return bound

    def _listed(self, specs: Specs) -> Iterator[CameraKey]:
        names = specs.camera_names
        # All by name or all by position, since a mixture could send one camera twice.
        named = [each.camera in names for each in self.cameras]
        by_name = any(named) and all(found or each.optional for found, each in zip(named, self.cameras, strict=True))
        for each in self.cameras:
            if each.position is None or by_name:
                found = each.camera if each.camera in names else None
            else:
                found = names[each.position] if each.position < len(names) else None
            if found:
                yield CameraKey(key=each.key, camera=found)
            elif not each.optional:
                wanted = f"a camera named {each.camera}" if each.position is None else f"{each.position + 1} cameras"
                raise self._lacks(f"{wanted} for {_shown(each.key)}" if self.name else wanted, specs)

    def _check_state(self, specs: Specs) -> None:
        fixed, open_ended = sum(part.size or 0 for part in self.state), not (self.state and self.state[-1].size)
        if specs.state.size < fixed or (specs.state.size > fixed and not open_ended):
            raise self._lacks(f"{fixed} state values", specs)
        if self.last_state_name and specs.state.names[-1:] != (self.last_state_name,):
            raise self._lacks(f"a state that ends with {self.last_state_name}", specs)

    def _lacks(self, what: str, specs: Specs) -> MappingError:
        cameras = f"the cameras {', '.join(specs.camera_names)}" if specs.cameras else "no cameras"
        available = f"There are {cameras} and {specs.state.size} state values."
        who = f"The observation mapping '{self.name}'" if self.name else "The policy"
        return MappingError(f"{who} needs {what}. {available}")

    def _packed(self, frame: np.ndarray) -> np.ndarray:
        frame = np.ascontiguousarray(np.flip(frame, _FLIPPED_AXES[self.orientation]))
        if self.image_size:
            frame = resize_with_padding(frame, self.image_size)
        if self.pixels == "rgba":
            return np.pad(frame, ((0, 0), (0, 0), (0, 1)), constant_values=255)
        return np.ascontiguousarray(np.moveaxis(frame, 2, 0)) if self.pixels == "channels_first" else frame

    def _unpacked(self, key: tuple[str, ...], value: Any) -> np.ndarray:
        frame = sent = np.asarray(value)
        if frame.ndim == 3 and self.pixels != "rgb":
            frame = frame[..., :3] if self.pixels == "rgba" else np.moveaxis(frame, 0, 2)
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            shape = {"rgb": "(height, width, 3)", "rgba": "(height, width, 4)"}.get(self.pixels, "(3, height, width)")
            raise MappingError(f"{_shown(key)} must be uint8 of shape {shape}, not {sent.dtype} {sent.shape}")
        return np.ascontiguousarray(np.flip(frame, _FLIPPED_AXES[self.orientation]))


def value_at(request: Any, key: tuple[str, ...]) -> Any:
    for part in key:
        request = request.get(part) if isinstance(request, Mapping) else None
    return request


def _put(request: dict[str, Any], key: tuple[str, ...], value: Any) -> None:
    for part in key[:-1]:
        request = request.setdefault(part, {})
    request[key[-1]] = value


def _shown(key: tuple[str, ...]) -> str:
    return " → ".join(key)
