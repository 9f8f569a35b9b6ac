"""Ways in which a checkpoint has already met the scenes that it is scored on."""

from collections.abc import Collection, Sequence

from django.db.models import QuerySet

from jobs.models import Checkpoint, Episode, Run


def trained_on(checkpoint: Checkpoint, runs: Sequence[Run]) -> int:
    """How many of the runs' scenes are in the checkpoint's training data."""
    if checkpoint.dataset_id is None:
        return 0
    training = Episode.objects.filter(datasets=checkpoint.dataset_id, start_hash__in=_starts(runs))
    return training.values("start_hash").distinct().count()


def passed_over(checkpoint: Checkpoint, runs: Sequence[Run], reported: Collection[int]) -> list[str]:
    """Other checkpoints of its training that were tried on these scenes but are not reported.

    Whoever saw those results could have picked this one by them. Archived runs count too.
    """
    if checkpoint.run_id is None:
        return []
    rivals = Episode.objects.filter(
        run__kind="evaluate", run__checkpoint__run=checkpoint.run_id, start_hash__in=_starts(runs)
    ).exclude(run__checkpoint__in=[checkpoint.pk, *reported])
    return sorted(set(rivals.values_list("run__policy", flat=True).distinct()))


def _starts(runs: Sequence[Run]) -> QuerySet[Episode, dict[str, str]]:
    return Episode.objects.filter(run__in=runs).exclude(start_hash="").values("start_hash")  # type: ignore[return-value]
