"""Turns a client's upload into a checkpoint of its training, and queues its validations."""

from datetime import timedelta
from pathlib import PurePosixPath
from typing import Annotated, Any

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from jobs.catalog import outputs
from jobs.errors import BadParameters, Refused, renaming
from jobs.launch.launching import launch
from jobs.models import Artifact, Checkpoint, Output, Run, Upload
from jobs.models.checkpoints import RecipeInfo, StoredInfo, Uploader
from jobs.models.uploads import new_token
from jobs.params import NOT_A_FLAG, STEP_MARK, Line, Params
from jobs.recipes import config, contents, uploads
from jobs.recipes.parameters import own_values
from jobs.recipes.schema import Recipe
from jobs.serving.recipe import RecipeServed
from jobs.storage import incoming
from jobs.storage.incoming import Incoming
from rollyard import lfs

PART_BYTES = 1_000_000  # nginx takes 1 MiB in a request, unless it is told otherwise
MAX_FILES = 4000  # so that their list fits into such a request too
_NAME_BYTES, _PATH_BYTES = 255, 500  # a file system's limit, and half of S3's
_STORING_WAIT_SECONDS = 1.0  # within one request
_TOUCH_EVERY = timedelta(minutes=10)
_NOT_FOR_A_VALIDATION = ("policy", "benchmark", "split", "recipe", "results")


def _stays_within(name: str) -> str:
    parts = name.split("/")
    if not name.isprintable() or "\\" in name or {"", ".", ".."}.intersection(parts):
        raise ValueError(f"{name[:100]!r} is not a plain path within the checkpoint")
    if len(name.encode()) > _PATH_BYTES or any(len(part.encode()) > _NAME_BYTES for part in parts):
        raise ValueError(f"{name[:100]!r} is too long: a name may have {_NAME_BYTES} bytes, and a path {_PATH_BYTES}")
    return name


