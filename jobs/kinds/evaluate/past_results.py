"""`evaluate results=FOLDER`: imports the result files that BEHAVIOR's evaluator wrote elsewhere."""

from typing import Any

from jobs.catalog import benchmarks
from jobs.errors import BadParameters, blaming
from jobs.kind import Plan
from jobs.kinds.common.recipes import located
from jobs.kinds.evaluate.base import Evaluation, external_run_fields
from jobs.models import Checkpoint
from jobs.params import Line, Params, PathText, field
from jobs.recipes import behavior_results


class PastResultsParams(Params):
    results: PathText = field(
        title="Folder",
        description="On the server: the evaluator's output, with json/ or metrics/, and videos/.",
        allowlist="path",
    )
    policy: Line = field(
        title="Policy", description="A checkpoint, or any name for the policy that was evaluated.", choices="checkpoint"
    )


class ImportPastResults(Evaluation[PastResultsParams]):
    description = "Import the scores and videos of an evaluation that ran elsewhere. They get their own leaderboard."
    params = PastResultsParams
    executor = "jobs.kinds.evaluate.recipe_executor:PastResultsExecutor"
    gpu_use = "none"
    evaluates = retries_errors = False

    def plan(self, params: PastResultsParams) -> Plan:
        folder = located(params.results, "results")
        items: dict[str, dict[str, Any]] = {}
        tasks = set()
        for file in behavior_results.files_in(folder):
            with blaming("results", behavior_results.BadResult):
                result = behavior_results.read(file)
            if (key := f"{result.task}/{result.instance}/{result.rollout}") in items:
                problem = f"{file} and {items[key]['file']} are the same rollout. Import them separately."
                raise BadParameters({"results": problem})
            items[key] = {"file": str(file)}
            tasks.add(result.task)
        if not items:
            raise BadParameters({"results": f"{folder} has no result files, in json/ or in metrics/."})
        benchmark = benchmarks.of_evaluator("behavior", sorted(tasks))
        checkpoint = Checkpoint.objects.filter(name=params.policy).first()
        return Plan(
            title=f"Import results of {params.policy} on {benchmark.name}",
            params=params.model_copy(update={"results": str(folder)}),
            items=items,
            fields=external_run_fields(benchmark, params.policy) | {"checkpoint": checkpoint},
        )
