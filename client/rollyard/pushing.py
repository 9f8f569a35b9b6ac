"""Sends a bundle, which is one finished evaluation as a zip, to the dashboard. It needs no home."""

import hashlib
import json
import time
from enum import Enum
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from rollyard.console import progress_bar
from rollyard.dashboard import Dashboard, retrying
from rollyard.errors import RollyardError

HEADER_FILE, DESCRIPTION_FILE = "header.json", "description.json"

_POLL_SECONDS = 0.5
_ROUNDS = 3  # a bundle that arrives damaged is sent again, but not for ever


class Outcome(str, Enum):
    CREATED = "created"
    UPDATED = "updated"  # its errors had been retried since it was last pushed
    PRESENT = "present"
    DELETED = "deleted"  # it was pushed, and somebody has deleted it since


def check(site: Dashboard, header: dict[str, Any], *, again: bool = False) -> dict[str, Any]:
    """The answer has an `outcome` if there is nothing to send. Raises RollyardError if the run would be refused."""
    return site.post("pushes", {"header": header, "again": again})


def send(site: Dashboard, bundle: Path, *, again: bool = False) -> dict[str, Any]:
    """Returns `outcome`, `run_id` and `warnings`. Any later call goes on where this one was cut short."""
    header = header_in(bundle)
    if (answer := retrying(lambda: check(site, header, again=again)))["outcome"]:
        return answer
    digest = hashlib.sha256()
    with bundle.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    body = {"header": header, "again": again, "bundle": {"bytes": bundle.stat().st_size, "sha256": digest.hexdigest()}}
    for _ in range(_ROUNDS):
        if (answer := retrying(lambda: _attempt(site, bundle, body)))["outcome"]:
            return answer
    raise RollyardError(f"{bundle} arrived damaged {_ROUNDS} times. Check that nothing is writing to it.")


def header_in(bundle: Path) -> dict[str, Any]:
    try:
        with ZipFile(bundle) as opened:
            return json.loads(opened.read(HEADER_FILE))
    except (OSError, BadZipFile, KeyError, ValueError) as error:
        raise RollyardError(f"{bundle} is no bundle that `rollyard push --to` wrote: {error}") from error


def _attempt(site: Dashboard, bundle: Path, body: dict[str, Any]) -> dict[str, Any]:
    if (upload := site.post("pushes", body))["outcome"]:
        return upload
    route, offset, size = f"pushes/{upload['upload_id']}", upload["received"], body["bundle"]["bytes"]
    headers = {"Content-Type": "application/octet-stream"}
    with bundle.open("rb") as file, progress_bar(f"Run {body['header']['number']}", size, "B") as bar:
        while offset < size:
            file.seek(offset)
            if not (part := file.read(min(upload["part_bytes"], size - offset))):
                raise RollyardError(f"{bundle} became shorter while it was pushed.")
            reply = site.request("PUT", f"/api/v1/{route}?offset={offset}", data=part, headers=headers)
            offset = reply.json()["received"]
            bar.update(offset - bar.n)
    while (answer := site.post(f"{route}/finish"))["working"]:
        time.sleep(_POLL_SECONDS)
    return answer