class File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, AfterValidator(_stays_within)]
    bytes: Annotated[int, Field(ge=0, strict=True)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Validation(Params):
    """What loads a checkpoint, and where it is evaluated."""

    recipe: Line | None = None
    validate_on: Annotated[list[Line], Field(max_length=20)] = Field(default_factory=list)
    params: dict[str, Any] = Field(default_factory=dict)  # of `evaluate`

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [self.params | {"benchmark": name, "split": "validation"} for name in dict.fromkeys(self.validate_on)]


class Manifest(Validation):
    key: Line
    step: Annotated[int, Field(ge=0, lt=2**31), NOT_A_FLAG]
    files: Annotated[list[File], Field(min_length=1, max_length=MAX_FILES)]
    is_folder: bool
    saved_as: Line | None = None  # the name that pages show. By default it is that of the one file


def check(asked: Validation, user: User, uploader: Uploader) -> Recipe | None:
    """Returns the recipe, or raises BadParameters. It changes nothing."""
    if asked.params and not asked.validate_on:
        raise BadParameters({min(asked.params): "This would be a parameter of the validation, so give `validate_on`."})
    if fixed := [name for name in _NOT_FOR_A_VALIDATION if name in asked.params]:
        raise BadParameters({fixed[0]: "A validation is of this checkpoint, on validation episodes of `validate_on`."})
    if asked.recipe is None:
        if asked.validate_on:
            raise BadParameters({"recipe": "Workers need a recipe to load the checkpoint. See the Recipes page."})
        return None
    recipe = config.find(asked.recipe, "serve")
    uploads.require_permission(recipe, uploader)
    if needed := recipe.lacking_from_uploads:
        problem = f"'{recipe.name}' must be told each model's {needed[0]}, which an upload does not say."
        raise BadParameters({"recipe": f"{problem} Use `register`, or a recipe with a `policy`."})
    if asked.validate_on:
        _rehearse(asked.evaluations, recipe, user)
    return recipe


@transaction.atomic
def _rehearse(evaluations: list[dict[str, Any]], recipe: Recipe, user: User) -> None:
    """Launches them for a stand-in and takes that back, so that all that a launch refuses is refused now."""
    promise = RecipeServed(recipe=recipe.name).promise()
    stand_in = Output.objects.create(kind=Output.CHECKPOINT, name=f"upload@{new_token()}", ready=True, policy=promise)
    with renaming({"benchmark": "validate_on"}):
        for values in evaluations:
            launch("evaluate", values | {"policy": stand_in.name}, owner=user)
    transaction.set_rollback(True)


def begin(run: Run, manifest: Manifest, user: User, uploader: Uploader) -> Upload:
    """Returns the upload that has this key, however far it has come. Other contents replace an unfinished one."""
    _check_files(manifest)
    files = [each.model_dump() for each in manifest.files]
    if (known := run.uploads.filter(key=manifest.key, finished=True).first()) is None:
        info = _info(run, manifest, check(manifest, user, uploader), uploader)
        fields = {"files": files, "info": info.model_dump(mode="json"), "evaluations": manifest.evaluations}
        with transaction.atomic():
            _lock(run.pk)
            known = run.uploads.filter(key=manifest.key).first()
            if known and not known.finished and not _describes(manifest, known):
                incoming.abandon(known)
                known = None
            known = known or run.uploads.create(key=manifest.key, **fields)
            run.uploads.filter(pk=known.pk).update(evaluations=manifest.evaluations, touched_at=timezone.now())
    if not _describes(manifest, known):
        raise Refused(f"Run {run.pk} already has another checkpoint under the key '{manifest.key}'.")
    incoming.collect_abandoned()  # with a bucket, no worker sees the parts on this host
    Incoming(known).require_room()
    return known


def receive(upload: Upload, number: int, offset: int, part: bytes) -> int:
    """Returns how many bytes of that file have arrived, which is where the next part must begin."""
    if number >= len(upload.files):
        raise BadParameters({"file": f"The upload has {len(upload.files)} files, which are counted from 0."})
    if offset + len(part) > (file := upload.files[number])["bytes"]:
        raise BadParameters({"offset": f"This part reaches past the {file['bytes']:,} bytes of {file['name']}."})
    if len(part) == file["bytes"] and (problem := lfs.contents_problem(part, file["name"])):
        incoming.abandon(upload)
        incoming.collect_abandoned()
        raise BadParameters({"file": problem})
    if upload.touched_at < timezone.now() - _TOUCH_EVERY:
        Upload.objects.filter(pk=upload.pk).update(touched_at=timezone.now())
    return Incoming(upload).append(number, offset, part)


def finish(upload: Upload, user: User, provenance: dict[str, Any]) -> bool:
    """Makes the checkpoint, if all has arrived. Returns True while the files are being stored: then call it again."""
    if upload.finished:
        return False
    if stored := Incoming(upload).store(_STORING_WAIT_SECONDS):
        _commit(upload, user, provenance)
    upload.refresh_from_db()
    if upload.finished:
        Incoming(upload).clear()
    return stored is None and not upload.finished


@transaction.atomic
def _commit(asked: Upload, user: User, provenance: dict[str, Any]) -> None:
    run = _lock(asked.run_id)
    if (upload := run.uploads.select_for_update().filter(pk=asked.pk).first()) is None:
        raise Refused("Another upload with the same key has replaced this one.")
    if upload.finished:
        return
    step, path, size = upload.info["step"], Incoming(upload).path, sum(each["bytes"] for each in upload.files)
    output = outputs.reserve_version(f"{run.params['name']}{STEP_MARK}{step}", run)
    Artifact.objects.create(run=run, path=path, bytes=size)
    upload.checkpoint = Checkpoint.objects.create(
        name=output.name,
        run=run,
        dataset=run.dataset,
        path=path,
        bytes=size,
        step=step,
        validation_loss=run.metrics.filter(name="validation_loss", step=step).values_list("value", flat=True).first(),
        colour=output.pk,
        info_json=upload.info,
    )
    upload.checkpoint.learnt_from.set(outputs.datasets_needed_by(run))
    run.log.create(text=f"Stored {upload.checkpoint.file_name or 'a folder'} as {output.name}.")
    for values in upload.evaluations:
        try:
            params = values | {"policy": output.name}
            upload.validations.append(launch("evaluate", params, owner=user, group=run.group, provenance=provenance).pk)
        except BadParameters as error:  # something has changed since the upload began, and the weights matter more
            upload.warnings.append(f"{output.name} is stored, but not validated on {values['benchmark']}. {error}")
    if upload.warnings:
        run.update(warnings=[*run.warnings, *upload.warnings])
    upload.finished = True
    upload.save()


def _lock(run_id: int) -> Run:
    if (run := Run.objects.select_for_update().filter(pk=run_id).first()) is None:
        raise Refused(f"Run {run_id} has been deleted.")
    return run


def _check_files(manifest: Manifest) -> None:
    names, size = {each.name for each in manifest.files}, sum(each.bytes for each in manifest.files)
    if size > settings.CHECKPOINT_LIMIT_BYTES:
        limit = f"{settings.CHECKPOINT_LIMIT_BYTES / 1e9:g} GB"
        raise BadParameters({"files": f"A checkpoint may have {limit}. ROLLYARD_CHECKPOINT_LIMIT_GB sets that limit."})
    if not size:
        raise BadParameters({"files": "The checkpoint is empty."})
    if len(names) < len(manifest.files) or not names.isdisjoint(_folders_of(names)):
        raise BadParameters({"files": "A name is given twice, or both to a file and to a folder."})
    if not manifest.is_folder and (len(names) > 1 or _folders_of(names)):
        raise BadParameters({"is_folder": "A checkpoint that is no folder is one file, with no '/' in its name."})


def _folders_of(names: set[str]) -> set[str]:
    return {name[:end] for name in names for end, character in enumerate(name) if character == "/"}


def _info(run: Run, manifest: Manifest, recipe: Recipe | None, uploader: Uploader) -> RecipeInfo | StoredInfo:
    shared: dict[str, Any] = {"file": _single_file(manifest), "uploader": uploader, "step": manifest.step}
    shared |= {"saved_as": manifest.saved_as, "lineage": {"run": run.pk}}
    if recipe is None:
        return StoredInfo(**shared)
    names = {each.name for each in manifest.files}
    if rules := recipe.checkpoints:
        marks = [PurePosixPath(mark).as_posix() for mark in rules.finished]
        whole = not (names | _folders_of(names)).isdisjoint(marks)
        if problem := contents.unmet_need(rules, names) if whole else contents.adapter_problem(rules, names):
            raise BadParameters({"files": f"The checkpoint {problem}"})
        if not whole:
            problem = f"A checkpoint of '{recipe.name}' is a folder with {' or '.join(marks)} in it."
            raise BadParameters({"files": problem})
    values, mapping = own_values(recipe.serving_parameters, {}), config.find_mapping(recipe.mapping)
    return RecipeInfo(recipe=recipe.name, config=values, mapping=mapping, **shared)


def _single_file(manifest: Manifest) -> str | None:
    return None if manifest.is_folder else manifest.files[0].name


def _describes(manifest: Manifest, upload: Upload) -> bool:
    """What was allowed for an upload's first sender was allowed for just these contents and this recipe."""
    asked = [each.model_dump() for each in manifest.files], _single_file(manifest), manifest.step, manifest.recipe
    return asked == (upload.files, upload.info["file"], upload.info["step"], upload.info.get("recipe"))
