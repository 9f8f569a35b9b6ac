"""Trains a recurrent policy by behaviour cloning, logs its loss, and has each checkpoint evaluated.

The policy sees only the robot's own state, so it suits a task that can be done by feel, such as closing a drawer.
"""

import argparse
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import rollyard


class Network(nn.Module):
    def __init__(self, states: torch.Tensor, action_size: int, hidden: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(states.mean(0)), nn.Buffer(states.std(0) + 0.01)
        self.gru = nn.GRU(states.shape[1], hidden, batch_first=True)
        self.head = nn.Linear(hidden, action_size)

    def forward(self, states: torch.Tensor, memory: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        features, after = self.gru((states - self.mean) / self.std, memory)
        return self.head(features), after


class Policy:
    cameras = ()  # so nothing is rendered for it
    repeatable = True

    def __init__(self, network: Network) -> None:
        self.network = network

    def reset(self) -> None:
        self.memory = None

    @torch.no_grad()
    def act(self, obs: dict[str, Any]) -> torch.Tensor:
        action, self.memory = self.network(torch.from_numpy(obs["state"])[None, None], self.memory)
        return action[0, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the name of a collected dataset")
    parser.add_argument("--benchmark", default="metaworld/drawer-close")
    parser.add_argument("--episodes", type=int, default=20, help="of each evaluation")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--hidden", type=int, default=32)
    args = parser.parse_args()

    demos = list(rollyard.dataset(args.dataset))
    inputs = [torch.tensor(demo.states[: len(demo.labels)]) for demo in demos]
    states = pad_sequence(inputs, batch_first=True)
    actions = pad_sequence([torch.tensor(demo.labels) for demo in demos], batch_first=True)
    real = torch.arange(states.shape[1]) < torch.tensor([[len(each)] for each in inputs])  # and not padding

    torch.manual_seed(0)
    network = Network(states[real], actions.shape[2], args.hidden)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    policy = Policy(network)
    with rollyard.init(name="gru", config=args, dataset=args.dataset) as run:
        for step in range(1, args.steps + 1):
            loss = nn.functional.mse_loss(network(states)[0][real], actions[real])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            run.log({"loss": loss}, step=step)
            if step % args.save_every == 0:
                run.evaluate(policy, args.benchmark, step=step, episodes=args.episodes, weights=network)
        run.evaluate(policy, args.benchmark, step=step, episodes=args.episodes, weights=network, split="test")


if __name__ == "__main__":
    main()
