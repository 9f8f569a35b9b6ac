"""Builds OpenPI's training config from a run's parameters, inside OpenPI's virtualenv."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from openpi import transforms
from openpi.models.model import IMAGE_KEYS, ModelType
from openpi.training import config as configs
from openpi.training import weight_loaders

from rollyard.policy.external import ExternalInfo
from rollyard.policy.mapping import ObservationMapping
from rollyard.policy.observation import Observation
from rollyard.shims.openpi_runs import OPENPI_CONFIGS, named_config, with_parameters

REPO_ID = "rollyard/dataset"
_ACTIONS = "actions"


@dataclass(frozen=True)
class RowAsRequest:
    """Training sees a dataset's row just as the server will see a live frame."""

    mapping: ObservationMapping

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        images = {
            camera: np.rint(255 * np.asarray(row[f"observation.images.{camera}"])).astype(np.uint8).transpose(1, 2, 0)
            for camera in self.mapping.camera_names
        }
        state = np.atleast_1d(np.asarray(row.get("observation.state", ()), np.float32))
        actions = np.asarray(row["action"])
        request = self.mapping.pack(Observation(0, row["prompt"], state, images))
        return request | {_ACTIONS: actions.reshape(len(actions), -1)}


@dataclass(frozen=True)
class RequestAsInputs:
    mapping: ObservationMapping
    masks_blanks: bool  # π0-FAST was trained to look at blank frames

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        seen = self.mapping.model_copy(update={"orientation": "upright"}).unpack(request, prompt="")  # left as sent
        frames = dict(zip(IMAGE_KEYS, seen.images.values(), strict=False))
        blank = np.zeros_like(frames[IMAGE_KEYS[0]])
        inputs: dict[str, Any] = {
            "image": {slot: frames.get(slot, blank) for slot in IMAGE_KEYS},
            "image_mask": {slot: np.bool_(slot in frames or not self.masks_blanks) for slot in IMAGE_KEYS},
            "state": seen.state,
            "prompt": seen.prompt,
        }
        return inputs | {_ACTIONS: request[_ACTIONS]} if _ACTIONS in request else inputs


@dataclass(frozen=True)
class WithoutPadding:
    size: int

    def __call__(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return {_ACTIONS: np.asarray(outputs[_ACTIONS])[..., : self.size]}


def train_config(info: ExternalInfo) -> Any:
    """The named config of the checkout, with our data and whatever else the form gave."""
    given = {name: value for name, value in info.config.items() if value is not None}
    base = with_parameters(named_config(OPENPI_CONFIGS, given["config"]), given)
    model = replace(base.model, action_horizon=given.get("horizon", base.model.action_horizon))
    changes = {"lr_schedule": _schedule(base.lr_schedule, base.num_train_steps, given.get("learning_rate"))}
    if given.get("lora"):
        model = _with_lora(model)
        changes |= {"freeze_filter": model.get_freeze_filter(), "ema_decay": None}
    if weights := given.get("base_weights"):
        changes["weight_loader"] = weight_loaders.CheckpointWeightLoader(weights)
    return replace(base, name="rollyard", model=model, data=_data(info, model), **changes)


def _data(info: ExternalInfo, model: Any) -> Any:
    if info.specs is None:
        raise SystemExit("OpenPI needs a dataset to train on.")
    mapping, state, action = info.mapping.fitted(info.specs), info.specs.state.size, info.specs.action.size
    if not 1 <= len(mapping.cameras) <= len(IMAGE_KEYS):
        raise SystemExit(f"OpenPI takes 1 to 3 cameras, not {len(mapping.cameras)}. Choose them under `cameras`.")
    if max(state, action) > model.action_dim or not state:
        raise SystemExit(
            f"The model takes 1 to {model.action_dim} values; the state has {state} and the action {action}."
        )
    inputs = RequestAsInputs(mapping, masks_blanks=model.model_type != ModelType.PI0_FAST)
    return configs.SimpleDataConfig(
        repo_id=REPO_ID,
        base_config=configs.DataConfig(
            repack_transforms=transforms.Group(inputs=[RowAsRequest(mapping)]),
            prompt_from_task=True,
            action_sequence_keys=("action",),
        ),
        data_transforms=lambda _: transforms.Group(inputs=[inputs], outputs=[WithoutPadding(action)]),
    )


def _with_lora(model: Any) -> Any:
    variants = {
        name: getattr(model, name) for name in ("paligemma_variant", "action_expert_variant") if hasattr(model, name)
    }
    if not all(variant.startswith("gemma") for variant in variants.values()):
        raise SystemExit(f"OpenPI has no LoRA form of {', '.join(variants.values())}.")
    return replace(model, **{name: f"{variant.removesuffix('_lora')}_lora" for name, variant in variants.items()})


def _schedule(schedule: Any, steps: int, peak: float | None) -> Any:
    """A short run would otherwise end before its warm-up does."""
    schedule = replace(schedule, warmup_steps=min(schedule.warmup_steps, steps // 10))
    if peak is None:
        return schedule
    floor = {"decay_lr": schedule.decay_lr * peak / schedule.peak_lr} if hasattr(schedule, "decay_lr") else {}
    return replace(schedule, peak_lr=peak, **floor)
