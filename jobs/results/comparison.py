"""Which of a few policies is better, said in words that the data support."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from jobs.errors import Refused
from jobs.kinds.train import BOOKKEEPING
from jobs.models import Run
from jobs.results import fingerprints, leaderboard, scenes, statistics
from jobs.results.leaderboard import Row
from jobs.results.scenes import Pairing

MOST_AT_ONCE = 4
# Where the observed gap is smaller than this, the advice on scenes is for finding a gap of this size.
SMALLEST_GAP_OF_INTEREST = 0.05


@dataclass(frozen=True)
class Duel:
    a: Row
    b: Row
    pairing: Pairing
    p_value: float  # after Holm's correction over the duels shown together
    spared: Row | None  # the row that is unbeaten only because its errors are no win for its rival

    @property
    def settled(self) -> bool:
        return self.p_value < statistics.ALPHA

    @property
    def winner(self) -> Row | None:
        return (self.a if self.pairing.leader > 0 else self.b) if self.settled else None

    @property
    def gap_to_find(self) -> float:
        return max(self.pairing.lead, SMALLEST_GAP_OF_INTEREST)

    @property
    def gap_in_words(self) -> str:
        return _gap_in_words(self.gap_to_find, self.a.metric)

    @property
    def fresh_scenes_per_task(self) -> int | None:
        """For a new test of just these two. Adding scenes to this one until it passes would inflate its error rate."""
        if self.settled or self.spared or not self.pairing.pairs:
            return None
        gap = self.gap_to_find
        least_mean_square = gap if self.a.metric == scenes.SUCCESS else gap**2
        pairs = statistics.pairs_to_detect(gap, max(self.pairing.mean_square, least_mean_square))
        return math.ceil(pairs / max(1, len(self.a.tasks)))

    @property
    def fresh_scenes(self) -> int | None:
        return self.fresh_scenes_per_task and self.fresh_scenes_per_task * max(1, len(self.a.tasks))


def rows_of(runs: Sequence[Run]) -> list[Row]:
    """A row for each run by itself. Refuses runs that were not played alike."""
    for run in runs:
        if run.kind != "evaluate" or not run.fingerprint:
            raise Refused(f"Run {run.pk} is not an evaluation with episodes.")
        if unlike := fingerprints.differences(run.fingerprint, runs[0].fingerprint):
            raise Refused(f"Run {run.pk} was not played like run {runs[0].pk}: it has {'; '.join(unlike)}.")
    metric = runs[0].benchmark.metric if runs[0].benchmark else scenes.SUCCESS
    rows = leaderboard.rows_alone(runs, [metric] * len(runs))
    names = [row.name for row in rows]
    for row in rows:
        row.numbered = names.count(row.name) > 1
    return rows


def pooled_rows_of(runs: Sequence[Run]) -> list[Row]:
    """The leaderboard's row for each run. Two runs of one row are kept apart, as are unfinished runs and rematches."""
    alone = rows_of(runs)
    if len({leaderboard.row_key(run) for run in runs}) < len(runs) or runs[0].benchmark is None:
        return alone
    wanted = {(leaderboard.row_key(run), fingerprints.digest(run.fingerprint)) for run in runs}
    counted = leaderboard.counted_runs(runs[0].benchmark, runs[0].split, [run.policy for run in runs])
    kin = [run for run in counted if (leaderboard.row_key(run), fingerprints.digest(run.fingerprint)) in wanted]
    pooled = leaderboard.make_rows(kin, alone[0].metric)
    return [next((row for row in pooled if own.run in row.runs), own) for own in alone]


def differing_settings(rows: Sequence[Row]) -> list[tuple[str, list[Any]]]:
    """(setting, a value per row) for the config and lineage in which the rows differ."""
    described = [_settings(row) for row in rows]
    names = dict.fromkeys(name for settings in described for name in settings)
    table = [(name, [settings.get(name) for settings in described]) for name in names]
    return [(name, values) for name, values in table if any(value != values[0] for value in values)]


