"""The two pages of an import: where the data is, then a preview whose guesses can be corrected."""

import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from episodes.formats import key_choice
from episodes.formats.key_choice import NO_PROMPT_KEY, ChoiceError
from episodes.formats.lerobot.files import HUB
from episodes.formats.sources import Source, SourceError, Warnings
from episodes.formats.unpack import is_zip
from jobs.catalog.labels import Labels
from jobs.errors import BadParameters
from jobs.kinds.importing.spec import Import, ImportParams, locate, suggested_name
from jobs.launch import allowlist, launching
from jobs.params import validate
from jobs.queue import lifecycle
from jobs.storage import uploads
from webapp import import_form
from webapp.access import member
from webapp.forms import Form
from webapp.unsent import UnsentForm
from webapp.views.launch import members_form, original_run, tabs
from webapp.views.problems import field_errors

_WHERE = Form(ImportParams, leave_out=[name for name in ImportParams.model_fields if name not in ("path", "format")])
_PLACED_FIELDS = ("cameras", "orientation", "channels", "state", "action", "prompt_key", "prompt", "rate", "splits")


@members_form
def choose_source(request: HttpRequest) -> HttpResponse:
    values, errors = _WHERE.read(request.POST or request.GET), {}
    if original := request.GET.get("clone"):
        params = lifecycle.cloned_params(original_run(original, "import"))
        # An empty list would vanish from the address, and be guessed again.
        values = {name: "" if value == [] else value for name, value in params.items() if value is not None}
    upload = request.FILES.get("file")
    if request.method == "POST" or original:
        try:
            path = str(uploads.receive(upload.name or "", upload.chunks())) if upload else _located(request, values)
            if upload and "path" in values:
                messages.warning(request, f"This is the file that you uploaded. {values['path']} is not imported.")
            return redirect(f"{reverse('import_preview')}?{urlencode(values | {'path': path}, doseq=True)}")
        except BadParameters as error:
            errors = error.errors
        except SourceError as error:
            errors = {"file" if upload else "path": str(error)}
    return _source_page(request, values, errors)


@members_form
def preview(request: HttpRequest) -> HttpResponse:
    from episodes.formats.detect import open_source  # the readers take 30 MB, which most web processes never need
    from webapp import previews

    where = _WHERE.read(request.GET)
    with tempfile.TemporaryDirectory() as downloads:
        try:
            params, warnings = validate(ImportParams, where), Warnings()
            allowlist.check(member(request), ImportParams, where)
            where["path"] = path = locate(params.path)
            source = open_source(path, Path(downloads), warnings, params.format)
            seen = previews.of_recordings(source) if isinstance(source, list) else previews.of_source(source)
        except BadParameters as error:
            return _source_page(request, where, error.errors)
        except SourceError as error:
            if uploads.holds(path):
                uploads.discard(path)
                return _source_page(request, {}, {"file": str(error)})
            return _source_page(request, where, {"path": str(error)})
    form = Form(ImportParams, leave_out=_left_out(source))
    labels, errors = Form(Labels).read(request.POST), dict[str, str]()
    given = import_form.given(form, request.GET)
    if request.method == "POST":
        values = form.read(request.POST)
        with field_errors(errors):
            values |= import_form.joined_keys(values, request.POST)
            if isinstance(source, Source) and "prompt" in values and _prompt_is_doubted(source, values):
                values["prompt_key"] = NO_PROMPT_KEY
            _check(source, validate(ImportParams, values | where))
            return redirect("run", launching.launch("import", values | where | labels, owner=member(request)).pk)
    else:
        values = {"name": suggested_name(path), **_guesses(source, given), **given}
    fields = {field.name: field for field in (*form.fields(values, errors), *Form(Labels).fields(labels, errors))}
    if isinstance(source, Source):
        texts = [(name, name) for name, key in source.keys.items() if key.kind == "text"]
        fields["prompt_key"].widget, fields["prompt_key"].options = "select", [*texts, (NO_PROMPT_KEY, "No key")]
        if _prompt_is_doubted(source, values):
            fields["prompt"].help = "Replaces the prompt above in every episode."
        fields["rlds_layout"].options[0] = ("", "No")
        for name in ("orientation", "channels"):
            del fields[name].options[0]  # "Default": the guess is shown instead
    context = {
        "source_name": path if path.startswith(HUB) else Path(path).name,
        "seen": seen,
        "splits": source.splits if isinstance(source, Source) and "splits" in fields else (),
        "warnings": warnings.sentences(),
        "fields": fields,
        "others": [field for name, field in fields.items() if name not in _PLACED_FIELDS],
        "errors": errors,
        "other_errors": {name: message for name, message in errors.items() if name not in fields},
    }
    if isinstance(source, Source):
        context |= import_form.explained(source, seen, values, given)
    return render(request, "launch/import_preview.html", context, status=422 if errors else 200)


def _located(request: HttpRequest, values: Mapping[str, Any]) -> str:
    if "path" not in values:
        raise BadParameters({"path": "Choose a file to upload, or give a path or an id."})
    allowlist.check(member(request), ImportParams, values)
    path = locate(validate(ImportParams, values).path)
    return str(uploads.unpacked(Path(path))) if is_zip(Path(path)) else path


def _source_page(request: HttpRequest, values: Mapping[str, Any], errors: dict[str, str]) -> HttpResponse:
    context = {
        "tabs": tabs(),
        "current": "import",
        "description": Import.description,
        "fields": _WHERE.fields(values, errors),
        "errors": errors,
        "form": UnsentForm.of(request) if request.path == reverse("import_preview") else None,
        "limit_gb": settings.IMPORT_LIMIT_BYTES / 1e9,
    }
    return render(request, "launch/import.html", context, status=422 if errors else 200)


def _left_out(source: Source | list[Path]) -> list[str]:
    if isinstance(source, list):
        return [name for name in ImportParams.model_fields if name != "name"]
    return ["path", "format"] if len(source.splits) > 1 else ["path", "format", "splits"]


def _guesses(source: Source | list[Path], given: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(source, list):
        return {}
    choice = key_choice.guess(source, given.get("cameras"))
    return asdict(choice) | {"splits": source.splits, "rate": f"{choice.rate:.12g}"}


def _prompt_is_doubted(source: Source, values: Mapping[str, Any]) -> bool:
    """As in a command, a typed prompt replaces one that the reader only made of a name."""
    return "prompt_key" in source.doubts and values.get("prompt_key") == source.prompt_key


def _check(source: Source | list[Path], params: ImportParams) -> None:
    if isinstance(source, Source):
        if params.splits == []:
            raise BadParameters({"splits": "Choose at least one split."})
        try:
            key_choice.choose(source, params.corrections)
        except ChoiceError as error:
            raise BadParameters({error.field: str(error)}) from error
