"""Executes a recording's actions again from its reset token, checking every state against the recorded one."""

from collections.abc import Iterator, Sequence

import numpy as np

from rollyard.recording import Recording
from simulators.client import EnvClient, Frame

# Equal builds repeat bit for bit. This leaves room for another processor's rounding, and none for a visible change.
_TOLERANCE = 1e-6


class ReplayDiverged(RuntimeError):
    pass


def replay_frames(
    env: EnvClient, recording: Recording, only: Sequence[str] | None = None
) -> Iterator[dict[str, np.ndarray]]:
    """All cameras at step 0, 1, … up to the final observation, or `only` these, which must have their recorded size."""
    token, expected = recording.info.reset_token, recording.column("sim_state")
    if token is None or expected is None:
        raise ReplayDiverged("The recording has no reset token or no simulator states.")
    start = env.reset(token)
    cameras = start.specs.camera_names if only is None else only
    for camera in recording.specs.cameras:
        if camera.name in (only or ()) and camera not in start.specs.cameras:
            raise ReplayDiverged(
                f"The simulator no longer renders '{camera.name}' at {camera.width} × {camera.height}."
            )

    def checked(step: int, frame: Frame) -> dict[str, np.ndarray]:
        state = frame.sim_state
        same = state is not None and state.shape == expected[step].shape
        if state is None or not same or not np.allclose(state, expected[step], _TOLERANCE, _TOLERANCE):
            raise ReplayDiverged(
                f"The simulator's state differs from the recorded one at step {step}, so the video would not show "
                "what happened. Replay on the simulator and physics versions in the run's fingerprint."
            )
        return frame.images

    if start.start_hash != recording.info.start_hash:
        raise ReplayDiverged(
            "The simulator no longer builds the recorded initial state from this episode's reset token."
        )
    yield checked(0, env.observe(cameras))
    for step, action in enumerate(recording.actions, start=1):
        yield checked(step, env.step(action[None], cameras)[0])
