"""Trains the flow policy by imitation. Its weights, their moving average and the optimiser are sharded over devices."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import multihost_utils

from episodes.loading.loader import Batch
from policies.flow import weights
from policies.flow.entry import FlowConfig
from policies.flow.matching import build_network, flow_loss, with_noise
from policies.flow.mesh import Devices, joined
from policies.imitation import Learner, imitate
from policies.training import TrainingJob, TrainingObserver
from policies.transforms import Transforms

logger = logging.getLogger(__name__)


def train(job: TrainingJob, observer: TrainingObserver) -> None:
    with joined(job.cluster):
        imitate(job, observer, "flow", FlowConfig, partial(FlowLearner, devices=Devices(job)))


class FlowLearner(Learner):
    """Each update depends only on its global batch and its step. All hosts must make the same calls."""

    def __init__(self, job: TrainingJob, config: FlowConfig, transforms: Transforms, devices: Devices) -> None:
        self._job, self._config, self._transforms, self._devices = job, config, transforms, devices
        network = nnx.eval_shape(lambda: build_network(config, transforms, 0))
        if job.bfloat16:  # the layers' arithmetic; weights, optimiser and loss stay float32
            for _, module in nnx.iter_modules(network):
                if isinstance(module, nnx.Linear | nnx.LinearGeneral):
                    module.dtype = jnp.bfloat16
        self._graph, _ = nnx.split(network)
        warmup = min(1000, job.steps // 30)
        self._schedule = optax.warmup_cosine_decay_schedule(
            job.learning_rate / 100, job.learning_rate, warmup, job.steps, job.learning_rate / 50
        )
        adamw = optax.adamw(self._schedule, b2=0.95, weight_decay=0.05)
        self._optimiser = optax.chain(optax.clip_by_global_norm(1.0), adamw)
        self._shardings = jax.tree.map(devices.sharding_of, jax.eval_shape(self._begin))
        self._state = jax.jit(self._begin, out_shardings=self._shardings)()
        self._compiled_update = jax.jit(
            self._update, donate_argnums=0, out_shardings=(self._shardings, devices.everywhere)
        )
        self._compiled_loss = jax.jit(self._mean_loss, out_shardings=devices.everywhere)
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(self._state["params"]))
        layout, (here, in_all) = devices.layout, self.bytes_held()
        logger.info(
            "Rank %s: %s on %s × %s %s, %s samples a step here; "
            "a device holds %.1f of %.1f MB of weights and optimiser",
            *(job.cluster.rank, layout.mode, layout.hosts, layout.devices_per_host, devices.kind),
            *(job.batch_size // layout.hosts, here / 1e6, in_all / 1e6),
        )

    def update(self, batch: Batch, step: int) -> jax.Array:
        self._state, loss = self._compiled_update(self._state, self._devices.global_batch(batch), step)
        return loss

    def on_any_host(self, true_here: bool) -> bool:
        jax.block_until_ready(self._state)  # so that all hosts run their collectives in the same order
        return bool(multihost_utils.process_allgather(np.int32(true_here)).any())

    def learning_rate(self, step: int) -> float:
        return float(np.asarray(self._schedule(step - 1)))

    def validation_loss(self, batches: Sequence[Batch]) -> float:
        """The loss of the averaged weights, with the same noise every time."""
        average, join = self._state["average"], self._devices.global_batch
        return float(np.mean([float(self._compiled_loss(average, join(each), n)) for n, each in enumerate(batches)]))

    def lineage(self) -> dict[str, Any]:
        return {"layout": self._devices.layout.mode}

    def bytes_held(self) -> tuple[int, int]:
        """The bytes of weights, average and optimiser: on one device, and in all."""
        leaves = jax.tree.leaves(self._state)
        return sum(leaf.addressable_data(0).nbytes for leaf in leaves), sum(leaf.nbytes for leaf in leaves)

    def save(self, folder: Path | None) -> None:
        """Hosts that are given no folder only hand over their shards."""
        state = self._devices.gather(self._state)
        if folder is not None:
            weights.save_state(folder, weights.TRAIN_STATE, state)

    def resume(self, folder: Path) -> None:
        self._state = self._devices.scatter(weights.restore_state(folder, weights.TRAIN_STATE, self._state))

    def start_from(self, folder: Path, their_transforms: Transforms) -> None:
        """Takes another training's served weights. Words that it did not know keep their random start."""
        _, params = weights.load_network(folder, self._config, their_transforms)
        known = params["embed"]["words"]["embedding"]
        fresh = self._devices.gather(self._state["params"]["embed"]["words"]["embedding"])
        params["embed"]["words"]["embedding"] = np.concatenate([known, fresh[len(known) :]])
        self._state |= {name: self._devices.scatter(params) for name in ("params", "average")}

    def _begin(self) -> dict[str, Any]:
        params = nnx.to_pure_dict(nnx.state(build_network(self._config, self._transforms, self._job.seed)))
        return {"params": params, "average": params, "optimiser": self._optimiser.init(params)}

    def _passes(self, batch: Any, step: jax.Array) -> Any:
        """(passes, samples, …). Noise is drawn for the whole batch first, so that splitting it changes nothing."""
        key = jax.random.fold_in(jax.random.key(self._job.seed), step)
        passes = self._job.accumulate
        # Interleaved, so that each pass has an equal part of what every device holds already.
        return jax.tree.map(
            lambda rows: rows.reshape(len(rows) // passes, passes, *rows.shape[1:]).swapaxes(0, 1),
            with_noise(batch, key, self._config.draws_per_prefix),
        )

    def _loss(self, params: Any, one_pass: Any) -> jax.Array:
        one_pass = jax.lax.with_sharding_constraint(one_pass, self._devices.by_sample)
        return flow_loss(nnx.merge(self._graph, params), one_pass)

    def _mean_loss(self, params: Any, batch: Any, step: jax.Array) -> jax.Array:
        return jax.lax.map(lambda one_pass: self._loss(params, one_pass), self._passes(batch, step)).mean()

    def _update(self, state: dict[str, Any], batch: Any, step: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        def add_pass(sums: Any, one_pass: Any) -> tuple[Any, None]:
            value, gradients = jax.value_and_grad(self._loss)(state["params"], one_pass)
            gradients = jax.lax.with_sharding_constraint(gradients, self._shardings["params"])
            return jax.tree.map(lambda total, part: total + part / self._job.accumulate, sums, (value, gradients)), None

        zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, state["params"]))
        (value, gradients), _ = jax.lax.scan(add_pass, zeros, self._passes(batch, step))
        changes, optimiser_state = self._optimiser.update(gradients, state["optimiser"], state["params"])
        params = optax.apply_updates(state["params"], changes)
        # The average starts short, so that early checkpoints are not mostly the random start.
        decay = jnp.minimum(self._config.ema_decay, step / (step + 10))
        average = optax.incremental_update(params, state["average"], 1 - decay)
        return {"params": params, "average": average, "optimiser": optimiser_state}, value
