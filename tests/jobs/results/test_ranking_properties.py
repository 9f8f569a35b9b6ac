"""Random boards, read through the API and checked by an oracle that knows only plain sets."""

import random
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from jobs.models import Run
from tests.support.synthetic import earning, evaluation

pytestmark = pytest.mark.usefixtures("records")

TASKS = ("point", "point-too")


class World:
    """Each policy has a true outcome for every episode. A run reports those, or an error in place of some."""

    def __init__(self, seed, client):
        self.random, self.client, self.truth, self.skill, self.known = random.Random(seed), client, {}, {}, {}

    def outcome(self, policy, key):
        skill = self.skill.setdefault(policy, self.random.choice([0, 0.2, 0.5, 0.5, 0.8, 1]))
        return self.truth.setdefault((policy, key), "S" if self.random.random() < skill else "F")

    def evaluate(self, policy, count, seed=0):
        erring, known, letters = self.random.choice([0, 0, 0.1, 0.6]), self.known.setdefault(policy, {}), {}
        for task in TASKS:
            for index in range(count):
                key = task, seed, index
                letter = "E" if self.random.random() < erring else self.outcome(policy, key)
                letters[task] = letters.get(task, "") + letter
                if known.get(key, "E") == "E":
                    known[key] = letter
        evaluation(policy, letters, benchmark="toy/pair", seed=seed)

    def contradict(self, policy):
        """A rerun of its first run with every outcome reversed, on a server that says it is another."""
        first = Run.objects.filter(policy=policy).earliest("pk")
        Run.objects.filter(policy=policy).update(server_metadata={"weights": 1})
        seed, count = first.params["seed"], first.params["episodes"]
        letters = {
            task: "".join("SF"[self.outcome(policy, (task, seed, index)) == "S"] for index in range(count))
            for task in TASKS
        }
        return evaluation(policy, letters, benchmark="toy/pair", seed=seed, server_metadata={"weights": 2}).pk

    def board(self):
        (group,) = self.client.get("/api/v1/leaderboard?benchmark=toy/pair").json()["groups"]
        return group

    def best_sets(self):
        """By brute force: all that any group of rows shares."""
        rows = [frozenset(known) for known in self.known.values()]
        groups = (group for size in range(1, len(rows) + 1) for group in combinations(rows, size))
        shared = {frozenset.intersection(*group) for group in groups} - {frozenset()}
        merit = {each: ((sum(each <= row for row in rows) - 1) * len(each), len(each)) for each in shared}
        return [each for each in shared if merit[each] == max(merit.values())]


@pytest.mark.parametrize("seed", range(24))
def test_ranked_rows_share_the_best_set_and_their_ranks_follow_their_values(member, seed):
    world = World(seed, member)
    policies = [f"p{number}" for number in range(world.random.randint(2, 6))]
    for policy in [*policies, *world.random.choices(policies, k=world.random.randint(0, 5))]:
        world.evaluate(policy, world.random.choice([1, 2, 5, 12, 12, 20, 30]), world.random.choice([0, 0, 0, 1]))
    rerun = world.contradict(policies[0]) if seed % 3 == 0 else None
    rows = world.board()["rows"]
    ranked = [row for row in rows if row["rank"] is not None]

    assert rows[: len(ranked)] == ranked
    assert [row["value"] for row in ranked] == sorted((row["value"] for row in ranked), reverse=True)
    for higher, lower in combinations(ranked, 2):
        assert higher["rank"] <= lower["rank"]
        assert higher["value"] > lower["value"] or higher["rank"] == lower["rank"]

    def scored_on(episodes):
        complete = {policy: known for policy, known in world.known.items() if episodes <= known.keys()}
        return {name: (len(episodes), sum(known[key] == "S" for key in episodes)) for name, known in complete.items()}

    shown = {row["policy"]: (row["episodes"], row["successes"]) for row in ranked}
    assert shown in [scored_on(episodes) for episodes in world.best_sets()]
    assert [(row["runs"], row["rank"]) for row in rows if rerun in row["runs"]] == ([([rerun], None)] if rerun else [])
    assert all(row["rank"] <= place <= row["last_rank"] for place, row in enumerate(ranked, start=1))


