"""Search, filters, sorting, paging and selection for any list of records. All of it lives in the URL."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from django.db.models import Exists, F, OrderBy, OuterRef, Q, QuerySet
from django.db.models.lookups import IsNull
from django.http import HttpResponse, QueryDict
from django.shortcuts import render
from django.views.decorators.http import require_safe

from jobs.models import Record, Tag
from webapp.paging import page_of
from webapp.queries import ids

Options = Iterable[tuple[object, str]]  # (value, label)


@dataclass(frozen=True)
class Filter:
    name: str  # in the URL
    label: str
    lookup: str | Callable[[list[str]], Q]  # a column, or what makes a condition of the values
    options: Callable[[QuerySet[Any]], Options] | None = None  # from the unfiltered list; None hides the control
    by_id: bool = False  # takes one id or several
    of_all: Callable[[], Iterable[str]] | None = None  # the options of the whole table, where reading it takes too long

    def condition(self, values: list[str]) -> Q:
        if callable(self.lookup):
            return self.lookup(values)
        return Q(**{f"{self.lookup}__in": ids(values, self.label) if self.by_id else values})

    def offered(self, records: QuerySet[Any], *, whole: bool) -> list[tuple[str, str]]:
        if whole and self.of_all:
            return [(value, value) for value in self.of_all() if value]
        return [(str(value), label) for value, label in self.options(records)] if self.options else []


def choices(*values: str) -> Callable[[QuerySet[Any]], Options]:
    return lambda _: [(value, value) for value in values]


def distinct(column: str) -> Callable[[QuerySet[Any]], Options]:
    """SQLite takes three times as long if it also has to sort."""
    return lambda records: sorted(
        (value, value) for value in records.order_by().values_list(column, flat=True).distinct() if value
    )


def containing(*columns: str) -> Callable[[str], Q]:
    return lambda word: reduce(operator.or_, (Q(**{f"{column}__icontains": word}) for column in (*columns, "notes")))


def _tags_in_use(records: QuerySet[Any]) -> Options:
    used = Tag.objects.filter(Exists(records.model.tags.through.objects.filter(tag=OuterRef("pk"))))
    return [(name, name) for name in used.order_by("name").values_list("name", flat=True)]


_TAG = Filter("tag", "Tag", "tags__name", _tags_in_use)


@dataclass(frozen=True)
class Listing:
    name: str  # of the records, in the plural; also their place in the URL of bulk actions
    records: Callable[[], QuerySet[Any]]
    search: Callable[[str], Q]  # for one word
    sorts: Mapping[str, str]  # name in the URL → column
    default_order: Sequence[str] = ("-pk",)
    filters: Sequence[Filter] = field(default_factory=tuple)
    page_size: int = 50

    @property
    def archivable(self) -> bool:
        return issubclass(self.records().model, Record)

    def filtered(self, query: QueryDict) -> QuerySet[Any]:
        records = self.records()
        if self.archivable:
            records = records.filter(archived=bool(query.get("archived")))
        for word in query.get("q", "").replace("\0", "").split()[:10]:
            records = records.filter(self.search(word))
        for each in (*self.filters, _TAG):
            if values := [value.replace("\0", "") for value in query.getlist(each.name) if value]:
                records = records.filter(each.condition(values))
        sort = query.get("sort", "")
        if column := self.sorts.get(sort.removeprefix("-")):
            # A missing value is not a small one: it goes last in both directions. Indexes match this spelling.
            may_lack = any(each.name == column and each.null for each in records.model._meta.fields)
            order = [
                *([IsNull(F(column), True)] if may_lack else []),
                OrderBy(F(column), descending=sort.startswith("-")),
            ]
            return records.order_by(*order, *self.default_order)
        return records.order_by(*self.default_order)

    def chosen(self, query: QueryDict) -> QuerySet[Any]:
        """The selected records or, with none selected, all that match the filters."""
        if selected := ids(query.getlist("selected"), "The selection"):
            return self.records().filter(pk__in=selected).order_by(*self.default_order)
        return self.filtered(query)

    def context(self, query: QueryDict, scope: Mapping[str, object] | None = None) -> dict[str, Any]:
        """For templates/parts/toolbar.html and the pager. `scope` holds filters that the page itself implies."""
        fixed, merged = QueryDict(mutable=True), query.copy()
        for name, value in (scope or {}).items():
            fixed[name] = merged[name] = str(value)
        everything = self.filtered(fixed)
        controls, several = [], []
        hidden = [each.name for each in self.filters if not each.options and each.name not in fixed]
        for each in (each for each in (*self.filters, _TAG) if each.options and each.name not in fixed):
            if len(values := query.getlist(each.name)) > 1:  # more than a menu can show
                several.append({"label": each.label, "values": values})
                hidden.append(each.name)
                continue
            options, value = each.offered(everything, whole=not fixed), query.get(each.name, "")
            if value and value not in dict(options):
                options.append((value, value))
            if len(options) > 1 or (options and (each is _TAG or value)):  # else it could narrow nothing
                controls.append({"name": each.name, "label": each.label, "options": options, "value": value})
        for name in ("page", "selected"):
            merged.pop(name, None)
        return {
            "name": self.name,
            "page": page_of(self.filtered(merged).prefetch_related("tags"), query.get("page"), self.page_size),
            "controls": controls,
            "several": several,
            "kept": [(name, value) for name in ("sort", *hidden) for value in query.getlist(name)],
            "narrowed": any(
                query.get(name) for name in ("q", "archived", "tag", *(each.name for each in self.filters))
            ),
            "archivable": self.archivable,
            "query": merged.urlencode(),
            "selected": ids(query.getlist("selected"), "The selection"),
        }


def list_view(listing: Listing, template: str) -> Callable[..., HttpResponse]:
    return require_safe(lambda request: render(request, template, {"list": listing.context(request.GET)}))
