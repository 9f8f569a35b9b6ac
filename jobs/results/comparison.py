"""Which of a few policies is better, said in words that the data support."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from django.utils.text import get_text_list

from jobs.errors import Refused
from jobs.models import Run
from jobs.results import episode_results, episode_sets, fingerprints, leaderboard, lineage, metrics, statistics
from jobs.results.episode_results import Pairing
from jobs.results.episode_sets import EpisodeSet, NamedSet
from jobs.results.grouping import grouped
from jobs.results.leaderboard import Row
from jobs.results.metrics import METRICS

MOST_AT_ONCE = 4


@dataclass(frozen=True)
class PairedTest:
    a: Row
    b: Row
    pairing: Pairing
    p_value: float  # after Holm's correction over the tests shown together
    inconclusive: Row | None  # the row that is unbeaten only because its errors are no win for its rival

    @property
    def significant(self) -> bool:
        return self.p_value < statistics.ALPHA

    @property
    def winner(self) -> Row | None:
        return (self.a if self.pairing.leader > 0 else self.b) if self.significant else None

    @property
    def gap_to_find(self) -> float:
        return max(self.pairing.lead, METRICS[self.a.metric].smallest_gap(self.pairing.mean_square))

    @property
    def gap_is_assumed(self) -> bool:
        return self.pairing.lead < self.gap_to_find

    @property
    def gap_in_words(self) -> str:
        return METRICS[self.a.metric].gap_in_words(self.gap_to_find)

    @property
    def fresh_episodes_per_task(self) -> int | None:
        """The size of a replication. Adding episodes to this test until it passes would inflate its error rate."""
        if self.significant or self.inconclusive or not self.pairing.pairs:
            return None
        if not self.pairing.mean_square and not METRICS[self.a.metric].bounded:  # nothing says what size a gap has
            return None
        pairs = METRICS[self.a.metric].pairs_to_detect(self.gap_to_find, self.pairing.mean_square)
        return math.ceil(pairs / max(1, len(self.a.tasks)))

    @property
    def fresh_episodes(self) -> int | None:
        return self.fresh_episodes_per_task and self.fresh_episodes_per_task * max(1, len(self.a.tasks))


def rows_of(runs: Sequence[Run]) -> list[Row]:
    """A row for each run by itself. Refuses runs that were evaluated under different rules."""
    for run in runs:
        if not run.spec.ranked or not run.fingerprint:
            raise Refused(f"Run {run.pk} is not an evaluation with episodes.")
        if unlike := fingerprints.differences(run.fingerprint, runs[0].fingerprint):
            raise Refused(f"Run {run.pk} was not evaluated like run {runs[0].pk}: it has {'; '.join(unlike)}.")
    rows = leaderboard.rows_alone(runs, [metrics.name_for(runs[0])] * len(runs))
    names = [row.name for row in rows]
    for row in rows:
        row.numbered = names.count(row.name) > 1
    return rows


def pooled_rows_of(runs: Sequence[Run]) -> list[Row]:
    """The leaderboard's row for each run. A run that has none, or shares one with another of these, stands alone."""
    alone = rows_of(runs)
    pooled = [next((row for row in leaderboard.rows_around(own.run) if own.run in row.runs), own) for own in alone]
    firsts = [row.run for row in pooled]
    rows = [row if firsts.count(row.run) == 1 else own for row, own in zip(pooled, alone, strict=True)]
    for row, own in zip(rows, alone, strict=True):
        row.numbered = row.numbered or own.numbered
    return rows


def on_shared(rows: Sequence[Row], asked: NamedSet | None = None) -> tuple[EpisodeSet, list[Row]]:
    """Scores the rows on shared episodes. Unlike on a leaderboard, unfinished rows count, and tasks may be uneven."""
    valued = [row.results for row in rows if not row.unvalued_count]
    for may_be_uneven in (False, True):
        chosen = episode_sets.choose(valued, rows[0].tasks, asked, may_be_uneven=may_be_uneven)
        scored = [leaderboard.scored_on(chosen, row) for row in rows]
        if len(compared(scored)) > 1:
            return chosen, scored
    return on_shared(rows) if chosen.as_asked else (EpisodeSet(), list(rows))


