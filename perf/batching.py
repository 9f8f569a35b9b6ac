"""Measures the policy server with 16 clients, batching and not: `python -m perf.batching`.

The model is `tiny` made wide, so that a plan is spent reading weights, as a large model's is.
"""

import tempfile
from pathlib import Path

from episodes.recording import Recording
from perf import offline
from perf.site import exit_by
from policies.flow.entry import ENTRY
from policies.flow.trainer import train

CLIENTS = 16


def main() -> None:
    wide = ENTRY.presets["tiny"].config.model_copy(update={"width": 2048, "expert_width": 2048, "depth": 3})
    with tempfile.TemporaryDirectory() as scratch:
        source, observer = offline.demonstrations(Path(scratch, "episodes"), 3), offline.Observer()
        train(offline.job_for("tiny", source, Path(scratch), 2, config=wide), observer)
        (plain, plain_wait), (batched, batched_wait) = (
            offline.serving_figures(observer.checkpoint, Recording(source.folders[0]), batch, CLIENTS)
            for batch in (1, CLIENTS)
        )
    print(f"{CLIENTS} clients: {batched:.0f} plans/s in batches, {plain:.0f} one at a time: {batched / plain:.1f}×")
    print(f"A lone client waits {batched_wait:.1f} ms with batching on, and {plain_wait:.1f} ms with it off")
    exit_by({"3× with batching": batched >= 3 * plain, "no added wait, within 5%": batched_wait <= 1.05 * plain_wait})


if __name__ == "__main__":
    main()
