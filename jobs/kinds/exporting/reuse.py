"""Gives a training its own copy of an export, which is written only if there is no identical one."""

import logging
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.db import transaction
from django.db.models import Q

from jobs.catalog.own_code import own_code
from jobs.catalog.provenance import Role, record
from jobs.errors import BadParameters, ClaimLost
from jobs.kinds.exporting.executor import ExportExecutor, checksum, store_export, write_export
from jobs.kinds.exporting.spec import ExportParams, exported_specs
from jobs.launch.launching import launch
from jobs.models import Dataset, Output, Run
from jobs.queue import claims
from jobs.queue.claims import Claim
from jobs.storage import storage
from jobs.storage.folder import copy_files
from jobs.storage.locks import exclusive
from rollyard.specs import Specs

logger = logging.getLogger(__name__)

_LOCKS, _POLL_SECONDS = 256, 0.5


def copy_export(claim: Claim, params: ExportParams, target: Path, scratch: Path) -> None:
    """Makes `target` what a reader of the format opens. It is a copy, since trainers write into their data."""
    specs = Dataset.objects.get(name=params.dataset).typed_specs
    settings, unusable = _settings(params, specs), set[int]()
    # Of two trainings that start together, the second waits here and then finds the first one's export.
    with exclusive(f"export-{zlib.crc32(repr(settings).encode()) % _LOCKS}"):
        while (run := _finished_export(claim, settings, specs, unusable, scratch)) is not None:
            if _copy_intact(run, target):
                logger.info("Reusing the export of run %s", run.pk)
                for warning in run.warnings:
                    claim.warn(warning)
                return
            logger.info("The files of run %s's export are gone or have changed, so it is not reused", run.pk)
            unusable.add(run.pk)
        _write_and_keep(claim, params, target, scratch / claim.token)


def _settings(params: ExportParams, specs: Specs) -> tuple[Any, ...]:
    """All that decides an export's files, with the defaults spelt out."""
    cameras = exported_specs(params, specs)[0].camera_names
    variant = params.format, params.version or "v3.0", params.layout or "generic"
    return params.dataset, *variant, params.actions, cameras, params.image_size, params.video_crf, params.jpeg_quality


def _finished_export(
    claim: Claim, settings: tuple[Any, ...], specs: Specs, unusable: set[int], scratch: Path
) -> Run | None:
    """Waits for one that is under way. A dataset that a run needs never changes, and a reused name is another need."""
    exports = Run.objects.filter(kind="export", needs__kind=Output.DATASET, needs__name=settings[0])
    finished = Q(status=Run.Status.SUCCEEDED, result__has_key="checksum")
    candidates = exports.filter(finished | Q(status__in=Run.ACTIVE)).exclude(pk__in=unusable).order_by("-pk")
    awaited = None
    while identical := [run for run in candidates.all() if _is_made_with(run, settings, specs)]:
        if done := next((run for run in identical if not run.active), None):
            return done
        run = min(identical, key=lambda each: each.status != Run.Status.RUNNING)
        # A queued one is done here, because it may be waiting for this very slot.
        if theirs := claims.claim_next(run.pk, claim.item.holder):
            _do_queued(run, theirs, scratch)
            continue
        if awaited != run.pk:
            logger.info("Waiting for run %s, which is writing the same export", awaited := run.pk)
        with claim.writing():  # which raises if the training has been stopped
            pass
        claims.release_silent()
        time.sleep(_POLL_SECONDS)
    return None


def _is_made_with(run: Run, settings: tuple[Any, ...], specs: Specs) -> bool:
    try:
        return _settings(run.parameters, specs) == settings
    except BadParameters:  # it was launched before its dataset existed, and is about to fail
        return False


def _do_queued(run: Run, claim: Claim, scratch: Path) -> None:
    logger.info("Writing the export of run %s, which was queued", run.pk)
    record(run, Role.ROLLYARD, own_code())
    try:
        with suppress(ClaimLost):  # somebody has cancelled it, so the training writes its own
            ExportExecutor(run, scratch).execute(claim)
    finally:
        claim.release("A training began this export and could not finish it.")


def _copy_intact(run: Run, target: Path) -> bool:
    """The copy is what gets checked, so the export may be deleted at any moment."""
    _remove(target)
    with suppress(FileNotFoundError):
        _copy(storage().local_path(run.result["folder"]) / run.result["entry"], target)
        if checksum(target) == run.result["checksum"]:
            return True
    return False


def _write_and_keep(claim: Claim, params: ExportParams, target: Path, folder: Path) -> None:
    """The export becomes a run only once it is written, so that a training that is stopped leaves none behind."""
    began = time.monotonic()
    written = write_export(claim, params, folder)
    _remove(target)
    _copy(written.entry, target)
    training = Run.objects.get(pk=claim.item.run_id)
    values = params.model_dump(exclude_none=True) | {"notes": f"Written for run {training.pk}, and kept for reuse."}
    with transaction.atomic():
        run = launch("export", values, owner=training.owner, inline=True)
        run.update(warnings=written.warnings, earlier_seconds=time.monotonic() - began)
        record(run, Role.ROLLYARD, own_code())
        theirs = claims.claim_next(run.pk, claim.item.holder)
    assert theirs is not None
    try:
        with suppress(ClaimLost):  # somebody has cancelled it, and the training has its copy
            store_export(theirs, folder, written)
            logger.info("The export is kept as run %s", run.pk)
    finally:
        theirs.release("Its files could not be stored.")


def _copy(source: Path, target: Path) -> None:
    (copy_files if source.is_dir() else shutil.copyfile)(source, target)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