def compared(rows: Sequence[Row]) -> list[Row]:
    """Keeps those of the rows from `on_shared` that have all the chosen episodes."""
    return [row for row in rows if row.set_name]


def differing_settings(rows: Sequence[Row]) -> list[tuple[str, list[Any]]]:
    """(setting, a value per row) for the config and lineage in which the rows differ.

    A row without a checkpoint, such as a baseline's, makes no difference in what only checkpoints have.
    """
    described = [_settings(row) for row in rows]
    names = dict.fromkeys(name for settings in described for name in settings)
    table = [(name, [settings.get(name) for settings in described]) for name in names]
    of_runs = {name for row in rows for name in _settings(row, with_checkpoint=False)}

    def differs(name: str, values: list[Any]) -> bool:
        compared = [value for row, value in zip(rows, values, strict=True) if row.run.checkpoint or name in of_runs]
        return any(value != compared[0] for value in compared)

    return [(name, values) for name, values in table if differs(name, values)]


def _settings(row: Row, *, with_checkpoint: bool = True) -> dict[str, Any]:
    settings: dict[str, Any] = {"sees privileged state": row.run.privileged, "repeatable": row.run.repeatable}
    settings["perturbation"] = row.run.perturb or None
    settings["waived checks"] = row.waived or None
    if with_checkpoint and (checkpoint := row.run.checkpoint):
        for place, training in enumerate(lineage.trainings(checkpoint)):
            own = {"training run": training.run, "training step": training.step}
            own |= {
                "planned steps" if name == "steps" else name: value for name, value in sorted(training.params.items())
            }
            own |= {"dataset episodes": training.dataset_episodes}
            title = training.title if place < 2 else f"{training.title} (stage {place + 1})"
            settings |= {f"{title}: {name}" if title else name: value for name, value in own.items()}
        info = checkpoint.info_json
        settings |= {name: info.get(name) for name in ("parameters", "history", "image_size")}
        settings |= dict(sorted(info.get("config", {}).items()))  # a client's version or a bare upload has none
        settings |= {"validation loss": checkpoint.validation_loss}
    return {name.replace("_", " "): value for name, value in (settings | row.run.execution).items()}


def paired_tests(rows: Sequence[Row]) -> list[PairedTest]:
    return paired_tests_between(list(combinations(rows, 2)))


def paired_tests_between(row_pairs: Sequence[tuple[Row, Row]]) -> list[PairedTest]:
    pairings = [episode_results.pair_up(a.results, b.results, a.metric) for a, b in row_pairs]
    return [
        PairedTest(a, b, pairing, judgement.p_value, {1: a, -1: b}.get(judgement.inconclusive))
        for (a, b), pairing, judgement in zip(row_pairs, pairings, episode_results.judge(pairings), strict=True)
    ]


def replications(rows: Sequence[Row]) -> list[list[Run]]:
    """The runs of each replication that these rows have had among themselves, the earliest first."""
    replicated = Run.objects.filter(benchmark=rows[0].run.benchmark, split=rows[0].run.split, params__rematch=True)
    theirs = replicated.filter(policy__in=[row.run.policy for row in rows]).exclude(group=None).order_by("pk")
    alike = [run for run in theirs if any((run.policy, run.perturb) == (row.policy, row.run.perturb) for row in rows)]
    return [runs for runs in grouped(alike, lambda run: run.group_id).values() if len(runs) > 1]


