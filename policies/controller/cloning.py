"""Fits the controller to a teacher's actions, by cross-entropy."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from policies.act.optimising import fit
from policies.checkpoint import write_info
from policies.controller import bins
from policies.controller.network import ControllerNetwork, fresh
from policies.controller.numpy_controller import FILE, Controller
from policies.controller.samples import CloningJob, Samples
from policies.training import TrainingObserver

logger = logging.getLogger(__name__)

RANK = 32
_FEATURE_DROPOUT = 0.6
# A teacher mostly repeats its last action. With its true history always at hand, the student would copy and not look.
_HISTORY_SWAPPED = 0.9
_BLUR = 0.8  # in bins: a camera action also counts for its neighbours
_VALIDATION_STEPS = 4096


class _Student(nn.Module):
    """Trains the first layer as a product: a projection that the image's tokens share, then a weight for each token.

    What a colour looks like is thus learnt once, and not for each place. The export multiplies it out.
    """

    def __init__(self, features: np.ndarray, tables: dict[str, np.ndarray], random: np.random.Generator) -> None:
        super().__init__()
        _, tokens, width = features.shape
        self._mean, self._scale = torch.tensor(features.mean(0)), torch.tensor(features.std(0)).clamp(min=1e-3)
        self._scale[:-1] = self._scale[:-1].square().mean(0).sqrt()
        self.of_image, self.of_question = nn.Linear(width, RANK, False), nn.Linear(width, 4 * RANK, False)
        self.rest = ControllerNetwork(fresh((tokens + 3) * RANK, tables, random))

    def forward(self, features: Tensor, history: Tensor) -> list[Tensor]:
        scaled = nn.functional.dropout((features - self._mean) / self._scale, _FEATURE_DROPOUT, self.training)
        projected = torch.cat([self.of_image(scaled[:, :-1]).flatten(1), self.of_question(scaled[:, -1])], 1)
        return self.rest.heads(projected, history)

    def exported(self) -> Controller:
        arrays = self.rest.exported().arrays
        projection = torch.block_diag(*[self.of_image.weight] * (len(self._mean) - 1), self.of_question.weight)
        of_feature, of_history = np.split(arrays["w1"], [len(projection)], 1)
        arrays["w1"] = np.hstack([of_feature @ projection.detach().numpy(), of_history])
        scaling = {"feature_mean": self._mean.numpy().ravel(), "feature_scale": self._scale.numpy().ravel()}
        return Controller(arrays | scaling)


def _batch(data: Samples, steps: np.ndarray, histories: np.ndarray, tables: dict[str, np.ndarray]) -> list[Tensor]:
    """Features, histories, and for each head the share that each of its bins should get."""
    batch = [torch.tensor(data.features[data.call[steps]]), torch.tensor(data.history[histories])]
    for chosen, (head, table) in zip(data.bins[steps].T, tables.items(), strict=True):
        apart = torch.arange(len(table)) - torch.tensor(chosen[:, None])
        batch.append((apart == 0).float() if head == "move" else (-((apart / _BLUR) ** 2) / 2).softmax(1))
    return batch


def train(job: CloningJob, observer: TrainingObserver) -> None:
    logger.info("The controller is small, so it learns on the CPU. Only its vision-language model uses a GPU")
    torch.manual_seed(job.seed)
    random, samples = np.random.default_rng(job.seed), job.training
    student = _Student(samples.features, tables := bins.tables(job.info.specs), random)

    def loss_of(features: Tensor, history: Tensor, *wanted: Tensor) -> Tensor:
        terms = [head * shares for head, shares in zip(student(features, history), wanted, strict=True)]
        return -torch.cat(terms, 1).sum(1).mean()

    def next_loss() -> Tensor:
        steps, others = random.integers(len(samples.bins), size=(2, job.batch_size))
        histories = np.where(random.random(len(steps)) < _HISTORY_SWAPPED, others, steps)
        return loss_of(*_batch(samples, steps, histories, tables))

    def validation_loss() -> float | None:
        if job.held_out is None:
            return None
        steps = np.arange(len(job.held_out.bins))[:_VALIDATION_STEPS]
        return loss_of(*_batch(job.held_out, steps, steps, tables)).item()

    state = job.folder.with_suffix(".state")
    losses = fit(student, next_loss, validation_loss, job.steps, job.learning_rate, observer, random, state)
    job.folder.mkdir(parents=True)
    (controller := student.exported()).save(job.folder / FILE)
    parameters = sum(weights.numel() for weights in ControllerNetwork(controller).parameters())
    write_info(job.folder, job.info.model_copy(update={"step": job.steps, "parameters": parameters, "metrics": losses}))
    observer.saved(job.folder)
