"""Fits a head to the tuples, by mean squared error."""

import numpy as np
import torch
from safetensors.torch import save_file

from episodes.loading.loader import Batch
from policies.act.network import WEIGHTS, tensors
from policies.act.optimising import fit
from policies.checkpoint import write_info
from policies.correction.network import HeadNetwork
from policies.correction.tuples import HeadJob
from policies.training import TrainingObserver
from rollyard.devices import torch_device

_VALIDATION_TUPLES, _LATENTS_SURVEYED = 2048, 10_000


def train(job: HeadJob, observer: TrainingObserver) -> None:
    torch.manual_seed(job.seed)
    random, device = np.random.default_rng(job.seed), torch_device()
    network = HeadNetwork(job.info)
    latents = torch.tensor(job.training.latents[:: max(1, len(job.training.latents) // _LATENTS_SURVEYED)])
    if latents.numel():
        network.latent_mean[:] = latents.mean(0)
        network.latent_deviation[:] = latents.std(0, correction=0).clamp(min=1e-3)
    network.to(device)
    held_out = _validation_batches(job)

    def loss_of(batch: Batch) -> torch.Tensor:
        inputs = tensors(batch, device)
        return ((network(inputs) - inputs["target"]) ** 2).mean()

    def next_loss() -> torch.Tensor:
        return loss_of(job.training.batch(random.integers(len(job.training), size=job.batch_size)))

    def validation_loss() -> float | None:
        return float(np.mean([loss_of(batch).item() for batch in held_out])) if held_out else None

    state = job.folder.with_suffix(".state")
    losses = fit(network, next_loss, validation_loss, job.steps, job.learning_rate, observer, random, state)
    if held_out:
        losses["base_loss"] = float(np.mean([batch["target"] ** 2 for batch in held_out]))
    parameters = sum(weights.numel() for weights in network.parameters())
    job.folder.mkdir(parents=True)
    save_file(network.state_dict(), job.folder / WEIGHTS)
    write_info(job.folder, job.info.model_copy(update={"step": job.steps, "parameters": parameters, "metrics": losses}))
    observer.saved(job.folder)


def _validation_batches(job: HeadJob) -> list[Batch]:
    """These are the same for every seed."""
    if job.held_out is None:
        return []
    numbers = np.random.default_rng(0).integers(len(job.held_out), size=(_VALIDATION_TUPLES // 128, 128))
    return [job.held_out.batch(each) for each in numbers]
