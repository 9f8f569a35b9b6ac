"""What the episode viewer plots under the videos."""

from typing import Any

import numpy as np

from policies.controller.numpy_controller import HEADS
from policies.controller.perception import STEPS_HELD
from policies.controller.policy import BINS, CALL_MS, HISTORY
from policies.correction.session import BASE_ACTION, RESIDUAL
from rollyard.policy.openpi import LOG_PROB, PREFIX_Z
from rollyard.recording import TRUTH, Recording

_LATENT_ROWS = 32


def build(recording: Recording, *, every_frame: bool) -> dict[str, Any] | None:
    info = recording.info
    if info.specs is None:
        return None
    names, corrected = info.specs.action.names, {BASE_ACTION, RESIDUAL} <= set(info.streams)
    parts = {"Base action": BASE_ACTION, "Residual": RESIDUAL} if corrected else {}
    plots = [
        *(_plot(title, names, recording.stream(stream)[1]) for title, stream in parts.items()),
        _plot("Executed action" if corrected else "Actions", names, recording.actions),
        _plot("State", info.specs.state.names, recording.states),
    ]
    if (rewards := recording.column("reward")) is not None:
        plots.append(_plot("Reward", ["reward"], rewards[:, None]))
    plots += _controller_plots(recording)
    for name in (each for each in info.streams if each.startswith(TRUTH)):
        plots.append(_plot(f"True {name.removeprefix(TRUTH)}", [""], recording.stream(name)[1][:, None]))
    goal_met = recording.column("goal_met")
    recorded = sorted({step for steps in info.frame_steps.values() for step in steps})
    return {
        "steps": info.steps,
        "dt": info.specs.control_dt,
        "frames": list(range(info.steps + 1)) if every_frame else recorded,
        "plots": [plot for plot in plots if plot["names"]],
        "newChunks": recording.stream("chunk")[0].tolist() if "chunk" in info.streams else [],
        "modelCalls": _model_calls(recording),
        "prompts": sorted(info.prompts.items()),
        "goalMet": [] if goal_met is None else (np.flatnonzero(goal_met) + 1).tolist(),
        "latents": _latent_strip(*recording.stream(PREFIX_Z)) if PREFIX_Z in info.streams else None,
    }


def _controller_plots(recording: Recording) -> list[dict[str, Any]]:
    if BINS not in recording.info.streams:
        return []
    bins, log_prob, held, call, history = (
        recording.stream(name)[1] for name in (BINS, LOG_PROB, STEPS_HELD, CALL_MS, HISTORY)
    )
    return [
        _plot("Bins", HEADS, bins),
        _plot("Log-probability", [""], log_prob[:, None]),
        _plot("Steps held", [""], held[:, None]),
        _plot("Model latency", ["ms"], call[:, None]),
        _plot("History, summed", ["yaw", "pitch"], history.reshape(len(history), -1, 2).sum(1)),
    ]


def _model_calls(recording: Recording) -> list[int]:
    if STEPS_HELD not in recording.info.streams:
        return []
    steps, held = recording.stream(STEPS_HELD)
    return steps[held == 0].tolist()


def _plot(title: str, names: Any, values: np.ndarray) -> dict[str, Any]:
    rounded = np.round(values.astype(np.float64), 4)
    lines = [[value if np.isfinite(value) else None for value in column.tolist()] for column in rounded.T]
    return {"title": title, "names": list(names), "lines": lines}


def _latent_strip(steps: np.ndarray, latents: np.ndarray) -> dict[str, Any]:
    """The dimensions that move most, each scaled to its own range and ordered by when it peaks."""
    latents = latents.reshape(len(latents), -1).astype(np.float64)
    moving = latents[:, np.argsort(-latents.std(0), kind="stable")[:_LATENT_ROWS]]
    scaled = (moving - moving.min(0)) / np.maximum(np.ptp(moving, axis=0), 1e-9)
    ordered = scaled[:, np.argsort(scaled.argmax(0), kind="stable")]
    return {"steps": steps.tolist(), "columns": np.round(ordered, 2).tolist(), "width": latents.shape[1]}
