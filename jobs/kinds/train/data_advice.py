"""Says how to correct a dataset that does not fit its benchmark."""

import shlex
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np

from jobs.catalog.prompts import info_of
from jobs.models import Benchmark, Dataset
from jobs.serving.preflight import Comparison
from policies.checks import ACTION_RANGE, CAMERAS, CONTROL_RATE, Check
from policies.preflight import undo
from rollyard.recording import Channels, Orientation, upright_rgb

_BY_CHECK = {
    CAMERAS: "Train on only the benchmark's cameras, or define a benchmark that has those of the data.",
    "State size": "Import the data again with the keys that make up the benchmark's state, in order, as `state`.",
    "Action size": "Import the data again with the keys that make up the benchmark's action, in order, as `action`.",
    "State range": "Check which keys were imported as `state`, and their units.",
    ACTION_RANGE: "Check which keys were imported as `action`, or define a benchmark that takes such actions.",
}
_GUESSED = "The observation mapping and the prompts suggest this benchmark. To name another, set check_against."
_TEST_CARD = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)  # every way of turning it gives another picture


def refusal(
    dataset: Dataset, benchmark: Benchmark, stopping: Sequence[Check], found: Comparison, *, guessed: bool
) -> str:
    names = [check.name for check in stopping]
    waiver = shlex.quote(", ".join(dict.fromkeys(name.partition(":")[0].lower() for name in names)))
    return "\n".join(
        [
            f"Nothing was trained, because a policy trained on {dataset.name} would not fit {benchmark.name}.",
            *(f"{check.name}: {check.detail}" for check in stopping),
            *_remedies(dataset, names, found),
            *([_GUESSED] if guessed else []),
            f"If you intend these differences, train with ignore_mismatch={waiver}.",
        ]
    )


def _remedies(dataset: Dataset, names: Sequence[str], found: Comparison) -> Iterator[str]:
    mistakes = {pair.mistake for name, pair in found.pairs.items() if name in names}
    settings = _import_settings(dataset, mistakes.pop()) if len(mistakes) == 1 else ""
    if settings:
        yield f"To correct the frames, import the data again with {settings}."
    elif any(name in found.pairs for name in names):
        yield "Compare the frames on this run's page. Check the order of the cameras, and how the import turned them."
    if CONTROL_RATE in names:
        rate = f"rate={1 / found.live.control_dt:.4g}"
        amend = f"rollyard launch amend dataset={shlex.quote(dataset.name)} {rate}"
        how = f"add {rate} to that import." if settings else f"run: {amend}"
        yield f"If only the label of the rate is wrong, as in what OpenPI's LIBERO converter writes, {how}"
    yield from (_BY_CHECK[name] for name in names if name in _BY_CHECK)


def _import_settings(dataset: Dataset, mistake: str) -> str:
    """The settings that would undo the mistake, given those that the import had. Empty if there are none."""
    read = info_of(dataset.ordered_episodes()[0]).source
    if "orientation" not in read or not mistake:
        return ""
    used = {"orientation": read["orientation"], "channels": read.get("channels", "rgb")}
    imported = upright_rgb(_TEST_CARD, **used)
    for orientation in get_args(Orientation):
        for channels in get_args(Channels):
            as_live = upright_rgb(_TEST_CARD, orientation, channels)
            if np.array_equal(undo(mistake, as_live[None]), imported[None]):
                wanted = {"orientation": orientation, "channels": channels}
                return " ".join(f"{name}={value}" for name, value in wanted.items() if value != used[name])
    return ""
