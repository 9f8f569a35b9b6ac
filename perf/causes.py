"""Checks the causes of failures against what their videos show.

`python -m perf.causes draw FOLDER --checkpoint DEMO_POLICY` draws forty failures by a fixed rule, and writes a
filmstrip of each, which does not show its cause. Label them in perf/cause_labels.json before you look at anything else.
`python -m perf.causes compare FOLDER` then exits with 1 if fewer than 90% of the labels agree with the causes.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice, pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jobs.processes.servers import start_env_server, start_policy_server
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from perf.site import exit_by
from policies.base import Policy
from policies.baselines import ExpertPolicy, NoisyPolicy
from policies.serving.remote import Endpoint, RemotePolicy
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from simulators.client import EnvClient
from simulators.metaworld.entry import ENTRY
from simulators.registry import simulators

LABELS = Path(__file__).with_name("cause_labels.json")
DEMO = ENTRY.suites["demo"].tasks
UNLEARNT = [task for task in ENTRY.tasks if task not in DEMO]
HARD_FOR_THE_EXPERT = ("bin-picking", "door-open", "push-back", "soccer", "stick-pull")
SIDE, COLUMNS, MOMENTS = 330, 6, 12  # of a filmstrip
VIEWS: dict[str, dict[str, Any]] = {"metaworld": {"cameras": ["corner", "wrist"]}}


@dataclass(frozen=True)
class Source:
    name: str
    failures: int
    tasks: Sequence[str]
    policy: Callable[[EnvClient, Policy], Policy] = lambda env, trained: trained
    simulator: str = "metaworld"
    max_steps: int | None = 250
    perturb: str = ""
    at_a_time: int = 1  # episodes of one task. More where failures are rare, since a task takes a second to build


def noisy(std: float) -> Callable[[EnvClient, Policy], Policy]:
    return lambda env, trained: NoisyPolicy(ExpertPolicy(), std)


SOURCES = (
    Source("trained", 2, DEMO, at_a_time=5),
    Source("trained, half the light", 8, DEMO, perturb="light:0.5"),
    Source("trained, unlearnt task", 8, UNLEARNT),
    Source("expert", 4, HARD_FOR_THE_EXPERT, lambda env, trained: ExpertPolicy(), at_a_time=5),
    Source("noisy expert", 14, list(ENTRY.tasks), noisy(0.8)),
    Source("noisy expert on the conveyor", 3, ["conveyor"], noisy(0.8), "arena", None),
    Source("noisy expert on waypoints", 1, ["waypoints"], noisy(0.8), "arena", None),
)


@contextmanager
def simulator(name: str, **config: Any) -> Iterator[EnvClient]:
    entry = simulators.get(name)
    settings = entry.config(**config).model_dump(mode="json")
    with closing(start_env_server(entry.adapter, settings)) as server, closing(EnvClient(server.url)) as env:
        yield env


def failures(source: Source, env: EnvClient, policy: Policy, seed: int, folder: Path) -> Iterator[Recording]:
    """Goes round the shuffled tasks, and keeps every failure."""
    tasks = np.random.default_rng([seed, SOURCES.index(source)]).permutation(source.tasks).tolist()
    for first in count(step=source.at_a_time):
        for task, index in product(tasks, range(first, first + source.at_a_time)):
            key, own = EpisodeKey(task=task, split="test", seed=seed, index=index), folder / f"{task}-{index}"
            info = run_episode(env, policy, EpisodeSettings(key, source.max_steps, perturb=source.perturb), own)
            if info.outcome == "error":
                raise SystemExit(info.error)
            if info.outcome == "failure":
                yield Recording(own)
            else:
                shutil.rmtree(own)


def filmstrip(env: EnvClient, recording: Recording, title: str) -> Image.Image:
    """Replayed larger and in full light. Its moments depend only on the length, and are closer together at first."""
    steps = np.unique(np.rint(recording.info.steps * np.linspace(0.2, 1, MOMENTS) ** 1.6).astype(int))
    token = {name: value for name, value in (recording.info.reset_token or {}).items() if "perturb" not in name}
    cameras = env.reset(token).specs.camera_names
    sheet = Image.new("RGB", (COLUMNS * SIDE, MOMENTS // COLUMNS * len(cameras) * SIDE + 24), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((4, 2), title, "black", font_size=18)
    for place, (start, stop) in enumerate(pairwise([0, *steps])):
        images = env.step(recording.actions[start:stop], cameras)[-1].images
        x, y = place % COLUMNS * SIDE, 24 + place // COLUMNS * len(cameras) * SIDE
        for row, camera in enumerate(cameras):
            sheet.paste(Image.fromarray(images[camera]).resize((SIDE, SIDE)), (x, y + row * SIDE))
        pen.text((x + 4, y + 2), str(stop), "yellow", font_size=20, stroke_width=2, stroke_fill="black")
    return sheet


def draw(folder: Path, checkpoint: Path, seed: int, sources: Sequence[Source]) -> None:
    with ExitStack() as opened:
        server = opened.enter_context(closing(start_policy_server(checkpoint)))
        trained = opened.enter_context(closing(RemotePolicy(Endpoint(server.url))))
        for source in sources:
            own = folder / str(SOURCES.index(source))
            with simulator(source.simulator) as env:
                found = list(islice(failures(source, env, source.policy(env, trained), seed, own), source.failures))
            with simulator(source.simulator, resolution=336, **VIEWS.get(source.simulator, {})) as env:
                for recording in found:
                    title = f"{name_of(recording)} ({source.name}): {recording.info.prompt}"
                    filmstrip(env, recording, title).save(recording.folder.with_suffix(".png"))
                    print(title, recording.info.content_hash[:8], flush=True)


def name_of(recording: Recording) -> str:
    return f"{recording.folder.parent.name}/{recording.folder.name}"


def compare(folder: Path) -> None:
    """A label holds only for the very episode that was looked at, which another training would not repeat."""
    labels = json.loads(LABELS.read_text())["labels"]
    infos = {name_of(each := Recording(file.parent)): each.info for file in folder.glob("*/*/episode.json")}
    same = {name: info for name, info in infos.items() if labels.get(name, [""])[0] == info.content_hash[:8]}
    differing = {name: info for name, info in sorted(same.items()) if info.cause != labels[name][1]}
    for name, info in differing.items():
        print(f"{name}: labelled '{labels[name][1]}', but diagnosed '{info.cause}'")
    agreeing = len(same) - len(differing)
    print(f"{agreeing} of {len(same)} agree. {len(infos) - len(same)} other episodes have no label.")
    exit_by({"forty labelled failures": len(same) >= 40, "90% agree": agreeing >= 0.9 * len(same)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("draw", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoint", type=Path, help="the folder of the demo's policy")
    parser.add_argument("--seed", type=int, default=json.loads(LABELS.read_text())["seed"])
    parser.add_argument("--sources", type=int, nargs="+", default=range(len(SOURCES)), help="only these, by number")
    args = parser.parse_args()
    if args.command == "compare":
        compare(args.folder)
    elif args.checkpoint is None:
        parser.error("draw needs --checkpoint")
    else:
        draw(args.folder, args.checkpoint, args.seed, [SOURCES[number] for number in args.sources])


if __name__ == "__main__":
    main()
