"""Names in the OpenPI protocol, and Rollyard's additions to it. See docs/protocols.md."""

from collections.abc import Sequence

from pydantic import BaseModel, PositiveInt

from episodes.specs import Specs

STATE, PROMPT, ACTIONS = "observation/state", "prompt", "actions"
SERVER_TIMING, POLICY_TIMING, INFER_MS = "server_timing", "policy_timing", "infer_ms"
PREFIX_Z = "prefix_z"

# One field, in the server's greeting and in requests. Foreign servers never get it.
ROLLYARD = "rollyard"
NOISE_KEY, LATENTS = "noise_key", "latents"

_USUAL_CAMERA_KEYS = ("observation/image", "observation/wrist_image")


class Advertisement(BaseModel):
    """What a server says under ROLLYARD in its greeting. Saying it promises to use the noise key."""

    specs: Specs
    camera_keys: dict[str, str]
    horizon: PositiveInt
    execute: PositiveInt


def camera_keys(cameras: Sequence[str]) -> dict[str, str]:
    """Camera → request key. The first two take the keys of OpenPI's LIBERO policies."""
    keys = [*_USUAL_CAMERA_KEYS, *(f"observation/images/{name}" for name in cameras[len(_USUAL_CAMERA_KEYS) :])]
    return dict(zip(cameras, keys, strict=False))
