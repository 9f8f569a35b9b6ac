"""A run's own subprocess: `python -m jobs.runner RUN HOLDER SCRATCH WORKER`. It dies with its supervisor."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import django

from jobs import database


def _die_with_supervisor(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns only when the supervisor's end closes
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    run_id, holder, scratch = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    threading.Thread(target=_die_with_supervisor, args=(scratch,), daemon=True).start()
    gc.disable()  # imports make little garbage, and searching for it takes a fifth of their time
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    django.setup()
    logging.basicConfig(level=logging.WARNING, format="%(message)s", force=True)
    for package in ("jobs", "policies", "simulators", "episodes"):
        logging.getLogger(package).setLevel(logging.INFO)

    from jobs.executors.base import work_through  # models can be imported only after setup

    gc.freeze()
    gc.enable()
    try:
        work_through(run_id, holder, scratch, sys.argv[4])
    except database.LOST as error:
        sys.exit(f"The database did not answer: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
