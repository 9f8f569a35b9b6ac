"""Runs the preflight before an evaluation's first episode, and keeps its findings on the run."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from PIL import Image

from episodes.formats.exporting import with_cameras
from episodes.keys import EpisodeKey
from episodes.specs import Specs
from jobs import storage
from jobs.executors.stage import PolicyStage
from jobs.rollout.loop import EpisodePlan
from policies import preflight
from policies.base import Observation, PolicyUnusable
from policies.controller.policy import ControllerPolicy
from policies.outside import Statistics
from policies.profile import TrainingProfile
from policies.serving.mapping import MappingError
from policies.serving.remote import RemotePolicy
from simulators import wire
from simulators.client import EnvClient, SimulatorError

_SCENES = 3  # each costs the building of a task


def run_preflight(
    env: EnvClient, stage: PolicyStage, tasks: Sequence[str], plan_for: Callable[[EpisodeKey], EpisodePlan]
) -> list[dict[str, Any]]:
    """The checks as plain data. The expert and `zero` see nothing, so they get none."""
    if isinstance(policy := stage.base, ControllerPolicy):
        start = env.reset(plan_for(EpisodeKey(task=tasks[0], split="train", seed=0, index=0)).token())
        return list(map(asdict, preflight.check_specs(policy.info.specs, start.specs)))
    if not isinstance(policy, RemotePolicy):
        return []
    trained, checkpoint = policy.trained, stage.served
    profile = TrainingProfile.load(storage.local_path(checkpoint.path)) if checkpoint and checkpoint.path else None
    prompts = {
        task[wire.NAME]: task[wire.PROMPT] for task in env.tasks() if task[wire.NAME] in tasks and wire.PROMPT in task
    }
    seen = set(profile.prompts) if profile else set()
    starts: list[Observation] = []
    try:
        # Tasks that the policy knows come first, because only they can show a definite mismatch.
        for task in reversed(
            sorted(tasks, key=lambda task: prompts.get(task) not in seen)[: _SCENES if profile else 1]
        ):
            start = env.reset(plan_for(EpisodeKey(task=task, split="train", seed=0, index=0)).token())
            frame = env.observe(start.specs.camera_names)
            starts.insert(0, Observation(0, start.prompt, frame.state, frame.images))
    except SimulatorError as error:
        return [asdict(preflight.Check("All", "unchecked", str(error)))]
    live, used = start.specs, trained
    if trained and not policy.names_its_keys:
        live, starts, used = _under_trained_names(policy, trained, live, starts)
    checks, pairs = preflight.check_data(
        profile, trained, starts, [*prompts.values(), *(each.prompt for each in starts)]
    )
    pictures = {
        f"Image: {camera}": {"live": _data_url(pair.live), "training": _data_url(pair.training)}
        for camera, pair in pairs.items()
    }
    every_check = [*checks, *preflight.check_specs(used, live)]
    if not trained and checkpoint and (statistics := checkpoint.info.get("statistics")):
        known = {check.name: check for check in preflight.check_statistics(Statistics(**statistics), live, starts)}
        every_check = [known.get(check.name, check) for check in every_check]
    if policy.advertisement and policy.advertisement.no_latents:
        every_check.append(
            preflight.Check("Latents", "unchecked", f"None are recorded. {policy.advertisement.no_latents}")
        )
    return [asdict(check) | pictures.get(check.name, {}) for check in every_check]


def _under_trained_names(
    policy: RemotePolicy, trained: Specs, live: Specs, starts: list[Observation]
) -> tuple[Specs, list[Observation], Specs]:
    """The live specs and starts, and the trained specs, with just the cameras that the key mapping pairs."""
    try:
        names = dict(
            zip(
                policy.mapping.fitted(live, trained).camera_names,
                policy.mapping.fitted(trained).camera_names,
                strict=True,
            )
        )
    except MappingError as error:
        raise PolicyUnusable(str(error)) from error
    renamed = tuple(each.model_copy(update={"name": names[each.name]}) for each in live.cameras if each.name in names)
    return (
        live.model_copy(update={"cameras": renamed}),
        [replace(each, images={theirs: each.images[ours] for ours, theirs in names.items()}) for each in starts],
        with_cameras(trained, list(names.values())),
    )


def _data_url(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=92, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
