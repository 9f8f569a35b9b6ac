"""Makes a dataset out of recorded episodes."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from django.db import transaction
from django.db.models import QuerySet

from episodes.recording import Recording
from jobs import outputs, storage
from jobs.errors import Refused
from jobs.models import Dataset, DatasetMember, Episode, Output, Run
from jobs.params import NewName, Params, validate


def create_dataset(name: str, episodes: Sequence[Episode], *, run: Run | None = None, origin: str = "") -> Dataset:
    """The name must be reserved, and the episodes must share their specs."""
    dataset = Dataset.objects.create(
        name=name,
        run=run,
        origin=origin,
        specs=Recording(storage.local_path(episodes[0].path)).specs.model_dump(mode="json"),
        episode_count=len(episodes),
        step_count=sum(episode.steps for episode in episodes),
        task_counts=Counter(episode.task for episode in episodes),
    )
    DatasetMember.objects.bulk_create(
        DatasetMember(dataset=dataset, episode=episode, position=position) for position, episode in enumerate(episodes)
    )
    outputs.deliver(Output.DATASET, name, run)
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
    one_per_run = {episode.run_id: Recording(storage.local_path(episode.path)).specs for episode in _firsts(episodes)}
    for run_id, specs in one_per_run.items():
        if specs != one_per_run[episodes[0].run_id]:
            raise Refused(
                f"The episodes of runs {episodes[0].run_id} and {run_id} differ in cameras, state, actions or rate, "
                "so they cannot be one dataset."
            )
    outputs.reserve(Output.DATASET, name, None)
    runs = ", ".join(map(str, one_per_run))
    return create_dataset(
        name, episodes, origin=f"Chosen from the episodes of run{'s' * (len(one_per_run) > 1)} {runs}."
    )


def _firsts(episodes: Sequence[Episode]) -> list[Episode]:
    return [next(of_run) for _, of_run in groupby(episodes, key=lambda episode: episode.run_id)]
