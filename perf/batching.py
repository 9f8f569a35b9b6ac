"""Measures the policy server with 16 clients, batching and not: `python -m perf.batching`.

The targets are for a torch model that batching helps. The flow policy, made as wide, is measured beside it.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from jobs.processes.servers import ServerProcess, start_policy_server
from perf import offline
from perf.site import exit_by
from policies.flow.entry import ENTRY
from policies.flow.learner import train
from rollyard.recording import Recording


def main() -> None:
    wide = ENTRY.presets["tiny"].config.model_copy(update={"width": 2048, "expert_width": 2048, "depth": 3})
    with tempfile.TemporaryDirectory() as scratch:
        source, observer = offline.demonstrations(Path(scratch, "episodes"), 3), offline.Observer()
        recording = Recording(source.folders[0])
        command = [sys.executable, "-m", "perf.wide_model", recording.specs.model_dump_json()]
        gain, added = offline.compare_batching(
            "Torch", lambda batch: ServerProcess("policy server", [*command, str(batch)]), recording
        )
        train(offline.job_for("tiny", source, Path(scratch), 2, config=wide), observer)
        offline.compare_batching("Flow", partial(start_policy_server, observer.checkpoint), recording)
    exit_by({"3× with batching": gain >= 3, "no added wait, within 5%": added <= 0.05})


if __name__ == "__main__":
    main()
