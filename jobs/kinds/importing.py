"""`import`: turns HDF5, RLDS, LeRobot or a Rollyard download into a dataset."""

from pathlib import Path
from typing import Any

from jobs import outputs
from jobs.errors import BadParameters
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Output, Run
from jobs.params import Line, NewName, Params, field


class ImportParams(Params):
    path: Line = field(title="Path", description="A file, folder or zip on the server.")
    name: NewName | None = field(None, title="Dataset name", description="Leave empty to have one chosen.")


def plan(params: ImportParams) -> Plan:
    path = Path(params.path).absolute()
    if not path.exists():
        raise BadParameters({"path": f"There is no {path} on the server."})
    name = params.name or outputs.unused_name(Output.DATASET, path.stem)
    return Plan(
        title=f"Import {name}",
        params=params.model_copy(update={"name": name, "path": str(path)}),
        items={"import": {}},
        makes=[(Output.DATASET, name)],
    )


def finish(run: Run) -> dict[str, Any]:
    run.refresh_from_db()
    return run.result


KIND = RunKind(
    title="Import",
    description="Read HDF5, RLDS, LeRobot or a Rollyard download, and keep it as a dataset.",
    params=ImportParams,
    plan=plan,
    executor="jobs.executors.importing:ImportExecutor",
    finish=finish,
)
