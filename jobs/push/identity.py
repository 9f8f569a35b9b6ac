"""Tells whether two homes mean the same run, the same policy and the same benchmark."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from jobs.errors import Refused
from jobs.models import Benchmark, Checkpoint, Run
from jobs.params import validate
from jobs.push.description import Definition
from jobs.storage import storage
from jobs.storage.comparing import comparable
from policies import profile
from policies.checkpoint import INFO_FILE
from simulators.registry import simulators

logger = logging.getLogger(__name__)

# What a checkpoint says of itself that changes no action. Any field that is not listed makes it another policy.
_BOOKKEEPING: dict[str, Any] = {
    **dict.fromkeys(("format_version", "step", "samples_seen", "parameters", "metrics", "lineage"), True),
    **dict.fromkeys(("file", "saved_as", "uploader", "statistics"), True),
    "base": {"name", "identity"},  # a head's base counts by its own hash
}
_NO_WEIGHTS = (INFO_FILE, profile.FILE)


def origin_of(run: Run) -> str:
    """The same in every copy of a home. The moment of its launch has microseconds."""
    return digest([run.pk, run.created_at.timestamp(), run.title])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(comparable(value), sort_keys=True).encode()).hexdigest()


def has_weights(checkpoint: Checkpoint) -> bool:
    """A server has none, and so a head on a server has only a part of its policy's."""
    if checkpoint.needs_parent and not (checkpoint.parent and has_weights(checkpoint.parent)):
        return False
    return bool(checkpoint.path) and checkpoint.loadable


def settings_hash(checkpoint: Checkpoint) -> str:
    """Of all but its files that decides its actions, such as its mapping and its normalisation. It is quick."""
    settings = checkpoint.info.model_dump(mode="json", exclude=_BOOKKEEPING, exclude_defaults=True)
    return digest([checkpoint.info.backend, settings])[:16]


def weights_hash(checkpoint: Checkpoint) -> str:
    """Begins with its `settings_hash`, and covers every byte of its weights. Raises Refused if they are missing."""
    if not checkpoint.files_hash:
        checkpoint.files_hash = _files_hash(checkpoint)
        Checkpoint.objects.filter(pk=checkpoint.pk).update(files_hash=checkpoint.files_hash)
    base = weights_hash(checkpoint.parent) if checkpoint.needs_parent and checkpoint.parent else ""
    return settings_hash(checkpoint) + digest([checkpoint.files_hash, base])[:48]


def checkpoint_with(wanted: str, name: str) -> Checkpoint | None:
    """The stored checkpoint with that weights hash. `name` only says which to try first, since hashing takes long."""
    stored = Checkpoint.objects.exclude(path="").order_by("pk")
    alike = [each for each in stored.iterator() if wanted.startswith(settings_hash(each)) and has_weights(each)]
    for checkpoint in sorted(alike, key=lambda each: (each.archived, each.name != name, not each.files_hash)):
        try:
            if weights_hash(checkpoint) == wanted:
                return checkpoint
        except Refused as error:
            logger.warning("%s", error)
    return None


def _files_hash(checkpoint: Checkpoint) -> str:
    files = {name: _sha256(file) for name, file in storage().files_in(checkpoint.path) if name not in _NO_WEIGHTS}
    if not files:
        raise Refused(f"The weights of {checkpoint.name} are missing from the storage, so they cannot be hashed.")
    return digest([*files.values()] if checkpoint.info_json.get("file") else files)  # one file may have any name


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def definition_of(benchmark: Benchmark) -> Definition:
    return Definition.model_validate(benchmark, from_attributes=True)


def differences(there: Definition, here: Definition) -> list[str]:
    """Phrases such as 'max_steps is 60, not 500', said of `there`."""
    one, other = _flat(there), _flat(here)
    unlike = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    return [f"{name} is {json.dumps(one.get(name))}, not {json.dumps(other.get(name))}" for name in unlike]


def _flat(definition: Definition) -> dict[str, Any]:
    """A setting that was added since the benchmark was defined has its default."""
    config, entry = definition.config, simulators.loaded().get(definition.simulator)
    if entry and not entry.tunnelled:
        config = validate(entry.config, config).model_dump(mode="json") | config
    rules = definition.model_dump(exclude={"config", "prompts"}) | {"tasks": sorted(definition.tasks)}
    prompts = {f"prompts.{task}": prompt for task, prompt in definition.prompts.items()}
    return rules | prompts | {f"config.{name}": value for name, value in config.items()}
