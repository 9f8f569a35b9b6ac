"""What every torch trainer does with its optimiser."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from policies.act.network import WEIGHTS, load_weights, read_tensors
from policies.training import TrainingObserver, TrainingStopped, require_finite

_FILE, _GENERATORS, _PROGRESS = "optimiser.safetensors", "generators.safetensors", "progress.json"
_POINTS_PER_CURVE, _POINTS_PER_VALIDATION = 100, 5


def warm_cosine(share: float) -> float:
    """The factor on the learning rate at this share of a training: a warm-up over 5%, and a cosine decay to 0.05."""
    return min(1, 20 * share) * (0.05 + 0.475 * (1 + math.cos(math.pi * share)))


def descend(optimiser: torch.optim.Optimizer) -> None:
    """One step on the gradients at hand, clipped to a norm of 1."""
    torch.nn.utils.clip_grad_norm_([each for group in optimiser.param_groups for each in group["params"]], 1.0)
    optimiser.step()


def fit(
    network: torch.nn.Module,
    next_loss: Callable[[], torch.Tensor],
    validation_loss: Callable[[], float | None],
    steps: int,
    learning_rate: float,
    observer: TrainingObserver,
    random: np.random.Generator,
    scratch: Path,
) -> dict[str, float]:
    """A short training, which saves its state only if it is stopped. Returns its last losses.

    `random` is the generator that `next_loss` draws from, and `scratch` a folder that does not exist yet.
    """
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.95), weight_decay=0.05)
    report_every, losses, since = max(1, steps // _POINTS_PER_CURVE), [], time.perf_counter()
    done = _resume(earlier, network, optimiser, random) if (earlier := observer.kept()) else 0
    for step in range(done + 1, steps + 1):
        if step > done + 1 and observer.stopping():
            _save_state(scratch, step - 1, network, optimiser, random)
            observer.keep(scratch, step - 1)
            raise TrainingStopped(step - 1)
        optimiser.param_groups[0]["lr"] = learning_rate * warm_cosine(step / steps)
        optimiser.zero_grad()
        (loss := next_loss()).backward()
        descend(optimiser)
        losses.append(loss.item())
        if step % report_every and step < steps:
            continue
        metrics = {"loss": sum(losses) / len(losses), "steps_per_second": len(losses) / (time.perf_counter() - since)}
        require_finite(metrics["loss"], step)
        if step == steps or step % (report_every * _POINTS_PER_VALIDATION) == 0:
            with torch.no_grad():
                network.eval()
                if (held_out := validation_loss()) is not None:
                    metrics["validation_loss"] = held_out
                network.train()
        observer.progress(step, metrics)
        losses, since = [], time.perf_counter()
    return {name: value for name, value in metrics.items() if name.endswith("loss")}


def _save_state(
    folder: Path, step: int, network: torch.nn.Module, optimiser: torch.optim.Optimizer, random: np.random.Generator
) -> None:
    folder.mkdir(parents=True)
    save_file(network.state_dict(), folder / WEIGHTS)
    save_optimiser(optimiser, folder)
    generators = {"cpu": torch.get_rng_state()}  # dropout draws from these
    if torch.cuda.is_initialized():
        generators["cuda"] = torch.cuda.get_rng_state()
    save_file(generators, folder / _GENERATORS)
    (folder / _PROGRESS).write_text(json.dumps({"step": step, "numpy": random.bit_generator.state}))


def _resume(
    folder: Path, network: torch.nn.Module, optimiser: torch.optim.Optimizer, random: np.random.Generator
) -> int:
    """Returns the number of steps that are done."""
    load_weights(network, read_tensors(folder / WEIGHTS))
    load_optimiser(optimiser, folder)
    generators, progress = read_tensors(folder / _GENERATORS), json.loads((folder / _PROGRESS).read_text())
    torch.set_rng_state(generators["cpu"])
    if "cuda" in generators and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(generators["cuda"])
    random.bit_generator.state = progress["numpy"]
    return progress["step"]


def save_optimiser(optimiser: torch.optim.Optimizer, folder: Path) -> None:
    state = optimiser.state_dict()["state"]
    flat = {f"{place}/{name}": value for place, moments in state.items() for name, value in moments.items()}
    save_file(flat, folder / _FILE)


def load_optimiser(optimiser: torch.optim.Optimizer, folder: Path) -> None:
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in read_tensors(folder / _FILE).items():
        place, name = key.split("/")
        state.setdefault(int(place), {})[name] = value
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
