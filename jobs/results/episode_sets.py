"""The episodes on which several rows are scored alike: how the set is chosen, and how an address names it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np
from django.db.models import Q

from jobs.errors import BadParameters
from jobs.results.episode_results import ResultKey, Results

_PART = re.compile(r"(\d{1,10}):(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)(?::(.+))?", re.ASCII)
_MOST_NAMED, _MOST_PARTS, _LONGEST_NAME = 200_000, 500, 50_000  # what a query and a command line can take
_MOST_INTERSECTIONS = 2000  # only rows on scattered indices have more; each row's own set is still tried
_OPTIONS_SHOWN = 8


@dataclass(frozen=True)
class NamedSet:
    """`0:0-19;1:0-4` is indices 0 to 19 of seed 0 and 0 to 4 of seed 1, of every task. `0:3,7:TASK` is of one task."""

    name: str
    indices: Mapping[tuple[int, str | None], frozenset[int]]  # by seed and task

    @classmethod
    def parse(cls, name: str) -> "NamedSet":
        indices: dict[tuple[int, str | None], frozenset[int]] = defaultdict(frozenset)
        count, parts = 0, name.split(";")
        if len(parts) > _MOST_PARTS or len(name) > _LONGEST_NAME:
            raise BadParameters({"set": f"A set has at most {_MOST_PARTS} parts and {_LONGEST_NAME:,} characters."})
        for part in parts:
            if not (match := _PART.fullmatch(part)) or "\0" in unquote(part):
                raise BadParameters({"set": f"'{part[:40]}' names no episodes. Write SEED:INDICES, such as 0:0-19."})
            ends = [[int(end) for end in span.split("-")] for span in match[2].split(",")]
            spans = [range(min(span), max(span) + 1) for span in ends]
            if (count := count + sum(map(len, spans))) > _MOST_NAMED:
                raise BadParameters({"set": f"A set names at most {_MOST_NAMED:,} indices."})
            indices[int(match[1]), match[3] and unquote(match[3])] |= frozenset().union(*spans)
        return cls(name, dict(indices))

    def keys(self, tasks: Collection[str], split: str) -> set[ResultKey]:
        return {
            (task, split, seed, index)
            for (seed, only), indices in self.indices.items()
            for task in (tasks if only is None else [only])
            for index in indices
        }

    def by_seed(self) -> dict[int, set[int]]:
        found: dict[int, set[int]] = defaultdict(set)
        for (seed, _), indices in self.indices.items():
            found[seed] |= indices
        return found

    def as_filter(self) -> Q:
        """Selects this set in a query of episodes."""
        found = Q()
        for (seed, task), indices in self.indices.items():
            among = Q(index__range=ends[0]) if len(ends := _spans(indices)) == 1 else Q(index__in=indices)
            found |= among & Q(seed=seed) & (Q() if task is None else Q(task=task))
        return found


class SetOption(NamedTuple):
    """A set that the reader can choose."""

    name: str
    episodes: int
    rows: int  # how many rows have all of its episodes


@dataclass(frozen=True)
class EpisodeSet:
    starts: Mapping[ResultKey, str] = field(default_factory=dict)  # the hash of each episode's initial state
    name: str = ""
    options: Sequence[SetOption] = ()  # the default first; this set is among them
    as_asked: bool = False

    def __len__(self) -> int:
        return len(self.starts)

    def lacking(self, results: Results) -> list[ResultKey]:
        """An episode from another initial state counts as lacking. One whose reset failed matches by its key."""
        return [
            key
            for key, start in self.starts.items()
            if key not in results or results[key].start_hash not in (start, "")
        ]


def choose(
    per_row: Sequence[Results], tasks: Sequence[str], asked: NamedSet | None = None, *, may_be_uneven: bool = False
) -> EpisodeSet:
    """The set that was asked for, if some row has it. Else the one with the largest (complete rows − 1) × episodes.

    A tie goes to the larger set, then to the earlier row's. A rate weighs tasks by their counts, so a set must have
    as many episodes of each task.
    """
    bits = _Bits(per_row)
    rows = Counter(bits.of(results) for results in per_row if results)
    of_task = [bits.of_keys(key for key in bits.keys if key[0] == task) for task in tasks]

    def complete(mask: int) -> int:
        return sum(count for own, count in rows.items() if own & mask == mask)

    def by_merit(masks: Iterable[int]) -> list[int]:
        allowed = [mask for mask in masks if may_be_uneven or len({(mask & own).bit_count() for own in of_task}) < 2]
        return sorted(
            allowed, key=lambda mask: ((1 - complete(mask)) * (n := mask.bit_count()), -n, mask & -mask, mask)
        )

    candidates, wanted = by_merit(_intersections(rows)), []
    if not candidates:
        return EpisodeSet()
    if asked and _could_hold(asked, tasks, len(bits.keys)):
        keys = asked.keys(tasks, next(iter(bits.keys))[1])
        named = bits.of_keys(keys)
        wanted = by_merit({own & named for own in rows if (own & named).bit_count() == len(keys)})[:1]
    chosen = (wanted or candidates)[0]
    extremes = max(candidates, key=int.bit_count), max(candidates, key=complete)
    options: dict[str, SetOption] = {}
    for mask in dict.fromkeys([*candidates[:_OPTIONS_SHOWN], *extremes, chosen]):
        name = name_of(bits.starts(mask), tasks)
        options.setdefault(name, SetOption(name, mask.bit_count(), complete(mask)))
    starts = bits.starts(chosen)
    return EpisodeSet(starts, name_of(starts, tasks), list(options.values()), bool(wanted))


def name_of(keys: Iterable[ResultKey], tasks: Collection[str]) -> str:
    by_seed: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for task, _, seed, index in keys:
        by_seed[seed or 0][task].add(index)
    parts = []
    for seed, by_task in sorted(by_seed.items()):
        written = {task: ranges(indices) for task, indices in sorted(by_task.items())}
        if written.keys() == set(tasks) and len(alike := set(written.values())) == 1:
            parts.append(f"{seed}:{alike.pop()}")
        else:
            parts += [f"{seed}:{text}:{quote(task, safe='')}" for task, text in written.items()]
    return ";".join(parts)


def ranges(indices: Iterable[int]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in _spans(indices))


def _spans(indices: Iterable[int]) -> list[tuple[int, int]]:
    unbroken = (list(group) for _, group in groupby(enumerate(sorted(indices)), lambda each: each[1] - each[0]))
    return [(group[0][1], group[-1][1]) for group in unbroken]


def _could_hold(asked: NamedSet, tasks: Sequence[str], episodes: int) -> bool:
    """Avoids listing the keys of a set that is larger than all that was evaluated."""
    return sum(len(indices) * len(tasks) for (_, task), indices in asked.indices.items() if task is None) <= episodes


def _intersections(rows: Counter[int]) -> set[int]:
    """The best set is all that its complete rows share, so it is one of these."""
    found: set[int] = set()
    for own, _ in rows.most_common():
        if len(found) < _MOST_INTERSECTIONS:
            found |= {own & other for other in found}
        found.add(own)
    return found - {0}


class _Bits:
    """Sets of episodes as the bits of an integer, so that a thousand rows can be intersected quickly."""

    def __init__(self, per_row: Sequence[Results]) -> None:
        seen = Counter((key, result.start_hash) for results in per_row for key, result in results.items())
        self._episodes = list(seen)
        self._places = {episode: place for place, episode in enumerate(seen)}
        self.keys: dict[ResultKey, list[int]] = defaultdict(list)  # the places of its initial states, commonest first
        for (key, start), _ in sorted(seen.items(), key=lambda item: (not item[0][1], -item[1])):
            self.keys[key].append(self._places[key, start])

    def of(self, results: Results) -> int:
        return self._mask(
            self._places[key, result.start_hash] if result.start_hash else self.keys[key][0]
            for key, result in results.items()
        )

    def of_keys(self, keys: Iterable[ResultKey]) -> int:
        return self._mask(place for key in keys for place in self.keys.get(key, ()))

    def starts(self, mask: int) -> dict[ResultKey, str]:
        return dict(episode for episode, bit in zip(self._episodes, reversed(f"{mask:b}"), strict=False) if bit == "1")

    def _mask(self, places: Iterable[int]) -> int:
        flags = np.zeros(len(self._episodes), bool)
        flags[list(places)] = True
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
