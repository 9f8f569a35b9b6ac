"""How numbers, times and policies look on every page."""

import re
import shlex
import zlib
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from typing import Any
from urllib.parse import urlencode

from django import template
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils import timezone
from django.utils.html import escape, format_html
from django.utils.safestring import mark_safe

from episodes.causes import cause_text, stage_text
from jobs.kind import template_of
from jobs.models import Benchmark, Checkpoint, Episode, Record, Run, SlurmPool, Worker
from jobs.params import EXPERT, ZERO
from jobs.processes import renderers
from jobs.queue import placement, pools, scheduling
from jobs.results import episode_errors, fingerprints, published, rounding
from jobs.results.metrics import METRICS, Metric, Success
from jobs.results.statistics import Interval
from jobs.slurm import config as slurm_config

register = template.Library()
register.filter("in_words", fingerprints.in_words)
register.filter("step_limits", fingerprints.step_limits)
register.filter("as_published", published.as_published)
register.filter("headline", episode_errors.headline)
register.filter("stage_in_words", stage_text)
register.filter("shell_word", shlex.quote)

MISSING = "–"
PALETTE_SIZE = 10  # --series-0 to --series-9 in static/css/tokens.css
_cached_url = cache(reverse)  # a heat map has a thousand links
_MARKS = {
    **dict.fromkeys(("succeeded", "success", "ok"), "✓"),
    **dict.fromkeys(("failed", "failure", "mismatch"), "✕"),
    **dict.fromkeys(("error", "suspect"), "!"),
    "cancelled": "⊘",
    "running": "●",
    "queued": "○",
}


@register.filter
def percent(value: float | None, digits: int = 0) -> str:
    return f"{rounding.percentage(value, digits)}%" if isinstance(value, int | float) else MISSING


@register.filter
def gigabytes(megabytes: float | None) -> str:
    return placement.gigabytes(megabytes) if isinstance(megabytes, int | float) else MISSING


register.filter("short_renderer", renderers.short_name)
register.filter("is_software_renderer", renderers.is_software)


@register.filter
def number(value: float | None) -> str:
    if not isinstance(value, int | float):
        return MISSING
    return f"{rounding.fixed(value, 0):,}" if abs(value) >= 999.5 else rounding.significant(value, 3)


@register.filter
def in_hertz(seconds: float) -> str:
    return number(1 / seconds) if seconds else MISSING


@register.filter
def fixed(value: float | None, digits: int) -> str:
    return str(rounding.fixed(value, digits)) if isinstance(value, int | float) else MISSING


@register.filter
def in_metric(value: float | None, metric: str) -> str:
    return METRICS[metric].text(value) if isinstance(value, int | float) else MISSING


@register.filter
def interval_in(interval: Interval | None, metric: str) -> str:
    return METRICS[metric].interval_text(*interval) if interval else ""


@register.filter
def signed(value: float | None, metric: str) -> str:
    if value is None:
        return MISSING
    amount = METRICS[metric].amount(value).replace("-", "−")
    return amount if amount.startswith("−") else f"+{amount}"


@register.filter
def is_bounded(metric: str) -> bool:
    return METRICS[metric].bounded


@register.filter
def metric_title(metric: str) -> str:
    return METRICS[metric].title


@register.filter
def valued(row: Any) -> str:
    """How many episodes a row's value is over."""
    return f"{row.valued_count:,} of {row.episode_count:,}" if row.unvalued_count else f"{row.episode_count:,}"


def _metric_of(context: Any, run: Run) -> Metric:
    """What the run's benchmark ranks by. A page of episodes reads the benchmarks once."""
    if run.benchmark_id is None:
        return METRICS[Success.name]
    kept = vars(request) if (request := context.get("request")) else {}
    if run.benchmark_id not in kept.get("benchmark_metrics", ()):
        kept["benchmark_metrics"] = dict(Benchmark.objects.values_list("pk", "metric"))
    return METRICS[kept["benchmark_metrics"][run.benchmark_id]]


@register.filter
def p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {fixed(value, 3)}"


@register.filter
def ranks(row: Any) -> str:
    """A row's rank, or the ranks that its tie spans."""
    if row.rank is None:
        return MISSING
    return str(row.rank) if row.rank == row.last_rank else f"{row.rank}–{row.last_rank}"


