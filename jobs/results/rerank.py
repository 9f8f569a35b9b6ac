"""Ranks one large board in a process of its own: `python -m jobs.results.rerank BENCHMARK SPLIT`."""

import os
import sys

import django


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    django.setup()

    from jobs.models import Benchmark  # models can be imported only after setup
    from jobs.results import standings

    standings.store(Benchmark.objects.get(pk=sys.argv[1]), sys.argv[2])


if __name__ == "__main__":
    main()
