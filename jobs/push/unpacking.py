"""Unpacks a bundle, and derives its episodes from their recordings. Nothing in it is taken on trust."""

import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from episodes.quality_flags import content_hash
from jobs.catalog.episode_records import episode_record, total_reward
from jobs.errors import Refused
from jobs.models import Episode
from jobs.push.admission import Admitted
from jobs.push.description import Description
from jobs.results import fingerprints
from jobs.rollout.settings import EpisodeSettings
from jobs.storage.base import bytes_in
from rollyard import recording
from rollyard.env import protocol
from rollyard.keys import EpisodeKey
from rollyard.pushing import DESCRIPTION_FILE, HEADER_FILE
from rollyard.recording import EpisodeInfo, Recording, RecordingError
from rollyard.specs import MAX_STEPS
from simulators.perturbations import tokens
from simulators.registry import simulators

_ENTRY = re.compile(rf"episodes/(0|[1-9][0-9]{{0,5}})/(?:{recording.FILE_NAME})")
# The web process reads these whole.
_MAX_JSON_BYTES, _MAX_TABLE_VALUES = 64 * 2**20, 2**26


class _Contradiction(ValueError):
    """Its message completes a sentence that begins with the recording."""


@contextmanager
def opened(file: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(file) as bundle:
            _check_entries(bundle, file.stat().st_size)
            yield bundle
    except (BadZipFile, EOFError, NotImplementedError) as error:
        raise Refused(f"The bundle is damaged: {error}.") from error


def _check_entries(bundle: ZipFile, size: int) -> None:
    entries, names = bundle.infolist(), set(bundle.namelist())
    for entry in entries:
        if entry.filename not in (HEADER_FILE, DESCRIPTION_FILE) and not _ENTRY.fullmatch(entry.filename):
            raise Refused(f"The bundle holds {entry.filename[:100]!r}, which is no file of a recording.")
        if entry.compress_type != ZIP_STORED or entry.flag_bits & 1:
            raise Refused("The bundle is compressed or encrypted. Push the file as `rollyard push --to` wrote it.")
        if entry.filename.endswith(".json") and entry.file_size > _MAX_JSON_BYTES:
            raise Refused(f"{entry.filename} is larger than {_MAX_JSON_BYTES >> 20} MiB.")
    if len(names) < len(entries) or sum(entry.file_size for entry in entries) > size:
        raise Refused("The bundle holds a file twice, or files that overlap.")
    if DESCRIPTION_FILE not in names:
        raise Refused(f"The bundle has no {DESCRIPTION_FILE}.")


def description_in(bundle: ZipFile) -> Description:
    try:
        return Description.model_validate_json(bundle.read(DESCRIPTION_FILE))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise Refused(f"The bundle's {DESCRIPTION_FILE} is not valid: {where} {first['msg']}.") from error


def episodes_in(bundle: ZipFile, description: Description, admitted: Admitted, folder: Path) -> dict[int, Episode]:
    """Unpacks each recording to `folder`/PLACE. Returns their unsaved records, without a run or a path, by place."""
    places = set()
    for name in bundle.namelist():
        if found := _ENTRY.fullmatch(name):
            places.add(int(found[1]))
            (file := folder / name.removeprefix("episodes/")).parent.mkdir(parents=True, exist_ok=True)
            with bundle.open(name) as source, file.open("wb") as target:
                shutil.copyfileobj(source, target)
    wanted, episodes = admitted.keys(), {}
    lacking = set(wanted)
    for place in sorted(places):
        own = folder / str(place)
        try:
            info = (read := Recording(own)).info
            _check_key(info, wanted, lacking, admitted)
            _check_summary(read, admitted)
            _check_fingerprint(info, description.columns.fingerprint, admitted)
            episodes[place] = episode_record(info, bytes=bytes_in(own), total_reward=total_reward(own))
        except _Contradiction as error:
            name = f"{info.task[:200]} #{info.key.index}" if info.key else f"number {place}"
            raise Refused(f"The recording of episode {name} {error}.") from error
        except (RecordingError, pa.ArrowException, ValueError, TypeError) as error:
            cause = str(error).replace(f"{folder}/", "episodes/")
            raise Refused(f"Recording {place} of the bundle cannot be read. {cause}") from error
    if lacking:
        first = min((key.task, key.index) for key in lacking)
        raise Refused(f"The bundle lacks {len(lacking)} of its {len(wanted)} episodes, such as {first[0]} #{first[1]}.")
    if all(episode.outcome == "error" for episode in episodes.values()):
        raise Refused("Every episode of the bundle ended in an error.")
    return episodes


def _check_key(info: EpisodeInfo, wanted: set[EpisodeKey], lacking: set[EpisodeKey], admitted: Admitted) -> None:
    if info.key is None or info.key not in wanted or info.task != info.key.task:
        raise _Contradiction(f"has a key that does not fit the run's benchmark, split, seed and episodes: {info.key}")
    if info.key not in lacking:
        raise _Contradiction("is in the bundle twice")
    lacking.remove(info.key)
    if info.perturb != admitted.perturb:
        raise _Contradiction("is perturbed otherwise than the run's parameters say")
    if admitted.benchmark.has_own_evaluator or (info.reset_token is None and info.outcome == "error"):
        return
    limit = admitted.params["max_steps"] or admitted.benchmark.max_steps
    token = EpisodeSettings(info.key, limit, admitted.benchmark.success_rule, perturb=admitted.perturb).token()
    for name, value in (dict.fromkeys(tokens.KEYS) | token).items():
        if (info.reset_token or {}).get(name) != value:
            raise _Contradiction(f"was reset with another {name} than its key and the run's rules give")


def _check_summary(read: Recording, admitted: Admitted) -> None:
    """episode.json against the files beside it."""
    info = read.info
    if info.outcome is None or not 0 <= info.steps <= MAX_STEPS:
        raise _Contradiction("has no outcome, or an impossible number of steps")
    if not all(map(math.isfinite, [info.score or 0, *info.metrics.values()])):
        raise _Contradiction("has a score or a metric that is not finite")
    if len(info.start_hash) > 64 or "\0" in "".join([info.start_hash, *info.flaws]):
        raise _Contradiction("has a hash or a flag that cannot be stored")
    if info.specs is None:
        if info.outcome != "error" or info.steps or info.content_hash:
            raise _Contradiction("has a result, but no observation")
        return
    seen = [camera for camera, steps in info.frame_steps.items() if steps]
    files = [*map(recording.frames_file, seen), *map(recording.video_file, seen), recording.STEPS_FILE]
    for name in [*files, *map(recording.stream_file, info.streams)]:
        if not read.file(name).is_file():
            raise _Contradiction(f"lacks {name}")
    table = pq.read_metadata(read.file(recording.STEPS_FILE))
    groups = map(table.row_group, range(table.num_row_groups))
    if sum(group.column(each).num_values for group in groups for each in range(group.num_columns)) > _MAX_TABLE_VALUES:
        raise _Contradiction(f"has more than {_MAX_TABLE_VALUES:,} values in {recording.STEPS_FILE}")
    if len(read.actions) != info.steps or content_hash(info.prompt, read.states, read.actions) != info.content_hash:
        raise _Contradiction(f"does not match the states and actions in its {recording.STEPS_FILE}")
    _ = read.positions  # which raises if they are damaged
    if info.outcome != "error" and not admitted.benchmark.has_own_evaluator:
        _check_outcome(read, admitted)


def _check_outcome(read: Recording, admitted: Admitted) -> None:
    info, entry = read.info, simulators.loaded().get(admitted.benchmark.simulator)
    met = [] if (column := read.column("goal_met")) is None else column.ravel().tolist()
    if entry and entry.runs_elsewhere and not any(met):  # such a server need not say when its goal holds
        return
    if (info.outcome == "success") != bool(met and met[-1]):
        raise _Contradiction(f"says '{info.outcome}', but its last step says otherwise")


def _check_fingerprint(info: EpisodeInfo, claimed: dict[str, Any], admitted: Admitted) -> None:
    if info.specs is None:
        return
    benchmark, conditions = admitted.benchmark, info.conditions
    own = fingerprints.build(conditions, info.specs, benchmark.tasks, admitted.params.get("delay", 0))
    if benchmark.has_own_evaluator:  # its video is a camera that the policy never saw
        own["cameras"] = own["cameras"][: len(claimed.get("cameras", ()))]
    elif info.steps > (limit := conditions.get(protocol.HORIZON, MAX_STEPS)):
        raise _Contradiction(f"has {info.steps} steps, but its limit was {limit}")
    limits = claimed.get(protocol.HORIZON)  # a list, if the tasks of a suite have different limits
    if isinstance(limits, list) and all(isinstance(each, str) for each in limits):
        listed = {f"{info.task} {own.get(protocol.HORIZON)}", f"{info.task} None"} & {*limits}
        own[protocol.HORIZON] = limits if listed else own.get(protocol.HORIZON)
    if unlike := fingerprints.differences(own, claimed):
        raise _Contradiction(f"contradicts the run's fingerprint: {'; '.join(unlike)}")
