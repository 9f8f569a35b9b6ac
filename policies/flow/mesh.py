"""JAX's devices on all hosts, as one mesh with the axes (replica, fsdp)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from episodes.loading.loader import Batch
from policies.layout import Layout
from policies.training import Cluster, HostLost, TrainingError, TrainingJob
from rollyard.devices import require_jax_device

_AXES = ("replica", "fsdp")
_MIN_SHARDED_VALUES = 4096  # gathering a smaller array costs more than its copies do
_JOIN_SECONDS = 120


@contextmanager
def joined(cluster: Cluster) -> Iterator[None]:
    """Must come before anything else that uses a device, and only once in a process."""
    if cluster.hosts == 1:
        yield
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.hosts,
            cluster.rank,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOIN_SECONDS,
            coordinator_bind_address=cluster.coordinator,
        )
        yield
        jax.distributed.shutdown()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # A peer's death surfaces as a failed collective, and JAX gives that either type.
        if not isinstance(error, jax.errors.JaxRuntimeError) and "Gloo" not in str(error):
            raise
        raise HostLost(f"Rank {cluster.rank} could not go on with the others: {str(error)[:300]}") from error


class Devices:
    def __init__(self, job: TrainingJob) -> None:
        require_jax_device()
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        per_host = Counter(device.process_index for device in devices)
        if len(set(per_host.values())) > 1:
            raise TrainingError(f"The hosts must have equally many devices, but have {list(per_host.values())}.")
        self.layout = Layout(len(per_host), jax.local_device_count(), job.fsdp_devices, job.batch_size, job.accumulate)
        if problem := self.layout.group_problem() or self.layout.batch_problem():
            raise TrainingError(problem)
        self.kind = devices[0].device_kind
        self._mesh = Mesh(np.reshape(devices, (-1, self.layout.group)), _AXES)
        self.everywhere = NamedSharding(self._mesh, PartitionSpec())
        self.by_sample = NamedSharding(self._mesh, PartitionSpec(_AXES))
        if self.layout.hosts > 1:
            self._connect()

    def _connect(self) -> None:
        """Sums along each axis and along both, while the hosts are still in step.

        Gloo gives a group 30 s to connect at its first collective, and one host may load or compile for much longer
        than another.
        """
        ones = jax.make_array_from_callback((self._mesh.size,), self.by_sample, lambda _: np.ones(1, np.float32))
        spread = self.by_sample.spec
        for axes in (*_AXES, _AXES):
            total = jax.shard_map(
                partial(jax.lax.psum, axis_name=axes), mesh=self._mesh, in_specs=spread, out_specs=spread
            )
            jax.jit(total)(ones).block_until_ready()

    def sharding_of(self, array: jax.ShapeDtypeStruct) -> NamedSharding:
        """Splits the longest axis that the FSDP group divides."""
        axes = [axis for axis, length in enumerate(array.shape) if length % self.layout.group == 0]
        if self.layout.group == 1 or array.size < _MIN_SHARDED_VALUES or not axes:
            return self.everywhere
        longest = max(axes, key=lambda axis: array.shape[axis])
        return NamedSharding(self._mesh, PartitionSpec(*[None] * longest, "fsdp"))

    def global_batch(self, local: Batch) -> dict[str, Any]:
        """Joins this host's rows with those of the others. No data leaves its host."""
        if self.layout.devices == 1:
            return local
        return {
            name: jax.make_array_from_process_local_data(
                self.by_sample, rows, (self.layout.batch_size, *rows.shape[1:])
            )
            for name, rows in local.items()
        }

    def gather(self, tree: Any) -> Any:
        """Whole NumPy arrays, on every host. A leaf at a time, so that a device never holds the whole tree."""
        whole = jax.jit(lambda leaf: leaf, out_shardings=self.everywhere)
        return jax.tree.map(lambda leaf: np.array(leaf if leaf.is_fully_replicated else whole(leaf)), tree)

    def scatter(self, tree: Any) -> Any:
        """The reverse of `gather`."""
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, self.sharding_of(leaf), lambda part: leaf[part]), tree
        )
