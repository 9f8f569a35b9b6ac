"""Runs the preflight before a rollout's first episode, and keeps its findings on the run."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from episodes.formats.exporting import with_cameras
from jobs.models import Checkpoint
from jobs.serving.camera_checks import with_doubts
from jobs.serving.handle import SettingsFor
from jobs.storage import storage
from policies import action_checks, preflight
from policies.action_checks import commanded_joints
from policies.base import PolicyError, PolicyUnusable
from policies.checks import ACTION_RANGE, IMAGE, Check
from policies.preflight import FramePair
from policies.profile import TrainingProfile
from policies.serving.remote import RemotePolicy
from rollyard.env import protocol
from rollyard.keys import EpisodeKey
from rollyard.policy.external import Spread, Statistics
from rollyard.policy.mapping import MappingError, ObservationMapping
from rollyard.policy.observation import Observation
from rollyard.specs import Specs
from simulators.client import EnvClient, SimulatorError

_TASKS_CHECKED = 3  # each costs the building of a task


class LiveView(NamedTuple):
    specs: Specs
    starts: list[Observation]  # the first observations of a few tasks
    prompts: list[str]  # all that an evaluation will use
    key: EpisodeKey  # of the first of the starts


class Comparison(NamedTuple):
    checks: list[Check]
    pairs: dict[str, FramePair]  # by the name of their check
    live: Specs  # with the cameras under the names that they had in training

    def pictures(self, check: str) -> dict[str, str]:
        pair = self.pairs.get(check)
        return {"live": data_url(pair.live), "training": data_url(pair.training)} if pair else {}


def live_view(
    env: EnvClient, tasks: Sequence[str], profile: TrainingProfile | None, settings_for: SettingsFor
) -> LiveView:
    """Raises SimulatorError."""
    prompts = {
        task[protocol.NAME]: task[protocol.PROMPT]
        for task in env.tasks()
        if task[protocol.NAME] in tasks and protocol.PROMPT in task
    }
    seen = set(profile.prompts) if profile else set()
    # Only tasks that the policy was trained on can show a definite mismatch.
    known_first = sorted(tasks, key=lambda task: prompts.get(task) not in seen)
    starts: list[Observation] = []
    for task in reversed(known_first[: _TASKS_CHECKED if profile else 1]):
        key = EpisodeKey(task=task, split="train", seed=0, index=0)
        start = env.reset(settings_for(key).token())
        frame = env.observe(start.specs.camera_names)
        starts.insert(0, Observation(0, start.prompt, frame.state, frame.images))
    return LiveView(start.specs, starts, [*prompts.values(), *(each.prompt for each in starts)], key)


def compare(
    profile: TrainingProfile | None,
    trained: Specs | None,
    mapping: ObservationMapping | None,
    live: Specs,
    starts: Sequence[Observation],
    prompts: Sequence[str],
) -> Comparison:
    """The checks that need no model. Without `mapping`, cameras go by name. May raise PolicyUnusable."""
    used = trained
    if trained and mapping:
        live, starts, used = _under_trained_names(mapping, trained, live, starts)
    checks, pairs = preflight.check_data(profile, trained, starts, prompts)
    by_check = {f"{IMAGE}: {camera}": pair for camera, pair in pairs.items()}
    return Comparison([*checks, *preflight.check_specs(used, live)], by_check, live)


def run_preflight(
    env: EnvClient, policy: RemotePolicy, checkpoint: Checkpoint | None, tasks: Sequence[str], settings_for: SettingsFor
) -> list[dict[str, Any]]:
    """Returns the checks as plain data."""
    trained = policy.trained
    profile = TrainingProfile.load(storage().local_path(checkpoint.path)) if checkpoint and checkpoint.path else None
    try:
        live, starts, prompts, key = live_view(env, tasks, profile, settings_for)
    except SimulatorError as error:
        return [asdict(Check("All", "unchecked", str(error)))]
    found = compare(profile, trained, None if policy.names_its_keys else policy.mapping, live, starts, prompts)
    statistics = (checkpoint and getattr(checkpoint.info, "statistics", None)) or Statistics()
    better = [] if trained else preflight.check_statistics(statistics, live, starts)
    with suppress(MappingError):  # the checks of cameras and sizes, or else the first episode, say why
        better += policy.check_requests(live)
    better += _check_actions(policy, key, live, starts[0], statistics.action)
    every_check = list({check.name: check for check in (*found.checks, *better)}.values())
    every_check = [with_doubts(each, policy, checkpoint, live) for each in every_check]
    if policy.rollyard_metadata and policy.rollyard_metadata.no_latents:
        every_check.append(Check("Latents", "unchecked", f"None are recorded. {policy.rollyard_metadata.no_latents}"))
    return [asdict(check) | found.pictures(check.name) for check in every_check]


def _check_actions(
    policy: RemotePolicy, key: EpisodeKey, specs: Specs, first: Observation, trained: Spread | None
) -> list[Check]:
    def first_action() -> np.ndarray:
        """Asks for one chunk, as an episode of its own."""
        decision = policy.session(key, specs).act(replace(first, step_limit=1))
        policy.end_episode()
        return decision.actions[0]

    try:
        policy.mapping_for(specs)
    except PolicyUnusable:  # the observation mapping does not fit, and other checks say why
        return []
    try:
        if len(commanded_joints(specs)) > 1 and not policy.names_its_keys:
            return [action_checks.check_joint_targets(specs, first.state, first_action(), trained)]
        return [action_checks.check_statistics(trained, specs.action, first_action)] if trained else []
    except PolicyError as error:
        return [Check(ACTION_RANGE, "unchecked", str(error))]


def _under_trained_names(
    mapping: ObservationMapping, trained: Specs, live: Specs, starts: Sequence[Observation]
) -> tuple[Specs, list[Observation], Specs]:
    """The live specs and observations, and the trained specs, with only the cameras that the mapping pairs."""
    try:
        of_live, of_trained = mapping.fitted(live, trained), mapping.fitted(trained)
    except MappingError as error:
        raise PolicyUnusable(str(error)) from error
    names = dict(zip(of_live.camera_names, of_trained.camera_names, strict=True))
    renamed = tuple(each.model_copy(update={"name": names[each.name]}) for each in live.cameras if each.name in names)
    return (
        live.model_copy(update={"cameras": renamed}),
        [replace(each, images={theirs: each.images[ours] for ours, theirs in names.items()}) for each in starts],
        with_cameras(trained, list(names.values())),
    )


def data_url(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=92, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
