"""`stress`: rolls a policy out unperturbed and under a grid of conditions, and says what each one costs."""

from collections.abc import Mapping, Sequence
from typing import Any

from jobs.errors import BadParameters, RunFailed
from jobs.kind import Plan, RunKind
from jobs.kinds.common import rollouts
from jobs.kinds.stress.planning import StressParams, conditions_of, design
from jobs.kinds.stress.result import findings_of, result_of
from jobs.kinds.stress.trials import Trial
from jobs.models import Run
from jobs.models.episodes import UNPERTURBED
from jobs.params import validate


class Stress(RunKind[StressParams]):
    """Its methods import the statistics only when called, since SciPy would delay the start of every run."""

    title = "Stress test"
    description = (
        "Run a policy on the same episodes with one thing changed at a time, and learn what it is sensitive to and "
        "what it ignores. No leaderboard counts these episodes."
    )
    params = StressParams
    executor = "jobs.kinds.stress.executor:StressExecutor"
    stresses = evaluates = retries_errors = True

    def plan(self, params: StressParams) -> Plan:
        return design(params).plan

    def forecast(self, values: Mapping[str, Any]) -> str:
        if not (values.get("policy") and values.get("benchmark")):
            return "Choose a policy and a benchmark to see how many episodes this plays."
        try:
            return str(design(validate(StressParams, values)))
        except BadParameters as error:
            return " ".join(f"{name.capitalize()}: {problem}" for name, problem in error.errors.items())

    def finish(self, run: Run) -> dict[str, Any]:
        from jobs.kinds.stress import changes, findings, pairing
        from jobs.results import fingerprints, metrics

        run.refresh_from_db()
        counts = rollouts.tally(run.episodes.all())
        if counts["errors"] == counts["episodes"]:
            raise RunFailed(rollouts.only_errors(run), counts)
        cameras = fingerprints.camera_names(run.fingerprint)
        traits = {"repeatable": run.repeatable, "privileged": run.privileged}
        loaded, metric = pairing.load(run), metrics.name_for(run)
        result = findings.diagnose(loaded, conditions_of(run), metric, cameras, **traits)
        if earlier := run.params.get("beside"):
            result.beside = changes.since(earlier, run, loaded, metric)
        return result.model_dump(mode="json")

    def page_context(self, run: Run) -> dict[str, Any]:
        from jobs.kinds.stress import charts, overlays, retraining
        from jobs.results import episode_errors, episode_results

        result = result_of(run) or overlays.so_far(run)
        earlier = overlays.earlier_of(run)
        columns = overlays.columns_of([earlier, run]) if earlier else [overlays.Column(run, run.policy, result)]
        return {
            "stress": result,
            "earlier": earlier,
            "retrainings": retraining.offers(run),
            "later_tests": Run.stress_tests().filter(params__beside=run.pk, archived=False).order_by("pk"),
            "errors": result.errors,
            # A perturbation may drive a policy out of bounds, which then says nothing of its scale and units.
            "out_of_bounds": episode_results.out_of_bounds(run.pk).filter(UNPERTURBED).first(),
            **episode_errors.page_context(run, result.errors),
            "factor_charts": charts.by_factor(columns, only={each.factor for each in result.conditions}),
            "rivals": overlays.rivals_of(run),
        }

    def result_lines(self, run: Run) -> Sequence[str]:
        return list(map(str, findings_of(run)))

    def downloads(self, run: Run) -> Mapping[str, str]:
        payloads = run.items.filter(payload__by_expert=True).order_by("pk").values_list("payload", flat=True)
        return {
            f"expert/{trial.perturb.replace(':', '-') or 'control'}/{place}": trial.expert.path
            for place, trial in enumerate(map(Trial.model_validate, payloads))
            if trial.expert
        }
