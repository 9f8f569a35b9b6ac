import gymnasium
import numpy as np
from peer import EPISODE, roll_out

env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
seen, rewards = [env.reset(seed=EPISODE["seed"])[0]], []


def step(action):
    observation, reward, terminated, _, _ = env.step(1 if action[1] > action[0] else 0)
    seen.append(observation), rewards.append(reward)
    return terminated and sum(rewards) >= EPISODE["threshold"], terminated


roll_out(
    lambda: {"observation/image": env.render(), "observation/state": seen[-1], "prompt": "CartPole-v1"},
    lambda: np.append(seen[-1], sum(rewards)),
    step,
    execute=10,
)
