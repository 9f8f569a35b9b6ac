"""Closes the loop on the demo policy's worst weakness: `python -m perf.robustness`.

It runs the demo first, unless the home of `--keep` has it already. Exits with 1 if a target is missed.
"""

import json
from typing import Any

from perf.site import Site, exit_by, home_argument, running

STRESS = {"policy": "demo-policy", "benchmark": "metaworld/demo"}


def result_of(site: Site, run: int) -> dict[str, Any]:
    site.wait()
    result = site.get(f"runs/{run}")["result"]
    for each in (result["control"], *result["conditions"]):
        print(f"         {each['perturb'] or 'control':<18} {each['successes']}/{each['episodes']}", flush=True)
    return result


def main() -> None:
    with running(home_argument(__doc__), "--demo") as site:
        site.wait()
        choosing = site.launch("stress", **STRESS, factors="light,table_colour,camera", split="validation", episodes=10)
        worst = max(result_of(site, choosing)["conditions"], key=lambda each: each["drop"])["perturb"]
        before = site.launch("stress", **STRESS, factors=worst, episodes=50)
        (weakness,) = result_of(site, before)["conditions"]
        *_, after = json.loads(site.fetch(f"/api/v1/runs/{before}/retrain", {"perturb": worst}))
        changes = result_of(site, after["id"])["beside"]["changes"]
    for change in changes:
        low, high = (100 * end for end in change["interval"])
        print(f"{change['phrase']}: {change['before']:.1%} to {change['after']:.1%} ({low:+.1f} to {high:+.1f} points)")
    clean, perturbed = (change["after"] - change["before"] for change in changes)
    print(f"It wins back {perturbed / weakness['drop']:.0%} of a drop of {100 * weakness['drop']:.1f} points.")
    exit_by(
        {
            "two thirds of the drop won back": perturbed >= 2 / 3 * weakness["drop"],
            "at most 5 points lost on clean episodes": clean >= -0.05,
        }
    )


if __name__ == "__main__":
    main()
