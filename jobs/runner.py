"""A run's own subprocess: `python -m jobs.runner RUN HOLDER SCRATCH [--in-a-slot]`. It dies with its supervisor."""

import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import django


def _die_with_supervisor(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns only when the supervisor's end closes
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    run_id, holder, scratch = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    threading.Thread(target=_die_with_supervisor, args=(scratch,), daemon=True).start()
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    django.setup()
    logging.basicConfig(level=logging.WARNING, format="%(message)s", force=True)
    for package in ("jobs", "policies", "simulators", "episodes"):
        logging.getLogger(package).setLevel(logging.INFO)

    from jobs.executors.base import work_through  # models can be imported only after setup

    work_through(run_id, holder, scratch, in_a_slot=sys.argv[4:] == ["--in-a-slot"])


if __name__ == "__main__":
    main()
