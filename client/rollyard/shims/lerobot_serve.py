"""Serves any LeRobot policy in the OpenPI protocol, from LeRobot's own virtualenv."""

import argparse
import copy
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors

from rollyard import devices
from rollyard.policy import openpi, websocket_server
from rollyard.shims import serving
from rollyard.shims.lerobot_cameras import camera_slots

_TASK, _STATE = "task", "observation.state"
_WARM_UPS = 2  # torch compiles in the first call, and records its CUDA graphs in the second

Size = tuple[int, ...]  # height and width


class LoadedPolicy:
    def __init__(self, folder: Path, trained_sizes: dict[str, Size] | None = None) -> None:
        """`trained_sizes` are by request key. A fine-tune's config has its base's sizes, and not those of its data."""
        folder = folder / "pretrained_model" if (folder / "pretrained_model").is_dir() else folder
        device = devices.torch_device(repeatable=True).type
        self.config = config = PreTrainedConfig.from_pretrained(folder)
        config.device = device
        if hasattr(config, "pretrained_backbone_weights"):
            config.pretrained_backbone_weights = None  # the checkpoint replaces them, so skip the download
        self.policy = get_policy_class(config.type).from_pretrained(folder, config=config).eval()
        self.before, self.after = make_pre_post_processors(
            config, pretrained_path=folder, preprocessor_overrides={"device_processor": {"device": config.device}}
        )
        # Other policies look at earlier observations too, so they must see every step and keep their own chunks.
        self.gives_chunks = hasattr(config, "chunk_size") and config.n_obs_steps == 1
        self.renamed = self._of_steps("rename_map")  # from a request's key to the model's
        slots = camera_slots(config.input_features)
        # A fine-tune keeps all of its base's camera slots, and its map says which of them the dataset filled.
        self.cameras_needed = [ours for ours, theirs in self.renamed.items() if theirs in slots] or slots
        self._slot_sizes = {key: tuple(config.input_features[key].shape[1:]) for key in slots}
        # Policies that take a prompt resize frames for themselves, whatever their config lists.
        self.sizes = trained_sizes or ({} if hasattr(config, "empty_cameras") else self._slot_sizes)

    def warm_up(self) -> None:
        """Its connection is thrown away, and each request seeds torch anew, so no later action depends on this."""
        serving.warm_up(Connection(self), (self._blank_request() for _ in range(_WARM_UPS)))
        self.before.reset()
        self.after.reset()

    def _blank_request(self) -> dict[str, Any]:
        features = self.config.input_features
        shapes = {key: each.shape for key, each in features.items() if len(each.shape) == 1}
        if statistics := self._of_steps("stats").get(_STATE):  # a fine-tune's config has its base's size
            shapes[_STATE] = np.shape(statistics.get("mean", next(iter(statistics.values()))))
        request: dict[str, Any] = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
        for key in self.cameras_needed:
            request[key] = np.zeros(
                (*(self.sizes.get(key) or self._slot_sizes[self.renamed.get(key, key)]), 3), np.uint8
            )
        return request | {_TASK: "warm up", openpi.ROLLYARD: {openpi.STEP: 0}}

    def _of_steps(self, table: str) -> dict[str, Any]:
        """The entries that the preprocessor's steps have in an attribute of this name."""
        return {key: value for step in self.before.steps for key, value in (getattr(step, table, None) or {}).items()}


class Connection:
    def __init__(self, loaded: LoadedPolicy) -> None:
        self._loaded = loaded
        self._policy = copy.copy(loaded.policy)  # shares the weights; `reset` gives it queues of its own
        self._policy.reset()

    def metadata(self) -> dict[str, Any]:
        config = self._loaded.config
        horizon, execute = (config.chunk_size, config.n_action_steps) if self._loaded.gives_chunks else (1, 1)
        reason = "LeRobot's policies have no common way to give it."
        capabilities = {"horizon": horizon, "execute": execute, "no_latents": reason}
        return {openpi.ROLLYARD: capabilities | {"cameras_needed": self._loaded.cameras_needed}}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        loaded = self._loaded
        if loaded.gives_chunks or websocket_server.options(request).get(openpi.STEP) == 0:
            self._policy.reset()
        with torch.inference_mode():
            torch.manual_seed(websocket_server.noise_key(request))
            batch = loaded.before(self._batch(request))
            act = self._policy.predict_action_chunk if loaded.gives_chunks else self._policy.select_action
            actions = loaded.after(act(batch))
        # A copy, because a compiled model writes its next result into the same memory.
        return {openpi.ACTIONS: np.atleast_2d(actions[0].float().cpu().numpy()).copy()}

    def _batch(self, request: dict[str, Any]) -> dict[str, Any]:
        loaded = self._loaded
        missing = set(loaded.config.input_features) - {loaded.renamed.get(key, key) for key in request}
        # Policies that take a prompt mask missing cameras. The client decides on those, from `cameras_needed`.
        if missing and not hasattr(loaded.config, "empty_cameras"):
            ours = {theirs: key for key, theirs in loaded.renamed.items()}
            lacking = ", ".join(sorted(ours.get(key, key) for key in missing))
            raise ValueError(f"the request lacks {lacking}; it has {', '.join(request)}")
        batch: dict[str, Any] = {_TASK: request.get(_TASK, "")}
        for key, value in request.items():
            if isinstance(value, np.ndarray):
                values = torch.tensor(value)[None]
                batch[key] = _frames(values, loaded.sizes.get(key)) if value.ndim == 3 else values.float()
        return batch


def _frames(pixels: torch.Tensor, size: Size | None) -> torch.Tensor:
    frames = pixels.permute(0, 3, 1, 2).contiguous().float() / 255
    if size is None or frames.shape[2:] == size:
        return frames
    return torch.nn.functional.interpolate(frames, size, mode="bilinear", antialias=True)


def _trained_sizes(job: Path) -> dict[str, Size]:
    """Those of the frames that Rollyard exported for its training. LeRobot's virtualenv may lack pydantic."""
    info = json.loads(job.read_bytes())
    side, cameras = info["mapping"].get("image_size"), info["specs"]["cameras"] if info.get("trained_here") else ()
    return {f"observation.images.{each['name']}": (side or each["height"], side or each["width"]) for each in cameras}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--job", type=Path, help="Rollyard's checkpoint.json")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    loaded = LoadedPolicy(args.checkpoint, args.job and _trained_sizes(args.job))
    loaded.warm_up()
    serving.serve(partial(Connection, loaded), args.port)


if __name__ == "__main__":
    main()
