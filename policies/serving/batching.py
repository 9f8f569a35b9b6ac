"""Answers the requests of several connections with one call of the model."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from policies.base import Chunk, ChunkPolicy, Model, PolicyUnusable, blank_observation, infer_batch
from policies.serving.one_thread import OneThreadModel
from rollyard.policy.observation import Observation

logger = logging.getLogger(__name__)

MOST_AT_ONCE = 256
NOT_BATCHABLE = "Only a checkpoint of one of Rollyard's back ends can be batched."
_MAX_WAIT = 0.3  # of the time that the last batch took, and counted from its end

Request = TypeVar("Request")
Reply = TypeVar("Reply")
_ChunkRequest = tuple[Observation, int, bool]  # with its noise key, and whether it wants latents


class Coalescer(Generic[Request, Reply]):
    """Takes whatever has queued up while the model was busy.

    Clients that ask again at once would split into two groups that alternate. So it waits a moment for as many as it
    has just seen, which for a lone client is no wait at all.
    """

    def __init__(self, answer_all: Callable[[Sequence[Request]], Sequence[Reply]], batch_size: int) -> None:
        self._answer_all, self._batch_size = answer_all, batch_size
        self._waiting: queue.SimpleQueue[tuple[Request, Future[Reply]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: Request) -> Future[Reply]:
        answer: Future[Reply] = Future()
        self._waiting.put((request, answer))
        return answer

    def _work(self) -> None:
        expected, deadline = 1, 0.0
        while True:
            batch = [self._waiting.get()]
            with suppress(queue.Empty):
                while len(batch) < self._batch_size:
                    wait = max(0, deadline - time.monotonic()) if len(batch) < expected else 0
                    batch.append(self._waiting.get(timeout=wait))
            began = time.monotonic()
            outcomes = self._outcomes([request for request, _ in batch])
            expected, ended = len(batch) + self._waiting.qsize(), time.monotonic()
            deadline = ended + _MAX_WAIT * (ended - began)
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _outcomes(self, requests: Sequence[Request]) -> list[Reply | Exception]:
        try:
            return [answer for _, answer in zip(requests, self._answer_all(requests), strict=True)]
        except Exception as error:
            if len(requests) == 1:
                return [error]
            logger.warning("A batch of %s failed, so each is tried alone", len(requests), exc_info=True)
        return [self._outcomes([request])[0] for request in requests]


class BatchedChunkPolicy(ChunkPolicy):
    """The last bits of a chunk depend on how many requests it was computed with."""

    def __init__(self, model: ChunkPolicy, batch: int) -> None:
        if not isinstance(model, Model):
            raise PolicyUnusable(NOT_BATCHABLE)
        self.specs, self.horizon, self.execute = model.specs, model.horizon, model.execute
        self.takes_guide, self.batch = model.takes_guide, batch
        self._model, self._coalescer = OneThreadModel(model), Coalescer(self._infer_all, batch)
        for size in {self._padded(count) for count in range(1, batch + 1)}:  # or a client would wait for each compiling
            self._infer_all([(blank_observation(self.specs), 0, True)] * size)

    def infer_chunk(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        if observation.guide is not None:  # each has a guide of its own
            return self._model.infer_chunk(observation, noise_key, latents=latents)
        return self._coalescer.submit((observation, noise_key, latents)).result()

    def _padded(self, count: int) -> int:
        """Rounds up to a power of two, because JAX compiles each size."""
        return min(self.batch, 1 << (count - 1).bit_length())

    def _infer_all(self, requests: Sequence[_ChunkRequest]) -> list[Chunk]:
        alike, chunks = defaultdict(list), dict[int, Chunk]()
        for place, (seen, _, latents) in enumerate(requests):
            alike[latents, *sorted((name, pixels.shape) for name, pixels in seen.images.items())].append(place)
        for places in alike.values():
            padded = places + places[:1] * (self._padded(len(places)) - len(places))
            observations, keys, wanted = zip(*(requests[place] for place in padded), strict=True)
            chunks |= dict(zip(places, infer_batch(self._model, observations, keys, latents=wanted[0]), strict=False))
        return [chunks[place] for place in range(len(requests))]
