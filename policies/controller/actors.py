"""The controller under GRPO. Each step is a transition, and the reference is the cloned controller."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from policies.act.network import read_tensors
from policies.act.optimising import descend, load_optimiser, save_optimiser
from policies.base import Session
from policies.checkpoint import read_as
from policies.controller.features import FeatureSource
from policies.controller.info import ADAPTER, REFERENCE, ControllerInfo, read_controller, read_reference
from policies.controller.network import WIDTH, ControllerNetwork
from policies.controller.numpy_controller import FILE
from policies.controller.perception import STEPS_HELD
from policies.controller.policy import BINS, HISTORY, REFERENCE_LOG_PROBS, ControllerPolicy, ControllerSettings
from policies.reinforcement.contract import OLD_LOG_PROB, Actor, Rows, Tuning, take
from rollyard.keys import EpisodeKey
from rollyard.policy.openpi import LOG_PROB, PREFIX_Z
from rollyard.recording import Recording
from rollyard.specs import Specs

logger = logging.getLogger(__name__)

_FRAMES_AT_ONCE = 8  # through the vision-language model, with gradients


class ControllerActor(Actor):
    """The model stays frozen, so the recorded features are all that an update needs."""

    def __init__(self, folder: Path, tuning: Tuning, features: FeatureSource) -> None:
        logger.info("The controller is small, so it learns on the CPU. Only its vision-language model uses a GPU")
        self._info, self._features = read_as(ControllerInfo, folder), features
        self._network = ControllerNetwork(read_controller(folder / FILE))
        self._reference = read_reference(folder)
        # Adam moves every weight alike, so a layer with thousands of inputs needs shorter steps.
        groups = [
            {"params": [weights], "lr": tuning.learning_rate * WIDTH / max(WIDTH, weights.shape[-1])}
            for weights in self._network.parameters()
        ]
        self._optimiser = torch.optim.Adam(groups, tuning.learning_rate)

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        settings = ControllerSettings(reference=self._reference)
        return ControllerPolicy(self._info, self._network.exported(), self._features, settings).session(key, specs)

    def transitions(self, recording: Recording) -> Rows:
        rows = {name: recording.stream(name)[1] for name in (BINS, HISTORY, REFERENCE_LOG_PROBS)}
        call = np.cumsum(recording.stream(STEPS_HELD)[1] == 0) - 1
        return rows | take(self._calls(recording), call) | {OLD_LOG_PROB: recording.stream(LOG_PROB)[1]}

    def log_probs(self, rows: Rows) -> np.ndarray:
        with torch.no_grad():
            return torch.cat([self._scored(part) for part in self._parts(rows)]).numpy()

    def reference_log_probs(self, rows: Rows) -> np.ndarray:
        return self._reference.log_prob(rows[REFERENCE_LOG_PROBS], rows[BINS])

    def ascend(self, rows: Rows, weights: np.ndarray) -> None:
        self._optimiser.zero_grad()
        for part in self._parts(rows | {"weight": weights.astype(np.float32)}):
            self._scored(part).backward(-torch.tensor(part["weight"]))
        descend(self._optimiser)

    def save(self, folder: Path) -> None:
        self._network.exported().save(folder / FILE)
        self._reference.save(folder / REFERENCE)
        save_optimiser(self._optimiser, folder)

    def resume(self, folder: Path) -> None:
        self._network.load(read_controller(folder / FILE))
        load_optimiser(self._optimiser, folder)

    def _calls(self, recording: Recording) -> Rows:
        """A row for each call to the model."""
        return {PREFIX_Z: recording.stream(PREFIX_Z)[1]}

    def _parts(self, rows: Rows) -> list[Rows]:
        return [rows]

    def _features_of(self, rows: Rows) -> Tensor:
        return torch.tensor(rows[PREFIX_Z])

    def _scored(self, rows: Rows) -> Tensor:
        return self._network(self._features_of(rows), torch.tensor(rows[HISTORY]), torch.tensor(rows[BINS]))


class AdaptingActor(ControllerActor):
    """Trains a LoRA adapter too, so each update passes the recorded frames through the model again."""

    def __init__(self, folder: Path, tuning: Tuning, rank: int | None) -> None:
        from policies.controller.encoder import Encoder  # transformers is needed only here

        info = read_as(ControllerInfo, folder)
        # In bfloat16, a frame alone and the same frame in a batch would give other log-probabilities.
        self._encoder = Encoder(info.config.features, folder / ADAPTER if info.adapter else None, full_precision=True)
        if not info.adapter:
            torch.manual_seed(tuning.seed)  # every worker starts from the same adapter
            self._encoder.add_adapter(rank or 8)
        super().__init__(folder, tuning, self._encoder)
        self._optimiser.add_param_group({"params": [w for w in self._encoder.adapted.parameters() if w.requires_grad]})

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._encoder.adapted.save_pretrained(folder / ADAPTER, save_embedding_layers=False)

    def resume(self, folder: Path) -> None:
        from peft import set_peft_model_state_dict

        super().resume(folder)
        set_peft_model_state_dict(self._encoder.adapted, read_tensors(folder / ADAPTER / "adapter_model.safetensors"))

    def _calls(self, recording: Recording) -> Rows:
        steps, frames = recording.stream(PREFIX_Z)[0], dict(recording.frames(self._info.specs.camera_names[0]))
        names = [recording.info.prompt_at(step) for step in steps]
        return {"frame": np.stack([frames[step] for step in steps]), "name": np.array(names)}

    def _parts(self, rows: Rows) -> list[Rows]:
        starts = range(0, len(rows[BINS]), _FRAMES_AT_ONCE)
        return [take(rows, slice(start, start + _FRAMES_AT_ONCE)) for start in starts]

    def _features_of(self, rows: Rows) -> Tensor:
        return self._encoder.features(list(rows["frame"]), rows["name"].tolist()).flatten(1).cpu()
