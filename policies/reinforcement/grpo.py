"""Group-relative policy optimisation: one update from groups of recorded episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from policies.reinforcement.contract import OLD_LOG_PROB, Actor, Rows, take
from policies.training import TrainingError
from rollyard.recording import Recording

Reward = Literal["success", "score", "simulator"]

RATIO_TOLERANCE = 0.05  # of `first_ratio_error`: rounding differs between one sample and a minibatch
_LOG_RATIO_LIMIT = 10.0  # keeps one stray transition from overflowing the exponential


@dataclass(frozen=True)
class Objective:
    reward: Reward = "success"
    discount: float = 1.0  # per simulator step
    clip: float = 0.2
    kl: float = 0.0  # the weight of the penalty
    epochs: int = 2
    batch_size: int = 256  # transitions


def step_rewards(recording: Recording, reward: Reward) -> np.ndarray:
    """A reward per step. Success and score are paid at the last step that was executed."""
    info, rewards = recording.info, np.zeros(recording.info.steps)
    if reward == "simulator":
        rewards = np.asarray(recording.column("reward"), np.float64)
        # A success ends the episode. It goes on earning its last reward, or the slowest episode would earn the most.
        idle = info.conditions.get("horizon", info.steps) - info.steps if info.outcome == "success" else 0
        return np.pad(rewards, (0, idle), constant_values=max(rewards[-1], 0))
    rewards[-1] = info.outcome == "success" if reward == "success" else info.score
    return rewards


def advantages(rewards: Sequence[np.ndarray], discount: float) -> np.ndarray | None:
    """The advantage of each episode of a group, or None if all have one outcome, which teaches nothing.

    Discounting goes by step, so a chunk that was cut short counts for as long as it really ran.
    """
    if len(rewards) < 2 or np.ptp([each.sum() for each in rewards]) < 1e-9:
        return None
    returns = np.array([each @ discount ** np.arange(len(each)) for each in rewards])
    return (returns - returns.mean()) / (returns.std() + 1e-12)


def slopes(
    log_probs: np.ndarray, old: np.ndarray, reference: np.ndarray, advantage: np.ndarray, objective: Objective
) -> tuple[np.ndarray, np.ndarray]:
    """The derivative of min(ρA, clip(ρ)A) − kl × (exp(u) − u − 1) by each log-probability, and where the clip holds.

    ρ is exp(log_probs − old), and u is reference − log_probs.
    """
    ratio = _ratio(log_probs - old)
    clipped = np.where(advantage > 0, ratio > 1 + objective.clip, ratio < 1 - objective.clip)
    return np.where(clipped, 0, ratio * advantage) + objective.kl * (_ratio(reference - log_probs) - 1), clipped


def update(
    actor: Actor, groups: Sequence[Sequence[Recording]], objective: Objective, random: np.random.Generator
) -> dict[str, float]:
    """Returns the update's metrics. Episodes that ended in an error, or have no steps, have no part in it."""
    parts, useful = [], 0
    for group in groups:
        usable = [each for each in group if each.info.outcome != "error" and each.info.steps]
        found = advantages([step_rewards(each, objective.reward) for each in usable], objective.discount)
        if found is not None:
            useful += 1
            for recording, advantage in zip(usable, found, strict=True):
                rows = actor.transitions(recording)
                parts.append(rows | {"advantage": np.full(len(rows[OLD_LOG_PROB]), advantage)})
    counts = {"useful_groups": useful, "dropped_groups": len(groups) - useful}
    if not parts:
        return dict(counts)
    rows = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    return counts | optimise(actor, rows, objective, random)


def optimise(actor: Actor, rows: Rows, objective: Objective, random: np.random.Generator) -> dict[str, float]:
    """The rows stay in the host's memory, as do the indices that pick each minibatch from them."""
    old, size = rows[OLD_LOG_PROB], min(objective.batch_size, len(rows[OLD_LOG_PROB]))
    reference = _in_batches(actor.reference_log_probs, rows, objective.batch_size)
    first_ratio, clipped = None, []
    for _ in range(objective.epochs):
        order = random.permutation(len(old))
        for start in range(0, len(old) - size // 2, size):
            # Filled up from the front, because each new shape would be compiled again.
            which = order.take(range(start, start + objective.batch_size), mode="wrap")
            batch = take(rows, which)
            log_probs = actor.log_probs(batch)
            if not np.isfinite(log_probs).all():
                raise TrainingError("The log-probabilities are no longer finite. Try a lower learning rate.")
            if first_ratio is None:
                first_ratio = _ratio(log_probs - old[which])
            weights, held = slopes(log_probs, old[which], reference[which], batch["advantage"], objective)
            actor.ascend(batch, weights / len(which))
            clipped.append(held.mean())
    assert first_ratio is not None
    return {
        "kl": float(np.mean(_ratio(reference - old) - np.log(_ratio(reference - old)) - 1)),
        "clip_fraction": float(np.mean(clipped)),
        "first_ratio_error": float(np.abs(first_ratio - 1).max()),
        "transitions": len(old),
    }


def _ratio(difference: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(difference, -_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT, dtype=np.float64))


def _in_batches(score: Callable[[Rows], np.ndarray], rows: Rows, size: int) -> np.ndarray:
    count = len(rows[OLD_LOG_PROB])
    scores = [score(take(rows, np.arange(start, start + size) % count)) for start in range(0, count, size)]
    return np.concatenate(scores)[:count]
