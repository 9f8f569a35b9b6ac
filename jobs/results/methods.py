"""Groups the evaluations of a report into methods, and finds the training seed of each."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from jobs.errors import Refused
from jobs.models import Run
from jobs.results import leaderboard, lineage
from jobs.results.grouping import grouped

_TOKEN = re.compile(r"\d+|[^\W\d_]+|.")
_RUN_NUMBER = re.compile(r"#\d+(?=@)")  # which tells logged trainings of one name apart
_SEED_WORD = re.compile(r"[-_.=\s]*((?<![a-z])s|seed)?[-_.=\s]*$", re.IGNORECASE)


def suggest(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Checkpoints whose trainings differed only in their seeds are one method."""
    for run in runs:
        if run.status != Run.Status.SUCCEEDED or not (run.spec.ranked or run.spec.stresses):
            raise Refused(f"A report takes finished evaluations only, or stress tests, and run {run.pk} is not one.")
    methods: dict[str, list[Run]] = {}
    for members in grouped(runs, _method_key).values():
        names = sorted({leaderboard.row_name(run) for run in members})
        stem = _stem(names) if len(names) > 1 else ""
        name = names[0] if not stem or stem in methods else stem
        methods[name if name not in methods else f"{name} (run {members[0].pk})"] = members
    return methods


def training_seed(run: Run) -> str | tuple[object, ...]:
    """The seeds of the checkpoint's training and of its ancestors', or the policy's name if its seed is unknown."""
    seeds = tuple(each.params.get("seed") for each in lineage.trainings(run.checkpoint)) if run.checkpoint else (None,)
    return run.policy if seeds[-1] is None else seeds


def _method_key(run: Run) -> object:
    if run.checkpoint is None:
        return leaderboard.row_key(run)
    steps = [(each.title, each.step, each.params | {"seed": None}) for each in lineage.trainings(run.checkpoint)]
    return json.dumps([steps, run.execution], sort_keys=True)


def _stem(names: Sequence[str]) -> str:
    """What the names share at both ends, in whole words and numbers: ours-seed10@500 and ours-seed11@500 → ours@500."""
    tokens = [_TOKEN.findall(_RUN_NUMBER.sub("", name)) for name in names]
    start = _shared(tokens)
    end = _shared(reversed(each[len(start) :]) for each in tokens)[::-1]
    return (_SEED_WORD.sub("", "".join(start), count=1) + "".join(end)).strip(" -_.")


def _shared(sequences: Iterable[Iterable[str]]) -> list[str]:
    return [alike[0] for alike in takewhile(lambda alike: len(set(alike)) == 1, zip(*sequences, strict=False))]
