"""Trains the chunked transformer with an L1 loss."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from episodes.loading.loader import Batch
from policies.act.entry import ActConfig
from policies.act.network import WEIGHTS, ChunkTransformer, best_device, load_weights, read_tensors, tensors
from policies.imitation import Learner, imitate
from policies.training import TrainingJob, TrainingObserver
from policies.transforms import Transforms

_OPTIMISER = "optimiser.safetensors"


def train(job: TrainingJob, observer: TrainingObserver) -> None:
    imitate(job, observer, "act", ActConfig, ActLearner)


def warm_cosine(share: float) -> float:
    """Of the peak learning rate: warms up over the first twentieth, and falls along a cosine to a twentieth."""
    return min(1, 20 * share) * (0.05 + 0.475 * (1 + math.cos(math.pi * share)))


class ActLearner(Learner):
    def __init__(self, job: TrainingJob, config: ActConfig, transforms: Transforms) -> None:
        torch.manual_seed(job.seed)
        self._job, self._device = job, best_device()
        self._network = ChunkTransformer(config, transforms).to(self._device)
        self._optimiser = torch.optim.AdamW(self._network.parameters(), betas=(0.9, 0.95), weight_decay=1e-4)
        self.parameters = sum(weights.numel() for weights in self._network.parameters())

    def update(self, batch: Batch, step: int) -> Tensor:
        self._optimiser.param_groups[0]["lr"] = self.learning_rate(step)
        self._optimiser.zero_grad()
        passes, total = self._job.accumulate, torch.zeros((), device=self._device)
        for part in range(passes):
            loss = self._loss({name: values[part::passes] for name, values in batch.items()}) / passes
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
        self._optimiser.step()
        return total

    def learning_rate(self, step: int) -> float:
        return self._job.learning_rate * warm_cosine(step / self._job.steps)

    def validation_loss(self, batches: Sequence[Batch]) -> float:
        with torch.no_grad():
            return sum(float(self._loss(batch)) for batch in batches) / len(batches)

    def save(self, folder: Path | None) -> None:
        if folder is not None:
            save_file(self._network.state_dict(), folder / WEIGHTS)
            state = self._optimiser.state_dict()["state"]
            flat = {f"{place}/{name}": value for place, moments in state.items() for name, value in moments.items()}
            save_file(flat, folder / _OPTIMISER)

    def resume(self, folder: Path) -> None:
        load_weights(self._network, read_tensors(folder / WEIGHTS))
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in read_tensors(folder / _OPTIMISER).items():
            place, name = key.split("/")
            state.setdefault(int(place), {})[name] = value
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})

    def start_from(self, folder: Path, their_transforms: Transforms) -> None:
        weights = read_tensors(folder / WEIGHTS)
        new_words = self._network.words.weight.detach().cpu()[their_transforms.tokenizer.size :]
        load_weights(self._network, weights | {"words.weight": torch.cat([weights["words.weight"], new_words])})

    def _loss(self, batch: Batch) -> Tensor:
        inputs = tensors(batch, self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._job.bfloat16):
            chunks, _ = self._network(inputs)
        return (chunks.float() - inputs["actions"]).abs().mean()
