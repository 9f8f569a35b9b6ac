"""Search, filters, sorting, paging and selection for any list of records. All of it lives in the URL."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from django.core.paginator import Paginator
from django.db.models import F, Q, QuerySet
from django.http import QueryDict

from jobs.models import Record, Tag
from webapp.queries import ids

Options = Iterable[tuple[object, str]]  # (value, label)


@dataclass(frozen=True)
class Filter:
    name: str  # in the URL
    label: str
    lookup: str
    options: Callable[[QuerySet[Any]], Options] | None = None  # from the unfiltered list; None hides the control
    by_id: bool = False  # takes one id or several


def choices(*values: str) -> Callable[[QuerySet[Any]], Options]:
    return lambda _: [(value, value) for value in values]


def distinct(column: str) -> Callable[[QuerySet[Any]], Options]:
    return lambda records: [
        (value, value) for value in records.order_by(column).values_list(column, flat=True).distinct() if value
    ]


def _tags_in_use(records: QuerySet[Any]) -> Options:
    used = Tag.objects.filter(**{f"{records.model._meta.model_name}__isnull": False})
    return [(name, name) for name in used.order_by("name").values_list("name", flat=True).distinct()]


_TAG = Filter("tag", "Tag", "tags__name", _tags_in_use)


@dataclass(frozen=True)
class Listing:
    name: str  # of the records, in the plural; also their place in the URL of bulk actions
    records: Callable[[], QuerySet[Any]]
    search: Sequence[str]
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
            matches = (Q(**{f"{column}__icontains": word}) for column in (*self.search, "notes"))
            records = records.filter(reduce(operator.or_, matches))
        for each in (*self.filters, _TAG):
            if values := [value.replace("\0", "") for value in query.getlist(each.name) if value]:
                records = records.filter(**{f"{each.lookup}__in": ids(values, each.label) if each.by_id else values})
        sort = query.get("sort", "")
        if column := self.sorts.get(sort.removeprefix("-")):
            # A missing value is not a small one: it goes last in both directions.
            order = F(column).desc(nulls_last=True) if sort.startswith("-") else F(column).asc(nulls_last=True)
            return records.order_by(order, *self.default_order)
        return records.order_by(*self.default_order)

    def chosen(self, query: QueryDict) -> QuerySet[Any]:
        """The selected records or, with none selected, all that match the filters."""
        if selected := ids(query.getlist("selected"), "The selection"):
            return self.records().filter(pk__in=selected).order_by(*self.default_order)
        return self.filtered(query)

    def context(self, query: QueryDict, scope: Mapping[str, object] | None = None) -> dict[str, Any]:
        """For templates/parts/toolbar.html and its kin. `scope` holds filters that the page itself implies."""
        fixed, merged = QueryDict(mutable=True), query.copy()
        for name, value in (scope or {}).items():
            fixed[name] = merged[name] = str(value)
        everything = self.filtered(fixed)
        controls = [
            {"name": each.name, "label": each.label, "options": options, "value": query.get(each.name, "")}
            for each in (*self.filters, _TAG)
            if each.options and each.name not in fixed
            for options in [[(str(value), label) for value, label in each.options(everything)]]
            if len(options) > 1 or (options and (each is _TAG or query.get(each.name)))  # else it could narrow nothing
        ]
        hidden = [each.name for each in self.filters if not each.options and each.name not in fixed]
        for name in ("page", "selected"):
            merged.pop(name, None)
        return {
            "name": self.name,
            "page": Paginator(self.filtered(merged).prefetch_related("tags"), self.page_size).get_page(
                query.get("page")
            ),
            "controls": controls,
            "kept": [(name, value) for name in ("sort", *hidden) for value in query.getlist(name)],
            "narrowed": any(
                query.get(name) for name in ("q", "archived", "tag", *(each.name for each in self.filters))
            ),
            "archivable": self.archivable,
            "query": merged.urlencode(),
            "selected": ids(query.getlist("selected"), "The selection"),
        }
