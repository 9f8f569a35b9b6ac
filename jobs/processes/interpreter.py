"""What a Python process of Rollyard's own needs: its environment, and a safe way to handle signals."""

import os
import queue
import threading
from collections.abc import Callable

from django.conf import settings

from jobs.processes import child_environment


def handler_that_sets(event: threading.Event) -> Callable[..., None]:
    """A signal handler that sets the event from a thread. Setting it directly can deadlock the interrupted code."""
    signalled: queue.SimpleQueue[None] = queue.SimpleQueue()  # its `put` is reentrant

    def relay() -> None:
        signalled.get()
        event.set()

    threading.Thread(target=relay, daemon=True).start()
    return lambda *_, **__: signalled.put(None)


def python_environment() -> dict[str, str]:
    """For a child interpreter of ours that needs the database, and so gets every secret."""
    return {**os.environ, **_same_code()}


def listed_python_environment(*more: str) -> dict[str, str]:
    """For a child interpreter that needs no database. `more` names variables besides the usual ones."""
    return child_environment.listed(*child_environment.OUR_PYTHON, *more) | _same_code()


def _same_code() -> dict[str, str]:
    """Lets a child find the same code and home, from any working directory."""
    inherited = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = dict.fromkeys([str(settings.BASE_DIR), child_environment.parent_of("rollyard"), *inherited])
    return {
        "ROLLYARD_HOME": str(settings.ROLLYARD_HOME),
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONSAFEPATH": "1",  # a folder named `jobs` in the user's working directory must not shadow ours
    }
