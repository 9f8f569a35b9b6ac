"""Trains the chunked transformer with an L1 loss."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from episodes.loading.loader import Batch
from policies.act.entry import ActConfig
from policies.act.network import WEIGHTS, ChunkTransformer, load_weights, read_tensors, tensors
from policies.act.optimising import descend, load_optimiser, save_optimiser, warm_cosine
from policies.imitation import Learner, imitate
from policies.training import TrainingJob, TrainingObserver
from policies.transforms import Transforms
from rollyard.devices import torch_device


def train(job: TrainingJob, observer: TrainingObserver) -> None:
    imitate(job, observer, "act", ActConfig, ActLearner)


class ActLearner(Learner):
    def __init__(self, job: TrainingJob, config: ActConfig, transforms: Transforms) -> None:
        torch.manual_seed(job.seed)
        self._job, self._device = job, torch_device()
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
        descend(self._optimiser)
        return total

    def learning_rate(self, step: int) -> float:
        return self._job.learning_rate * warm_cosine(step / self._job.steps)

    def validation_loss(self, batches: Sequence[Batch]) -> float:
        with torch.no_grad():
            return sum(float(self._loss(batch)) for batch in batches) / len(batches)

    def save(self, folder: Path | None) -> None:
        if folder is not None:
            save_file(self._network.state_dict(), folder / WEIGHTS)
            save_optimiser(self._optimiser, folder)

    def resume(self, folder: Path) -> None:
        load_weights(self._network, read_tensors(folder / WEIGHTS))
        load_optimiser(self._optimiser, folder)

    def start_from(self, folder: Path, their_transforms: Transforms) -> None:
        weights = read_tensors(folder / WEIGHTS)
        new_words = self._network.words.weight.detach().cpu()[their_transforms.tokenizer.size :]
        load_weights(self._network, weights | {"words.weight": torch.cat([weights["words.weight"], new_words])})

    def _loss(self, batch: Batch) -> Tensor:
        inputs = tensors(batch, self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._job.bfloat16):
            chunks, _ = self._network(inputs)
        return (chunks.float() - inputs["actions"]).abs().mean()
