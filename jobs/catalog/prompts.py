"""The prompts of episodes, which only their recordings hold."""

from collections import Counter
from collections.abc import Iterable

from jobs.models import Dataset, Episode
from jobs.storage import storage
from rollyard.recording import INFO_FILE, EpisodeInfo, Recording

_MAX_EPISODES = 2000  # read while somebody waits for the page


def info_of(episode: Episode) -> EpisodeInfo:
    """Fetches no video from a bucket."""
    return Recording(storage().local_file(f"{episode.path}/{INFO_FILE}").parent).info


def prompts_in(episodes: Iterable[Episode]) -> Counter[str]:
    """How many episodes have each prompt at some step. NUL is left out, since no parameter can hold it."""
    found: Counter[str] = Counter()
    for info in map(info_of, episodes):
        found.update(list(dict.fromkeys(text.replace("\0", "") for text in (info.prompt, *info.prompts.values()))))
    return found


def sample(dataset: Dataset) -> list[Episode]:
    """All of a small dataset. Of a large one, the first episode of each task, and then evenly spaced ones."""
    episodes = list(dataset.ordered_episodes().only("path", "task"))
    if len(episodes) <= _MAX_EPISODES:
        return episodes
    firsts = {episode.task: episode for episode in reversed(episodes)}
    return list(dict.fromkeys([*firsts.values(), *episodes[:: len(episodes) // _MAX_EPISODES]]))[:_MAX_EPISODES]
