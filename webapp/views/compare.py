"""Comparing two to four policies, and watching the episodes on which their outcomes differ."""

import json
from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_safe

from jobs.errors import Refused
from jobs.launch import sweeps
from jobs.models import Checkpoint, Episode, Replay, Run
from jobs.results import cached_boards, comparison, leaderboard, partings, platforms, rules
from jobs.results.cached_boards import Board, CachedRow
from jobs.results.episode_results import ResultKey
from jobs.results.episode_sets import EpisodeSet, NamedSet
from jobs.results.grouping import grouped
from jobs.results.leaderboard import Row
from jobs.results.metrics import METRICS
from jobs.storage import storage
from rollyard.recording import Recording, RecordingError
from webapp import timeline
from webapp.access import member
from webapp.queries import asked_set, ids, whole_number
from webapp.views.episodes import has_final_frame_only, videos_of
from webapp.views.launch import form_page
from webapp.views.leaderboards import evaluated, heat_map, page_of, with_selected

_SPLITS = ("test", "validation")


@form_page
def compare_page(request: HttpRequest) -> HttpResponse:
    """Takes `run` ids, `row` ids (runs that stand for their leaderboard rows), or `checkpoint` ids."""
    if "run" not in request.GET and "row" not in request.GET:
        return _choose(request, ids(request.GET.getlist("checkpoint"), "A checkpoint"))
    try:
        chosen, rows = _rows(request.GET)
        if request.method == "POST":
            episodes = whole_number(request.POST.get("episodes", ""), "The number of episodes")
            return redirect("group", sweeps.launch_replication([row.run for row in rows], episodes, member(request)).pk)
    except Refused as error:
        messages.error(request, str(error))
        return redirect("compare")
    paired_tests = comparison.paired_tests(comparison.compared(rows))
    not_significant = [test for test in paired_tests if test.fresh_episodes]
    is_replication = all(leaderboard.is_replication(row.run) for row in rows)
    axis_limit = _axis_limit(paired_tests, rows[0].metric)
    context = {
        "rows": rows,
        "rows_by_value": sorted(rows, key=lambda row: (not row.set_name, row.value is None, -(row.value or 0))),
        "metric": rows[0].metric,
        "benchmark": rows[0].run.benchmark,
        "verdict": comparison.verdict(rows, paired_tests),
        "paired_tests": [
            _presented(test, axis_limit, "row" if "row" in request.GET else "run") for test in paired_tests
        ],
        "partings": partings.between(paired_tests),
        "chosen": chosen,
        "set_options": [option for option in chosen.options if option.rows > 1],
        "set_not_found": chosen and request.GET.get("set") and not chosen.as_asked,
        "departures": list(rules.of_runs([run for row in rows for run in row.runs]).values()),
        "mixed_renderers": platforms.mixed_renderers((row.name, row.renderers) for row in rows),
        "test_to_replicate": min(not_significant, key=lambda test: test.fresh_episodes or 0, default=None),
        "is_replication": is_replication,
        "replications": [] if is_replication else comparison.replications(rows),
        "settings": comparison.differing_settings(rows),
        "heat_map": heat_map(rows),
        "flips": len(_flipped(comparison.compared(rows))),
    }
    return render(request, "results/compare.html", context)


@require_safe
def flips_page(request: HttpRequest) -> HttpResponse:
    try:
        chosen, rows = _rows(request.GET)
    except Refused as error:
        messages.error(request, str(error))
        return redirect("compare")
    rows = comparison.compared(rows) or rows
    flipped = _flipped(rows) if chosen else []
    place = min(whole_number(request.GET.get("scene", "0"), "The episode's position"), len(flipped) - 1)
    context: dict[str, Any] = {
        "rows": rows,
        "metric": rows[0].metric,
        "flips": [
            {"task": key[0], "index": key[3], "results": [row.results.get(key) for row in rows]} for key in flipped
        ],
        "place": place,
        "shared": len(chosen),
        "errors": any(row.errors for row in rows),
        "verdict": comparison.verdict(rows, []) if not chosen and any(row.unvalued_count for row in rows) else "",
    }
    if flipped:
        context["sides"] = _sides(rows, flipped[place])
        context["flip"] = context["flips"][place]
        context["clock"] = timeline.side_by_side([(side["row"].name, side["episode"]) for side in context["sides"]])
    return render(request, "results/flips.html", context)


def _rows(query: QueryDict) -> tuple[EpisodeSet, list[Row]]:
    chosen = ids(query.getlist("row") or query.getlist("run"), "A run")
    if not 2 <= len(chosen) <= comparison.MOST_AT_ONCE:
        raise Refused(f"Choose two to four policies to compare, not {len(chosen)}.")
    found = Run.objects.select_related("benchmark", "checkpoint").in_bulk(chosen)
    if gone := [pk for pk in chosen if pk not in found]:
        raise Refused(f"There is no run {gone[0]}.")
    runs = [found[pk] for pk in chosen]
    rows = comparison.pooled_rows_of(runs) if "row" in query else comparison.rows_of(runs)
    return comparison.on_shared(rows, asked_set(query))


