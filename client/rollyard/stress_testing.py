"""Stress-tests a policy that runs in this process, on the dashboard's workers."""

from dataclasses import dataclass
from typing import Any

from rollyard.console import say
from rollyard.dashboard import dashboard
from rollyard.evaluation import serve_run
from rollyard.policy.instances import PolicyFactory


@dataclass(frozen=True)
class StressTest:
    """What the run's page shows."""

    id: int
    url: str
    policy: str  # the name of this version
    metric: str  # the benchmark's: success, score or return
    control: dict[str, Any]
    conditions: list[dict[str, Any]]  # each has `perturb`, `successes`, `episodes`, `drop`, `interval` and `p_value`
    findings: list[dict[str, Any]]  # worst first. Each has a `kind`, a `text` and a `detail`

    def __str__(self) -> str:
        return "\n".join([*(f"{each['text']} {each['detail']}".strip() for each in self.findings), self.url])


def stress(policy: PolicyFactory, benchmark: str, **more: Any) -> StressTest:
    """Rolls the policy out unperturbed and under a grid of conditions. Raises RunFailed if the run fails.

    It takes the arguments of `evaluate`, and `factors`, such as `["light", "camera:5"]`. The default is every factor
    that the benchmark offers.
    """
    run = serve_run(dashboard(), policy, {"benchmark": benchmark, **more}, "stress")
    figures = {name: run.result[name] for name in ("metric", "control", "conditions", "findings")}
    result = StressTest(id=run.id, url=run.url, policy=run.fields["params"]["policy"], **figures)
    say(str(result))
    return result
