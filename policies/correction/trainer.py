"""Fits a head to the tuples, by mean squared error."""

import math
import time

import numpy as np
import torch
from safetensors.torch import save_file

from episodes.loading.loader import Batch
from policies.act.learner import warm_cosine
from policies.act.network import WEIGHTS, best_device, tensors
from policies.checkpoint import write_info
from policies.correction.network import HeadNetwork
from policies.correction.tuples import HeadJob
from policies.training import TrainingError, TrainingObserver

_POINTS_PER_CURVE, _POINTS_PER_VALIDATION = 100, 5
_VALIDATION_TUPLES, _LATENTS_SURVEYED = 2048, 10_000


def train(job: HeadJob, observer: TrainingObserver) -> None:
    torch.manual_seed(job.seed)
    random, device = np.random.default_rng(job.seed), best_device()
    network = HeadNetwork(job.info)
    latents = torch.tensor(job.training.latents[:: max(1, len(job.training.latents) // _LATENTS_SURVEYED)])
    if latents.numel():
        network.latent_mean[:], network.latent_deviation[:] = (
            latents.mean(0),
            latents.std(0, correction=0).clamp(min=1e-3),
        )
    optimiser = torch.optim.AdamW(network.to(device).parameters(), betas=(0.9, 0.95), weight_decay=0.05)
    held_out = _validation_batches(job)

    def loss_of(batch: Batch) -> torch.Tensor:
        inputs = tensors(batch, device)
        return ((network(inputs) - inputs["target"]) ** 2).mean()

    report_every, losses, since = max(1, job.steps // _POINTS_PER_CURVE), [], time.perf_counter()
    for step in range(1, job.steps + 1):
        optimiser.param_groups[0]["lr"] = job.learning_rate * warm_cosine(step / job.steps)
        optimiser.zero_grad()
        (loss := loss_of(job.training.batch(random.integers(len(job.training), size=job.batch_size)))).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.item())
        if step % report_every and step < job.steps:
            continue
        metrics = {"loss": float(np.mean(losses)), "steps_per_second": len(losses) / (time.perf_counter() - since)}
        if not math.isfinite(metrics["loss"]):
            raise TrainingError(f"The loss became {metrics['loss']} by step {step}. Try a lower learning rate.")
        if held_out and (step == job.steps or step % (report_every * _POINTS_PER_VALIDATION) == 0):
            with torch.no_grad():
                network.eval()
                metrics["validation_loss"] = float(np.mean([loss_of(batch).item() for batch in held_out]))
                network.train()
        observer.progress(step, metrics)
        losses, since = [], time.perf_counter()

    summary = {name: value for name, value in metrics.items() if name.endswith("loss")}
    if held_out:
        summary["base_loss"] = float(np.mean([batch["target"] ** 2 for batch in held_out]))
    parameters = sum(weights.numel() for weights in network.parameters())
    job.folder.mkdir(parents=True)
    save_file(network.state_dict(), job.folder / WEIGHTS)
    write_info(
        job.folder, job.info.model_copy(update={"step": job.steps, "parameters": parameters, "metrics": summary})
    )
    observer.saved(job.folder)


def _validation_batches(job: HeadJob) -> list[Batch]:
    """The same for every seed."""
    if job.held_out is None:
        return []
    numbers = np.random.default_rng(0).integers(len(job.held_out), size=(_VALIDATION_TUPLES // 128, 128))
    return [job.held_out.batch(each) for each in numbers]
