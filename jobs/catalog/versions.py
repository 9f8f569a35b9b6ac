"""New datasets out of old ones. Recordings are shared, and the old datasets stay as they are."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from django.db import transaction
from pydantic import Field

from jobs.catalog.datasets import derive_dataset
from jobs.catalog.distributions import duplicates
from jobs.catalog.spec_differences import differences
from jobs.errors import BadParameters, renaming
from jobs.models import Dataset, Episode
from jobs.params import NOT_A_FLAG, NewName, Params, Seed, StepLimit, field, validate


class Filter(Params):
    name: NewName = field(title="New dataset's name")
    min_steps: StepLimit | None = field(None, title="Minimum steps")
    max_steps: StepLimit | None = field(None, title="Maximum steps")
    drop_failures: bool = field(False, title="Leave out failures")
    drop_flawed: bool = field(False, title="Leave out NaNs and frozen video")
    drop_duplicates: bool = field(False, title="Leave out duplicates")
    tasks: list[str] | None = field(None, title="Tasks")


class Split(Params):
    name: NewName = field(title="First part's name")
    other_name: NewName = field(title="Second part's name")
    percent: Annotated[float, Field(gt=0, lt=100), NOT_A_FLAG] = field(
        10,
        title="Percent in the second part",
        description="Of each task. Episodes with the same initial state stay together.",
    )
    seed: Seed = field(0, title="Seed")


class Merge(Params):
    name: NewName = field(title="New dataset's name")
    others: list[str] = field(title="Merge with")


@transaction.atomic
def filtered(dataset: Dataset, values: Mapping[str, Any]) -> Dataset:
    rule, episodes = validate(Filter, values), list(dataset.ordered_episodes())
    tasks = set(dataset.task_counts if rule.tasks is None else rule.tasks)
    if unknown := tasks.difference(dataset.task_counts):
        raise BadParameters({"tasks": f"{dataset.name} has no task '{min(unknown)}'."})
    copies: set[Episode] = set()
    conditions = {
        "other tasks": lambda each: each.task not in tasks,
        f"episodes under {rule.min_steps} steps": lambda each: each.steps < (rule.min_steps or 0),
        f"episodes over {rule.max_steps} steps": lambda each: each.steps > (rule.max_steps or each.steps),
        "failures": lambda each: rule.drop_failures and each.outcome == "failure",
        "NaNs and frozen video": lambda each: rule.drop_flawed and each.flaws,
        "duplicates": lambda each: each in copies,
    }
    left_out = []
    for reason, applies in conditions.items():
        # Duplicates go last, so that the copy that stays is one that passed the rest.
        copies = set(duplicates(episodes)) if rule.drop_duplicates else set()
        kept = [episode for episode in episodes if not applies(episode)]
        if dropped := len(episodes) - len(kept):
            left_out.append(f"{reason} ({dropped:,})")
        episodes = kept
    if not episodes:
        raise BadParameters({"filter": "No episode passes."})
    if not left_out:
        raise BadParameters({"filter": "Every episode passes, so nothing changes."})
    return derive_dataset(rule.name, episodes, [dataset], f"{dataset.name} without {', '.join(left_out)}.")


@transaction.atomic
def split(dataset: Dataset, values: Mapping[str, Any]) -> tuple[Dataset, Dataset]:
    rule, episodes = validate(Split, values), list(dataset.ordered_episodes())
    starts = _starts(episodes)
    by_task: dict[str, set[str]] = defaultdict(set)
    for episode in episodes:
        by_task[episode.task].add(starts[episode])
    held: set[str] = set()
    owed = 0.0  # rounding is carried from task to task, or tasks of one episode would never be held out
    for _, own in sorted(by_task.items()):
        owed += len(own) * rule.percent / 100
        drawn = sorted(own, key=lambda start: hashlib.sha256(f"{rule.seed}/{start}".encode()).digest())
        held.update(drawn[: max(0, round(owed))])
        owed -= len(drawn[: max(0, round(owed))])
    parts = [[episode for episode in episodes if (starts[episode] in held) == second] for second in (False, True)]
    if not all(parts):
        raise BadParameters({"percent": f"With {len(set(starts.values()))} initial states, one part would be empty."})
    how = f"of {dataset.name}, split with seed {rule.seed}."
    first = derive_dataset(rule.name, parts[0], [dataset], f"{100 - rule.percent:g}% {how}")
    with renaming({"name": "other_name"}):
        return first, derive_dataset(rule.other_name, parts[1], [dataset], f"{rule.percent:g}% {how}")


@transaction.atomic
def merged(dataset: Dataset, values: Mapping[str, Any]) -> Dataset:
    """An episode that is in several of the datasets is included once."""
    rule, parents = validate(Merge, values), [dataset]
    for name in dict.fromkeys(rule.others):
        other = Dataset.objects.exclude(pk=dataset.pk).filter(name=name).first()
        if other is None:
            raise BadParameters({"others": f"There is no other dataset named '{name}'."})
        if differing := unlike(dataset, other):
            raise BadParameters({"others": f"{name} differs in {'; in '.join(differing)}."})
        parents.append(other)
    if len(parents) == 1:
        raise BadParameters({"others": "Choose at least one."})
    episodes = list(dict.fromkeys(episode for parent in parents for episode in parent.ordered_episodes()))
    return derive_dataset(rule.name, episodes, parents, f"Merged from {', '.join(map(str, parents))}.")


def unlike(a: Dataset, b: Dataset) -> list[str]:
    return differences(a.typed_specs, b.typed_specs) if a.specs != b.specs else []


def _starts(episodes: Sequence[Episode]) -> dict[Episode, str]:
    """Gives one name to episodes that share an initial state or are copies, since they would leak across a split."""
    of_content: dict[str, str] = {}
    for episode in episodes:
        if episode.start_hash and episode.content_hash:
            of_content.setdefault(episode.content_hash, episode.start_hash)
    return {
        each: each.start_hash or of_content.get(each.content_hash) or each.content_hash or each.path
        for each in episodes
    }
