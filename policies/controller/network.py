"""The controller in torch, for training. It reads and writes the arrays that the NumPy controller runs."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from policies.controller.numpy_controller import HEADS, HISTORY_STEPS, Controller

WIDTH = 256
_LEARNT = ("w1", "b1", "w2", "b2", "w3", "b3")


def fresh(width: int, tables: Mapping[str, np.ndarray], random: np.random.Generator) -> Controller:
    """An untrained controller for features of this width."""
    arrays = {"feature_mean": np.zeros(width), "feature_scale": np.ones(width), **tables}
    sizes = (width + 2 * HISTORY_STEPS, WIDTH, WIDTH, sum(map(len, tables.values())))
    for layer in (1, 2, 3):
        arrays[f"w{layer}"] = random.uniform(-1, 1, (sizes[layer], sizes[layer - 1])) / np.sqrt(sizes[layer - 1])
        arrays[f"b{layer}"] = np.zeros(sizes[layer])
    return Controller({name: values.astype(np.float32) for name, values in arrays.items()})


class ControllerNetwork(nn.Module):
    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._arrays, self._bins = controller.arrays, [len(controller.arrays[head]) for head in HEADS]
        self.weights = nn.ParameterDict({name: torch.tensor(self._arrays[name]) for name in _LEARNT})
        self.mean, self.scale = (nn.Buffer(torch.tensor(self._arrays[f"feature_{name}"])) for name in ("mean", "scale"))

    def forward(self, features: Tensor, history: Tensor, bins: Tensor) -> Tensor:
        """(batch,): the log-probability of the bins (batch, 3)."""
        chosen = [head.gather(1, bins[:, place, None]) for place, head in enumerate(self.heads(features, history))]
        return torch.cat(chosen, 1).sum(1)

    def heads(self, features: Tensor, history: Tensor) -> list[Tensor]:
        """The log-probabilities of each head's bins."""
        weights = self.weights
        values = torch.cat([(features - self.mean) / self.scale, history], 1)
        for layer in "12":
            values = nn.functional.linear(values, weights[f"w{layer}"], weights[f"b{layer}"]).relu()
        heads = nn.functional.linear(values, weights["w3"], weights["b3"]).split(self._bins, 1)
        return [head.log_softmax(1) for head in heads]

    def load(self, controller: Controller) -> None:
        self.weights.load_state_dict({name: torch.tensor(controller.arrays[name]) for name in _LEARNT})

    def exported(self) -> Controller:
        learnt = {name: values.detach().cpu().numpy().copy() for name, values in self.weights.items()}
        return Controller(self._arrays | learnt)
