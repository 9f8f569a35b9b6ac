"""Checkpoints that a client uploads: a list of the files, then their parts, then `finish`. Each can be repeated."""

from http import HTTPStatus
from typing import Annotated, Any

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Field, Router, Schema
from ninja.errors import HttpError

from jobs.errors import Refused, StorageLost
from jobs.launch import uploaded_checkpoints
from jobs.models import Run, Upload
from jobs.models.checkpoints import Uploader
from jobs.storage.incoming import Incoming, NoRoom
from webapp.access import member
from webapp.api.schemas import CheckpointOut, Problem

Number = Annotated[int, Field(ge=0, lt=2**63)]

router = Router()

_UPLOAD = "trainings/{int:run_id}/checkpoints/uploads/{int:upload_id}"
_REFUSALS = dict.fromkeys((409, 422), Problem)


class ValidationIn(Schema, uploaded_checkpoints.Validation):
    pass


class ManifestIn(Schema, uploaded_checkpoints.Manifest):
    pass


class FinishIn(Schema):
    provenance: dict[str, Any] = {}


class UploadLimitsOut(Schema):
    max_bytes: int
    max_files: int


class UploadedOut(CheckpointOut):
    validations: list[int]
    warnings: list[str]


class UploadOut(Schema):
    id: int
    part_bytes: int = uploaded_checkpoints.PART_BYTES
    received: list[int] = Field(description="The bytes that have arrived of each file.")
    storing: bool = Field(description="The files are being checked and stored. Ask again in a moment.")
    checkpoint: UploadedOut | None


class PartOut(Schema):
    received: int


@router.post("trainings/checkpoints/check", response={200: UploadLimitsOut, **_REFUSALS})
def check_checkpoint(request: HttpRequest, body: ValidationIn) -> dict[str, int]:
    """Refuses the settings that an upload would be refused for, and changes nothing."""
    uploaded_checkpoints.check(body, member(request), _uploader(request))
    return {"max_bytes": settings.CHECKPOINT_LIMIT_BYTES, "max_files": uploaded_checkpoints.MAX_FILES}


@router.post("trainings/{int:run_id}/checkpoints", response={200: UploadOut, **_REFUSALS})
def begin_upload(request: HttpRequest, run_id: Number, body: ManifestIn) -> dict[str, Any]:
    """Begins an upload, or says how far the one with this `key` has come."""
    run = _own_training(request, run_id)
    try:
        return _state(uploaded_checkpoints.begin(run, body, member(request), _uploader(request)))
    except NoRoom as error:
        raise HttpError(HTTPStatus.INSUFFICIENT_STORAGE, str(error)) from error


@router.put(f"{_UPLOAD}/files/{{int:number}}", response={200: PartOut, **_REFUSALS})
def upload_part(request: HttpRequest, run_id: Number, upload_id: Number, number: Number, offset: Number) -> Any:
    """The body is up to `part_bytes` of that file. It is taken only if `offset` is what has arrived so far."""
    upload = _own_upload(request, run_id, upload_id)
    try:
        return {"received": uploaded_checkpoints.receive(upload, number, offset, request.body)}
    except NoRoom as error:
        raise HttpError(HTTPStatus.INSUFFICIENT_STORAGE, str(error)) from error


@router.post(f"{_UPLOAD}/finish", response={200: UploadOut, **_REFUSALS})
def finish_upload(request: HttpRequest, run_id: Number, upload_id: Number, body: FinishIn) -> dict[str, Any]:
    """With neither `storing` nor a `checkpoint` in the answer, `received` shows what must be sent again."""
    upload = _own_upload(request, run_id, upload_id)
    try:
        return _state(upload, storing=uploaded_checkpoints.finish(upload, member(request), body.provenance))
    except StorageLost as error:
        raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error


def _uploader(request: HttpRequest) -> Uploader:
    return Uploader(name=member(request).username, administrator=member(request).is_superuser)


def _own_training(request: HttpRequest, run_id: int) -> Run:
    run, user = get_object_or_404(Run, pk=run_id), member(request)
    if run.owner_id != user.pk and not user.is_superuser:
        raise PermissionDenied(f"Only the owner of run {run_id} or an administrator may upload its checkpoints.")
    if not run.spec.trains or run.items.exists():  # a worker would take an upload for a checkpoint of its own
        raise Refused(f"Run {run_id} is not a training that a client logs, so it takes no uploads.")
    return run


def _own_upload(request: HttpRequest, run_id: int, upload_id: int) -> Upload:
    if upload := _own_training(request, run_id).uploads.filter(pk=upload_id).first():
        return upload
    raise Http404(f"Run {run_id} has no upload {upload_id}. Another with the same key may have replaced it.")


def _state(upload: Upload, *, storing: bool = False) -> dict[str, Any]:
    if upload.finished and upload.checkpoint is None:
        raise Refused(f"The checkpoint of step {upload.info['step']} was uploaded, and has been deleted since.")
    if checkpoint := upload.checkpoint:
        vars(checkpoint).update(validations=upload.validations, warnings=upload.warnings)  # for UploadedOut
    return {"id": upload.pk, "received": Incoming(upload).received(), "storing": storing, "checkpoint": checkpoint}
