"""Answers the requests of several connections with one call of the model."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from policies.base import Chunk, Model, Observation, Planner, PolicyUnusable, blank_observation, plan_rows

logger = logging.getLogger(__name__)

MOST_AT_ONCE = 256

Question = TypeVar("Question")
Answer = TypeVar("Answer")
_Request = tuple[Observation, int, bool]  # with its noise key, and whether it wants latents


class Coalescer(Generic[Question, Answer]):
    """Takes whatever has queued up while the model was busy, so a lone client never waits for company."""

    def __init__(self, answer_all: Callable[[Sequence[Question]], Sequence[Answer]], batch_size: int) -> None:
        self._answer_all, self._batch_size = answer_all, batch_size
        self._waiting: queue.SimpleQueue[tuple[Question, Future[Answer]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, question: Question) -> Future[Answer]:
        answer: Future[Answer] = Future()
        self._waiting.put((question, answer))
        return answer

    def _work(self) -> None:
        while True:
            batch = [self._waiting.get()]
            while len(batch) < self._batch_size and not self._waiting.empty():
                batch.append(self._waiting.get())
            self._settle(batch)

    def _settle(self, batch: Sequence[tuple[Question, Future[Answer]]]) -> None:
        try:
            answered = list(zip(batch, self._answer_all([question for question, _ in batch]), strict=True))
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
            logger.warning("A batch of %s failed, so each is tried alone", len(batch), exc_info=True)
            for one in batch:
                self._settle([one])
        else:
            for (_, future), answer in answered:
                future.set_result(answer)


class BatchedPlanner(Planner):
    """The last bits of a chunk depend on how many requests it was computed with."""

    def __init__(self, model: Planner, batch: int) -> None:
        if not isinstance(model, Model):
            raise PolicyUnusable("Only a checkpoint of one of Rollyard's back ends can be batched.")
        self.specs, self.horizon, self.execute = model.specs, model.horizon, model.execute
        self.takes_guide, self.batch = model.takes_guide, batch
        self._model, self._coalescer = model, Coalescer(self._plan_all, batch)
        for size in {self._padded(count) for count in range(1, batch + 1)}:  # or a client would wait for each compiling
            self._plan_all([(blank_observation(self.specs), 0, True)] * size)

    def plan(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        if observation.guide is not None:  # each has a guide of its own
            return self._model.plan(observation, noise_key, latents=latents)
        return self._coalescer.submit((observation, noise_key, latents)).result()

    def _padded(self, count: int) -> int:
        """To a power of two, because JAX compiles each size."""
        return min(self.batch, 1 << (count - 1).bit_length())

    def _plan_all(self, requests: Sequence[_Request]) -> list[Chunk]:
        alike, chunks = defaultdict(list), dict[int, Chunk]()
        for place, (seen, _, latents) in enumerate(requests):
            alike[latents, *sorted((name, pixels.shape) for name, pixels in seen.images.items())].append(place)
        for places in alike.values():
            padded = places + places[:1] * (self._padded(len(places)) - len(places))
            observations, keys, wanted = zip(*(requests[place] for place in padded), strict=True)
            chunks |= dict(zip(places, plan_rows(self._model, observations, keys, latents=wanted[0]), strict=False))
        return [chunks[place] for place in range(len(requests))]