class WorldOfReturns(World):
    """Returns of any sign and size. Some policies earn the same in every episode, and some the same as another."""

    def __init__(self, seed, client):
        super().__init__(seed, client)
        self.unit, self.offset = 10.0 ** self.random.choice([-20, -3, 0, 2, 30]), self.random.choice([-50, 0, 50])

    def outcome(self, policy, key):
        mean, spread = self.skill.setdefault(policy, self.random.choice([(0, 0), (0, 0), (0, 1), (0.5, 1), (4, 1)]))
        return self.truth.setdefault((policy, key), self.unit * (self.offset + self.random.gauss(mean, spread)))

    def evaluate(self, policy, count, seed=0):
        erring, known, returns = self.random.choice([0, 0, 0, 0.1]), self.known.setdefault(policy, {}), {}
        for task in TASKS:
            for index in range(count):
                key = task, seed, index
                earned = None if self.random.random() < erring else self.outcome(policy, key)
                returns.setdefault(task, []).append(earned)
                if known.get(key) is None:
                    known[key] = earned
        earning(policy, returns, benchmark="toy/pair", seed=seed)


@pytest.mark.parametrize("seed", range(16))
def test_returns_are_ranked_on_the_best_set_of_the_rows_without_errors(member, seed):
    world = WorldOfReturns(seed, member)
    policies = [f"p{number}" for number in range(world.random.randint(2, 6))]
    for policy in [*policies, *world.random.choices(policies, k=world.random.randint(0, 3))]:
        world.evaluate(policy, world.random.choice([1, 2, 5, 8, 8, 20]), world.random.choice([0, 0, 0, 1]))
    rows, everything = world.board()["rows"], world.known
    ranked = [row for row in rows if row["rank"] is not None]
    world.known = {policy: known for policy, known in everything.items() if None not in known.values()}

    def figures(returns):
        mean = np.mean(returns)
        half = stats.t.ppf(0.975, len(returns) - 1) * np.std(returns, ddof=1) / np.sqrt(len(returns))
        return pytest.approx([mean, mean - half, mean + half], rel=1e-9, abs=1e-9 * world.unit)

    def scored_on(episodes):
        complete = {policy: known for policy, known in world.known.items() if episodes <= known.keys()}
        return {policy: figures([known[key] for key in episodes]) for policy, known in complete.items()}

    shown = {row["policy"]: [row["value"], *row["interval"]] for row in ranked}
    assert shown in ([scored_on(episodes) for episodes in world.best_sets()] or [{}])
    assert rows[: len(ranked)] == ranked
    for higher, lower in combinations(ranked, 2):
        assert higher["value"] >= lower["value"] and higher["rank"] <= lower["rank"]
        assert higher["value"] > lower["value"] or higher["rank"] == lower["rank"]
    assert all(row["rank"] <= place <= row["last_rank"] for place, row in enumerate(ranked, start=1))
    for row in rows[len(ranked) :]:
        finished = [each for each in everything[row["policy"]].values() if each is not None]
        assert row["value"] == pytest.approx(np.mean(finished), rel=1e-9, abs=1e-9 * world.unit)


@pytest.mark.parametrize("seed", range(16))
def test_one_small_or_very_large_run_unranks_none_of_three_or_more_equal_rows(member, seed):
    world = World(seed, member)
    size, equal = world.random.randint(4, 25), [f"p{number}" for number in range(world.random.randint(3, 5))]
    for policy in [*equal, *world.random.choices(equal, k=2)]:
        world.evaluate(policy, size)
    count = world.random.randint(1, size - 1) if seed % 2 else size * world.random.randint(5, 12)
    world.evaluate(world.random.choice(["new", "new", equal[0]]), count, seed=world.random.choice([0, 0, 1]))
    assert {row["policy"] for row in world.board()["rows"] if row["rank"] is not None} >= set(equal)
