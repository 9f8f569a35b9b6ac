"""Times `import rollyard`, `log`, and the curves of a long training: `python -m perf.client`.

Exits with 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch

import rollyard
from perf.site import Site, exit_by, home_argument, running

STEPS = 100_000
_IMPORT = "import time; began = time.perf_counter(); import rollyard{}; print(time.perf_counter() - began)"


def import_seconds(then: str = "") -> float:
    return float(
        np.median([float(subprocess.check_output([sys.executable, "-c", _IMPORT.format(then)])) for _ in range(5)])
    )


def log_microseconds(site: Site) -> np.ndarray:
    """The loop does nothing but log, while the same process spools and sends."""
    loss, rate, times = torch.ones(2, requires_grad=True).sum(), np.float32(1e-3), np.zeros(STEPS)
    with rollyard.init("perf") as run:
        for step in range(STEPS):
            values = {"loss": loss, "optimizer": {"lr": rate}, "epoch": step // 1000}
            began = time.perf_counter()
            run.log(values, step=step)
            times[step] = time.perf_counter() - began
        began = time.perf_counter()
    stored = site.get(f"runs/{run.id}/metrics?limit=1")["count"]
    print(f"finish: {time.perf_counter() - began:.1f} s, and {stored:,} of {3 * STEPS:,} points are stored")
    for path in (f"/runs/{run.id}/", f"/curves/data?run={run.id}"):
        site.fetch(path)
        began = time.perf_counter()
        site.fetch(path)
        print(f"{path}: {time.perf_counter() - began:.2f} s")
    return 1e6 * times


def main() -> None:
    home, importing = home_argument(__doc__), import_seconds()
    print(f"import rollyard: {1000 * importing:.0f} ms")
    for name in ("init", "evaluate"):  # each loads its own modules at its first use
        print(f"until `{name}` can be called: {1000 * import_seconds(f'; rollyard.{name}'):.0f} ms")
    with running(home) as site, tempfile.TemporaryDirectory() as spool:
        os.environ.update(ROLLYARD_URL=site.address, ROLLYARD_TOKEN=site.token, ROLLYARD_SPOOL=spool)
        times = log_microseconds(site)
    median, most = np.quantile(times, [0.5, 0.99])
    print(f"log: median {median:.1f} µs, mean {times.mean():.1f} µs, 99% within {most:.1f} µs")
    exit_by({"import within 0.3 s": importing < 0.3, "log within 100 µs on average": times.mean() < 100})


if __name__ == "__main__":
    main()
