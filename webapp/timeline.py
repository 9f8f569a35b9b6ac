"""What the episode viewer plots under the videos."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from episodes.causes import stage_text
from jobs.models import Episode
from jobs.storage import storage
from policies.controller.numpy_controller import HEADS
from policies.controller.perception import STEPS_HELD
from policies.controller.policy import BINS, CALL_MS, HISTORY
from policies.correction.session import BASE_ACTION, RESIDUAL
from rollyard.env.events import GOAL, HAND, OBJECT
from rollyard.policy.openpi import LOG_PROB, PREFIX_Z
from rollyard.recording import TRUTH, EpisodeInfo, Recording, RecordingError
from webapp.templatetags.display import colour

_LATENT_ROWS = 32
_DISTANCES = ((HAND, OBJECT), (OBJECT, GOAL))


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
        "events": [{"title": "Events", "marks": marks}] if (marks := _events(info)) else [],
        "distances": [_distance_plot("Distance, cm", lines)] if (lines := _distances(recording)) else [],
        "newChunks": recording.stream("chunk")[0].tolist() if "chunk" in info.streams else [],
        "modelCalls": _model_calls(recording),
        "prompts": sorted(info.prompts.items()),
        "goalMet": [] if goal_met is None else (np.flatnonzero(goal_met) + 1).tolist(),
        "latents": _latent_strip(*recording.stream(PREFIX_Z)) if PREFIX_Z in info.streams else None,
    }


def side_by_side(sides: Sequence[tuple[str, Episode]]) -> dict[str, Any]:
    """One clock for several named episodes, with the events and the distances of each."""
    try:
        recordings = [(name, Recording(storage().local_path(episode.path))) for name, episode in sides]
        longest = max((recording for _, recording in recordings), key=lambda recording: recording.info.steps)
        control_dt, steps = longest.specs.control_dt, longest.info.steps
        distances = [(name, _distances(recording)) for name, recording in recordings]
    except RecordingError as error:
        return {"error": str(error)}
    plots = [
        _distance_plot(f"{pair.capitalize()}, cm", {name: own[pair] for name, own in distances if pair in own})
        for pair in dict.fromkeys(pair for _, own in distances for pair in own)
    ]
    colours = {name: colour(episode.run) for name, episode in sides}
    if len(set(colours.values())) == len(colours):  # a policy keeps its colour, unless two lines would share it
        plots = [plot | {"colours": [colours[name] for name in plot["names"]]} for plot in plots]
    events = [{"title": name, "marks": marks} for name, recording in recordings if (marks := _events(recording.info))]
    return {"steps": steps, "dt": control_dt, "frames": list(range(steps + 1)), "plots": plots, "events": events}


def _events(info: EpisodeInfo) -> list[dict[str, Any]]:
    """In order. A cause is marked at its step, also where no event has its name."""
    cause = [(info.cause_step, info.cause)] if info.cause and info.cause_step is not None else []
    kinds = {event: "stage" if event[1] in info.stages else "" for event in info.events} | dict.fromkeys(cause, "cause")
    marks = sorted(kinds.items(), key=lambda mark: mark[0][0])
    return [{"step": step, "name": stage_text(name), "kind": kind} for (step, name), kind in marks]


def _distances(recording: Recording) -> dict[str, np.ndarray]:
    """In cm, at every step. A task without an object is about the hand and the goal."""
    positions = recording.positions
    pairs = _DISTANCES if OBJECT in positions else ((HAND, GOAL),)
    return {
        f"{one} to {other}": 100 * np.linalg.norm(positions[one] - positions[other], axis=1)
        for one, other in pairs
        if one in positions and other in positions
    }


def _distance_plot(title: str, lines: dict[str, np.ndarray]) -> dict[str, Any]:
    """The lines may have unequal lengths."""
    drawn = [_plot(title, [name], values[:, None])["lines"][0] for name, values in lines.items()]
    return {"title": title, "names": list(lines), "lines": drawn, "floor": 0, "digits": 1}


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
