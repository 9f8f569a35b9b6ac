"""Actions on the selected records of a list, or on one record from its own page."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from django.contrib import messages
from django.core.exceptions import ObjectDoesNotExist
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_POST

from jobs.catalog.datasets import dataset_from_episodes
from jobs.catalog.deletion import Deletion
from jobs.catalog.labels import LabelText, add_tags, edit_labels, is_edited, remove_tags
from jobs.errors import BadParameters, Refused
from jobs.kinds.latents.spec import existing_map
from jobs.launch import launching
from jobs.models import Record
from jobs.models.checkpoints import UNLOADABLE
from jobs.queue import lifecycle
from webapp import unsent
from webapp.access import member, needs, require
from webapp.listings import BY_NAME
from webapp.models import Role
from webapp.queries import ids, whole_number

Records = QuerySet[Any]
Action = Callable[[HttpRequest, Records], HttpResponse | str]  # a page, or a message to go back with

_MOST_IDS = 2000
_MOST_OBSTACLES = 5
_ONLY_READING = ("compare", "overlay", "curves", "download")


@needs(Role.VIEWER)
@require_POST
def act(request: HttpRequest, name: str) -> HttpResponse:
    if request.POST.get("action") not in _ONLY_READING or "notes" in request.POST:
        require(request, Role.MEMBER)
    action = _ACTIONS.get(name, {}).get(request.POST.get("action", ""))
    if action is None:
        raise Http404("This list has no such action.")
    if "notes" in request.POST and (refusal := _save_labels(request, name)):
        return refusal
    try:
        outcome = action(request, _chosen(request, name))
    except (BadParameters, Refused) as error:
        messages.error(request, _in_words(error))
        return redirect(_back_to_the_form(request, _way_back(request, name)))
    if not isinstance(outcome, str):
        return outcome
    messages.success(request, outcome)
    return redirect(_way_back(request, name))


def _save_labels(request: HttpRequest, name: str) -> HttpResponse | None:
    """Every button of the notes form first saves what was typed. Returns a page if that is refused."""
    seen = LabelText(request.POST.get("tags.seen", ""), request.POST.get("notes.seen", ""))
    typed = LabelText(request.POST.get("tags", ""), request.POST["notes"])
    if not is_edited(seen, typed):
        return None
    try:
        record = BY_NAME[name].records().get(pk=whole_number(request.POST.get("selected", ""), "The record"))
        if edit_labels(record, seen, typed):
            messages.warning(request, "The notes had changed meanwhile. They are kept, with your new lines below them.")
    except ObjectDoesNotExist as error:
        raise Http404("It has been deleted, so its tags and notes could not be saved.") from error
    except BadParameters as error:
        context = {"record": record, "name": name, "seen": seen, "draft": typed, "problem": _in_words(error)}
        return render(request, "library/notes.html", context | {"back": _way_back(request, name)}, status=422)
    if request.POST["action"] != "annotate":
        messages.success(request, "Your tags and notes are saved.")
    return None


def _in_words(error: BadParameters | Refused) -> str:
    if isinstance(error, Refused):
        return str(error)
    return " ".join(f"{field.capitalize()}: {text}" for field, text in error.errors.items())


def _back_to_the_form(request: HttpRequest, address: str) -> str:
    """A list opens with the same ticks, and with what was typed into its bar."""
    if "query" not in request.POST:  # a button on a record's own page
        return address
    unsent.refill(request, "tags", "dataset_name", "everything")
    parts = urlsplit(address)
    query = QueryDict(parts.query, mutable=True)
    query["selected"] = ",".join(request.POST.getlist("selected"))
    return parts._replace(query=query.urlencode(safe=",")).geturl()


def _chosen(request: HttpRequest, name: str) -> Records:
    """Only an explicit `everything` means all that match the list's filters; an empty selection means nothing."""
    listing = BY_NAME[name]
    if request.POST.get("everything"):
        records = listing.filtered(QueryDict(request.POST.get("query", "")))
    else:
        records = listing.records().filter(pk__in=ids(request.POST.getlist("selected"), "The selection"))
    if not records.exists():
        gone = any(request.POST.getlist("selected")) and not request.POST.get("everything")
        raise Refused("What you selected has been deleted." if gone else f"Select some {name} first.")
    return records.model._default_manager.filter(pk__in=records.values("pk")).order_by("pk")


def _way_back(request: HttpRequest, name: str) -> str:
    target = request.POST.get("next", "")
    return target if target.startswith("/") and url_has_allowed_host_and_scheme(target, None) else reverse(name)


def _ids(records: Records) -> list[int]:
    if len(found := list(records.values_list("pk", flat=True)[: _MOST_IDS + 1])) > _MOST_IDS:
        raise Refused(f"This action takes at most {_MOST_IDS} at once. Narrow the list.")
    return found


