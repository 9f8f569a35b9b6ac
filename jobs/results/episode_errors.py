"""Sums up the errors of episodes, each of which may be a whole Python traceback."""

from dataclasses import dataclass
from typing import Any

from django.db.models import Count, Min

from jobs.models import Run

_SHOWN = 5
_TEXTS_READ = 200  # a message may differ in every episode, and a live page asks every two seconds


@dataclass
class CommonError:
    headline: str
    count: int
    episode_id: int  # of an episode that has it
    text: str  # that episode's whole error


def headline(error: str) -> str:
    """The last line. If a traceback ends in a message of several lines, the one that names the exception."""
    lines = [line for line in error.splitlines() if line.strip()]
    frames = [place for place, line in enumerate(lines) if line.startswith('  File "')]
    unindented = [line for line in lines[frames[-1] :] if not line[0].isspace()] if frames else []
    return (unindented[:1] or lines[-1:] or [""])[0].strip()


def commonest(run: Run) -> list[CommonError]:
    """The run's most frequent errors, told apart by their headlines."""
    texts = run.episodes.filter(outcome="error").values_list("error").annotate(count=Count("id"), first=Min("id"))
    found: dict[str, CommonError] = {}
    for text, count, first in texts.order_by("-count", "first")[:_TEXTS_READ]:
        line = headline(text)
        found.setdefault(line, CommonError(line, 0, first, text)).count += count
    return sorted(found.values(), key=lambda error: -error.count)[:_SHOWN]


def page_context(run: Run, errors: int) -> dict[str, Any]:
    """For runs/errors.html. `errors` is how many of the run's episodes ended in one."""
    common = commonest(run) if errors else []
    return {"common_errors": common, "other_errors": errors - sum(error.count for error in common)}
