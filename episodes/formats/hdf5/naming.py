"""What the name of a file, folder or group says about the episodes in it."""

import re

from episodes.formats.arrays import words
from rollyard.recording import Outcome

EPISODE_NAME = re.compile(
    r"((demo(nstration)?|ep(isode)?|traj(ectory)?|rollout|trial)[_ -]?)?(?P<number>\d{1,18})", re.I
)

_SCENE = re.compile(r"^([A-Z]+_)+SCENE\d+_")
_FILLERS = re.compile(
    r"demo(nstration)?s?|ep(isode)?s?|traj(ectory|ectories|s)?|rollouts?|trial|data(set)?s?|recordings?|h|hdf|main|raw"
    r"|train|val(id(ation)?)?|test|success(ful)?|fail(ure|ed)?s?|task|run|session|part|chunk|shard|batch|day|copy|final"
    r"|images?|rgbd?|state|low|dim|abs|[pm]h|mg|sim|real|scripted|human|expert|clean|randomized|compressed|[dv]"
    r"|mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
)
_VERBS = re.compile(
    r"open|close|pick|place|put|push|pull|lift|stack|unstack|turn|move|pour|wipe|fold|unfold|insert|press|grasp|grab"
    r"|slide|sweep|hang|transfer|pass|reach|rotate|sort|take|throw|plug|unplug|flip|scoop|stir|remove|assemble|wash"
)
_OUTCOMES: dict[str, Outcome] = {"success": "success", "failure": "failure", "failed": "failure"}


def as_words(name: str) -> str:
    """open_the_drawer_demo_3 becomes "open the drawer", and episode_3 nothing."""
    parts = re.split(r"[\s_-]+", _SCENE.sub("", name))
    telling = [place for place, part in enumerate(parts) if not all(map(_FILLERS.fullmatch, words(part)))]
    if not telling:
        return ""
    whole = "the" in parts[:2]  # "clean the table" begins with a word that elsewhere says nothing
    return " ".join(parts[0 if whole else telling[0] : telling[-1] + 1])


def reads_as_instruction(text: str) -> bool:
    parts = text.lower().split()
    return len(parts) > 1 and parts[0].isalpha() and bool(_VERBS.fullmatch(parts[0]) or "the" in parts[1:-1])


def outcome_of_folder(name: str) -> Outcome | None:
    return _OUTCOMES.get(name.lower().removesuffix("_episodes"))
