"""Random boards, read through the API and checked by an oracle that knows only plain sets."""

import random
from itertools import combinations

import pytest

from jobs.models import Run
from tests.support.synthetic import evaluation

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


@pytest.mark.parametrize("seed", range(16))
def test_one_small_or_very_large_run_unranks_none_of_three_or_more_equal_rows(member, seed):
    world = World(seed, member)
    size, equal = world.random.randint(4, 25), [f"p{number}" for number in range(world.random.randint(3, 5))]
    for policy in [*equal, *world.random.choices(equal, k=2)]:
        world.evaluate(policy, size)
    count = world.random.randint(1, size - 1) if seed % 2 else size * world.random.randint(5, 12)
    world.evaluate(world.random.choice(["new", "new", equal[0]]), count, seed=world.random.choice([0, 0, 1]))
    assert {row["policy"] for row in world.board()["rows"] if row["rank"] is not None} >= set(equal)
