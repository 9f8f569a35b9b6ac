from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Keeps the order of the items, and unlike itertools.groupby needs no sorting. A missing key gives no items."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
