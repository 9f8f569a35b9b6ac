"""Ranks one large board in a process of its own: `python -m jobs.results.rerank BENCHMARK SPLIT SET`."""

import os
import sys

import django


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    django.setup()

    from jobs.models import Benchmark  # models can be imported only after setup
    from jobs.results import cached_boards
    from jobs.results.episode_sets import NamedSet

    benchmark, split, asked = sys.argv[1:]
    cached_boards.store(Benchmark.objects.get(pk=benchmark), split, NamedSet.parse(asked) if asked else None)


if __name__ == "__main__":
    main()
