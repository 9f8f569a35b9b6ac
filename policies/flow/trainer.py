"""Trains the flow policy by imitation, on all the hosts and devices of its job."""

import logging

from policies.flow.entry import FlowConfig
from policies.flow.learner import FlowLearner
from policies.flow.mesh import Devices, joined
from policies.imitation import imitate
from policies.training import TrainingJob, TrainingObserver
from policies.transforms import Transforms

logger = logging.getLogger(__name__)


def train(job: TrainingJob, observer: TrainingObserver) -> None:
    with joined(job.cluster):
        devices = Devices(job)

        def build(job: TrainingJob, config: FlowConfig, transforms: Transforms) -> FlowLearner:
            learner = FlowLearner(job, config, transforms, devices)
            layout, (here, in_all) = devices.layout, learner.bytes_held()
            logger.info(
                "Rank %s: %s on %s × %s %s, %s samples a step here; "
                "a device holds %.1f of %.1f MB of weights and optimiser",
                *(job.cluster.rank, layout.mode, layout.hosts, layout.devices_per_host, devices.kind),
                *(job.batch_size // layout.hosts, here / 1e6, in_all / 1e6),
            )
            return learner

        imitate(job, observer, "flow", FlowConfig, build)
