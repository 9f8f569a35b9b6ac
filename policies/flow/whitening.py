"""The optimiser of reinforcement learning: each weight matrix steps along its whitened gradient.

Gradients from rewards are mostly noise, and lie mostly in a few directions that shift every action at once. Adam
spends its step there. Dividing by the gradients' covariance over a matrix's inputs, as one side of Shampoo does,
leaves room for the faint directions that tell one observation from another.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

_MEMORY = 0.97  # of the covariance, per step
_DAMPING = 0.03  # as a share of its mean eigenvalue
_MOMENTUM = 0.9
_TINY = 1e-12


def whitened(learning_rate: optax.Schedule) -> optax.GradientTransformation:
    """As with Adam, a step changes a weight by about the learning rate at most. Biases and norms stay as they are."""

    def init(params: Any) -> Any:
        return jax.tree.map(lambda weights: jnp.zeros((len(weights),) * 2 if weights.ndim > 1 else ()), params)

    def update(gradients: Any, covariances: Any, params: Any = None) -> tuple[Any, Any]:
        covariances = jax.tree.map(_remembered, gradients, covariances)
        return jax.tree.map(_direction, gradients, covariances), covariances

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.GradientTransformation(init, update),
        optax.ema(_MOMENTUM),
        optax.scale_by_learning_rate(learning_rate),
    )


def _remembered(gradient: jax.Array, covariance: jax.Array) -> jax.Array:
    if gradient.ndim < 2:
        return covariance
    matrix = gradient.reshape(len(gradient), -1)
    return _MEMORY * covariance + matrix @ matrix.T


def _direction(gradient: jax.Array, covariance: jax.Array) -> jax.Array:
    """The whitened gradient, scaled to a root mean square of 1."""
    if gradient.ndim < 2:
        return jnp.zeros_like(gradient)
    damped = covariance / (jnp.diag(covariance).mean() + _TINY) + _DAMPING * jnp.eye(len(covariance))
    direction = jax.scipy.linalg.solve(damped, gradient.reshape(len(gradient), -1), assume_a="pos")
    return direction.reshape(gradient.shape) / (jnp.sqrt(jnp.mean(direction**2)) + _TINY)
