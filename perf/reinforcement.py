"""Measures GRPO and the hidden-state controller: `python -m perf.reinforcement pick-place`, or `waypoints`.

In a kept home, what has been trained already is used again. Exits with 1 if a target is missed.
"""

from perf.correction import gain, make
from perf.site import Site, arguments_parser, exit_by, running

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def pick_place(site: Site) -> dict[str, bool]:
    benchmark = "metaworld/pick-place"
    make(site, "collect", "pp100", benchmark=benchmark, episodes=100)
    make(site, "train", "start", dataset="pp100", steps=340)
    site.wait()
    began = site.seconds
    settings = {"iterations": 80, "groups": 32, "group_size": 4, "epochs": 1, "max_steps": 64, "validation_episodes": 0}
    make(site, "reinforce", "start-grpo", policy="start", benchmark=benchmark, **settings)
    site.wait()
    minutes = (site.seconds - began) / 60
    after, before = (
        site.launch("evaluate", policy=name, benchmark=benchmark, episodes=200) for name in ("start-grpo", "start")
    )
    site.wait()
    points, _ = gain(site, f"After {minutes:.0f} minutes of GRPO, and before", after, before)
    start = site.get(f"runs/{before}")["result"]["successes"]
    return {"a start between 30% and 60%": 60 <= start <= 120, "20 points": points >= 20, "45 minutes": minutes <= 45}


def waypoints(site: Site) -> dict[str, bool]:
    benchmark = "arena/waypoints"
    make(site, "collect", "tour", benchmark=benchmark, episodes=140, perceive_every=6, noise=0.05)
    make(site, "train", "walker", dataset="tour", vlm=VLM)
    settings = {"iterations": 5, "groups": 4, "group_size": 4, "max_steps": 48, "validation_episodes": 0}
    make(site, "reinforce", "walker-grpo", policy="walker", benchmark=benchmark, **settings)
    cloned, misled, tuned = (
        site.launch("evaluate", policy=name, benchmark=benchmark, episodes=100, wrong_name=wrong)
        for name, wrong in (("walker", False), ("walker", True), ("walker-grpo", False))
    )
    site.wait()
    reached = {
        run: sum(each["score"] or 0 for each in site.get(f"episodes?run={run}")["items"])
        for run in (cloned, misled, tuned)
    }
    print("Waypoints reached: cloned {:.0f}%, wrong name {:.0f}%, after GRPO {:.0f}%".format(*reached.values()))
    points, _ = gain(site, "The right name and the wrong one", cloned, misled)
    gain(site, "After GRPO, and before", tuned, cloned)
    return {"70% of the waypoints": reached[cloned] >= 70, "30 points over the wrong name": points >= 30}


def main() -> None:
    parser = arguments_parser(__doc__)
    parser.add_argument("task", choices=["pick-place", "waypoints"])
    args = parser.parse_args()
    with running(args.keep) as site:
        targets = (pick_place if args.task == "pick-place" else waypoints)(site)
    exit_by(targets)


if __name__ == "__main__":
    main()
