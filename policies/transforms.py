"""Raw observations to model tensors, and model actions back. Training and serving share these objects."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from pydantic import PositiveInt, model_validator

from policies.base import Observations
from rollyard.policy.external import MIN_SPAN
from rollyard.policy.observation import Observation, resize_with_padding
from rollyard.specs import Frozen

# Normalised inputs are clipped here, so that a stray value cannot swamp the model.
INPUT_LIMIT = 5.0
PADDING_TOKEN, UNKNOWN_TOKEN, FIRST_WORD_TOKEN = 0, 1, 2


class QuantileScale(Frozen):
    """Maps the 1st and 99th percentile of each dimension to −1 and 1."""

    q01: tuple[float, ...]
    q99: tuple[float, ...]

    @classmethod
    def fit(cls, values: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """`weights` has one per row."""
        columns = [np.quantile(each, [0.01, 0.99], weights=weights, method="inverted_cdf") for each in values.T]
        low, high = np.reshape(columns, (-1, 2)).T
        return cls(q01=low.tolist(), q99=high.tolist())

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if len(self.q01) != len(self.q99) or any(low > high for low, high in zip(self.q01, self.q99, strict=True)):
            raise ValueError("q01 and q99 must have the same length, with q01 ≤ q99")
        return self

    def near_constant(self) -> list[int]:
        return np.flatnonzero(np.subtract(self.q99, self.q01) < MIN_SPAN).tolist()

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return ((values - self._centre) / self.half_span).astype(np.float32)

    def restore(self, values: np.ndarray) -> np.ndarray:
        return (values * self.half_span + self._centre).astype(np.float32)

    @property
    def half_span(self) -> np.ndarray:
        span = np.subtract(self.q99, self.q01)
        # Stretching a near-constant dimension would blow up its noise, so it is only centred.
        return np.where(span < MIN_SPAN, 1.0, span / 2)

    @property
    def _centre(self) -> np.ndarray:
        return np.add(self.q01, self.q99) / 2


def prompt_words(prompt: str) -> list[str]:
    """Case, punctuation, underscores and spacing make no difference."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt).casefold())


class Tokenizer(Frozen):
    words: tuple[str, ...]
    length: PositiveInt  # longer prompts are cut

    @classmethod
    def fit(cls, prompts: Iterable[str], max_length: int) -> Self:
        split = [prompt_words(prompt) for prompt in prompts]
        longest = max(1, *(len(words) for words in split))
        return cls(words=tuple(sorted({word for words in split for word in words})), length=min(longest, max_length))

    def extended(self, prompts: Iterable[str]) -> Self:
        """With the prompts' new words after the known ones, whose tokens stay the same."""
        new = {word for prompt in prompts for word in prompt_words(prompt)} - set(self.words)
        return self.model_copy(update={"words": (*self.words, *sorted(new))})

    @property
    def size(self) -> int:
        return FIRST_WORD_TOKEN + len(self.words)

    def encode(self, prompt: str) -> np.ndarray:
        tokens = np.full(self.length, PADDING_TOKEN, np.int32)
        for position, word in enumerate(prompt_words(prompt)[: self.length]):
            tokens[position] = FIRST_WORD_TOKEN + self.words.index(word) if word in self.words else UNKNOWN_TOKEN
        return tokens


class Transforms(Frozen):
    cameras: tuple[str, ...]
    image_size: PositiveInt
    tokenizer: Tokenizer
    state: QuantileScale
    action: QuantileScale

    def inputs(self, observation: Observation) -> dict[str, np.ndarray]:
        """images (cameras, side, side, 3) uint8; state (size,) float32; tokens (length,) int32."""
        frames = [resize_with_padding(observation.images[camera], self.image_size) for camera in self.cameras]
        return {
            "images": np.array(frames, np.uint8).reshape(len(frames), self.image_size, self.image_size, 3),
            "state": np.clip(self.state.normalise(observation.state), -INPUT_LIMIT, INPUT_LIMIT),
            "tokens": self.tokenizer.encode(observation.prompt),
        }

    def batch(self, observations: Observations) -> dict[str, np.ndarray]:
        """`inputs`, with a leading axis."""
        rows = []
        for row, (state, prompt) in enumerate(zip(observations["state"], observations["prompt"], strict=True)):
            images = {camera: frames[row] for camera, frames in observations["images"].items()}
            rows.append(self.inputs(Observation(0, prompt, state, images)))
        return {name: np.stack([each[name] for each in rows]) for name in rows[0]}

    def warnings(self, state_names: Sequence[str], action_names: Sequence[str]) -> list[str]:
        found = []
        for what, scale, names in (("state", self.state, state_names), ("action", self.action, action_names)):
            if flat := [names[dimension] for dimension in scale.near_constant()]:
                found.append(f"These {what} dimensions hardly vary, so they are centred only: {', '.join(flat)}.")
        return found
