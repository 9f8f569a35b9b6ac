"""A controller on the hidden state of a vision-language model, as a Policy."""

import time
from dataclasses import dataclass

import numpy as np

from policies.base import Decision, Needs, Policy, PolicyUnusable, Session
from policies.controller.features import Features, FeatureSource
from policies.controller.info import ControllerInfo
from policies.controller.numpy_controller import Controller, history_values
from policies.controller.perception import STEPS_HELD, Perception
from policies.serving.remote import spec_mismatches
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.policy.openpi import LOG_PROB, PREFIX_Z
from rollyard.specs import Specs

# Streams, with a value at every step.
BINS, HISTORY, CALL_MS, REFERENCE_LOG_PROBS = "bins", "history", "call_ms", "reference_log_probs"
NAME_ASKED = "name_asked"  # with `wrong_name`, at each call: its place among the checkpoint's names


@dataclass(frozen=True)
class ControllerSettings:
    perceive_every: int | None = None  # None is the checkpoint's own
    wrong_name: bool = False  # the control experiment: the model is told another known name than the target's
    record_features: bool = True
    reference: Controller | None = None  # whose log-probabilities are recorded too


@dataclass
class ControllerPolicy(Policy):
    info: ControllerInfo
    controller: Controller
    features: FeatureSource
    settings: ControllerSettings
    repeatable: bool = True  # not with a shared feature server, whose batches change the features' last bits

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        if problems := spec_mismatches(self.info.specs, specs):
            raise PolicyUnusable(f"The controller does not fit this benchmark. {' '.join(problems)}")
        if self.settings.wrong_name and len(self.info.names) < 2:
            raise PolicyUnusable("The controller knows only one name, so it cannot be given a wrong one.")
        return _ControllerSession(self, key)

    def unusual(self) -> dict[str, int | bool]:
        """The settings that change its results."""
        every = self.settings.perceive_every
        changed = {"perceive_every": every} if every and every != self.info.config.perceive_every else {}
        return changed | {"wrong_name": True} if self.settings.wrong_name else changed


class _ControllerSession(Session):
    def __init__(self, policy: ControllerPolicy, key: EpisodeKey) -> None:
        self._policy, self._key = policy, key
        self._perception = Perception(policy.settings.perceive_every or policy.info.config.perceive_every)
        self._camera_actions: list[np.ndarray] = []
        self._seen: Features
        self.first_needs = Needs(policy.info.specs.camera_names)

    def act(self, observation: Observation) -> Decision:
        controller, settings, cameras = self._policy.controller, self._policy.settings, self.first_needs.cameras
        extras: dict[str, np.ndarray] = {}
        held, seconds = self._perception.steps_held(observation.prompt), None
        if not held:
            began = time.perf_counter()
            extras = self._perceive(observation)
            seconds = time.perf_counter() - began
        history = history_values(self._camera_actions)
        log_probs = controller.log_probs(self._seen.feat, history)
        bins = controller.sample(log_probs, np.random.default_rng(self._key.noise_key(observation.step)))
        action = controller.action(bins)
        self._camera_actions.append(action[controller.camera_places])
        extras |= {
            BINS: bins,
            LOG_PROB: controller.log_prob(log_probs, bins),
            HISTORY: history,
            STEPS_HELD: np.array(held, np.int32),
            CALL_MS: np.array(1000 * (seconds or 0), np.float32),
        }
        if settings.reference:
            base = self._seen.feat if self._seen.base is None else self._seen.base
            extras[REFERENCE_LOG_PROBS] = settings.reference.log_probs(base, history)
        needs = Needs(cameras if self._perception.asks_next else (), on_new_prompt=cameras)
        return Decision(action[None], needs, extras=extras, inference_seconds=seconds)

    def _perceive(self, observation: Observation) -> dict[str, np.ndarray]:
        policy, name, extras = self._policy, observation.prompt, {}
        if policy.settings.wrong_name:
            others = [place for place, each in enumerate(policy.info.names) if each != name]
            # The same wrong name for as long as a target lasts.
            place = others[self._key.noise_key(0, f"instead of {name}") % len(others)]
            name, extras[NAME_ASKED] = policy.info.names[place], np.array(place)
        self._seen = policy.features.ask(observation.images[self.first_needs.cameras[0]], name)
        if (width := len(self._seen.feat)) != policy.controller.width:
            raise PolicyUnusable(f"The feature has {width} values, and the controller takes {policy.controller.width}.")
        return extras | ({PREFIX_Z: self._seen.feat} if policy.settings.record_features else {})
