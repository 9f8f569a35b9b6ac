"""Fits the controller to a teacher's actions, by cross-entropy."""

import numpy as np
import torch

from policies.act.optimising import fit
from policies.checkpoint import write_info
from policies.controller import bins
from policies.controller.lessons import CloningJob, Lessons
from policies.controller.network import ControllerNetwork, fresh
from policies.controller.numpy_controller import FILE
from policies.training import TrainingObserver

_FEATURE_DROPOUT = 0.3
_VALIDATION_STEPS = 4096


def train(job: CloningJob, observer: TrainingObserver) -> None:
    torch.manual_seed(job.seed)
    random, taught = np.random.default_rng(job.seed), job.training
    network = ControllerNetwork(fresh(taught.features, bins.tables(job.info.specs), random))

    def loss_of(data: Lessons, steps: np.ndarray, dropout: float = 0.0) -> torch.Tensor:
        inputs = (data.features[data.call[steps]], data.history[steps], data.bins[steps])
        return -network(*map(torch.tensor, inputs), dropout).mean()

    def next_loss() -> torch.Tensor:
        return loss_of(taught, random.integers(len(taught.bins), size=job.batch_size), _FEATURE_DROPOUT)

    def validation_loss() -> float | None:
        if job.held_out is None:
            return None
        return loss_of(job.held_out, np.arange(len(job.held_out.bins))[:_VALIDATION_STEPS]).item()

    losses = fit(network, next_loss, validation_loss, job.steps, job.learning_rate, observer)
    job.folder.mkdir(parents=True)
    network.exported().save(job.folder / FILE)
    parameters = sum(weights.numel() for weights in network.parameters())
    write_info(job.folder, job.info.model_copy(update={"step": job.steps, "parameters": parameters, "metrics": losses}))
    observer.saved(job.folder)
