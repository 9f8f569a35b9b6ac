"""A run's own subprocess: `python -m jobs.worker.runner RUN HOLDER SCRATCH WORKER`. A supervisor starts it."""

import gc
import logging
import os
import sys
from pathlib import Path

import django

from jobs.storage import database, disk


def main() -> None:
    run_id, holder, scratch = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    gc.disable()  # imports make little garbage, and searching for it takes a fifth of their time
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    django.setup()
    logging.basicConfig(level=logging.WARNING, format="%(message)s", force=True)
    for package in ("jobs", "policies", "simulators", "episodes", "rollyard"):
        logging.getLogger(package).setLevel(logging.INFO)

    from jobs.worker.work import work_through  # models can be imported only after setup

    gc.freeze()
    gc.enable()
    try:
        work_through(run_id, holder, scratch, sys.argv[4])
    except Exception as error:
        if cause := disk.cause_of(error):  # the supervisor records it, once the scratch folder's space is free
            print(f"{type(error).__name__}: {str(error)[:300]}\n{cause}", file=sys.stderr, flush=True)
            os._exit(disk.FULL_STATUS)  # at once, so that the cause stays its last line
        if isinstance(error, database.LOST):
            sys.exit(f"The database did not answer: {' '.join(str(error).split())}")
        raise


if __name__ == "__main__":
    main()
