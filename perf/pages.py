"""Measures pages at a million episodes: `python -m perf.pages`. Set DATABASE_URL to an empty database for PostgreSQL.

The baseline is the same site at a twentieth of the size. A kept home that is full already has no baseline.
"""

import statistics
import tempfile
import time

import numpy as np

from perf import web
from perf.site import exit_by, home_argument

SMALL, LARGE, REQUESTS = 50, 1000, 20  # checkpoints, and requests per page


def pages() -> dict[str, str]:
    from jobs.models import Benchmark, Checkpoint, Dataset, Run

    by_success, by_score = (Benchmark.objects.get(name=f"suite-{number}").pk for number in (0, 1))
    run = Run.objects.filter(kind="evaluate", status="succeeded").latest("pk")
    return {
        "overview": "/",
        "runs": "/runs/",
        "runs, searched": "/runs/?q=policy-7&kind=evaluate",
        "runs, sorted": "/runs/?sort=title&page=3",
        "run page": f"/runs/{run.pk}/",
        "episodes": "/episodes/",
        "episodes, filtered": "/episodes/?outcome=error&task=door-open",
        "episodes of a policy": "/episodes/?policy=policy-7",
        "episodes of a dataset": f"/episodes/?dataset={Dataset.objects.earliest('pk').pk}",
        "episodes, tagged": "/episodes/?tag=odd",
        "episodes, sorted": "/episodes/?sort=-score&page=20",
        "episodes, searched": "/episodes/?q=door",
        "episodes, searched for a letter": "/episodes/?q=o",
        "episodes, searched for a rare word": "/episodes/?q=timed",
        "datasets": "/datasets/",
        "checkpoints": "/checkpoints/",
        "checkpoint page": f"/checkpoints/{Checkpoint.objects.get(name='policy-7').pk}/",
        "benchmarks": "/benchmarks/",
        "leaderboards": "/leaderboards/",
        "leaderboard": f"/leaderboards/{by_success}/",
        "leaderboard, by score": f"/leaderboards/{by_score}/?sort=-value",
    }


def measure(checkpoints: int) -> tuple[dict[str, tuple[float, float, int]], float]:
    """Each page's median and 95th percentile in milliseconds, and its queries. And the web process's peak in MB."""
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    from jobs.models import Benchmark, Episode, Ranking, Run
    from jobs.results import cached_boards
    from perf import synthetic

    Run.objects.filter(status__in=Run.ACTIVE).update(status="succeeded")
    synthetic.fill(checkpoints)
    synthetic.begin_some(8)
    print(f"{Episode.objects.count():,} episodes and {Run.objects.count():,} runs in {connection.vendor}", flush=True)
    cached_boards.boards_of(Benchmark.objects.filter(built_in=False))  # as workers do
    found, paths = {}, pages()
    with web.serving() as site:
        for name, path in paths.items():
            site.milliseconds(path)
            times = [site.milliseconds(path) for _ in range(REQUESTS)]
            with CaptureQueriesContext(connection) as queries:
                site.client.get(path)
            found[name] = statistics.median(times), float(np.percentile(times, 95)), len(queries)
        Ranking.objects.filter(benchmark__name="suite-0").delete()
        began = time.perf_counter()
        site.milliseconds(paths["leaderboard"])
        print(f"Ranking {checkpoints:,} rows afresh, for a reader, takes {time.perf_counter() - began:.1f} s")
        return found, site.peak_megabytes


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        web.open_home(home_argument(__doc__) or scratch)

        from jobs.models import Checkpoint

        small = {} if Checkpoint.objects.exists() else measure(SMALL)[0]
        large, megabytes = measure(LARGE)
    print(f"{'':36}{'median':>8}{'p95':>6}{'queries':>9}   small: p95, queries")
    for name, (median, slow, queries) in large.items():
        before = "{1:.0f}, {2}".format(*small[name]) if small else ""
        print(f"{name:36}{median:8.0f}{slow:6.0f}{queries:9}   {before}")
    print(f"The web process's peak is {megabytes:.0f} MB")
    targets = {"p95 under 200 ms": all(each[1] < 200 for each in large.values()), "under 200 MB": megabytes < 200}
    exit_by(targets | ({"no more queries": all(large[name][2] <= small[name][2] for name in small)} if small else {}))


if __name__ == "__main__":
    main()
