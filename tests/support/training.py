"""Data and trainings for the tests. As a program, it is one rank: `python -m tests.support.training JSON`."""

import json
import logging
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from episodes.loading.survey import Source
from episodes.recorder import Recorder
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.baselines import ExpertPolicy, NoisyPolicy
from policies.registry import find_preset
from policies.samples import Mixture
from policies.training import Cluster, TrainingJob, TrainingObserver
from rollyard.keys import EpisodeKey
from rollyard.recording import EpisodeInfo, Recording
from rollyard.specs import Specs
from simulators.client import EnvClient


class Observer(TrainingObserver):
    def __init__(self):
        self.metrics, self.warnings, self.folders = {}, [], []
        self.progress, self.warn, self.saved = self.metrics.__setitem__, self.warnings.append, self.folders.append


def source(recordings, name="data", weight=1):
    return Source(name, [recording.folder for recording in recordings], weight)


def mixture(recordings):
    return Mixture([source(recordings)], print)


def job_for(recordings, scratch, preset="tiny", steps=300, model=None, **more):
    chosen = find_preset(preset)[1]
    config = chosen.config.model_copy(update={"image_size": 32, **(model or {})})
    usual = {"sources": [source(recordings)], "batch_size": 16, "seed": 0, "save_steps": [steps], "lineage": {}}
    return TrainingJob(config=config, steps=steps, learning_rate=chosen.learning_rate, scratch=scratch, **usual | more)


def fit(*arguments, **options):
    from policies.flow.learner import train  # JAX is slow to import, and many users of this module need none

    train(job_for(*arguments, **options), observer := Observer())
    return observer


def demonstrations(toy_url, root, count, task="point"):
    with closing(EnvClient(toy_url)) as env:
        for index in range(count):
            settings = EpisodeSettings(EpisodeKey(task=task, split="train", seed=0, index=index), frame_stride=2)
            run_episode(env, NoisyPolicy(ExpertPolicy(), 0.2), settings, root / str(index))
    return [Recording(root / str(index)) for index in range(count)]


def numbered(folder, number, steps, *, task="task", cameras=("front",), state_size=2, stride=1, **info):
    """An episode whose state, action and pixels each say which episode and step they belong to."""
    specs = Specs(
        cameras=[{"name": name, "height": 16, "width": 16} for name in cameras],
        state={"names": ["episode", "step", "more"][:state_size]},
        action={"names": ["episode", "step"]},
        control_dt=0.1,
    )
    recorder = Recorder(folder / str(number), specs)
    for step in range(steps):
        recorder.add_observation(np.array([number, step, 0][:state_size]))
        if step % stride == 0:
            recorder.add_frames(dict.fromkeys(cameras, np.full((16, 16, 3), [number % 256, step % 256, 0], np.uint8)))
        recorder.add_action(np.array([number, step]))
    recorder.finish(EpisodeInfo(task=task, prompt=f"do {task}", **info))
    return Recording(folder / str(number))


def delay_the_learner(seconds):
    from policies.flow import learner

    build = learner.FlowLearner
    learner.FlowLearner = lambda *arguments, **options: time.sleep(seconds) or build(*arguments, **options)


if __name__ == "__main__":
    logging.getLogger("policies").addHandler(logging.StreamHandler())
    logging.getLogger("policies").setLevel(logging.INFO)
    given = json.loads(sys.argv[1])
    if (late := given.pop("last_rank_late_by", 0)) and given["cluster"][1] == given["cluster"][0] - 1:
        delay_the_learner(late)
    data = [Recording(Path(folder)) for folder in given.pop("folders")]
    done = fit(data, Path(given.pop("scratch")), cluster=Cluster(*given.pop("cluster")), **given)
    print(json.dumps(done.metrics))
