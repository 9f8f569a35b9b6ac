"""The flow trainer, which pauses after each step for as long as the file named by TOY_SLOW_WHILE exists."""

import os
import time
from dataclasses import replace

from policies.flow import entry

ENTRY = replace(entry.ENTRY, trainer="paced_flow:train", presets={"paced": entry.ENTRY.presets["tiny"]})


def train(job, observer):
    from policies.flow import learner

    def stopping(ask=observer.stopping):
        if os.path.exists(os.environ.get("TOY_SLOW_WHILE", "")):
            time.sleep(1)
        return ask()

    observer.stopping = stopping
    learner.train(job, observer)
