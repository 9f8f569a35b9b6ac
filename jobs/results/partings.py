"""At which stage two policies part, on episodes that both began from the same initial state."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from django.db.models import TextField
from django.db.models.functions import Cast
from django.utils.text import get_text_list

from jobs.models import Episode
from jobs.results import statistics
from jobs.results.comparison import PairedTest
from jobs.results.leaderboard import Row
from jobs.results.stage_counts import stages_passed

_Stages = tuple[str, ...]
_Progress = tuple[_Stages, int]  # an episode's stages, and how many of them it passed


@dataclass
class StageSplit:
    stage: str
    pairs: int = 0  # whose task has this stage, and in which both policies passed the stages before it
    only_a: int = 0  # of those, only A reached it
    only_b: int = 0
    p_value: float = 1.0  # McNemar's, after Holm's correction over all the stages shown

    @property
    def significant(self) -> bool:
        return self.p_value < statistics.ALPHA


@dataclass(frozen=True)
class Parting:
    a: Row
    b: Row
    pairs: int  # without an error, and with the same stages on both sides
    left_out: int
    unstaged: list[Row]  # the sides that have no stages at all
    splits: list[StageSplit]

    @property
    def parted(self) -> int:
        return sum(split.only_a + split.only_b for split in self.splits)

    @property
    def sentence(self) -> str:
        both = f"{self.a.name} and {self.b.name}"
        if self.unstaged:
            return f"No stages were recorded for {self.unstaged[0].name}, so nothing says where {both} part."
        if not self.pairs:
            return f"{both} share no episode that has the same stages and no error."
        episodes = f"{self.pairs:,} episode{'s' if self.pairs > 1 else ''}"
        if not self.parted:
            return f"{both} get equally far in {'all ' if self.pairs > 1 else ''}{episodes}."
        if not (clear := [split for split in self.splits if split.significant]):
            apart = f"{both} stop at different stages in {self.parted:,} of {episodes}"
            return f"{apart}, but at no single stage is the difference significant."
        widest = max(clear, key=lambda split: abs(split.only_a - split.only_b))
        sides = [(widest.only_a, self.a.name), (widest.only_b, self.b.name)]
        (more, ahead), (fewer, behind) = sorted(sides, reverse=True)
        others = get_text_list([self._lead(split) for split in clear if split is not widest], "and")
        return (
            f"They part at “{widest.stage}” in {more + fewer:,} of the {self.parted:,} episodes where they get "
            f"unequally far: only {ahead} reaches that stage in {more:,}, and only {behind} in {fewer:,}."
            f"{others and f' Besides, {others}.'}"
        )

    def _lead(self, split: StageSplit) -> str:
        return f"{(self.a if split.only_a > split.only_b else self.b).name} is significantly ahead at “{split.stage}”"


def between(tests: Sequence[PairedTest]) -> list[Parting]:
    """One for each pair of policies of which at least one has stages."""
    progress = _progress({pk for test in tests for row in (test.a, test.b) for pk in row.run_ids})
    found = [
        parting for test in tests if test.pairing.pairs and len((parting := _parting(test, progress)).unstaged) < 2
    ]
    splits = [split for parting in found for split in parting.splits]
    raw = [float(statistics.mcnemar(split.only_a, split.only_b)) for split in splits]
    for split, p_value in zip(splits, statistics.holm(raw), strict=True):
        split.p_value = float(p_value)
    return found


def _progress(run_ids: Iterable[int]) -> dict[int, _Progress]:
    """By episode. An error says nothing of how far a policy gets."""

    @cache  # most episodes repeat each other
    def parsed(text: str, stage: str, outcome: str) -> _Progress:
        stages = tuple(json.loads(text))
        return stages, stages_passed(stages, stage, outcome)

    episodes = Episode.objects.filter(run__in=run_ids).exclude(stage="").exclude(outcome="error")
    rows = episodes.values_list("pk", Cast("stages", TextField()), "stage", "outcome")
    return {pk: parsed(*rest) for pk, *rest in rows.iterator(5000)}


def _parting(test: PairedTest, progress: dict[int, _Progress]) -> Parting:
    keys = test.pairing.keys
    sides = [[progress.get(row.results[key].id) for key in keys] for row in (test.a, test.b)]
    pairs = Counter((a[0], a[1], b[1]) for a, b in zip(*sides, strict=True) if a and b and a[0] == b[0])
    splits = {stage: StageSplit(stage) for stage in _in_order({stages for stages, _, _ in pairs})}
    for (stages, by_a, by_b), count in pairs.items():
        for stage in stages[: min(by_a, by_b) + 1]:
            splits[stage].pairs += count
        if by_a > by_b:
            splits[stages[by_b]].only_a += count
        elif by_b > by_a:
            splits[stages[by_a]].only_b += count
    unstaged = [row for row, side in zip((test.a, test.b), sides, strict=True) if not any(side)]
    tried = [split for split in splits.values() if split.pairs]
    return Parting(test.a, test.b, pairs.total(), len(keys) - pairs.total(), unstaged, tried)


def _in_order(sequences: Iterable[_Stages]) -> list[str]:
    """Merges the tasks' stages into one list, where each stands before those that follow it in its own task."""
    merged: list[str] = []
    for stages in sorted(sequences, key=lambda stages: (-len(stages), stages)):
        place = len(merged)
        for stage in reversed(stages):
            if stage not in merged:
                merged.insert(place, stage)
            place = merged.index(stage)
    return merged
