"""Ways in which a checkpoint has already seen the initial states that it is scored on.

Episodes are matched by key, which imported copies of a recording keep.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db.models import Q, QuerySet

from jobs.kind import kinds_that
from jobs.models import Checkpoint, Dataset, DatasetMember, Episode, Run
from jobs.results.episode_results import ResultKey, load_by_run

# Where evidence is kept once its records are deleted: in a checkpoint's info, and in an evaluation's result.
_KEPT = "leaks"

Trial = tuple[str, str, str, int | None]  # policy, task, split, seed; every run of these has the episode of index 0


def lineage(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The checkpoint, the one that it was fine-tuned from, and so on."""
    return [checkpoint, *(lineage(checkpoint.parent) if checkpoint.parent else ())]


def trained_on(runs: Sequence[Run], results: Collection[ResultKey]) -> int:
    """How many episodes of one policy's runs are in the data that it, or an ancestor, learnt from."""
    checkpoint = runs[0].checkpoint
    if checkpoint is None:
        return len({tuple(key) for run in runs for key in _kept(run.result, "trained_on")}.intersection(results))
    return len(_learnt(checkpoint, results))


def exposed(checkpoint_ids: Collection[int], split: str) -> set[int]:
    """The checkpoints that were trained on any episode of the split. For the others, `trained_on` is 0."""
    learners = Checkpoint.objects.filter(pk__in=checkpoint_ids).values_list("pk", "dataset", "learnt_from")
    datasets = {(pk, dataset) for pk, *both in learners for dataset in both if dataset}
    members = DatasetMember.objects.filter(dataset__in={dataset for _, dataset in datasets}, episode__split=split)
    tainted = set(members.values_list("dataset", flat=True).distinct())
    return {pk for pk, dataset in datasets if dataset in tainted}


def selected_on_test(runs: Sequence[Run], results: Collection[ResultKey], reported: Collection[str]) -> list[str]:
    """Unreported checkpoints of the policy's training, or an ancestor's, that were evaluated on these episodes.

    Whoever saw those results could have picked this one by them. Archived and deleted runs count too.
    """
    checkpoint = runs[0].checkpoint
    trials = _trials(checkpoint) if checkpoint else [trial for run in runs for trial in _kept(run.result, "trials")]
    series = {key[:3] for key in results}
    return sorted({policy for policy, *tried in trials if tuple(tried) in series and policy not in reported})


@contextmanager
def evidence_kept(checkpoints: QuerySet[Checkpoint], runs: QuerySet[Run]) -> Iterator[None]:
    """Surrounds the deletion of these records, so that what stays keeps its flags."""
    for checkpoint in checkpoints:
        evaluations = list(Run.evaluations(perturbed_too=True).filter(checkpoint=checkpoint).exclude(pk__in=runs))
        by_run, trials = load_by_run(run.pk for run in evaluations), list(_trials(checkpoint))
        for run in evaluations:
            found = {"trained_on": sorted(_learnt(checkpoint, by_run[run.pk])), "trials": trials}
            if any(found.values()):
                run.update(result={**run.result, _KEPT: found})
    touched = Checkpoint.objects.filter(Q(pk__in=checkpoints) | Q(used_by__in=runs))
    before = {
        related.pk: _trials(related)
        for related in _with_descendants(Checkpoint.objects.filter(run__checkpoints__in=touched))
    }
    yield
    for related in Checkpoint.objects.filter(pk__in=before):
        if lost := before[related.pk] - _trials(related):
            related.info_json[_KEPT] = {"trials": [*_kept(related.info_json, "trials"), *lost]}
            related.save(update_fields=["info_json"])


def _learnt(checkpoint: Checkpoint, results: Collection[ResultKey]) -> set[ResultKey]:
    episodes = Episode.objects.filter(
        datasets__in=Dataset.objects.filter(Q(taught=checkpoint) | Q(checkpoints=checkpoint)),
        split__in={split for _, split, _, _ in results},
        seed__in={seed for _, _, seed, _ in results},
    )
    return set(episodes.values_list("task", "split", "seed", "index")).intersection(results)


def _trials(checkpoint: Checkpoint) -> set[Trial]:
    line = lineage(checkpoint)
    episodes = Episode.objects.filter(
        run__kind__in=kinds_that(lambda kind: kind.ranked or kind.stresses),
        run__checkpoint__run__in=[each.run_id for each in line if each.run_id],
    ).exclude(run__checkpoint__in=line)
    recorded = episodes.values_list("run__policy", "task", "split", "seed").distinct()
    return {*recorded, *(tuple(trial) for each in line for trial in _kept(each.info_json, "trials"))}


def _with_descendants(checkpoints: QuerySet[Checkpoint]) -> set[Checkpoint]:
    found = set(checkpoints)
    return found and found | _with_descendants(Checkpoint.objects.filter(parent__in=found))


def _kept(holder: dict[str, Any], name: str) -> list[Any]:
    return holder.get(_KEPT, {}).get(name, [])
