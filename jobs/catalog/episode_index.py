"""Questions about all episodes that are answered from indexes, without reading a million rows."""

from collections.abc import Iterable
from typing import Literal

from django.db import connection
from django.db.models import Case, Exists, OuterRef, Q, When
from django.db.models.lookups import Exact

from jobs.models import Episode, Run
from jobs.models.episodes import NO_VALUE

_BROAD = 0.25  # a search is broad if it matches more than this fraction of the tasks
_FEW = 2000  # ids that are spelt out, because PostgreSQL uses no index for a subquery under OR

Indexed = Literal["task", "split", "stage", "cause", "label", "perturb"]


def values_of(column: Indexed, most: int = 2**31) -> list[str]:
    """The distinct values, in order. It hops from one to the next, where DISTINCT would read the whole index."""
    table = Episode._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(
            f"WITH RECURSIVE found(value) AS (SELECT min({column}) FROM {table} UNION ALL "
            f"SELECT (SELECT min({column}) FROM {table} WHERE {column} > value) FROM found WHERE value IS NOT NULL) "
            "SELECT value FROM found WHERE value IS NOT NULL LIMIT %s",
            [most],
        )
        return [value for (value,) in cursor.fetchall()]


def having(column: Indexed, values: Iterable[str]) -> Q:
    """Episodes with one of these values, where `NO_VALUE` stands for the empty one."""
    return Q(**{f"{column}__in": ["" if value == NO_VALUE else value for value in values]})


def ending(stage: str | None, cause: str | None, perturb: str | None, label: str | None) -> Q:
    """Episodes that have each of the values that are given."""
    given: dict[Indexed, str | None] = {"stage": stage, "cause": cause, "perturb": perturb, "label": label}
    return Q(*(having(column, [value]) for column, value in given.items() if value is not None))


def policies() -> list[str]:
    with_episodes = Run.objects.filter(Exists(Episode.objects.filter(run=OuterRef("pk"))))
    return list(with_episodes.order_by("policy").values_list("policy", flat=True).distinct())


def matching(word: str) -> Q:
    """Episodes with this word in their task, their policy, their error or their notes."""
    every_task = values_of("task")
    tasks = [task for task in every_task if word.casefold() in task.casefold()]
    runs = Run.objects.filter(policy__icontains=word).values_list("pk", flat=True)
    broad = len(tasks) > _BROAD * len(every_task)
    found = Q(task__in=tasks) | Q(run__in=runs if broad else list(runs))
    for column in ("error", "notes"):
        contains = {f"{column}__gt": "", f"{column}__icontains": word}
        written = Episode.objects.filter(**contains).values_list("pk", flat=True)
        few = list(written[: _FEW + 1])
        found |= Q(pk__in=few if len(few) <= _FEW else written)
    if broad:
        # Hidden from the query planner, which would sort every match although the newest rows soon fill a page.
        return Q(Exact(Case(When(found, then=1), default=0), 1))
    return found
