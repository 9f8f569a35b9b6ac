"""Keeps a back end's model on one thread, since one that torch has compiled with CUDA graphs fails on a second."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from policies.base import Chunks, Model, Observations
from rollyard.policy.observation import Guide


class OneThreadModel(Model):
    def __init__(self, model: Model) -> None:
        self.specs, self.horizon, self.execute = model.specs, model.horizon, model.execute
        self.takes_guide, self.repeatable = model.takes_guide, model.repeatable
        self._model, self._thread = model, ThreadPoolExecutor(1, "model")

    def infer(self, observations: Observations, noise_keys: Sequence[int], *, latents: bool) -> Chunks:
        return self._thread.submit(self._model.infer, observations, noise_keys, latents=latents).result()

    def _infer_guided(self, observations: Observations, noise_keys: Sequence[int], guide: Guide) -> Chunks:
        return self._thread.submit(self._model._infer_guided, observations, noise_keys, guide).result()
