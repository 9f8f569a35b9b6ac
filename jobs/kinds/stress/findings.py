"""Says what a stress test found, in plain sentences."""

from collections.abc import Collection, Sequence
from typing import get_args

from django.template.defaultfilters import pluralize

from jobs.kinds.stress import grid, pairing, unused_inputs
from jobs.kinds.stress.result import Finding, Kind, Outcome, StressResult, Tally
from jobs.kinds.stress.unused_inputs import Evidence
from jobs.results.metrics import METRICS, Metric, Success
from simulators.perturbations.cameras import ALL
from simulators.perturbations.factor import CAMERA, Input

_FLOOR = 0.2  # a control below this has too little to lose for "nothing measurable" to mean anything
_SMALL = 0.25  # of the control's value. An interval that allows a larger fall shows no robustness
_FEWEST_RETURNS = 20  # pairs. Fewer may well miss a loss that strikes one episode in four, and t would not allow for it


def diagnose(
    loaded: pairing.Loaded,
    conditions: Sequence[str],
    metric: str,
    cameras: Sequence[str] = (),
    *,
    repeatable: bool = True,
    privileged: bool = False,
) -> StressResult:
    control, outcomes = pairing.control_of(loaded, metric), pairing.outcomes(loaded, conditions, metric)
    evidence = {
        each: unused_inputs.evidence_of(pairing.pairs(loaded.policy[""], loaded.policy[each], metric))
        for each in conditions
    }
    unused = unused_inputs.findings(outcomes, evidence, cameras, repeatable=repeatable)
    ignored = {name for name, finding in unused.items() if finding.kind == "ignored"}
    writer = _Writer(control, METRICS[metric], cameras)
    findings = [writer.of_control(privileged=privileged), *writer.of_errors(control), *unused.values()]
    for outcome in sorted(outcomes, key=lambda each: (-(each.drop or 0), -(each.interval or (0, 0))[1])):
        findings += [*writer.of_errors(outcome), *writer.of_condition(outcome, evidence[outcome.perturb], ignored)]
    return StressResult(
        metric=metric,
        episodes=sum(each.episodes for each in (control, *outcomes)),
        errors=sum(each.errors for each in (control, *outcomes)),
        reused=len(loaded.reused),
        reused_from=next(iter(loaded.reused), None),
        control=control,
        conditions=outcomes,
        findings=sorted(findings, key=lambda finding: get_args(Kind).index(finding.kind)),
    )


