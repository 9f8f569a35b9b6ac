"""Makes a dataset out of recorded episodes."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from django.db import transaction
from django.db.models import QuerySet
from django.template.defaultfilters import pluralize

from jobs.catalog import outputs
from jobs.catalog.spec_differences import differences
from jobs.errors import Refused
from jobs.models import Dataset, DatasetMember, Episode, Output, Run
from jobs.params import NewName, Params, validate
from jobs.storage import storage
from rollyard.recording import Recording


def create_dataset(name: str, episodes: Sequence[Episode], *, run: Run | None = None, origin: str = "") -> Dataset:
    """The name must be reserved, and the episodes must share their specs."""
    dataset = _filled(Dataset(name=name, run=run, origin=origin), episodes)
    outputs.deliver(Output.DATASET, name, run)
    return dataset


def derive_dataset(
    name: str, episodes: Sequence[Episode], parents: Sequence[Dataset], origin: str, run: Run | None = None
) -> Dataset:
    outputs.reserve(Output.DATASET, name, run)
    dataset = create_dataset(name, episodes, run=run, origin=origin)
    dataset.parents.set(parents)
    return dataset


def dataset_of_run(run: Run, episodes: Sequence[Episode]) -> Dataset:
    """Retrying a run's errors adds episodes. If its dataset has been used by then, they go into a new version."""
    if (earlier := run.datasets.order_by("pk").last()) is None:
        return create_dataset(run.params["name"], episodes, run=run)
    if earlier.episode_count == len(episodes):
        return earlier
    (output,) = outputs.lock(Output.objects.filter(kind=Output.DATASET, name=earlier.name))
    if not (Run.objects.filter(needs=output).exists() or earlier.taught.exists() or earlier.versions.exists()):
        earlier.members.all().delete()
        return _filled(earlier, episodes)
    name = outputs.unused_name(Output.DATASET, run.params["name"])
    return derive_dataset(name, episodes, [earlier], f"{earlier.name} with the episodes that were retried.", run)


def _filled(dataset: Dataset, episodes: Sequence[Episode]) -> Dataset:
    dataset.specs = Recording(storage().local_path(episodes[0].path)).specs.model_dump(mode="json")
    dataset.episode_count, dataset.step_count = len(episodes), sum(episode.steps for episode in episodes)
    dataset.task_counts, dataset.summary = Counter(episode.task for episode in episodes), None
    contents = ["specs", "episode_count", "step_count", "task_counts", "summary"]
    dataset.save(update_fields=contents if dataset.pk else None)
    DatasetMember.objects.bulk_create(
        DatasetMember(dataset=dataset, episode=episode, position=position) for position, episode in enumerate(episodes)
    )
    return dataset


class _Named(Params):
    name: NewName


@transaction.atomic
def dataset_from_episodes(name: str, chosen: QuerySet[Episode]) -> Dataset:
    """Leaves out episodes that ended in an error or have no step. The recordings are shared, not copied."""
    name = validate(_Named, {"name": name}).name
    episodes = list(chosen.exclude(outcome="error").filter(steps__gt=0).order_by("run_id", "item_id", "pk"))
    if not episodes:
        raise Refused("None of these episodes has steps to learn from.")
    firsts = [next(of_run) for _, of_run in groupby(episodes, key=lambda episode: episode.run_id)]
    specs_by_run = {episode.run_id: Recording(storage().local_path(episode.path)).specs for episode in firsts}
    for run_id, specs in specs_by_run.items():
        if differing := differences(specs_by_run[episodes[0].run_id], specs):
            raise Refused(
                f"The episodes of runs {episodes[0].run_id} and {run_id} cannot be one dataset. "
                f"Those of run {run_id} differ in {'; in '.join(differing)}."
            )
    origin = f"Chosen from the episodes of run{pluralize(firsts)} {', '.join(map(str, specs_by_run))}."
    return derive_dataset(name, episodes, [], origin)
