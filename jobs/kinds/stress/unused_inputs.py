"""Which of its inputs a policy ignores. Only actions that stay bit for bit the same can show that."""

from collections.abc import Mapping, Sequence

from django.template.defaultfilters import pluralize

from jobs.kinds.stress import grid
from jobs.kinds.stress.pairing import Pair
from jobs.kinds.stress.result import Finding, Outcome
from jobs.kinds.stress.trials import Seen, input_name
from simulators.perturbations.cameras import ALL
from simulators.perturbations.factor import CAMERA, Input

Evidence = Sequence[tuple[Seen, bool]]  # for each pair: what the perturbed episode saw, and whether the actions stayed


def evidence_of(pairs: Sequence[Pair]) -> Evidence:
    return [(b.seen, a.seen.actions == b.seen.actions) for a, b in pairs if a.seen and b.seen]


def all_stayed(evidence: Evidence) -> bool:
    return bool(evidence) and all(stayed for _, stayed in evidence)


def taken_away(outcome: Outcome) -> Input | None:
    """The input that a condition replaces or removes."""
    factor = grid.factor_of(outcome.perturb)
    return (factor.replaces(outcome.level) or factor.removes(outcome.level)) if factor else None


def names_of(target: Input, cameras: Sequence[str]) -> list[str]:
    """A level may spell a camera's name in another case."""
    if target.kind != CAMERA:
        return [input_name(target.kind)]
    return [input_name(CAMERA, each) for each in cameras if target.camera.lower() in (ALL, each.lower())]


def never_reached(outcome: Outcome, evidence: Evidence) -> bool:
    """Whether a condition that should change what the policy gets did not, as with a camera that it never asks for."""
    factor = grid.factor_of(outcome.perturb)
    if not (evidence and factor) or any(seen.changed for seen, _ in evidence):
        return False
    on_inputs = not (factor.in_simulator or factor.changes_physics or outcome.level == factor.neutral)
    return bool(taken_away(outcome)) or (on_inputs and all_stayed(evidence))


def reliance(outcome: Outcome) -> str:
    """What a fall shows if its condition takes an input away. That is no weakness."""
    if not ((factor := grid.factor_of(outcome.perturb)) and (target := taken_away(outcome))):
        return ""
    what = "its cameras" if target.camera == ALL else _in_words(input_name(*target))
    if factor.replaces(outcome.level):
        return f"So it uses {what}."
    return f"Training seldom shows this, so it does not prove that the policy uses {what}."


def findings(
    outcomes: Sequence[Outcome], evidence: Mapping[str, Evidence], cameras: Sequence[str], *, repeatable: bool
) -> dict[str, Finding]:
    """By input, for those that it ignores or of which that cannot be told."""
    given = {name for each in evidence.values() for seen, _ in each for name in seen.given}
    # A policy that has made no such promise is seen to repeat if some condition leaves all its actions as they were.
    repeatable = repeatable or any(map(all_stayed, evidence.values()))
    tests: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        if (target := taken_away(outcome)) and evidence[outcome.perturb]:
            for name in names_of(target, cameras):
                tests.setdefault(name, []).append(outcome)
    found = {}
    for name, tried in tests.items():
        if given and name not in given:
            detail = "So no change to that camera reaches it."
            found[name] = Finding(kind="ignored", text=f"It never asks for {_in_words(name)}.", detail=detail)
        elif finding := _ignored(name, tried, evidence):
            found[name] = finding
        elif not repeatable and not any(each.significant for each in tried) and _ever_moved(name, tried, evidence):
            text = f"Whether it uses {_in_words(name)} cannot be told."
            detail = "Its episodes are not known to repeat, so its actions may differ by chance."
            found[name] = Finding(kind="untold", text=text, detail=detail)
    # A policy that falls back on its other camera can do without either, and yet does not ignore them.
    ignored = {name for name, finding in found.items() if finding.kind == "ignored"}
    moved_by = {frozenset(seen.changed) for each in evidence.values() for seen, stayed in each if not stayed}
    refuted = {name for changed in moved_by if changed <= ignored for name in changed}
    return {name: finding for name, finding in found.items() if name not in refuted}


def _ignored(name: str, tried: Sequence[Outcome], evidence: Mapping[str, Evidence]) -> Finding | None:
    if any(not stayed for each in evidence.values() for seen, stayed in each if seen.changed == [name]):
        return None
    for outcome in tried:
        own = evidence[outcome.perturb]
        # A policy may plan from its first frame, which a frozen camera leaves as it is.
        count = sum(name in (seen.changed_from_start if name.startswith(CAMERA) else seen.changed) for seen, _ in own)
        if count and all_stayed(own):
            phrase, episodes = grid.phrase(outcome.perturb), f"{count:,} episode{pluralize(count)}"
            detail = f"{phrase}, every action stays exactly the same in the {episodes} where that changed its input."
            return Finding(
                kind="ignored",
                text=f"It ignores {_in_words(name)}.",
                detail=detail,
                **outcome.model_dump(include={"perturb", "factor", "level"}),
            )
    return None


def _ever_moved(name: str, tried: Sequence[Outcome], evidence: Mapping[str, Evidence]) -> bool:
    return any(name in seen.changed and not stayed for each in tried for seen, stayed in evidence[each.perturb])


def _in_words(name: str) -> str:
    kind, _, camera = name.partition(" ")
    return f"the {camera} {kind}" if camera else f"the {kind}"
