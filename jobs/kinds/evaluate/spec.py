"""`evaluate`: rolls a policy out from a benchmark's held-out initial states."""

from django.urls import reverse

from jobs.kind import Plan
from jobs.kinds.common.recipes import recipe_forms
from jobs.kinds.evaluate.base import Evaluation
from jobs.kinds.evaluate.past_results import ImportPastResults
from jobs.kinds.evaluate.planning import EvaluateParams, plan_evaluation
from jobs.kinds.evaluate.preset_spec import EvaluateByPreset
from jobs.kinds.evaluate.recipe_spec import EvaluateByRecipe


class Evaluate(Evaluation[EvaluateParams]):
    description = "Run a policy from held-out initial states, record every episode, and put it on the leaderboard."
    params = EvaluateParams
    executor = "jobs.kinds.evaluate.executor:EvaluateExecutor"
    variants = {"recipe": EvaluateByRecipe(), "results": ImportPastResults(), "preset": EvaluateByPreset()}

    def forms(self) -> list[tuple[str, str]]:
        plain = reverse("launch", args=["evaluate"])
        recipes = recipe_forms("evaluate", "evaluate")
        own = [("Rollyard's simulators", plain), ("Published checkpoint", f"{plain}?preset=")]
        return [*own, *recipes, ("Past BEHAVIOR results", f"{plain}?results=")]

    def plan(self, params: EvaluateParams) -> Plan:
        return plan_evaluation(params)
