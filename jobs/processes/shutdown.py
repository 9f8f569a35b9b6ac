"""How a run's process meets SIGTERM, which Slurm and systemd send to every process of a worker, in no fixed order.

The signal ends the process at once, unless it has something to save first.
"""

import signal
import time
from typing import Any, Self

SPREAD_SECONDS = 1.0  # within which the signal has reached all processes
_pause_seconds = 0.0


def expect() -> None:
    """Call it in a process that belongs to a worker."""
    global _pause_seconds  # noqa: PLW0603 (signals concern the whole process)
    _pause_seconds = SPREAD_SECONDS


def rule_out() -> None:
    """Call it before recording a failure. If the signal caused it by reaching a server first, this never returns."""
    time.sleep(_pause_seconds)


class DeferredSigterm:
    """From the first call of `came`, SIGTERM takes effect only at the end of the block.

    So code that never asks, or that is still loading, ends at once.
    """

    def __init__(self) -> None:
        self._came = False
        self._handler_before: Any = None

    def came(self) -> bool:
        if self._handler_before is None:
            self._handler_before = signal.signal(signal.SIGTERM, self._note)
        return self._came

    def _note(self, *_: object) -> None:
        self._came = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler_before is not None:
            signal.signal(signal.SIGTERM, self._handler_before)
        if self._came:
            signal.raise_signal(signal.SIGTERM)
