"""The runs that read what other runs have stored, beyond the datasets and checkpoints that they name."""

import os
from collections.abc import Iterator
from pathlib import Path

from django.conf import settings
from django.db.models import Q, QuerySet

from jobs.kind import kinds_that
from jobs.models import Artifact, Episode, Run
from jobs.storage import paths


def showing() -> QuerySet[Run]:
    """Finished runs whose result shows what they read."""
    return Run.objects.filter(kind__in=kinds_that(lambda kind: kind.shows_inputs), status=Run.Status.SUCCEEDED)


def of_episodes() -> Iterator[tuple[Run, QuerySet[Episode]]]:
    """Yields each run that reads other runs' episodes, with those episodes."""
    for run in Run.objects.filter(Q(status__in=Run.ACTIVE) | Q(pk__in=showing())).defer("preflight"):
        if (read := run.spec.reads(run)) is not None:
            yield run, read


def of_files() -> Iterator[tuple[Run, QuerySet[Artifact]]]:
    """Active runs that were given a path in the storage, such as an import of an export, and what lies there."""
    for run, path in _given_paths():
        around = Q(path__in=[path, *path.parents]) | Q(path__startswith=f"{path}/")
        yield run, Artifact.objects.filter(around, run_id=paths.run_number(str(path)) or 0)


def of_folders(owners: QuerySet[Run]) -> list[Run]:
    """Active runs that were given a path in the folder of one of these. A work folder has no artifact to ask for."""
    return [run for run, path in _given_paths() if owners.filter(pk=paths.run_number(str(path)) or 0).exists()]


def _given_paths() -> Iterator[tuple[Run, Path]]:
    root = Path(settings.MEDIA_ROOT).resolve()
    for run in Run.objects.filter(status__in=Run.ACTIVE).defer("preflight"):
        for text in run.params.values():
            if isinstance(text, str) and os.path.isabs(text) and (real := Path(text).resolve()).is_relative_to(root):
                yield run, real.relative_to(root)
