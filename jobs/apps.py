"""Registers the built-in kinds of run and policy sources, once the models that they use are loaded."""

from pkgutil import resolve_name

from django.apps import AppConfig

# In the order of the launch page.
KINDS = {
    "collect": "jobs.kinds.collect.spec:Collect",
    "train": "jobs.kinds.train.spec:Train",
    "correct": "jobs.kinds.correct.spec:Correct",
    "reinforce": "jobs.kinds.reinforce.spec:Reinforce",
    "evaluate": "jobs.kinds.evaluate.spec:Evaluate",
    "replay": "jobs.kinds.replay.spec:Replay",
    "latents": "jobs.kinds.latents.spec:MapLatents",
    "install": "jobs.kinds.install.spec:Install",
    "register": "jobs.kinds.register.spec:Register",
    "import": "jobs.kinds.importing.spec:Import",
    "export": "jobs.kinds.exporting.spec:Export",
}
# These names are stored for checkpoints that are being trained.
SOURCES = {
    "baseline": "jobs.serving.baseline:Baseline",
    "native": "jobs.serving.native:Native",
    "recipe": "jobs.serving.recipe:RecipeServed",
    "server": "jobs.serving.server:RunningServer",
    "correction": "jobs.serving.corrected:Corrected",
    "controller": "jobs.serving.controller:Controller",
}


class JobsConfig(AppConfig):
    name = "jobs"

    def ready(self) -> None:
        from jobs.kind import run_kinds
        from jobs.serving.source import policy_sources

        run_kinds.built_in.update({name: resolve_name(kind)() for name, kind in KINDS.items()})
        policy_sources.built_in.update({name: resolve_name(source) for name, source in SOURCES.items()})
