"""Measures how long training waits for data: `python -m perf.data_wait`.

The baseline is the same step on a batch that is there already. Decoding takes cores from a CPU's training even where
it never makes it wait, so both figures are given.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import repeat
from pathlib import Path

import numpy as np

from episodes.loading.loader import Batch
from perf import offline
from perf.site import exit_by
from policies.flow.entry import ENTRY, FlowConfig
from policies.flow.learner import FlowLearner
from policies.flow.mesh import Devices
from policies.samples import Mixture
from policies.training import TrainingJob

EPISODES = 100


def measure(title: str, job: TrainingJob) -> float:
    """Returns the share of the time that is spent waiting, from the first step on."""
    config, data = FlowConfig.model_validate(job.config.model_dump()), Mixture(job.sources, print)
    transforms = data.fit_transforms(config.image_size, config.max_prompt_words)
    learner = FlowLearner(job, config, transforms, Devices(job))

    def timed(batches: Iterator[Batch]) -> np.ndarray:
        """(steps, 2): the ms of waiting, and of the whole step."""
        spans, began = [], time.perf_counter()
        for step, batch in enumerate(batches, start=1):
            arrived = time.perf_counter()
            float(learner.update(batch, step))  # waits for the device, so that no wait hides behind its work
            ended = time.perf_counter()
            spans.append((arrived - began, ended - began))
            began = ended
        return 1000 * np.array(spans)

    with closing(data.loader(job, transforms, config.horizon)) as loader:
        batches = loader.batches(0, job.steps)
        float(learner.update(first := next(batches), 1))  # compiles
        spans = timed(batches)
    one_pass = sum(each.samples for each in data.episodes) // job.batch_size
    waiting, early, later = (np.divide(*part.sum(axis=0)) for part in (spans, spans[:one_pass], spans[one_pass:]))
    print(
        f"{title}: {spans[:, 1].mean():.1f} ms a step, {waiting:.1%} of it waiting: {early:.1%} in the first "
        f"{one_pass} of {job.steps} steps, and {later:.1%} after; "
        f"{timed(repeat(first, job.steps // 3))[:, 1].mean():.1f} ms with no loading",
        flush=True,
    )
    return float(waiting)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = offline.demonstrations(scratch / "episodes", EPISODES)
        cases = {
            "tiny": offline.job_for("tiny", source, scratch, 1000),
            "tiny, augmented": offline.job_for("tiny", source, scratch, 300, augment=True),
            "tiny, with a buffer for half the data": offline.job_for("tiny", source, scratch, 300, buffer_bytes=2**25),
            "the same, for all of the preset's steps": offline.job_for(
                "tiny", source, scratch, ENTRY.presets["tiny"].steps, buffer_bytes=2**25
            ),
            "small, with a buffer for half the data": offline.job_for(
                "small", source, scratch, 150, buffer_bytes=2**25
            ),
        }
        exit_by({f"{title}: under 5%": measure(title, job) < 0.05 for title, job in cases.items()})


if __name__ == "__main__":
    main()
