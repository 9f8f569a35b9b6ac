"""Evaluations that `rollyard push` sends: a header, the parts of a bundle, then `finish`. Each can be repeated."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Annotated, Any

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Field, Router, Schema
from ninja.errors import HttpError

from jobs.errors import Refused, StorageLost
from jobs.launch.uploaded_checkpoints import PART_BYTES
from jobs.models import PushUpload, Run
from jobs.params import validate
from jobs.push import admission, receiving
from jobs.push.description import Digest, Header
from jobs.results.run_figures import warnings_of
from jobs.storage.incoming import NoRoom
from rollyard.pushing import Outcome
from webapp.access import member
from webapp.api.schemas import Problem
from webapp.api.uploads import Number, PartOut

router = Router()

_REFUSALS = dict.fromkeys((409, 422), Problem)


class BundleIn(Schema):
    bytes: Annotated[int, Field(ge=1, lt=2**63)]
    sha256: Digest


class PushIn(Schema):
    header: dict[str, Any]
    bundle: BundleIn | None = Field(None, description="Without it, the run is only checked.")
    again: bool = Field(False, description="Takes the run even if it was pushed before, and has been deleted since.")


class PushOut(Schema):
    outcome: Outcome | None = Field(None, description="Null while the bundle has yet to arrive.")
    run_id: int | None = None
    warnings: list[str] = []
    upload_id: int | None = None
    received: int = 0
    part_bytes: int = PART_BYTES
    working: bool = Field(False, description="The bundle is being checked and stored. Ask again in a moment.")


@router.post("pushes", response={200: PushOut, **_REFUSALS})
def begin_push(request: HttpRequest, body: PushIn) -> dict[str, Any]:
    header = validate(Header, body.header)
    if run := admission.present(header):
        return {"outcome": Outcome.PRESENT, "run_id": run.pk}
    if admission.was_deleted(header) and not body.again:
        return {"outcome": Outcome.DELETED}
    admission.admit(header, member(request))
    if body.bundle is None:
        return {}
    with _passing_faults():
        upload = receiving.begin(header, body.bundle.bytes, body.bundle.sha256, member(request))
    return {"upload_id": upload.pk, "received": receiving.Arrival(upload).received()[0]}


@router.put("pushes/{int:upload_id}", response={200: PartOut, **_REFUSALS})
def push_part(request: HttpRequest, upload_id: Number, offset: Number) -> dict[str, int]:
    """The body is up to `part_bytes` of the bundle. It is taken only if `offset` is what has arrived so far."""
    with _passing_faults():
        return {"received": receiving.receive(_own_upload(request, upload_id), offset, request.body)}


@router.post("pushes/{int:upload_id}/finish", response={200: PushOut, **_REFUSALS})
def finish_push(request: HttpRequest, upload_id: Number) -> dict[str, Any]:
    """With neither `working` nor an `outcome` in the answer, the bundle is incomplete or damaged: begin again."""
    upload = _own_upload(request, upload_id)
    with _passing_faults():
        working = receiving.finish(upload, member(request))
    if upload.refusal:
        raise Refused(upload.refusal)
    if not upload.finished:
        return {"working": working}
    if (run := receiving.run_of(upload)) is None:
        return {"outcome": Outcome.DELETED}
    return {"outcome": upload.outcome, "run_id": run.pk, "warnings": _warnings(run)}


def _own_upload(request: HttpRequest, upload_id: int) -> PushUpload:
    return get_object_or_404(PushUpload, pk=upload_id, owner=member(request).pk)


def _warnings(run: Run) -> list[str]:
    found = warnings_of(run)
    if run.policy_is_elsewhere:
        found.append(f"No checkpoint on the dashboard is known to be this policy, so it has the row {run.policy}.")
    if run.checkpoint and run.checkpoint.archived:
        found.append(f"{run.policy} is archived, so no leaderboard shows this run.")
    return found


@contextmanager
def _passing_faults() -> Iterator[None]:
    """The client tries again after these statuses."""
    try:
        yield
    except NoRoom as error:
        raise HttpError(HTTPStatus.INSUFFICIENT_STORAGE, str(error)) from error
    except StorageLost as error:
        raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error
