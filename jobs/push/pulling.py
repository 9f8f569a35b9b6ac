"""Copies checkpoints and benchmarks from a dashboard into this home, by way of a folder."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import requests
from django.conf import settings
from django.db import transaction

from episodes.registry import UnknownName
from jobs.catalog import outputs
from jobs.errors import Refused
from jobs.models import Artifact, Benchmark, Checkpoint, Output
from jobs.models.uploads import new_token
from jobs.params import Line, Params, validate
from jobs.push import identity
from jobs.push.description import Definition
from jobs.storage import paths, storage
from jobs.storage.base import bytes_in
from jobs.storage.locks import exclusive
from policies.checkpoint import INFO_FILE
from rollyard.console import progress_bar
from rollyard.dashboard import Dashboard, retrying
from rollyard.errors import Unreachable
from simulators.registry import simulators

_CONTENTS = "contents.json"


class _Download(Params):
    id: int
    name: Line
    base_id: int | None

    @property
    def file(self) -> str:
        return f"checkpoint-{self.id}.zip"


class _Contents(Params):
    benchmarks: list[Definition]
    checkpoints: list[_Download]  # a base comes before its head


def download(site: Dashboard, checkpoint_names: Sequence[str], benchmark_names: Sequence[str], folder: Path) -> None:
    """It needs no home. The folder can be installed only once it is whole, and from then on it never changes."""
    definitions = []
    for found in _named("benchmark", benchmark_names, list(site.items("benchmarks"))):
        if (entry := simulators.loaded().get(found["simulator"])) and entry.tunnelled:
            raise Refused(f"{found['name']} is served from a member's own process, so it cannot be pulled.")
        definitions.append({name: found[name] for name in Definition.model_fields})
    listed, wanted = {each["id"]: each for each in site.items("checkpoints")}, {}
    for found in _named("checkpoint", checkpoint_names, list(listed.values())):
        for each in filter(None, (listed.get(found["base_id"]), found)):
            if not each["has_weights"]:
                raise Refused(f"The dashboard has no weights of {each['name']} that another home could load.")
            wanted[each["id"]] = {name: each[name] for name in _Download.model_fields}
    contents = validate(_Contents, {"benchmarks": definitions, "checkpoints": list(wanted.values())})
    if (folder / _CONTENTS).exists():
        if _contents_of(folder) != contents:
            raise Refused(f"{folder} holds other inputs, which a job may be waiting to read. Give a new folder.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    for checkpoint in contents.checkpoints:
        retrying(partial(_fetch, site, listed[checkpoint.id], folder / checkpoint.file))
    (folder / _CONTENTS).write_text(contents.model_dump_json(indent=1), encoding="utf-8")


def _contents_of(folder: Path) -> _Contents:
    try:
        return validate(_Contents, json.loads((folder / _CONTENTS).read_bytes()))
    except (OSError, json.JSONDecodeError) as error:
        raise Refused(f"{folder} is no folder that `rollyard pull --to` has finished: {error}") from error


def _named(what: str, names: Sequence[str], listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_name = {each["name"]: each for each in listed}
    for name in names:
        if name not in by_name:
            raise UnknownName(what, name, by_name)
    return [by_name[name] for name in dict.fromkeys(names)]


def _fetch(site: Dashboard, listed: dict[str, Any], file: Path) -> None:
    reply = site.request("GET", listed["download_url"], stream=True)
    try:
        with reply, file.open("wb") as target, progress_bar(listed["name"], None, "B") as bar:
            for block in reply.iter_content(2**20):
                bar.update(target.write(block))
        ZipFile(file).close()  # its list of files comes last
    except (requests.RequestException, BadZipFile) as error:
        raise Unreachable(f"The download of {listed['name']} was cut short.") from error


def install(folder: Path) -> list[tuple[str, bool]]:
    """Returns each name, and whether it is new to the home. What the home has already is left as it is."""
    contents = _contents_of(folder)
    installed: dict[int | None, Checkpoint] = {}
    with exclusive("pull"):
        news = [(each.name, not Benchmark.objects.filter(name=each.name).exists()) for each in contents.benchmarks]
        news += [(each.name, not Checkpoint.objects.filter(name=each.name).exists()) for each in contents.checkpoints]
        for definition in contents.benchmarks:
            _define(definition)
        for each in contents.checkpoints:
            installed[each.id] = _install(each.name, folder / each.file, installed.get(each.base_id))
    return news


def _define(definition: Definition) -> None:
    benchmark, _ = Benchmark.objects.get_or_create(name=definition.name, defaults=definition.model_dump())
    if unlike := identity.differences(identity.definition_of(benchmark), definition):
        advice = "Use the dashboard's version of Rollyard." if benchmark.built_in else "Pull into a new home."
        raise Refused(f"This home defines '{definition.name}' otherwise: {'; '.join(unlike)}. {advice}")


def _install(name: str, file: Path, base: Checkpoint | None) -> Checkpoint:
    (scratch := settings.ROLLYARD_HOME / "scratch").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch, prefix="pull-") as unpacked:
        try:
            with ZipFile(file) as archive:
                archive.extractall(unpacked)
            (info_file,) = Path(unpacked).glob(f"*/{INFO_FILE}")
            info = json.loads(info_file.read_bytes())
        except (BadZipFile, ValueError) as error:
            raise Refused(f"{file} is damaged, or the dashboard has lost the files of {name}: {error}") from error
        size, path = bytes_in(info_file.parent), paths.pulled_folder(new_token())
        storage().put_folder(info_file.parent, path)
    pulled = Checkpoint(name=name, parent=base, path=path, bytes=size, step=info["step"], info_json=info)
    try:
        if known := Checkpoint.objects.filter(name=name).first():
            if not identity.has_weights(known) or identity.weights_hash(known) != identity.weights_hash(pulled):
                raise Refused(f"This home has another checkpoint named '{name}'. Pull into a new home.")
            return known
        with transaction.atomic():
            outputs.reserve(Output.CHECKPOINT, name, None)
            pulled.colour = outputs.deliver(Output.CHECKPOINT, name, None).pk
            pulled.save()
            Artifact.objects.create(path=path, bytes=size)
        return pulled
    finally:
        if not Artifact.objects.filter(path=path).exists():
            storage().delete_folder(path)
