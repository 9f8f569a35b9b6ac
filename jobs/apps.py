"""Registers the built-in kinds of run and policy sources, once the models that they use are loaded."""

from django.apps import AppConfig


class JobsConfig(AppConfig):
    name = "jobs"

    def ready(self) -> None:
        from jobs.kind import run_kinds
        from jobs.kinds.built_in import KINDS
        from jobs.serving.built_in import SOURCES
        from jobs.serving.source import policy_sources

        run_kinds.built_in.update(KINDS)
        policy_sources.built_in.update(SOURCES)