def _settings(row: Row) -> dict[str, Any]:
    settings: dict[str, Any] = {"sees privileged state": row.run.privileged, "repeatable": row.run.repeatable}
    if checkpoint := row.checkpoint:
        info, lineage = checkpoint.info, checkpoint.info["lineage"]
        training = {name: value for name, value in lineage.get("params", {}).items() if name not in BOOKKEEPING}
        settings |= {"training run": lineage.get("run"), "training step": checkpoint.step}
        settings |= {"planned steps" if name == "steps" else name: value for name, value in training.items()}
        settings |= {"dataset_episodes": lineage.get("dataset_episodes"), "parameters": info.get("parameters")}
        settings |= info["config"] | {"validation loss": checkpoint.validation_loss}
    return {name.replace("_", " "): value for name, value in (settings | row.run.execution).items()}


def duels(rows: Sequence[Row]) -> list[Duel]:
    couples = list(combinations(rows, 2))
    pairings = [scenes.pair_up(a.scenes, b.scenes, a.metric) for a, b in couples]
    return [
        Duel(a, b, pairing, judgement.p_value, {1: a, -1: b}.get(judgement.spared))
        for (a, b), pairing, judgement in zip(couples, pairings, scenes.judge(pairings), strict=True)
    ]


def rematches(rows: Sequence[Row]) -> list[list[Run]]:
    """The runs of each rematch that these rows have had among themselves, the earliest first."""
    by_group = defaultdict(list)
    played = Run.objects.filter(benchmark=rows[0].run.benchmark, split=rows[0].run.split, params__rematch=True)
    for run in played.filter(policy__in=[row.run.policy for row in rows]).exclude(group=None).order_by("pk"):
        by_group[run.group_id].append(run)
    return [runs for runs in by_group.values() if len(runs) > 1]


def verdict(rows: Sequence[Row], found: Sequence[Duel]) -> str:
    """One sentence."""
    sharing = leaderboard.set_aside_unpaired(rows)
    if not sharing:
        return "These policies share no scene, so they cannot be compared: evaluate them with the same seed."
    among = [duel for duel in found if duel.a in sharing and duel.b in sharing]
    clauses = [_verdict_on_two(among[0]) if len(among) == 1 else _verdict_on_several(sharing, among)]
    if len(among) > 1 and (spared := [row for row in sharing if any(duel.spared is row for duel in among)]):
        clauses.append(f"the errors of {_listed(spared)} may hide a loss")
    if unpaired := [row for row in rows if row.unpaired]:
        clauses.append(f"{_listed(unpaired)} played other scenes")
    return f"{'; '.join(clauses)}."


def _verdict_on_several(rows: Sequence[Row], found: Sequence[Duel]) -> str:
    beaten = [row for row in rows if any(duel.winner not in (None, row) and row in (duel.a, duel.b) for duel in found)]
    unbeaten = [row for row in rows if row not in beaten]
    if len(unbeaten) == 1 and sum(duel.winner is unbeaten[0] for duel in found) == len(rows) - 1:
        return f"{unbeaten[0].name} is better than {_listed(beaten)}"
    if not beaten or not unbeaten:
        return f"These scenes cannot separate {_listed(rows)}"
    behind = f"{_listed(beaten)} {'falls' if len(beaten) == 1 else 'fall'} behind"
    if len(unbeaten) == 1:
        return f"Only {unbeaten[0].name} is beaten by none; {behind}"
    return f"These scenes cannot separate {_listed(unbeaten)}, but {behind}"


def _gap_in_words(gap: float, metric: str) -> str:
    return f"{100 * gap:.3g} points" if metric == scenes.SUCCESS else f"{gap:.3g} in score"


def _verdict_on_two(duel: Duel) -> str:
    pairing = duel.pairing
    ahead, behind = (duel.a, duel.b) if (pairing.difference or 0) >= 0 else (duel.b, duel.a)
    gap = _gap_in_words(abs(pairing.difference or 0), duel.a.metric)
    if duel.settled:
        return f"{ahead.name} is better than {behind.name}, by {gap} on {pairing.pairs} shared scenes"
    if duel.spared:
        return f"{ahead.name} leads by {gap}, but only a retry of {behind.name}'s errors can show that it is better"
    opening = f"These {pairing.pairs} scenes cannot separate {duel.a.name} and {duel.b.name}"
    if not pairing.difference:
        return f"{opening}: they score the same"
    cause = "errors or chance" if pairing.errors_a or pairing.errors_b else "chance"
    return f"{opening}: {ahead.name} leads by {gap}, which {cause} could explain"


def _listed(rows: Sequence[Row]) -> str:
    *others, last = (row.name for row in rows)
    return f"{', '.join(others)} and {last}" if others else last
