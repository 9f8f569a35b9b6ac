"""Makes bundles, and changes them as a faulty or dishonest sender would."""

import json
import uuid
from zipfile import ZipFile

from jobs.catalog.deletion import Deletion
from jobs.push import packing
from tests.support.helpers import run_now


def packed(run, folder, *, keep=False):
    """Unless it is kept, the run is deleted, so that this home knows no more of it than a dashboard would."""
    assert run.status == "succeeded", run.error
    packing.pack(run, bundle := folder / f"run-{uuid.uuid4().hex}.zip")
    if not keep:
        Deletion([run]).carry_out()
    return bundle


def bundle_of(folder, policy="expert", **params):
    return packed(run_now("evaluate", policy=policy, **{"benchmark": "toy/point", "episodes": 3} | params), folder)


def edited(bundle, change):
    """`change` gets a map from each file's name to its bytes, or to its contents if it is JSON."""
    with ZipFile(bundle) as source:
        files = {name: source.read(name) for name in source.namelist()}
    files = {name: json.loads(content) if name.endswith(".json") else content for name, content in files.items()}
    change(files)
    with ZipFile(copy := bundle.with_stem(f"run-{uuid.uuid4().hex}"), "w") as target:
        for name, content in files.items():
            target.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return copy


def with_header(bundle, **fields):
    return edited(bundle, lambda files: [files[name].update(fields) for name in ("header.json", "description.json")])


def as_another_run(bundle, **fields):
    return with_header(bundle, origin=2 * uuid.uuid4().hex, **fields)