@register.filter
def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    minutes, whole_seconds = divmod(int(rounding.fixed(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min".removesuffix(" 00 min")
    return f"{minutes} min {whole_seconds:02} s".removesuffix(" 00 s") if minutes else f"{whole_seconds} s"


@register.filter
def with_code(message: str) -> str:
    """Messages are written for a terminal too, so they put commands between backticks."""
    return mark_safe(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(message)))


@register.filter
def ago(moment: datetime) -> str:
    seconds = (timezone.now() - moment).total_seconds()
    text = "just now"
    for unit, length in (("min", 60), ("h", 3600), ("d", 86400)):
        if seconds >= length:
            text = f"{int(seconds // length)} {unit} ago"
    return format_html(
        '<time datetime="{}" title="{}">{}</time>', moment.isoformat(), f"{moment:%Y-%m-%d %H:%M} UTC", text
    )


@register.filter
def is_empty_map(value: Any) -> bool:
    return value == {}


@register.filter
def setting(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return MISSING if value is None else rounding.significant(value, 4) if isinstance(value, float) else str(value)


@register.simple_tag
def badge(state: str) -> str:
    """A status or an outcome, told by a mark and a word as well as by colour."""
    state = state or "unjudged"
    return format_html(
        '<span class="badge {}"><i aria-hidden="true">{}</i>{}</span>', state, _MARKS.get(state, "?"), state
    )


@register.filter
def cause_in_words(episode: Episode) -> str:
    return cause_text(episode.cause, episode.cause_step)


@register.filter
def cause_heading(cause: str) -> str:
    return cause_text(cause, group=True)


@register.simple_tag(takes_context=True)
def ending(context: Any, episode: Episode, with_cause: bool = False) -> str:
    """How an episode ended. Where returns are ranked there may be no goal, so missing it is not called a failure."""
    metric = _metric_of(context, episode.run)
    if with_cause and metric.bounded and episode.outcome == "failure" and episode.cause:
        cross = format_html('<i role="img" aria-label="failure">{}</i>', _MARKS["failure"])
        return format_html('<span class="badge failure">{}{}</span>', cross, cause_in_words(episode))
    if metric.bounded or not metric.has_value(episode):
        return badge(episode.outcome)
    mark = format_html('<i title="success">{}</i>', _MARKS["success"]) if episode.outcome == "success" else ""
    tone, value = "success" if mark else "value", metric.text(metric.value(episode))
    return format_html('<span class="badge {}">{}{} {}</span>', tone, mark, metric.name, value)


def series_colour(place: int) -> str:
    return f"var(--series-{place % PALETTE_SIZE})"


@register.filter
def colour(subject: Checkpoint | Run) -> str:
    """A CSS colour that a policy keeps on every page."""
    if isinstance(subject, Checkpoint):
        return series_colour(subject.colour)
    if subject.checkpoint is not None:
        return series_colour(subject.checkpoint.colour)
    if subject.policy in (EXPERT, ZERO):
        return f"var(--series-{subject.policy})"
    if subject.spec.trains:  # the colour that its last checkpoint has, or will have
        for output in subject.outputs.filter(name=subject.params["name"]):
            return series_colour(output.pk)
        return series_colour(subject.pk)
    return series_colour(zlib.crc32(subject.policy.encode()))


@register.simple_tag
def run_summary(run: Run) -> str:
    name = template_of(run.spec, "summary.html", "")
    return render_to_string(name, {"run": run}) if name else ""


@register.simple_tag
def swatch(subject: Checkpoint | Run) -> str:
    return format_html('<i class="swatch" style="background:{}"></i>', colour(subject))


@register.simple_tag
def record_link(record: Record) -> str:
    kind = str(record._meta.model_name)
    url = reverse("leaderboard" if isinstance(record, Benchmark) else kind, args=[record.pk])
    text = f"{record}: {record.title}" if isinstance(record, Run) else f"{kind.capitalize()} {record}"
    return format_html('<a href="{}">{}</a>', url, text)


@register.simple_tag
def axis_of(rows: Iterable[Any], metric: str) -> Interval:
    """The ends of the scale on which these rows' intervals are drawn."""
    shown = [row for row in rows if row.value is not None]
    return METRICS[metric].axis(end for row in shown for end in row.interval or [row.value])


@register.filter
def along(value: float, axis: Interval) -> float:
    """Where a value lies, from 0 at the start of the axis to 1 at its end."""
    low, high = axis
    return min(max((value - low) / (high - low), 0), 1) if high > low else 0.5


@register.simple_tag
def interval_bar(
    value: float | None, interval: Interval | None, paint: str = "var(--accent)", axis: Interval = (0, 1)
) -> str:
    """A point and its interval."""
    if value is None:
        return ""
    point, low, high = (f"{100 * along(place, axis):.1f}%" for place in (value, *(interval or (value, value))))
    style = f"--point:{point};--low:{low};--high:{high};--paint:{paint}"
    return format_html('<span class="interval" style="{}" aria-hidden="true"></span>', style)


@register.simple_tag
def counted_url(*rows: Any, **filters: str) -> str:
    """Opens exactly the episodes that a figure of these rows counts. All must be scored on one set."""
    query = [("row", ",".join(map(str, row.run_ids))) for row in rows]
    if rows[0].set_name:
        query.append(("set", rows[0].set_name))
    return f"{_cached_url('episodes')}?{urlencode([*query, *filters.items()], safe=',:')}"


@register.simple_tag
def cell_url(cell: Any) -> str:
    """Opens the episodes behind a figure of a report."""
    return counted_url(*cell.rows)


@register.simple_tag
def task_cell(task: str, row: Any, value: float | None, interval: Interval | None, count: int, axis: Interval) -> str:
    """One cell of a heat map. It is a tag because a page may have a thousand, and includes are slow."""
    span = " to ".join(in_metric(end, row.metric) for end in interval or ())
    return format_html(
        '<td{}><a href="{}" title="{} episodes{}">{} <small>of {}</small></a></td>',
        format_html(' style="--heat:{}"', f"{along(value, axis):.2f}") if value is not None and row.set_name else "",
        counted_url(row, task=task, sort=METRICS[row.metric].sort),
        *(count, span and f", {span} at 95%", in_metric(value, row.metric), count),
    )


@register.simple_tag(takes_context=True)
def sort_link(context: Any, column: str, label: str) -> str:
    query = context["request"].GET.copy()
    current = query.get("sort")
    query["sort"] = column if current == f"-{column}" else f"-{column}"
    query.pop("page", None)
    arrow = {column: " ↑", f"-{column}": " ↓"}.get(current, "")
    return format_html('<a class="sort" href="?{}">{}{}</a>', query.urlencode(), label, arrow)


@register.simple_tag(takes_context=True)
def nav_link(context: Any, route: str, label: str, *also: str) -> str:
    """`also` are other paths that count as being in this section."""
    url, path = reverse(route), context["request"].path
    here = path == url if url == "/" else path.startswith((url, *also))
    return format_html('<a href="{}" aria-current="{}">{}</a>', url, "page" if here else "false", label)


@register.simple_tag(takes_context=True)
def queued_for(context: Any, run: Run) -> str:
    kept = vars(request) if (request := context.get("request")) else {}
    workers = kept.setdefault("online_workers", Worker.online())  # read once for all rows
    return scheduling.queued_for(run, workers, kept.setdefault("slurm_pools", pools.current())) or ""


@register.simple_tag
def how_to_start_workers() -> str:
    if slurm_config.home_has_pools():
        return with_code("Start `rollyard slurm` on the login node.")
    return with_code("Start one with `rollyard worker`.")


@register.simple_tag
def slurm_pools() -> list[SlurmPool]:
    return list(pools.current())


@register.simple_tag
def histogram(counts: list[int]) -> str:
    """A bin that is not empty is never too low to see: outliers are what people look for."""
    heights = [max(8, round(100 * count / max(counts))) if count else 0 for count in counts]
    bars = "".join(f"M{place} 100v-{height}h.85v{height}z" for place, height in enumerate(heights) if height)
    return format_html(
        '<svg class="histogram" viewBox="0 0 {} 100" preserveAspectRatio="none" aria-hidden="true">'
        '<path d="{}"/></svg>',
        len(counts),
        bars,
    )
