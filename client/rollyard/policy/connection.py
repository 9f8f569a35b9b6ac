"""One connection to a Python policy: turns requests into calls of `reset` and `act`, and their results into replies."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from rollyard.policy import openpi, websocket_server
from rollyard.policy.traits import Traits
from rollyard.scrubbing import scrub

_ACTIONS, _LATENTS = "actions", "latents"
_OPENPI_PREFIXES = ("observation/images/", "observation/")

Runner = Callable[[Callable[[], Any]], Any]  # calls a function, in its turn and on the right thread


class PolicyConnection:
    def __init__(self, policy: Any, traits: Traits, run: Runner, say: Callable[[str], None]) -> None:
        """`run` makes each call of the policy. `say` is told what its first observation holds."""
        self._policy, self._traits, self._run, self._say = policy, traits, run, say
        self._action_names: list[str] = []
        self._seen: deque[dict[str, Any]] = deque(maxlen=traits.history or 1)
        self._step = 0

    def metadata(self) -> dict[str, Any]:
        return self._traits.metadata()

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        began, options = time.perf_counter(), websocket_server.options(request)
        step = options.get(openpi.STEP, 0 if request.get(openpi.RESET) else self._step)
        begins = step == 0 or not self._seen
        new = [self._arrays(each) for each in (*options.get(openpi.EARLIER, ()), request)]
        if begins:
            self._seen.extend(new[:1] * (self._traits.history or 1))
        self._seen.extend(new)
        self._step = step + 1
        seed = websocket_server.noise_key(request) % 2**32  # which every framework's generator takes
        observation = {**self._stacked(), "prompt": request.get(openpi.PROMPT, ""), "step": step, "seed": seed}
        if (names := options.get(openpi.ACTION_NAMES, self._action_names)) != self._action_names:
            self._action_names = names
            self._say(_described(observation, names))
        reply = self._run(partial(self._act, observation, begins))
        return reply | {openpi.POLICY_TIMING: websocket_server.timing(began)}

    def _act(self, observation: dict[str, Any], begins: bool) -> dict[str, np.ndarray]:
        """The result is copied within the same turn, because a compiled model writes its next one over it."""
        with reporting():
            if begins:
                self._policy.reset()
            result = self._policy.act(observation)
        return _reply(result, openpi.choice_count(self._action_names))

    def _arrays(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Workers name the cameras under `images`. An OpenPI client has keys such as observation/wrist_image."""
        if openpi.STATE not in request:
            raise ValueError(f"the request has no {openpi.STATE}, only {list(request)[:10]}")
        images = dict(request.get(openpi.IMAGES, {}))
        for key, value in request.items():
            if isinstance(value, np.ndarray) and value.ndim == 3:
                images[key.removeprefix(_OPENPI_PREFIXES[0]).removeprefix(_OPENPI_PREFIXES[1])] = value
        cameras = images if self._traits.cameras is None else self._traits.cameras
        if missing := [name for name in cameras if name not in images]:
            raise ValueError(f"the request has no image named {missing[0]}, only {list(images)}")
        frames = {name: images[name] for name in cameras}
        if side := self._traits.image_size:
            from rollyard.policy.observation import resize_with_padding  # a recipe's virtualenv may lack Pillow

            frames = {name: resize_with_padding(frame, side) for name, frame in frames.items()}
        return {"images": frames, "state": np.asarray(request[openpi.STATE], np.float32)}

    def _stacked(self) -> dict[str, Any]:
        """Copies, so that the policy may write to them."""

        def joined(arrays: list[np.ndarray]) -> np.ndarray:
            return np.stack(arrays) if self._traits.history else arrays[0].copy()

        images = {name: joined([each["images"][name] for each in self._seen]) for name in self._seen[-1]["images"]}
        return {"images": images, "state": joined([each["state"] for each in self._seen])}


@contextmanager
def reporting() -> Iterator[None]:
    """Wraps the user's code, so that the other end is told its traceback, without secrets."""
    try:
        yield
    except Exception as error:
        text = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        raise websocket_server.Reported(scrub("".join(text))) from error


def _described(observation: dict[str, Any], action_names: list[str]) -> str:
    images = ", ".join(f"{name} {frame.shape}" for name, frame in observation["images"].items())
    seen = (
        f"The policy gets {f'the images {images}' if images else 'no images'} and a state {observation['state'].shape}."
    )
    if choices := openpi.choice_count(action_names):
        return f"{seen} An action is a choice from 0 to {choices - 1}."
    return f"{seen} An action is ({', '.join(action_names)})."


def _reply(result: Any, choices: int | None) -> dict[str, np.ndarray]:
    parts = result if isinstance(result, Mapping) else {_ACTIONS: result}
    if _ACTIONS not in parts or not {*parts} <= {_ACTIONS, _LATENTS}:
        raise ValueError(f"act returned a dict with the keys {list(parts)}. It takes '{_ACTIONS}' and '{_LATENTS}'")
    if isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "ndim", 0) > 0:
        raise ValueError(f"act returned a pair. Return the action alone, or {{'{_ACTIONS}': …, '{_LATENTS}': …}}")
    actions = _numbers(parts[_ACTIONS], _ACTIONS)
    if choices and actions.size == 1 and actions.dtype.kind in "iu":
        if not 0 <= actions.item() < choices:
            raise ValueError(f"act returned the choice {actions.item()}, and there are only 0 to {choices - 1}")
        actions = np.eye(choices)[actions.item()]
    elif choices and actions.dtype.kind == "f" and actions.shape[-1:] == (choices,) and not np.isnan(actions).any():
        actions = np.eye(choices)[actions.argmax(-1)]  # workers clip to 0 to 1, which would tie logits or Q-values
    if actions.ndim == 3 and len(actions) == 1:  # a batch of one
        actions = actions[0]
    reply = {openpi.ACTIONS: np.atleast_2d(actions).astype(np.float32)}
    if parts.get(_LATENTS) is not None:
        reply[openpi.PREFIX_Z] = _numbers(parts[_LATENTS], _LATENTS).astype(np.float32).ravel()
    return reply


def _numbers(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, which may be on a GPU, need gradients, or be bfloat16
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.float64):
        raise ValueError(f"the {name} that act returned are no array of numbers, but {value!r:.200}")
    return array
