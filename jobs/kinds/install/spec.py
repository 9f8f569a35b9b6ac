"""`install`: builds a simulator's virtualenv and fetches its assets."""

from typing import Any

from episodes.registry import UnknownName
from jobs.catalog import installations
from jobs.errors import BadParameters
from jobs.kind import Plan, RunKind
from jobs.models import Run, Worker
from jobs.params import Line, Params, field
from simulators.registry import simulators


class InstallParams(Params):
    simulator: Line = field(title="Simulator")


class Install(RunKind[InstallParams]):
    title = "Install"
    description = "Build a simulator's virtualenv and fetch its assets."
    params = InstallParams
    executor = "jobs.kinds.install.executor:InstallExecutor"
    gpu_use = "none"
    in_menu, installs_simulator = False, True

    def plan(self, params: InstallParams) -> Plan:
        known = simulators.loaded()
        if (entry := known.get(params.simulator)) is None:
            raise BadParameters({"simulator": str(UnknownName("simulator", params.simulator, known))})
        if entry.pins is None:
            raise BadParameters({"simulator": f"{entry.title} runs in Rollyard's own virtualenv, and is ready."})
        return Plan(title=f"Install {entry.title}", params=params, items={params.simulator: {}})

    def suits(self, worker: Worker, run: Run) -> bool:
        """A worker that has the simulator leaves the run to one that lacks it. Compute nodes may have no internet."""
        if worker.pool:
            return False
        wanted = installations.requirement(run.parameters.simulator)
        return wanted not in worker.capabilities or all(
            wanted in each.capabilities or each.draining for each in Worker.online().filter(pool="")
        )

    def finish(self, run: Run) -> dict[str, Any]:
        return {"simulator": run.params["simulator"]}
