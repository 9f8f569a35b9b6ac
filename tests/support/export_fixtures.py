"""Episodes made of known arrays, for comparing an export with."""

from dataclasses import dataclass

import numpy as np

from episodes.formats.exporting import Demo, recorded_frames, survey
from episodes.recorder import Recorder
from jobs.catalog.datasets import create_dataset
from jobs.catalog.episode_records import episode_record
from jobs.models import Artifact, Dataset, Run
from jobs.storage import paths, storage
from rollyard.recording import EpisodeInfo, Recording
from rollyard.specs import Specs

CAMERAS = {"front": (48, 64), "wrist": (32, 32)}
PROMPTS = ["pick up the café cup", 'push "it" <b>\nleft']


@dataclass
class Made:
    """States and frames have one more row than the rest: the final observation."""

    prompt: str
    outcome: str | None
    states: np.ndarray
    actions: np.ndarray
    labels: np.ndarray
    rewards: np.ndarray | None
    frames: dict[str, np.ndarray]

    @property
    def steps(self):
        return len(self.actions)


def make(lengths=(13, 1, 24), cameras=CAMERAS, widths=(3, 2), *, smooth=False):
    """Frames are noise, which only a lossless codec keeps, or `smooth`. No two are alike."""
    random, episodes = np.random.default_rng(0), []

    def floats(*shape):
        return random.normal(size=shape).astype(np.float32)

    def pictures(count, height, width):
        if not smooth:
            return random.integers(256, size=(count, height, width, 3), dtype=np.uint8)
        slope = np.add.outer(np.linspace(0, 40, height), np.linspace(0, 20, width))[..., None]
        return (random.integers(190, size=(count, 1, 1, 3)) + slope).astype(np.uint8)

    for number, steps in enumerate(lengths):
        vectors = floats(steps + 1, widths[0]), floats(steps, widths[1]), floats(steps, widths[1]), floats(steps)
        frames = {name: pictures(steps + 1, *size) for name, size in cameras.items()}
        episodes.append(Made(PROMPTS[number % 2], ("success", "failure")[number % 3 == 2], *vectors, frames))
    return episodes


def record(folder, made, *, dt=0.05, stride=1, specs=None, info=None):
    """`specs` and `info` replace fields of those that it makes up."""
    usual = {
        "cameras": [{"name": name, "height": v.shape[1], "width": v.shape[2]} for name, v in made.frames.items()],
        "state": {"names": [f"s{index}" for index in range(made.states.shape[1])]},
        "action": {"names": [f"a{index}" for index in range(made.actions.shape[1])]},
        "control_dt": dt,
    }
    recorder = Recorder(folder, Specs(**usual | (specs or {})))
    for step, state in enumerate(made.states):
        recorder.add_observation(state)
        if step % stride == 0:
            recorder.add_frames({name: frames[step] for name, frames in made.frames.items()})
        if step < made.steps:
            reward = None if made.rewards is None else float(made.rewards[step])
            recorder.add_action(made.actions[step], label=made.labels[step], reward=reward)
    told = {"task": f"task-{PROMPTS.index(made.prompt)}", "prompt": made.prompt, "outcome": made.outcome}
    recorder.finish(EpisodeInfo(**told | (info or {})))
    return Recording(folder)


def write(writer, folder, episodes, *, dt=0.05, warnings=None, **options):
    """Calls a format's writer directly, and returns what it returns."""
    recordings = [record(folder / f"in/{number}", made, dt=dt) for number, made in enumerate(episodes)]
    specs = recordings[0].specs
    contents = survey("made", specs, recordings, ([] if warnings is None else warnings).append)
    demos = (Demo.of(each, recorded_frames(each, specs.camera_names), labels=True) for each in recordings)
    return writer(folder / "out", contents, demos, **options)


def dataset(name, episodes, infos=None, **options):
    run = Run.objects.create(kind="collect", title=name, params={"name": name}, status="succeeded")
    saved = []
    for number, made in enumerate(episodes):
        path = f"{paths.run_folder(run.pk)}/{number}"
        info = record(storage().local_path(path), made, info=infos and infos[number], **options).info
        saved.append(episode_record(info, run=run, path=path, bytes=1, index=number))
        saved[-1].save()
        Artifact.objects.create(run=run, path=path, bytes=1)
    return create_dataset(name, saved, run=run)


def recordings_of(name):
    return [Recording(storage().local_path(each.path)) for each in Dataset.objects.get(name=name).ordered_episodes()]
