"""Labelling a failure in the viewer, and naming the keys that do it."""

from typing import Any

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from jobs.catalog import failure_labels
from jobs.errors import BadParameters, Refused
from jobs.models import Episode
from jobs.models.episodes import MAX_LABEL_LENGTH
from webapp.access import member


def panel_context(episode: Episode) -> dict[str, Any]:
    """For episodes/label.html. A label that no key gives any more still gets a button, which clears it."""
    names = failure_labels.key_names()
    choices: list[tuple[int | None, str]] = [(key, name) for key, name in names.items() if name]
    if episode.label and episode.label not in names.values():
        choices.append((None, episode.label))
    keys = [(key, name, name) for key, name in names.items()]
    return {"episode": episode, "label_choices": choices, "label_keys": keys, "label_length": MAX_LABEL_LENGTH}


@require_POST
def label_episode(request: HttpRequest, pk: int) -> HttpResponse:
    problem, sent = "", request.POST
    try:
        failure_labels.label_failure(pk, sent.get("label", ""), seen=sent.get("seen", ""), by=member(request).username)
    except Episode.DoesNotExist as error:
        raise Http404("The episode has been deleted.") from error
    except (BadParameters, Refused) as error:
        problem = _in_words(error)
    return _answer(request, pk, problem)


@require_POST
def name_keys(request: HttpRequest, pk: int) -> HttpResponse:
    """The keys are the whole team's. `pk` is the episode that is being watched."""
    seen, typed = (
        {key: request.POST.get(f"{part}.{key}", "") for key in failure_labels.KEYS} for part in ("seen", "name")
    )
    try:
        failure_labels.name_keys(seen, typed)
    except (BadParameters, Refused) as error:
        names = failure_labels.key_names()
        draft = [(key, name, name if typed[key] == seen[key] else typed[key]) for key, name in names.items()]
        return _answer(request, pk, _in_words(error), label_keys=draft, naming=True)
    return _answer(request, pk, "")


def _in_words(error: BadParameters | Refused) -> str:
    return str(error) if isinstance(error, Refused) else error.errors["label"]


def _answer(request: HttpRequest, pk: int, problem: str, **more: Any) -> HttpResponse:
    """The viewer's script asks for the panel alone, so that the video plays on."""
    if "HX-Request" in request.headers:
        context = panel_context(get_object_or_404(Episode, pk=pk)) | {"problem": problem} | more
        return render(request, "episodes/label.html", context, status=422 if problem else 200)
    if problem:
        messages.error(request, problem)
    return redirect("episode", pk)
