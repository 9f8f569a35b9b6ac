"""A whole kind of run as a plug-in, with a requirement, a curve, a page section and a stored file of its own."""

import os
from pathlib import Path

from jobs.kind import Curve, Executor, Plan, RunKind
from jobs.models import Requirement
from jobs.params import Params, field

LICENCE = Requirement("licence", "abacus")


class SquaresParams(Params):
    count: int = field(3, title="Count", ge=1, le=100)


class SquaresExecutor(Executor[SquaresParams]):
    def execute(self, claim):
        squares = [number**2 for number in range(1, self.params.count + 1)]
        for step, square in enumerate(squares, start=1):
            claim.record_metrics(step, {"square": square}, progress=step / len(squares))
        (folder := self.scratch / claim.token).mkdir()
        (folder / "squares.txt").write_text(" ".join(map(str, squares)))
        with claim.storing(folder) as (path, _), claim.committing() as run:
            run.update(result={"sum": sum(squares), "folder": path})


class Squares(RunKind[SquaresParams]):
    title = "Squares"
    description = "Adds up square numbers."
    params = SquaresParams
    executor = "squares:SquaresExecutor"
    curves = {"square": Curve("Each square")}

    def plan(self, params):
        return Plan(f"Sum {params.count} squares", params, items={"sum": {}}, requires=[LICENCE])

    def provided_here(self):
        return [LICENCE] if Path(os.environ["ABACUS_LICENCE"]).exists() else []

    def page_context(self, run):
        return {"mean": run.result["sum"] / run.parameters.count} if run.result else {}

    def downloads(self, run):
        return {"table": run.result["folder"]} if run.result else {}


KIND = Squares()