def _link(route: str, parameter: str) -> Action:
    return lambda _, records: redirect(reverse(route, query={parameter: ",".join(map(str, _ids(records)))}))


def _sweep(parameter: str) -> Action:
    return lambda _, records: redirect(reverse("launch_sweep", query=[(parameter, each.name) for each in records]))


def _sweep_checkpoints(request: HttpRequest, checkpoints: Records) -> HttpResponse | str:
    if names := list(checkpoints.filter(UNLOADABLE).values_list("name", flat=True)):
        why = f"No worker can load {', '.join(names)}. Evaluate such a policy from Python, with rollyard.evaluate."
        if len(names) == checkpoints.count():
            raise Refused(why)
        messages.warning(request, why)
    return _sweep("policies")(request, checkpoints.exclude(UNLOADABLE))


def _tag(request: HttpRequest, records: Records) -> str:
    add_tags(records, request.POST.get("tags", ""))
    return f"Tagged {records.count()}."


def _untag(request: HttpRequest, records: Records) -> str:
    remove_tags(records, request.POST.get("tags", ""))
    return "Tags removed."


def _confirmed(request: HttpRequest, records: Records) -> HttpResponse | str:
    """Archives or deletes, after a page that shows what that would touch."""
    chosen: list[Record] = list(records.model._default_manager.filter(pk__in=_ids(records)))
    deletion, action = Deletion(chosen), request.POST["action"]
    name = request.resolver_match.kwargs["name"] if request.resolver_match else ""
    if not request.POST.get("confirmed"):
        context = {
            "records": chosen,
            "deletion": deletion,
            "action": action,
            "name": name,
            "back": _way_back(request, name),
        }
        return render(request, "library/confirm.html", context)
    if action == "archive":
        return f"Archived {records.update(archived=True)}."
    freed = deletion.bytes_freed
    deletion.carry_out()
    messages.success(request, f"Deleted {len(chosen)}, which freed {freed / 2**20:,.1f} MB.")
    return redirect(name)


def _retry(request: HttpRequest, runs: Records) -> str:
    retried = lifecycle.retry_all(runs)
    for obstacle in lifecycle.retry_obstacles(runs)[:_MOST_OBSTACLES]:
        messages.warning(request, obstacle)
    return f"Retrying {retried}."


def _download(request: HttpRequest, records: Records) -> HttpResponse:
    if request.POST.get("everything"):
        return redirect(f"{reverse('episodes_download')}?{QueryDict(request.POST.get('query', '')).urlencode()}")
    return redirect(reverse("episodes_download", query={"selected": ",".join(map(str, _ids(records)))}))


def _dataset(request: HttpRequest, records: Records) -> HttpResponse:
    dataset = dataset_from_episodes(request.POST.get("dataset_name", ""), records)
    if left_out := records.count() - dataset.episode_count:
        messages.info(request, f"Episodes left out, for ending in an error or having no step: {left_out}.")
    return redirect("dataset", dataset.pk)


def _replay(request: HttpRequest, records: Records) -> HttpResponse | str:
    chosen = _ids(records)
    run = launching.launch("replay", {"episodes": chosen}, owner=member(request))
    return redirect("run", run.pk) if len(chosen) > 1 else f"Run {run.pk} is rendering the replay."


def _map_latents(request: HttpRequest, records: Records) -> HttpResponse:
    chosen = _ids(records)[::-1]  # the latest lends its encoder
    run = existing_map(chosen) or launching.launch("latents", {"runs": chosen}, owner=member(request))
    query = {name: request.POST[name] for name in ("episode", "step") if name in request.POST}
    return redirect(reverse("latents", args=[run.pk], query=query))


_LABELS: dict[str, Action] = {"tag": _tag, "untag": _untag, "annotate": lambda *_: "Saved."}
_TIDYING: dict[str, Action] = {
    **_LABELS,
    "archive": _confirmed,
    "delete": _confirmed,
    "restore": lambda _, records: f"Restored {records.update(archived=False)}.",
}
_ACTIONS: dict[str, dict[str, Action]] = {
    "runs": {
        **_TIDYING,
        "cancel": lambda _, runs: f"Cancelled {lifecycle.cancel_all(runs)}.",
        "retry": _retry,
        "compare": _link("compare", "run"),
        "overlay": _link("overlay", "run"),
        "curves": _link("curves", "run"),
        "report": _link("new_report", "run"),
        "latents": _map_latents,
    },
    "episodes": {**_LABELS, "download": _download, "dataset": _dataset, "replay": _replay},
    "datasets": _TIDYING,
    "checkpoints": {**_TIDYING, "compare": _link("compare", "checkpoint"), "sweep": _sweep_checkpoints},
    "benchmarks": {**_TIDYING, "sweep": _sweep("benchmarks")},
    "reports": _TIDYING,
}
