"""Pairs each perturbed episode of a stress test with its control, and sums the pairs up."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jobs.kinds.stress import grid
from jobs.kinds.stress.result import Outcome, Tally
from jobs.kinds.stress.trials import Seen, Trial
from jobs.models import Run
from jobs.results import effects
from jobs.results.metrics import METRICS


class Played(NamedTuple):
    outcome: str
    score: float | None = None
    total_reward: float | None = None
    cause: str = ""
    seen: Seen | None = None


Episodes = Mapping[tuple[str, int], Played]  # by task and index
Pair = tuple[Played, Played]  # the control's episode, and the condition's


class Loaded(NamedTuple):
    policy: Mapping[str, Episodes]  # by condition, of which the control's is empty
    expert: Mapping[str, Episodes]
    reused: list[int | None]  # for each reused episode, the run that it came from


def load(run: Run) -> Loaded:
    policy, expert = (defaultdict[str, dict[tuple[str, int], Played]](dict) for _ in range(2))
    columns, reused = (f"episode__{name}" for name in ("outcome", "score", "total_reward", "cause")), []
    for payload, outcome, *rest in run.items.values_list("payload", *columns).iterator(5000):
        trial = Trial.model_validate(payload)
        key = trial.key.task, trial.key.index
        if ending := trial.expert:
            expert[trial.perturb][key] = Played(ending.outcome, ending.score, ending.total_reward)
        elif outcome:
            policy[trial.perturb][key] = Played(outcome, *rest)._replace(seen=trial.seen)
            if trial.reused:
                reused.append(trial.reuse)
    return Loaded(policy, expert, reused)


def pairs(control: Episodes, perturbed: Episodes, metric: str) -> list[Pair]:
    """An error says nothing of what the policy would have done, so its pair is left out."""
    both = ((control[key], played) for key, played in perturbed.items() if key in control)
    return [pair for pair in both if _counts(pair[0], metric) and _counts(pair[1], metric)]


def control_of(loaded: Loaded, metric: str) -> Tally:
    failures = [each for each in loaded.policy[""].values() if each.outcome == "failure"]
    return Tally(**_figures(loaded, "", metric), **_commonest_cause(failures))


def outcomes(loaded: Loaded, conditions: Sequence[str], metric: str) -> list[Outcome]:
    value, found = METRICS[metric].value, []
    for perturb in conditions:
        paired = pairs(loaded.policy[""], loaded.policy[perturb], metric)
        differences = np.array([value(before) - value(after) for before, after in paired])
        effect = effects.effect(differences, metric, len(conditions))
        lost = [after for before, after in paired if (before.outcome, after.outcome) == ("success", "failure")]
        factor, level = grid.factor_and_level(perturb)
        found.append(
            Outcome(
                **_figures(loaded, perturb, metric),
                **_commonest_cause(lost),
                **vars(effect),
                significant=effect.significant,
                factor=factor,
                level=level,
                pairs=len(paired),
                new_failures=len(lost),
            )
        )
    return found


def _counts(played: Played, metric: str) -> bool:
    return played.outcome != "error" and METRICS[metric].has_value(played)


def _figures(loaded: Loaded, perturb: str, metric: str) -> dict[str, Any]:
    def of(episodes: Collection[Played]) -> dict[str, Any]:
        values = np.array([METRICS[metric].value(each) for each in episodes if _counts(each, metric)])
        endings = Counter(each.outcome for each in episodes)
        counts = {"episodes": len(episodes), "successes": endings["success"], "errors": endings["error"]}
        return {"perturb": perturb, "value": METRICS[metric].mean(values) if len(values) else None, **counts}

    expert = loaded.expert.get(perturb)
    return of(loaded.policy[perturb].values()) | {"expert": Tally(**of(expert.values())) if expert else None}


def _commonest_cause(failures: Collection[Played]) -> dict[str, Any]:
    causes = Counter(sorted(each.cause for each in failures if each.cause))  # sorted, so that a tie is always won alike
    known = causes.total() > len(failures) / 2  # a reused control may be older than its simulator's stages
    return dict(zip(("cause", "cause_count"), causes.most_common(1)[0], strict=True)) if known else {}
