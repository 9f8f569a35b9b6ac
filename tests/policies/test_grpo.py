"""The objective, against autograd and against values worked out by hand."""

import jax.numpy as jnp
import numpy as np
import torch
from scipy import stats

from policies.flow.whitening import whitened
from policies.reinforcement import grpo
from policies.reinforcement.contract import DifferentiableChunks
from policies.reinforcement.gaussian import GaussianChunks


def paid(steps, reward):
    return np.append(np.zeros(steps - 1), reward)


def test_advantages_are_relative_to_the_group_and_one_outcome_gives_none():
    found = grpo.advantages([paid(5, 1), paid(9, 0), paid(9, 0), paid(9, 0)], 1)
    np.testing.assert_allclose(found, [3**0.5, *[-(3**-0.5)] * 3])
    assert grpo.advantages([paid(5, 1), paid(9, 1)], 0.9) is None
    assert grpo.advantages([paid(5, 0), paid(9, 0)], 1) is None
    assert grpo.advantages([paid(5, 1)], 1) is None


def test_the_discount_counts_executed_steps_and_not_chunks():
    """9 and 16 steps are both two chunks of 8."""
    found = grpo.advantages([paid(9, 1), paid(16, 1), paid(16, 0)], 0.9)
    np.testing.assert_allclose(found, stats.zscore([0.9**8, 0.9**15, 0]))


def test_the_slopes_are_the_gradient_of_the_clipped_objective_with_its_penalty():
    log_probs, old, reference, advantage = torch.tensor(np.random.default_rng(0).normal(0, 0.4, (4, 500)))
    log_probs.requires_grad_()
    ratio, u = (log_probs - old).exp(), reference - log_probs
    objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.3 * (u.exp() - u - 1)
    objective.sum().backward()
    arrays = (each.detach().numpy() for each in (log_probs, old, reference, advantage))
    slopes, clipped = grpo.slopes(*arrays, grpo.Objective(clip=0.2, kl=0.3))
    np.testing.assert_allclose(slopes, log_probs.grad, atol=1e-12)
    assert 100 < clipped.sum() < 400


class Constant(DifferentiableChunks):
    save = resume = None

    def __init__(self):
        self.chunk = np.array([[0.5, -1.0], [0.0, 2.0]])

    def means(self, inputs):
        return np.tile(self.chunk, (len(inputs["state"]), 1, 1))

    def ascend(self, inputs, direction):
        self.direction = direction


def test_the_gaussian_wrapper_gives_true_densities_and_their_gradient():
    inputs, wrapped = {"state": np.zeros((3, 1))}, GaussianChunks(inner := Constant(), 0.2)
    chunks, draws, log_probs = wrapped.explore(inputs, np.random.default_rng(0))
    np.testing.assert_allclose(log_probs, stats.norm.logpdf(chunks, inner.chunk, 0.2).sum(-1), atol=1e-5)
    weights = np.array([[1.0, 0], [2, 0], [-1, 3]])
    wrapped.ascend(inputs, draws, weights)
    means = torch.tensor(inner.means(inputs), requires_grad=True)
    (
        torch.distributions.Normal(means, 0.2).log_prob(torch.tensor(draws)).sum(-1) * torch.tensor(weights)
    ).sum().backward()
    np.testing.assert_allclose(inner.direction, means.grad, atol=1e-4)


def test_whitening_follows_a_faint_steady_gradient_beside_a_loud_random_one():
    """Both inputs reach every row of the matrix, so scaling weight by weight, as Adam does, cannot part them."""
    random, optimiser = np.random.default_rng(0), whitened(lambda _: 0.01)
    loud, faint = np.array([1.0, 1, 1, 1]), np.array([1.0, -1, 1, -1])
    weights = {"matrix": jnp.zeros((4, 1)), "bias": jnp.zeros(1)}
    state, moved = optimiser.init(weights), np.zeros(4)
    for _ in range(60):
        gradient = 0.2 * random.normal() * loud + 0.002 * faint
        changes, state = optimiser.update({"matrix": jnp.array(gradient[:, None]), "bias": jnp.ones(1) / 99}, state)
        assert np.sqrt(np.mean(changes["matrix"] ** 2)) <= 0.01001 and changes["bias"] == 0
        moved += changes["matrix"][:, 0]
    assert moved @ faint / 4 < -0.3 * 60 * 0.01  # plain steps of this length would make a fiftieth of the way
