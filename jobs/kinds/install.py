"""`install`: builds a simulator's virtualenv and fetches its assets."""

from typing import Any

from episodes.registry import UnknownName
from jobs.errors import BadParameters
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Run
from jobs.params import Line, Params, field
from simulators.registry import simulators


class InstallParams(Params):
    simulator: Line = field(title="Simulator")


def plan(params: InstallParams) -> Plan:
    known = simulators.load_all()[0]
    if (entry := known.get(params.simulator)) is None:
        raise BadParameters({"simulator": str(UnknownName("simulator", params.simulator, known))})
    if entry.pins is None:
        raise BadParameters({"simulator": f"{entry.title} runs in Rollyard's own virtualenv, and is ready."})
    return Plan(title=f"Install {entry.title}", params=params, items={params.simulator: {}})


def finish(run: Run) -> dict[str, Any]:
    return {"simulator": run.params["simulator"]}


KIND = RunKind(
    title="Install",
    description="Build a simulator's virtualenv and fetch its assets.",
    params=InstallParams,
    plan=plan,
    executor="jobs.executors.install:InstallExecutor",
    finish=finish,
    in_menu=False,
)
