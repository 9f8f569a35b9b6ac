"""A whole back end in NumPy: a Gaussian around a linear map from state and pixels to a chunk.

The web process imports the module that holds ENTRY. With a heavy framework, move the rest to another module.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from policies.base import Chunks, Model, Observations
from policies.checkpoint import CheckpointError, CheckpointInfo
from policies.imitation import Learner, imitate
from policies.registry import BackendEntry, ModelConfig, Preset
from policies.reinforcement.contract import DifferentiableChunks, Tuning
from policies.training import TrainingJob, TrainingObserver
from policies.transforms import Transforms

WEIGHTS = "weights.npy"


class LinearConfig(ModelConfig):
    deviation: float = 0.02  # of the noise on normalised actions


ENTRY = BackendEntry(
    loader="rollyard_linear:LinearModel",
    trainer="rollyard_linear:train",
    tuner="rollyard_linear:LinearTuner",
    presets={
        "linear": Preset(
            "The example plug-in: a linear map.",
            LinearConfig(image_size=8),
            steps=500,
            batch_size=64,
            learning_rate=0.5,
        )
    },
)


def features(inputs: dict[str, np.ndarray]) -> np.ndarray:
    """(batch, features), from what `Transforms` makes of the observations."""
    count = len(inputs["state"])
    return np.hstack([inputs["images"].reshape(count, -1) / 255, inputs["state"], np.ones((count, 1))])


def read_weights(folder: Path) -> np.ndarray:
    try:
        return np.load(folder / WEIGHTS, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise CheckpointError(f"Cannot read {folder / WEIGHTS}: {error}") from error


class LinearModel(Model):
    def __init__(self, folder: Path, info: CheckpointInfo) -> None:
        self.specs, self.horizon, self.execute = info.specs, info.horizon, info.execute
        self._transforms, self._weights = info.transforms, read_weights(folder)
        self._deviation = LinearConfig.model_validate(info.config).deviation

    def infer(self, observations: Observations, noise_keys: Sequence[int], *, latents: bool) -> Chunks:
        seen = features(self._transforms.batch(observations))
        means = np.tensordot(seen, self._weights, 1)
        noise = np.stack([np.random.default_rng(key).standard_normal(means.shape[1:]) for key in noise_keys])
        log_probs = (-(noise**2) / 2 - np.log(self._deviation * np.sqrt(2 * np.pi))).sum((1, 2))
        return Chunks(self._transforms.action.restore(means + self._deviation * noise), seen, log_probs)


class LinearLearner(Learner):
    def __init__(self, job: TrainingJob, config: LinearConfig, transforms: Transforms) -> None:
        inputs = 3 * config.image_size**2 * len(transforms.cameras) + len(transforms.state.q01) + 1
        self._weights = np.zeros((inputs, config.horizon, len(transforms.action.q01)))
        self._rate, self.parameters = job.learning_rate, self._weights.size

    def update(self, batch: dict[str, np.ndarray], step: int) -> float:
        seen, errors = features(batch), self._errors(batch)
        self._weights -= self._rate * np.tensordot(seen.T, errors, 1) / (seen**2).sum()
        return float((errors**2).mean())

    def validation_loss(self, batches: Sequence[dict[str, np.ndarray]]) -> float:
        return float(np.mean([self._errors(batch) ** 2 for batch in batches]))

    def save(self, folder: Path | None) -> None:
        if folder is not None:
            np.save(folder / WEIGHTS, self._weights)

    def resume(self, folder: Path) -> None:
        self._weights = read_weights(folder)

    def start_from(self, folder: Path, their_transforms: Transforms) -> None:
        self.resume(folder)

    def _errors(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        return np.tensordot(features(batch), self._weights, 1) - batch["actions"]


class LinearTuner(DifferentiableChunks):
    """Optional: with this, `reinforce` can tune the model."""

    def __init__(self, folder: Path, info: CheckpointInfo, tuning: Tuning) -> None:
        self._weights, self._rate = read_weights(folder), tuning.learning_rate

    def means(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        return np.tensordot(features(inputs), self._weights, 1)

    def ascend(self, inputs: dict[str, np.ndarray], direction: np.ndarray) -> None:
        self._weights += self._rate * np.tensordot(features(inputs).T, direction, 1)

    def save(self, folder: Path) -> None:
        np.save(folder / WEIGHTS, self._weights)

    def resume(self, folder: Path) -> None:
        self._weights = read_weights(folder)


def train(job: TrainingJob, observer: TrainingObserver) -> None:
    imitate(job, observer, "linear", LinearConfig, LinearLearner)
