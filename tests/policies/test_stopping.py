"""A trainer that is asked to stop saves at that step, and then ends as if it had never stopped."""

import numpy as np
import pytest
import torch

from policies.act.optimising import fit
from policies.training import TrainingObserver, TrainingStopped


class StopsOnce(TrainingObserver):
    def __init__(self, after):
        self.answers, self.state = iter([False] * (after - 1) + [True]), None

    def stopping(self):
        return next(self.answers, False)

    def keep(self, folder, step):
        self.state = folder

    def kept(self):
        return self.state


def short_training(observer, scratch):
    """Like a head's or a controller's, it draws batches from NumPy and dropout from torch."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))

    def next_loss():
        return (network(torch.tensor(random.normal(size=(4, 3)), dtype=torch.float32)) - 1).square().mean()

    fit(network, next_loss, lambda: None, 20, 1e-2, observer, random, scratch)
    return network.state_dict()


def test_a_short_training_goes_on_with_its_optimiser_and_both_generators(tmp_path):
    observer = StopsOnce(after=7)
    with pytest.raises(TrainingStopped, match="after step 7"):
        short_training(observer, tmp_path / "first")
    resumed, whole = short_training(observer, tmp_path / "second"), short_training(TrainingObserver(), tmp_path / "no")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
