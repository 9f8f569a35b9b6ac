"""What the reader of a report must know about a row, beyond its figure. None of it changes a figure."""

from collections.abc import Sequence
from typing import NamedTuple

from jobs.models import Run
from jobs.results import leaderboard, reruns, rounding
from jobs.results.grouping import grouped
from jobs.results.leaderboard import Row
from jobs.results.metrics import METRICS


class Caveat(NamedTuple):
    words: str  # for a CSV file's flags
    predicate: str  # completes a sentence that begins with the row's name


def of_row(row: Row) -> list[Caveat]:
    found = []
    if row.reported_by:
        words = f"reported by {', '.join(row.reported_by)}"
        found.append(Caveat(words, f"has results that ran elsewhere, and were {words}"))
    if row.waived:
        checks = ", ".join(row.waived)
        found.append(Caveat(f"waived: {checks}", f"ran with these preflight checks waived: {checks}"))
    if row.out_of_bounds:
        share = rounding.percentage(row.out_of_bounds, 0)
        found.append(Caveat("actions out of bounds", f"had {share}% of its actions far out of bounds"))
    if row.variation:
        found.append(Caveat("pooled runs differ", row.variation))
    if row.mostly_left_out:
        figure = METRICS[row.metric].text(row.own_value or 0, 1)
        words = f"scored on {row.episode_count} of its {row.own_count} episodes"
        found.append(Caveat(words, f"is {words}. Over all of them it has {figure}"))
    return found


def disputes(rows: Sequence[Row]) -> dict[Run, Caveat]:
    """Finds the rows of a column that other runs contradict, in the report or on the board. Keyed by first run."""
    superseded = leaderboard.superseded_among(run for row in rows for run in row.runs)
    on_board, found = _disagreements_on_board(rows), {}
    for row in rows:
        causes = [*row.disagreements, *(cause for run in row.runs for cause in on_board.get(run, ()))]
        if superseded.intersection(row.run_ids):
            found[row.run] = Caveat("superseded", "has been superseded by a later run that disagrees with it")
        elif causes:
            said = f"{' '.join(dict.fromkeys(causes))} The figure counts only {reruns.named(row.runs)}"
            found[row.run] = Caveat("another run disagrees", f"has runs that disagree. {said}")
    return found


def _disagreements_on_board(rows: Sequence[Row]) -> dict[Run, Sequence[str]]:
    first = rows[0].run
    if first.benchmark is None:
        return {}
    counted = leaderboard.counted_runs(first.benchmark, first.split, {row.policy for row in rows})
    by_key = grouped(counted, leaderboard.pooling_key)
    groups = (by_key[key] for key in {leaderboard.pooling_key(row.run) for row in rows})
    rerun = [run for group in groups if len(group) > 1 for run in group]
    return {run: row.disagreements for row in leaderboard.make_rows(rerun, rows[0].metric) for run in row.runs}
