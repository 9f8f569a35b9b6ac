"""The files that BEHAVIOR's evaluator leaves, in its 2025 and 2026 forms."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from jobs.errors import RunFailed
from rollyard.lfs import pointer_problem

_FOLDERS = ("json", "metrics")
_NAME = re.compile(r"(?P<task>.{1,200})_(?P<instance>[0-9]{1,9})_(?P<rollout>[0-9]{1,9})")


class BadResult(RunFailed):
    pass


class _Score(BaseModel):
    final: Annotated[float, Field(ge=0, le=1)]


class _Time(BaseModel):
    simulator_steps: Annotated[int, Field(ge=0, le=1_000_000)]
    normalized_time: float | None = None


class _Fields(BaseModel):
    q_score: _Score
    time: _Time
    agent_distance: dict[str, float] = {}
    normalized_agent_distance: dict[str, float] = {}
    success: bool | None = None


@dataclass(frozen=True)
class Result:
    task: str
    instance: int
    rollout: int
    score: float
    success: bool
    steps: int
    metrics: dict[str, float]
    video: Path | None


def files_in(folder: Path) -> list[Path]:
    """The result files in an output folder, in its folder of results, or in a folder that holds several outputs."""
    patterns = [f"{above}{name}/*.json" for above in ("", "*/") for name in _FOLDERS]
    if folder.name in _FOLDERS:
        patterns.append("*.json")
    found = [file for pattern in patterns for file in folder.glob(pattern)]
    return sorted(file for file in found if not file.name.startswith("."))


def read(file: Path) -> Result:
    if not (name := _NAME.fullmatch(file.stem)):
        raise BadResult(f"{file} is not named like TASK_INSTANCE_ROLLOUT.json.")
    video = file.parent.parent / "videos" / f"{file.stem}.mp4"
    try:
        if problem := pointer_problem(file, file) or pointer_problem(video, video):
            raise BadResult(problem)
        fields = _Fields.model_validate(json.loads(file.read_bytes()))  # json, because it may hold Infinity
    except ValidationError as error:
        first = error.errors()[0]
        raise BadResult(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise BadResult(f"Cannot read {file}: {error}.") from error
    metrics: dict[str, Any] = {"normalized_time": fields.time.normalized_time}
    for group in ("agent_distance", "normalized_agent_distance"):
        metrics |= {f"{group}_{part}": value for part, value in getattr(fields, group).items()}
    return Result(
        task=name["task"],
        instance=int(name["instance"]),
        rollout=int(name["rollout"]),
        score=fields.q_score.final,
        success=fields.q_score.final == 1 if fields.success is None else fields.success,
        steps=fields.time.simulator_steps,
        metrics={key: value for key, value in metrics.items() if value is not None and math.isfinite(value)},
        video=video if video.is_file() else None,
    )
