"""Trains the flow policy by imitation."""

import logging
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from policies import checkpoint
from policies.flow import weights
from policies.flow.entry import FlowConfig
from policies.flow.matching import build_network, flow_loss
from policies.profile import TrainingProfile
from policies.samples import Batch, Samples, fit_transforms, hold_out, sample_ids
from policies.training import TrainingError, TrainingJob, TrainingObserver
from policies.transforms import Transforms

logger = logging.getLogger(__name__)

_POINTS_PER_CURVE = 200
_VALIDATIONS_PER_RUN = 20
_MAX_VALIDATION_BATCHES = 8


def train(job: TrainingJob, observer: TrainingObserver) -> None:
    config = FlowConfig.model_validate(job.config.model_dump())
    specs = job.recordings[0].specs
    training_episodes, held_out_episodes = hold_out(job.recordings)
    transforms = fit_transforms(training_episodes, config.image_size, config.max_prompt_words)
    for warning in transforms.warnings(specs.state.names, specs.action.names):
        observer.warn(warning)
    samples = Samples(training_episodes, transforms, config.horizon)
    held_out = Samples(held_out_episodes, transforms, config.horizon) if held_out_episodes else None
    if held_out is None:
        observer.warn("The dataset has too few episodes to hold any out, so there is no validation loss.")

    learner = Learner(job, config, transforms)
    profile = TrainingProfile.of(training_episodes, transforms)
    first_step = learner.resume(job.resume_from) if job.resume_from else 0
    logger.info(
        "Training %s parameters on %s samples from %s episodes, on %s, from step %s",
        *(f"{count:,}" for count in (learner.parameters, len(samples), len(training_episodes))),
        jax.local_devices()[0].device_kind,
        first_step,
    )

    report_every = min(100, max(1, job.steps // _POINTS_PER_CURVE))
    validate_every = report_every * max(1, job.steps // report_every // _VALIDATIONS_PER_RUN)
    losses: list[jax.Array] = []
    since = time.perf_counter()
    for step in range(first_step + 1, job.steps + 1):
        losses.append(learner.update(samples.take(sample_ids(len(samples), job.batch_size, job.seed, step - 1)), step))
        saving = step in job.save_steps
        if step % report_every and not saving:
            continue
        metrics = {"loss": float(np.mean(jax.device_get(losses))), "learning_rate": learner.learning_rate(step)}
        if not np.isfinite(metrics["loss"]):
            raise TrainingError(f"The loss became {metrics['loss']} by step {step}. Try a lower learning rate.")
        metrics["steps_per_second"] = len(losses) / (time.perf_counter() - since)
        if held_out is not None and (saving or step % validate_every == 0):
            metrics["validation_loss"] = learner.validation_loss(held_out)
        observer.progress(step, metrics)
        if saving:
            folder = learner.save(step, metrics)
            profile.save(folder)
            observer.saved(folder)
        losses, since = [], time.perf_counter()


class Learner:
    """The weights, their moving average and the optimiser. Each update depends only on its batch and step."""

    def __init__(self, job: TrainingJob, config: FlowConfig, transforms: Transforms) -> None:
        self._job, self._config, self._transforms = job, config, transforms
        graph, _ = nnx.split(nnx.eval_shape(lambda: build_network(config, transforms, 0)))
        warmup = min(1000, job.steps // 30)
        self._schedule = optax.warmup_cosine_decay_schedule(
            job.learning_rate / 100, job.learning_rate, warmup, job.steps, job.learning_rate / 50
        )
        optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(self._schedule, b2=0.95, weight_decay=0.05))

        def begin() -> dict[str, Any]:
            params = nnx.to_pure_dict(nnx.state(build_network(config, transforms, job.seed)))
            return {"params": params, "average": params, "optimiser": optimiser.init(params)}

        def loss(params: Any, batch: Any, step: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.key(job.seed), step)
            return flow_loss(nnx.merge(graph, params), batch, key, config.draws_per_prefix)

        def update(state: dict[str, Any], batch: Any, step: jax.Array) -> tuple[dict[str, Any], jax.Array]:
            value, gradients = jax.value_and_grad(loss)(state["params"], batch, step)
            changes, optimiser_state = optimiser.update(gradients, state["optimiser"], state["params"])
            params = optax.apply_updates(state["params"], changes)
            # The average starts short, so that early checkpoints are not mostly the random start.
            decay = jnp.minimum(config.ema_decay, step / (step + 10))
            average = optax.incremental_update(params, state["average"], 1 - decay)
            return {"params": params, "average": average, "optimiser": optimiser_state}, value

        self._state = jax.jit(begin)()
        self._loss, self._update = jax.jit(loss), jax.jit(update, donate_argnums=0)
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(self._state["params"]))

    def update(self, batch: Batch, step: int) -> jax.Array:
        self._state, loss = self._update(self._state, batch, step)
        return loss

    def learning_rate(self, step: int) -> float:
        return float(np.asarray(self._schedule(step - 1)))

    def validation_loss(self, samples: Samples) -> float:
        """Of the averaged weights, on the same samples and noise every time."""
        size = self._job.batch_size
        count = min(_MAX_VALIDATION_BATCHES, -(-len(samples) // size))
        batches = (samples.take(sample_ids(len(samples), size, 0, number)) for number in range(count))
        return float(np.mean([self._loss(self._state["average"], batch, n) for n, batch in enumerate(batches)]))

    def save(self, step: int, metrics: dict[str, float]) -> Path:
        folder = self._job.scratch / f"step-{step}"
        weights.save_tree(folder / weights.PARAMS, self._state["average"])
        weights.save_tree(folder / weights.TRAIN_STATE, self._resumable())
        info = checkpoint.CheckpointInfo(
            backend="flow",
            config=self._config.model_dump(),
            specs=self._job.recordings[0].specs,
            transforms=self._transforms,
            horizon=self._config.horizon,
            execute=self._config.execute,
            step=step,
            parameters=self.parameters,
            metrics={name: value for name, value in metrics.items() if name.endswith("loss")},
            lineage=dict(self._job.lineage),
        )
        checkpoint.write_info(folder, info)
        return folder

    def resume(self, folder: Path) -> int:
        """Takes up a saved state, and returns its step."""
        average = weights.restore_tree(folder / weights.PARAMS, self._state["average"])
        self._state = {**weights.restore_tree(folder / weights.TRAIN_STATE, self._resumable()), "average": average}
        return checkpoint.read_info(folder).step

    def _resumable(self) -> dict[str, Any]:
        return {"params": self._state["params"], "optimiser": self._state["optimiser"]}
