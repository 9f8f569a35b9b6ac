"""What differs between a stress test and the earlier one that it is shown beside."""

import numpy as np

from jobs.kinds.stress import grid, overlays, pairing
from jobs.kinds.stress.result import Beside, Change, StressResult, result_of
from jobs.models import Run
from jobs.results import effects, leaderboard
from jobs.results.metrics import METRICS


def since(earlier_id: int, run: Run, loaded: pairing.Loaded, metric: str) -> Beside:
    """Pairs the two policies' episodes, in the control and under each condition that both have."""
    earlier = Run.stress_tests().filter(pk=earlier_id).first()
    if earlier is None or (before := result_of(earlier)) is None:
        return Beside(run=earlier_id, obstacle="it has been deleted" if earlier is None else "it is being retried")
    if unlike := overlays.difference(earlier, run):
        return Beside(run=earlier_id, obstacle=f"it has {unlike}")
    theirs, rules = pairing.load(earlier).policy, METRICS[metric]
    shared = ["", *(each.perturb for each in before.conditions if each.perturb in loaded.policy)]
    changes = []
    for perturb in shared:
        if pairs := pairing.pairs(theirs[perturb], loaded.policy[perturb], metric):
            old, new = np.array([[rules.value(each) for each in pair] for pair in pairs]).T
            gain = effects.effect(new - old, metric, len(shared))
            changes.append(
                Change(
                    perturb=perturb,
                    phrase=grid.phrase(perturb),
                    pairs=len(pairs),
                    before=rules.mean(old),
                    after=rules.mean(new),
                    interval=gain.interval,
                    p_value=gain.p_value,
                    significant=gain.significant,
                    earlier_drop=_weakness(before, perturb),
                )
            )
    compared = {change.perturb for change in changes}
    untested = [finding.perturb for finding in before.weaknesses if finding.perturb not in compared]
    return Beside(run=earlier_id, policy=leaderboard.row_name(earlier), changes=changes, untested=untested)


def _weakness(result: StressResult, perturb: str) -> float | None:
    weak = any(finding.perturb == perturb for finding in result.weaknesses)
    return next((each.drop for each in result.conditions if weak and each.perturb == perturb), None)
