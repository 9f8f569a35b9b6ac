"""Pages of lists that may be too long to count."""

from functools import cached_property
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import QuerySet

MOST_COUNTED = 10_000  # counting stops here, and goes on by as many again once the reader has paged that far


class _BoundedPaginator(Paginator):
    def __init__(self, records: QuerySet[Any], size: int, bound: int) -> None:
        super().__init__(records, size)
        self._records, self._bound = records, bound

    @cached_property
    def count(self) -> int:
        return self._records.order_by().values("pk")[: self._bound + 1].count()

    def page(self, number: int | str) -> "Page[Any]":
        """Sorts only the ids, which needs just an index. Sorting whole rows would read and join them all."""
        number, ids = self.validate_number(number), self._records.values_list("pk", flat=True)
        # Given a limit, PostgreSQL walks the whole order in the hope of meeting the few matches early.
        chosen = list((ids if self.cut_short else list(ids))[(number - 1) * self.per_page : number * self.per_page])
        by_id = self._records.order_by().in_bulk(chosen)
        return Page([by_id[pk] for pk in chosen if pk in by_id], number, self)

    @property
    def cut_short(self) -> bool:
        return self.count > self._bound

    @property
    def total(self) -> str:
        return f"over {self._bound:,}" if self.cut_short else f"{self.count:,}"


def page_of(records: QuerySet[Any], number: str | None, size: int) -> "Page[Any]":
    """A missing or invalid number gives the first page, and one that is too high gives the last."""
    before = (int(number[:12]) - 1) * size if number and number.isdecimal() else 0
    return _BoundedPaginator(records, size, MOST_COUNTED * (1 + max(0, before + size) // MOST_COUNTED)).get_page(number)
