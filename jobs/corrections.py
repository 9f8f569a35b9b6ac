"""Puts a correction head on the one base that it was trained for."""

import pkgutil

import numpy as np

from jobs import storage
from jobs.external_servers import RelayedServer, ServerUse
from jobs.hosting import planner_of
from jobs.kinds.playing import PlayerParams
from jobs.models import Checkpoint
from policies.base import Planner, PolicyUnusable, blank_observation
from policies.correction.info import identity_of
from policies.correction.session import Correction
from policies.serving.openpi import PREFIX_Z

_PROBE_TOLERANCE = 0.05  # of the latent's length: room for another card's rounding in bfloat16


def identity(base: Checkpoint) -> str:
    return "" if base.is_server else identity_of(storage.local_path(base.path))


def probe(planner: Planner) -> np.ndarray | None:
    """The latent of a blank observation, if it gives latents."""
    latent = planner.plan_episode(lambda: [blank_observation(planner.specs)], int)[0].extras.get(PREFIX_Z)
    return None if latent is None else latent.ravel()


def base_of(checkpoint: Checkpoint) -> Checkpoint:
    """What has to be served: a head's base, or else the checkpoint itself."""
    if not checkpoint.is_correction:
        return checkpoint
    if checkpoint.parent is None:
        raise PolicyUnusable(f"{checkpoint.name} corrects {checkpoint.info['base']['name']}, which has been deleted.")
    return checkpoint.parent


def correction_of(
    checkpoint: Checkpoint, params: PlayerParams, use: ServerUse | RelayedServer | None = None
) -> Correction | None:
    """Raises PolicyUnusable if its base is no longer what it was."""
    if not checkpoint.is_correction:
        return None
    base = base_of(checkpoint)
    head = pkgutil.resolve_name("policies.correction.head:TorchHead")(storage.local_path(checkpoint.path))
    same = identity(base) == head.info.base.identity
    if same and len(known := np.array(head.info.base.probe)):
        with planner_of(base, head.info.specs, use=use) as planner:
            now = probe(planner)
        same = (
            now is not None
            and now.shape == known.shape
            and np.linalg.norm(now - known) <= _PROBE_TOLERANCE * np.linalg.norm(known)
        )
    if not same:
        raise PolicyUnusable(
            f"{checkpoint.name} was trained for another model than {base.name} now is. Train a new head."
        )
    return Correction(head, 1.0 if params.residual_scale is None else params.residual_scale, params.delta_clip)
