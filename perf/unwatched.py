"""The baseline of perf.stages: Meta-World without events and positions."""

from typing import Any

from simulators.metaworld import adapter


class _Blind:
    stages = ()

    def __init__(self, *task: Any, **options: Any) -> None:
        pass

    def step(self) -> list[str]:
        return []

    def positions(self) -> dict[str, list[float]]:
        return {}


adapter.watch = _Blind
MetaWorld = adapter.MetaWorld