class _Writer:
    def __init__(self, control: Tally, metric: Metric, cameras: Sequence[str]) -> None:
        self._control, self._metric, self._cameras = control, metric, cameras
        self._counts_successes = isinstance(metric, Success)
        self._subject, self._unit = ("success", " points") if self._counts_successes else (f"the {metric.name}", "")
        self._at_floor = metric.bounded and control.value is not None and control.value < _FLOOR

    def of_control(self, *, privileged: bool) -> Finding:
        control, details = self._control, []
        if control.value is None:
            return Finding(kind="floor", text="The control has no result, so nothing can be compared with it.")
        text = f"Without any perturbation, it {self._achieves(control)}."
        if self._at_floor:
            details.append("That leaves too little to lose, so this test cannot show that it is robust.")
        if control.cause and self._metric.bounded:
            failures = control.counted - control.successes
            details.append(
                f"The commonest cause of failure is “{control.cause}” ({control.cause_count} of {failures})."
            )
        if privileged:
            details.append("It reads the simulator's own state, so it does not depend on what a policy is shown.")
        return Finding(kind="floor" if self._at_floor else "control", text=text, detail=" ".join(details))

    def of_errors(self, tally: Tally) -> list[Finding]:
        if not tally.errors:
            return []
        phrase = grid.phrase(tally.perturb)
        text = f"{phrase}, {tally.errors:,} of {tally.episodes:,} episode{pluralize(tally.episodes)} ended in an error."
        detail = "Their pairs are left out, and count neither for nor against the policy."
        return [_finding("errors", tally, text, detail)]

    def of_condition(self, outcome: Outcome, evidence: Evidence, ignored: Collection[str]) -> list[Finding]:
        """Nothing, if another finding says all that there is to say."""
        if outcome.drop is None:
            return []
        phrase = grid.phrase(outcome.perturb)
        if outcome.significant:
            return [self._change(phrase, outcome)]
        same_actions = unused_inputs.all_stayed(evidence)
        changed = {name for seen, _ in evidence for name in seen.changed}
        if unused_inputs.never_reached(outcome, evidence):
            target = unused_inputs.taken_away(outcome) or Input(CAMERA, ALL)
            if (names := {*unused_inputs.names_of(target, self._cameras)}) and names <= {*ignored}:
                return []
            text = f"{phrase}, what the policy gets is no different, so this condition tests nothing."
            return [_finding("untold", outcome, text)]
        if self._at_floor or (same_actions and changed and changed <= {*ignored}):
            return []
        return [self._no_change(phrase, outcome, same_actions=same_actions)]

    def _change(self, phrase: str, outcome: Outcome) -> Finding:
        assert outcome.drop and outcome.interval and outcome.value is not None and self._control.value is not None
        falls, (least, most) = outcome.drop > 0, sorted(map(abs, outcome.interval))
        text = f"{phrase}, {self._subject} {'falls' if falls else 'rises'} by {self._size(outcome.drop)}{self._unit}."
        interval = f"the 95% interval is {self._size(least)} to {self._size(most)}{self._unit}"
        details = [f"It goes {self._from_to(outcome)}, and {interval}."]
        if outcome.pairs < outcome.episodes:
            details = [
                f"That is over the {outcome.pairs:,} of {outcome.episodes:,} pairs without an error, and {interval}."
            ]
        if falls and (reliance := unused_inputs.reliance(outcome)):
            details.insert(0, reliance)
        if falls and outcome.cause and self._metric.bounded:
            share = f"{outcome.cause_count} of {outcome.new_failures}"
            details.append(f"The commonest cause of the new failures is “{outcome.cause}” ({share}).")
        kind: Kind = "gain" if not falls else "reliance" if unused_inputs.taken_away(outcome) else "weakness"
        return _finding(kind, outcome, text, " ".join([*details, self._possible(outcome)]))

    def _no_change(self, phrase: str, outcome: Outcome, *, same_actions: bool) -> Finding:
        seen = f"It goes {self._from_to(outcome)}." if outcome.drop and outcome.pairs == outcome.episodes else ""
        detail = f"{'Its actions stay exactly the same.' if same_actions else seen} {self._possible(outcome)}"
        if outcome.interval is None or (not self._metric.bounded and outcome.pairs < _FEWEST_RETURNS):
            few = "one pair of episodes is" if outcome.pairs == 1 else f"{outcome.pairs} pairs of episodes are"
            return _finding("unclear", outcome, f"{phrase}, {few} too few to tell.", detail)
        low, high = outcome.interval
        span = f"the drop in {self._metric.name} lies between {self._signed(low)} and {self._signed(high)}{self._unit}"
        # Each pair that was left out might have been a loss.
        unknown = 1 - outcome.pairs / outcome.episodes
        worst = (1 - unknown) * high + unknown if self._metric.bounded else float("inf") if unknown else high
        unmoved = same_actions and not (outcome.drop or unknown)
        if unmoved or worst <= _SMALL * abs(self._control.value or 0):
            return _finding("harmless", outcome, f"{phrase}, it loses nothing measurable: {span}.", detail)
        why = "errors leave the effect open" if unknown else "the episodes are too few to tell"
        return _finding("unclear", outcome, f"{phrase}, {why}: {span}.", detail)

    def _possible(self, outcome: Outcome) -> str:
        """What the expert's episodes say of the task. Its success shows it possible, but its failure proves nothing."""
        before, after = self._control.expert, outcome.expert
        if before is None or after is None:
            return ""
        if before.value is None or after.value is None:
            return "The expert's episodes ended in errors, so nothing shows whether the task is still possible."
        usually = f"{before.successes:,}" if self._counts_successes else self._metric.text(before.value)
        if self._counts_successes and before.counted != after.counted:
            usually += f" of {before.counted:,}"
        figures = f"The expert {self._achieves(after)}, against {usually} without the change"
        if self._metric.bounded and before.value < _FLOOR:
            return f"{figures}, which does not show whether the task is still possible."
        if self._metric.bounded and after.value < _FLOOR:
            return f"{figures}. That leaves open whether the task is still possible, since an expert can be brittle."
        lost = before.value - after.value
        explains = outcome.significant and lost > (outcome.drop or 0) / 2 > 0
        if explains or lost > _SMALL * abs(before.value):
            return f"{figures}. The task may have become harder, or the expert may be brittle."
        return f"{figures}, so the task is still possible."

    def _achieves(self, tally: Tally) -> str:
        episodes = f"{tally.counted:,} episode{pluralize(tally.counted)}"
        if self._counts_successes:
            return f"succeeds in {tally.successes:,} of {episodes}"
        return f"has a mean {self._metric.name} of {self._metric.text(tally.value or 0)} over {episodes}"

    def _from_to(self, outcome: Outcome) -> str:
        return f"from {self._metric.text(self._control.value or 0)} to {self._metric.text(outcome.value or 0)}"

    def _size(self, difference: float) -> str:
        return self._metric.text(abs(difference)).removesuffix("%")

    def _signed(self, difference: float) -> str:
        return ("−" if difference < 0 else "") + self._size(difference)


def _finding(kind: Kind, about: Tally, text: str, detail: str = "") -> Finding:
    condition = about.model_dump(include={"perturb", "factor", "level"})
    return Finding(kind=kind, text=text, detail=detail.strip(), **condition)
