"""How long other writers wait while the largest sweep that the limits allow is launched, on SQLite."""

import os
import tempfile
import threading
import time

import django

from perf.site import exit_by

POLICIES, EPISODES = 500, 2000  # on MT50, the most that a run takes


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(ROLLYARD_HOME=home, DJANGO_SETTINGS_MODULE="webapp.settings")
        django.setup()
        longest = _longest_wait()
    print(f"{POLICIES} runs of {50 * EPISODES:,} episodes: the longest wait for one write was {longest:.1f} s")
    exit_by({"no writer waits for 2 s": longest < 2})


def _longest_wait() -> float:
    from jobs.launch import sweeps  # models can be imported only after setup
    from jobs.models import Tag
    from jobs.site import home

    home.prepare()
    policies = [f"ws://127.0.0.1:1/{number}" for number in range(POLICIES)]  # no worker runs, so nothing connects
    values = {"policies": policies, "benchmarks": ["metaworld/mt50"], "episodes": EPISODES}
    (launching := threading.Thread(target=sweeps.launch_sweep, args=[values])).start()
    waits: list[float] = []
    while launching.is_alive():
        began = time.monotonic()
        Tag.objects.create(name=str(len(waits)))
        waits.append(time.monotonic() - began)
        time.sleep(0.05)
    return max(waits)


if __name__ == "__main__":
    main()
