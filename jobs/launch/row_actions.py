"""What a member can do to a leaderboard's row. Each action is idempotent."""

from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from jobs.errors import BadParameters, Refused
from jobs.launch.sweeps import launch_evaluations
from jobs.models import Group, Run
from jobs.params import is_url
from jobs.queue import lifecycle
from jobs.results import cached_boards, episode_sets, leaderboard
from jobs.results.cached_boards import Board, CachedRow
from jobs.results.episode_sets import NamedSet


def complete(run: Run, asked: NamedSet | None, owner: User | None) -> Group | None:
    """Evaluates the run's row on the episodes of its board that it lacks. None means that it lacks none."""
    board, row = _place_of(run, asked)
    if not row.lacking_count:
        return None
    if board.earlier_code:
        raise Refused(f"{row.name} cannot be completed: the environment's code has changed since it was evaluated.")
    if row.other_starts:
        raise Refused(
            f"{row.name} cannot be completed: {row.other_starts} of its episodes began in other states than the "
            "board's, and a row keeps each episode's first result. Check that the simulator resets alike for one "
            "seed, then archive this row's runs and evaluate it again."
        )
    with transaction.atomic():
        first = Run.objects.select_for_update().get(pk=row.run_ids[0])
        if obstacle := lifecycle.lost_input(first):
            raise Refused(obstacle)
        try:
            settings = lifecycle.cloned_params(first)
            cells = [settings | cell for cell in _episode_params(first, NamedSet.parse(row.lacking_set))]
            begun = [_already_launched(cell, first) for cell in cells]
            if not (to_launch := [cell for cell, group in zip(cells, begun, strict=True) if group is None]):
                return begun[0]
            placed = [cell | first.stated_placement for cell in to_launch]
            group = launch_evaluations(f"Complete {row.name}"[:200], placed, owner)
        except BadParameters as error:
            raise Refused(f"{row.name} cannot be completed. {error}") from error
        group.runs.update(completes=first.completes_id or first.pk)
        return group


def complete_others(run: Run, asked: NamedSet | None, owner: User | None) -> tuple[list[Group], list[Refused]]:
    """Completes the board's ranked rows up to all the episodes of the run's row. Also returns why some cannot be."""
    board, largest = _place_of(run, asked)
    if not largest.rank:
        raise Refused(f"{largest.name} is not ranked, so no row can be completed up to it.")
    groups, refusals, wanted = [], [], NamedSet.parse(largest.own_set)
    behind = board.behind(largest)
    if names := [row.name for row in behind if row.in_own_process]:
        refusals.append(Refused(f"Only Python can evaluate these, in their owner's process: {', '.join(names)}."))
    if names := [row.name for row in behind if not (row.launchable or row.in_own_process)]:
        refusals.append(Refused(f"These can only be evaluated where they ran, and pushed: {', '.join(names)}."))
    for row in cached_boards.with_runs([row for row in behind if row.launchable]):
        try:
            if group := complete(row.run, wanted, owner):
                groups.append(group)
        except Refused as refusal:
            refusals.append(refusal)
    return groups, refusals


@transaction.atomic
def supersede(run: Run) -> list[int]:
    """Puts the run's row in the place of the earlier rows that it disagrees with. Returns their runs."""
    list(Run.objects.select_for_update().filter(benchmark=run.benchmark, policy=run.policy).order_by("pk").values("pk"))
    rows = leaderboard.rows_around(run)
    place = next((place for place, row in enumerate(rows) if run in row.runs), None)
    if place is None:
        raise Refused(f"Run {run.pk} is in no row of a leaderboard, so it can supersede nothing.")
    if not place and not rows[0].supersedes:
        raise Refused(f"Run {run.pk} disagrees with no earlier run, so it has nothing to supersede.")
    earlier = [pk for row in rows[:place] for pk in row.run_ids]
    for later in rows[place].runs:  # also of those that were superseded before, in case their successors are deleted
        later.supersedes.add(*earlier, *(rows[0].supersedes if place else ()))
    return earlier or list(rows[0].supersedes)


def _place_of(run: Run, asked: NamedSet | None) -> tuple[Board, CachedRow]:
    for board in cached_boards.boards(run.benchmark, run.split, asked=asked) if run.benchmark else []:
        for row in board.rows:
            if run.pk in row.run_ids:
                return board, row
    raise Refused(f"Run {run.pk} is in no row of a leaderboard.")


def _already_launched(cell: dict[str, Any], first: Run) -> Group | None:
    """The group of an active run that has these parameters, and will join the row of `first`."""
    active = Run.objects.filter(kind=first.kind, policy=first.policy, status__in=Run.ACTIVE).exclude(group=None)
    if is_url(first.policy):
        active = active.filter(completes=first.completes_id or first.pk)
    return next((run.group for run in active if lifecycle.cloned_params(run) == cell), None)


def _episode_params(run: Run, lacking: NamedSet) -> list[dict[str, Any]]:
    """The episodes of each run to launch. A run begins at index 0, so it also checks that the row's episodes repeat."""
    by_seed = lacking.by_seed()
    if "instances" in run.params:
        return [{"instances": episode_sets.ranges(by_seed[0])}]
    if "episodes" in run.params:
        return [{"seed": seed, "episodes": max(indices) + 1} for seed, indices in by_seed.items()]
    raise Refused(f"Run {run.pk} imported its results. Evaluate the rest there, and import them too.")
