"""Collects, trains `tiny` and evaluates it on MT10 in a fresh home: `python -m perf.mt10`. Run it on a quiet machine.

Exits with 1 if a target is missed.
"""

from perf.site import exit_by, home_argument, running

BENCHMARK = "metaworld/mt10"
TRAINING_STEPS = 10_000


def main() -> None:
    with running(home_argument(__doc__)) as site:
        site.launch("collect", benchmark=BENCHMARK, episodes=50, name="mt10-data")
        site.launch("train", dataset="mt10-data", steps=TRAINING_STEPS, name="mt10-tiny")
        site.launch("evaluate", policy="mt10-tiny", benchmark=BENCHMARK, episodes=50)
        site.wait()
        (row,) = site.print_board(BENCHMARK)
    exit_by({"80% on MT10": row["value"] >= 0.8, "all three runs within 45 minutes": max(site.ended.values()) <= 2700})


if __name__ == "__main__":
    main()
