"""One launch that plays several policies at several delays and execution horizons."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any, Literal

from django.contrib.auth.models import User
from pydantic import AfterValidator

from jobs.errors import BadParameters
from jobs.launch.sweeps import launch_evaluations
from jobs.models import Group
from jobs.params import (
    EpisodeCount,
    Line,
    Listed,
    Params,
    PolicyName,
    Seed,
    field,
    numbers_in,
    validate,
)
from jobs.serving.source import resolve
from policies.chunking import GUIDED, RECEDING, Schedule

_Numbers = Annotated[Listed, AfterValidator(lambda text: numbers_in(text) and text)]


class DelaySweepParams(Params):
    policies: list[PolicyName] = field(title="Policies", choices="checkpoint")
    benchmark: Line = field(title="Benchmark", choices="benchmark")
    delays: _Numbers = field("0,2,4,8", title="Delays", description="In simulated steps.")
    executes: _Numbers = field(
        "8",
        title="Actions executed per chunk",
        description="Pairs outside delay ≤ execute ≤ chunk − delay are left out.",
    )
    episodes: EpisodeCount = field(50, title="Episodes per task")
    real_time_chunking: bool = field(False, title="Also play flow policies with Real-Time Chunking")
    seed: Seed = field(0, title="Seed", advanced=True)
    split: Literal["test", "validation"] = field("test", title="Split", advanced=True)


def launch_delay_sweep(values: Mapping[str, Any], *, owner: User | None = None) -> Group:
    params = validate(DelaySweepParams, values)
    if not params.policies:
        raise BadParameters({"policies": "Choose at least one."})
    common = params.model_dump(include={"benchmark", "episodes", "seed", "split"})
    try:
        cells = [common | cell for policy in dict.fromkeys(params.policies) for cell in _cells(policy, params)]
        return launch_evaluations(f"Delay sweep on {params.benchmark}"[:200], cells, owner)
    except BadParameters as error:
        plural = {"policy": "policies", "delay": "delays", "execute": "executes"}
        raise BadParameters({plural.get(name, name): message for name, message in error.errors.items()}) from error


def _cells(policy: str, params: DelaySweepParams) -> Iterator[dict[str, Any]]:
    source = resolve(policy)
    if not (can := source.capabilities).chunked:
        raise BadParameters({"policy": f"{source.why_no_chunks} A delay means nothing to it."})
    # Whether the server at a bare address can be guided is not known until it answers.
    modes = [RECEDING, GUIDED] if params.real_time_chunking and can.guidable and source.output else [RECEDING]
    pairs = [
        (execute, delay)
        for execute, delay in product(numbers_in(params.executes), numbers_in(params.delays))
        if not Schedule(execute=execute, delay=delay).problem(can.horizon or 2**31, None)
    ]
    if not pairs:
        raise BadParameters({"delay": f"No pair keeps delay ≤ execute ≤ chunk − delay for {policy}."})
    for mode, (execute, delay) in product(modes, pairs):
        yield {"policy": policy, "mode": mode, "execute": execute, "delay": delay}