def control_of(run: Run) -> Run | None:
    """The unperturbed run that a perturbed one pairs with best: the same policy, settings, rules and seed."""
    if not (run.perturb and run.benchmark):
        return None
    wanted = leaderboard.row_key(run), fingerprints.digest(run.fingerprint), run.params.get("seed")
    clean = leaderboard.counted_runs(run.benchmark, run.split, [run.policy])
    superseded = leaderboard.superseded_among(clean)
    fitting = [
        each
        for each in clean
        if (leaderboard.row_key(each), fingerprints.digest(each.fingerprint), each.params.get("seed")) == wanted
        if each.status == Run.Status.SUCCEEDED and each.pk not in superseded
    ]
    return max(fitting, key=lambda each: each.result.get("episodes", 0), default=None)


def verdict(rows: Sequence[Row], found: Sequence[PairedTest]) -> str:
    """One sentence. `rows` are from `on_shared`, and `found` are the paired tests between them."""
    unvalued = [row for row in rows if row.unvalued_count]
    whose = "its" if len(unvalued) == 1 else "their"
    remedy = "mended" if any(row.in_own_process for row in rows if row.unvalued_count) else "retried"
    waiting = f"{_listed(unvalued)} cannot be compared until {whose} errors are {remedy}"
    if len(rows) - len(unvalued) < 2:
        return f"{waiting}: an error has no {rows[0].metric}."
    if not (sharing := compared(rows)):
        return "These policies share no episode, so they cannot be compared: evaluate them with the same seed."
    clauses = [_verdict_on_two(found[0]) if len(found) == 1 else _verdict_on_several(sharing, found)]
    if len(found) > 1 and (inconclusive := [row for row in sharing if any(test.inconclusive is row for test in found)]):
        clauses.append(f"the errors of {_listed(inconclusive)} may hide a loss")
    if others := [row for row in rows if row not in sharing and row not in unvalued]:
        clauses.append(f"{_listed(others)} {'lacks' if len(others) == 1 else 'lack'} some of these episodes")
    if unvalued:
        clauses.append(waiting)
    return f"{'; '.join(clauses)}."


def _verdict_on_several(rows: Sequence[Row], found: Sequence[PairedTest]) -> str:
    beaten = [row for row in rows if any(test.winner not in (None, row) and row in (test.a, test.b) for test in found)]
    unbeaten = [row for row in rows if row not in beaten]
    if len(unbeaten) == 1 and sum(test.winner is unbeaten[0] for test in found) == len(rows) - 1:
        return f"{unbeaten[0].name} is better than {_listed(beaten)}"
    if not beaten or not unbeaten:
        return f"These episodes cannot separate {_listed(rows)}"
    behind = f"{_listed(beaten)} {'falls' if len(beaten) == 1 else 'fall'} behind"
    if len(unbeaten) == 1:
        return f"Only {unbeaten[0].name} is beaten by none; {behind}"
    return f"These episodes cannot separate {_listed(unbeaten)}, but {behind}"


def _verdict_on_two(test: PairedTest) -> str:
    pairing = test.pairing
    ahead, behind = (test.a, test.b) if (pairing.difference or 0) >= 0 else (test.b, test.a)
    gap = METRICS[test.a.metric].gap_in_words(abs(pairing.difference or 0))
    if test.significant:
        return f"{ahead.name} is better than {behind.name}, by {gap} on {pairing.pairs} shared episodes"
    if test.inconclusive:
        remedy = "a retry of" if behind.retriable else "a run without"
        return f"{ahead.name} leads by {gap}, but only {remedy} {behind.name}'s errors can show that it is better"
    these = "This one episode" if pairing.pairs == 1 else f"These {pairing.pairs} episodes"
    opening = f"{these} cannot separate {test.a.name} and {test.b.name}"
    if not pairing.difference:
        return f"{opening}: they score the same"
    cause = "errors or chance" if pairing.errors_a or pairing.errors_b else "chance"
    return f"{opening}: {ahead.name} leads by {gap}, which {cause} could explain"


def _listed(rows: Sequence[Row]) -> str:
    return str(get_text_list([row.name for row in rows], "and"))
