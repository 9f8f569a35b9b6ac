"""Measures A2C2 under a delay of half the chunk: `python -m perf.correction conveyor`, or `metaworld`.

The settings below were chosen on validation episodes. In a kept home, what has been trained already is used again.
Exits with 1 if a target is missed.
"""

from typing import Any

from perf.site import Site, arguments_parser, exit_by, running

LATE = {"execute": 8, "delay": 8}


def make(site: Site, kind: str, name: str, **params: Any) -> None:
    if name not in {each["name"] for each in site.get("datasets" if kind == "collect" else "checkpoints")["items"]}:
        site.launch(kind, name=name, **params)


def gain(site: Site, title: str, a: int, b: int) -> tuple[float, float]:
    """In points, and its p-value."""
    test = site.get(f"compare?a={a}&b={b}")
    wins = [site.get(f"runs/{run}")["result"]["successes"] for run in (a, b)]
    low, high = (100 * end for end in test["interval"])
    print(f"{title}: {wins[0]} against {wins[1]} of {test['pairs']}", end=", ")
    print(f"{low:+.1f} to {high:+.1f} points, p = {test['p_value']:.2g}")
    return 100 * test["difference"], test["p_value"]


def conveyor(site: Site) -> dict[str, bool]:
    make(site, "collect", "belt", benchmark="arena/conveyor", episodes=400, noise=0.3, frame_stride=1)
    make(site, "train", "belt-base", dataset="belt", steps=4000)
    make(site, "correct", "belt-head", policy="belt-base", dataset="belt", cameras="wrist")

    def evaluate(policy: str, **settings: Any) -> int:
        return site.launch("evaluate", policy=policy, benchmark="arena/conveyor", episodes=200, **settings)

    prompt, plain, head = evaluate("belt-base", execute=2), evaluate("belt-base", **LATE), evaluate("belt-head", **LATE)
    guided = evaluate("belt-base", mode="real_time_chunking", guidance=1, **LATE)
    site.wait()
    undelayed = site.get(f"runs/{prompt}")["result"]["successes"]
    print(f"The base with no delay, executing 2: {undelayed} of 200")
    over_base, over_rival = (
        gain(site, "Head and base", head, plain),
        gain(site, "Head and Real-Time Chunking", head, guided),
    )
    return {
        "the base reaches 70% with no delay": undelayed >= 140,
        "25 points over the base": over_base[0] >= 25,
        "better than Real-Time Chunking": over_rival[0] > 0 and over_rival[1] < 0.05,
    }


def metaworld(site: Site) -> dict[str, bool]:
    suite, targets, runs = "metaworld/mt3", {}, {}
    make(site, "collect", "mw-fresh", benchmark=suite, episodes=150, seed=1, noise=0.3)
    for demonstrations, stem in ((100, "mw"), (50, "mw50")):
        base, head = f"{stem}-base", f"{stem}-fresh-blind"
        make(site, "collect", stem, benchmark=suite, episodes=demonstrations)
        make(site, "train", base, dataset=stem, steps=5000)
        make(site, "correct", head, policy=base, dataset="mw-fresh")
        runs[demonstrations] = [
            site.launch("evaluate", policy=name, benchmark=suite, episodes=70, **LATE) for name in (head, base)
        ]
    site.wait()
    site.print_board(suite)
    for demonstrations, (with_head, without) in runs.items():
        points, p_value = gain(site, f"Head and base, from {demonstrations} demonstrations", with_head, without)
        targets[f"10 points at p < 0.05, from {demonstrations} demonstrations"] = points >= 10 and p_value < 0.05
    return targets


def main() -> None:
    parser = arguments_parser(__doc__)
    parser.add_argument("task", choices=["conveyor", "metaworld"])
    args = parser.parse_args()
    with running(args.keep) as site:
        targets = (conveyor if args.task == "conveyor" else metaworld)(site)
    exit_by(targets)


if __name__ == "__main__":
    main()
