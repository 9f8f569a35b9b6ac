"""Makes a dataset out of recorded episodes."""

from collections import Counter
from collections.abc import Sequence

from episodes.recording import Recording
from jobs import outputs, storage
from jobs.models import Dataset, DatasetMember, Episode, Output, Run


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
