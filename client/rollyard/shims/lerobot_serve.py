"""Serves any LeRobot policy in the OpenPI protocol, from LeRobot's own virtualenv."""

import argparse
import copy
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors

from rollyard.policy import openpi, websocket_server

_TASK = "task"


class LoadedPolicy:
    def __init__(self, folder: Path) -> None:
        folder = folder / "pretrained_model" if (folder / "pretrained_model").is_dir() else folder
        self.config = config = PreTrainedConfig.from_pretrained(folder)
        config.device = "cuda" if torch.cuda.is_available() else "cpu"
        if hasattr(config, "pretrained_backbone_weights"):
            config.pretrained_backbone_weights = None  # the checkpoint replaces them, so skip the download
        self.policy = get_policy_class(config.type).from_pretrained(folder, config=config).eval()
        self.before, self.after = make_pre_post_processors(
            config, pretrained_path=folder, preprocessor_overrides={"device_processor": {"device": config.device}}
        )
        # Other policies look at earlier observations too, so they must see every step and keep their own chunks.
        self.gives_chunks = hasattr(config, "chunk_size") and config.n_obs_steps == 1
        self.cameras_needed = _cameras_needed(config, self.before)
        self.lock = threading.Lock()  # torch has one random generator for all threads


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
        with loaded.lock, torch.inference_mode():
            torch.manual_seed(websocket_server.noise_key(request))
            batch = loaded.before(self._batch(request))
            act = self._policy.predict_action_chunk if loaded.gives_chunks else self._policy.select_action
            actions = loaded.after(act(batch))
        return {openpi.ACTIONS: np.atleast_2d(actions[0].float().cpu().numpy())}

    def _batch(self, request: dict[str, Any]) -> dict[str, Any]:
        features = self._loaded.config.input_features
        # Policies that take a prompt mask missing cameras. The client decides on those, from `cameras_needed`.
        if not hasattr(self._loaded.config, "empty_cameras") and (missing := set(features) - set(request)):
            raise ValueError(f"the request lacks {', '.join(sorted(missing))}; it has {', '.join(request)}")
        batch: dict[str, Any] = {_TASK: request.get(_TASK, "")}
        for key, value in request.items():
            if isinstance(value, np.ndarray):
                values = torch.tensor(value)[None]
                batch[key] = _frames(values, features.get(key)) if value.ndim == 3 else values.float()
        return batch


def _cameras_needed(config: Any, preprocessor: Any) -> list[str]:
    """The request keys of the cameras that it was trained with. Its `empty_cameras` were blank in training too."""
    cameras = [key for key, each in config.input_features.items() if len(each.shape) == 3 and "empty_camera" not in key]
    renamed = {
        ours: theirs
        for step in getattr(preprocessor, "steps", ())
        for ours, theirs in getattr(step, "rename_map", {}).items()
    }
    # A fine-tune keeps all of its base's camera slots, and its map says which of them the dataset filled.
    return [ours for ours, theirs in renamed.items() if theirs in cameras] or cameras


def _frames(pixels: torch.Tensor, feature: Any) -> torch.Tensor:
    frames = pixels.permute(0, 3, 1, 2).contiguous().float() / 255
    if feature is None or frames.shape[2:] == tuple(feature.shape[1:]):
        return frames
    return torch.nn.functional.interpolate(frames, tuple(feature.shape[1:]), mode="bilinear", antialias=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    loaded = LoadedPolicy(args.checkpoint)
    server = websocket_server.listen(lambda: nullcontext(Connection(loaded)), websocket_server.LOOPBACK, args.port)
    websocket_server.announce_and_serve(server)


if __name__ == "__main__":
    main()
