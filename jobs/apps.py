"""Registers the built-in kinds of run and policy sources, once the models that they use are loaded."""

from django.apps import AppConfig


class JobsConfig(AppConfig):
    name = "jobs"

    def ready(self) -> None:
        from jobs.kind import run_kinds
        from jobs.kinds.amend.spec import Amend
        from jobs.kinds.collect.spec import Collect
        from jobs.kinds.correct.spec import Correct
        from jobs.kinds.evaluate.spec import Evaluate
        from jobs.kinds.exporting.spec import Export
        from jobs.kinds.importing.spec import Import
        from jobs.kinds.install.spec import Install
        from jobs.kinds.latents.spec import MapLatents
        from jobs.kinds.logged.spec import Logged
        from jobs.kinds.register.spec import Register
        from jobs.kinds.reinforce.spec import Reinforce
        from jobs.kinds.replay.spec import Replay
        from jobs.kinds.stress.spec import Stress
        from jobs.kinds.train.spec import Train
        from jobs.serving.baseline import Baseline
        from jobs.serving.client import ClientPolicy
        from jobs.serving.controller import Controller
        from jobs.serving.corrected import Corrected
        from jobs.serving.native import Native
        from jobs.serving.recipe import RecipeServed
        from jobs.serving.reported import Reported
        from jobs.serving.server import RunningServer
        from jobs.serving.source import policy_sources
        from jobs.serving.stored import OnlyStored

        kinds = run_kinds.built_in  # in the order of the launch page
        kinds |= {"collect": Collect(), "train": Train(), "correct": Correct(), "reinforce": Reinforce()}
        kinds |= {"evaluate": Evaluate(), "stress": Stress(), "register": Register(), "import": Import()}
        kinds |= {"export": Export(), "replay": Replay(), "latents": MapLatents(), "install": Install()}
        kinds |= {"logged": Logged(), "amend": Amend()}

        sources = policy_sources.built_in  # these names are stored for checkpoints that are being trained
        sources |= {"baseline": Baseline, "native": Native, "recipe": RecipeServed, "server": RunningServer}
        sources |= {"correction": Corrected, "controller": Controller, "client": ClientPolicy}
        sources |= {"stored": OnlyStored, "reported": Reported}