def _choose(request: HttpRequest, checkpoint_ids: Sequence[int]) -> HttpResponse:
    """Lists the boards that have at least two rows, or the boards that have all of the given checkpoints."""
    checkpoints = list(Checkpoint.objects.filter(pk__in=checkpoint_ids))
    if checkpoint_ids and not 2 <= len(checkpoints) <= comparison.MOST_AT_ONCE:
        messages.error(request, f"Choose two to four checkpoints to compare, not {len(checkpoints)}.")
        checkpoints = []
    selected, wanted = ids(request.GET.getlist("selected"), "The selection"), {each.pk for each in checkpoints}
    choices: list[dict[str, Any]] = []
    for split in _SPLITS:
        for benchmark, boards in cached_boards.boards_of(evaluated(split), split).items():
            for board in boards:
                ticked, page = [row.run_ids[0] for row in _alike(board, wanted)], page_of(board, request.GET)
                if len(board.rows) >= 2 and wanted <= {row.checkpoint_id for row in board.rows} and (page or ticked):
                    rows = with_selected(board, page, [*ticked, *selected])
                    choice = {"benchmark": benchmark, "split": split, "board": board, "page": page}
                    choices.append(choice | {"rows": rows, "ticked": ticked})
    if checkpoints and len(choices) == 1 and choices[0]["ticked"]:
        return redirect(reverse("compare", query=[("row", pk) for pk in choices[0]["ticked"]]))
    choices.sort(key=lambda choice: choice["benchmark"].name)
    present = {id(row) for row in cached_boards.with_runs([row for choice in choices for row in choice["rows"]])}
    choices = [choice | {"rows": [row for row in choice["rows"] if id(row) in present]} for choice in choices]
    sweep = reverse("launch_sweep", query=[("policies", each.name) for each in checkpoints])
    context = {"choices": choices, "checkpoints": checkpoints, "sweep": sweep, "selected": selected}
    context["unloadable"] = [each.name for each in checkpoints if not each.loadable]
    context["searchable"] = "q" in request.GET or any(choice["page"].has_other_pages() for choice in choices)
    return render(request, "results/choose.html", context)


def _alike(board: Board, checkpoint_ids: set[int]) -> list[CachedRow]:
    """Picks a row per checkpoint, with equal settings and the most shared episodes, or none if settings differ."""
    theirs = cached_boards.with_runs([row for row in board.rows if row.checkpoint_id in checkpoint_ids])
    ranked = [row for row in theirs if row.own_set and not (row.unfinished or row.held_back)]
    by_settings = grouped(ranked, lambda row: json.dumps(row.run.execution, sort_keys=True))

    def shared(rows: list[CachedRow]) -> int:
        tasks = board.fingerprint.get("tasks", [])
        return len(set.intersection(*(NamedSet.parse(row.own_set).keys(tasks, "") for row in rows)))

    whole = [rows for rows in by_settings.values() if len(rows) == len(checkpoint_ids)]
    return max(whole, key=lambda rows: (shared(rows), not rows[0].run.execution), default=[])


def _axis_limit(tests: Sequence[comparison.PairedTest], metric: str) -> float:
    ends = [abs(end) for test in tests for end in test.pairing.interval or [test.pairing.difference or 0]]
    return 1.1 * max([0.1 if METRICS[metric].bounded else 0, *ends]) or 1


def _presented(test: comparison.PairedTest, axis_limit: float, parameter: str) -> dict[str, Any]:
    """Positions run from 0 to 1 along an axis that has no difference at its middle."""
    low, high = test.pairing.interval or (test.pairing.difference or 0.0,) * 2
    point, start, end = (0.5 + value / (2 * axis_limit) for value in (test.pairing.difference or 0.0, low, high))
    query = [(parameter, test.a.run.pk), (parameter, test.b.run.pk), ("set", test.a.set_name)]
    return {"test": test, "point": point, "span": (start, end), "flips_url": reverse("flips", query=query)}


def _flipped(rows: Sequence[Row]) -> list[ResultKey]:
    """The episodes on which one policy beat another that had no error. The widest gap comes first."""
    keys = {key for test in comparison.paired_tests(rows) for key in (*test.pairing.won_by_a, *test.pairing.won_by_b)}

    def gap(key: ResultKey) -> float:
        values = [METRICS[row.metric].value(row.results[key]) for row in rows if key in row.results]
        return max(values) - min(values)

    return sorted(keys, key=lambda key: (-gap(key), key))


def _sides(rows: Sequence[Row], key: ResultKey) -> list[dict[str, Any]]:
    present = [row for row in rows if key in row.results]
    episodes = Episode.objects.in_bulk([row.results[key].id for row in present])
    players = players_of([episodes[row.results[key].id] for row in present])
    return [{"row": row} | player for row, player in zip(present, players, strict=True)]


def players_of(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """What templates/episodes/videos.html needs of each, to play them side by side."""
    replays = {replay.episode_id: replay for replay in Replay.objects.filter(episode__in=episodes)}
    if len(replays) < len(episodes):  # a replay beside a policy's own frames would mislead
        replays = {}
    return [
        {"episode": episode, "videos": videos_of(episode, replays.get(episode.pk))}
        | {"final_frame_only": not replays and _has_final_frame_only(episode)}
        for episode in episodes
    ]


def _has_final_frame_only(episode: Episode) -> bool:
    try:
        return episode.frames == 1 and has_final_frame_only(Recording(storage().local_path(episode.path)))
    except RecordingError:  # its video then fails to load, which the page says
        return False
