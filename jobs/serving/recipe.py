"""An external tool's checkpoint, which that tool's recipe serves."""

import socket
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from jobs.errors import BadParameters, RunFailed, renaming
from jobs.kind import GpuModel
from jobs.models import Checkpoint, Requirement
from jobs.models.checkpoints import RecipeInfo
from jobs.processes.servers import ServerProcess
from jobs.recipes import commands, config, uploads
from jobs.recipes.parameters import own_values
from jobs.recipes.schema import Recipe, Serving
from jobs.serving.external_servers import ExternalServer
from jobs.serving.handle import RolloutContext
from jobs.serving.options import PolicyOptions
from jobs.serving.served import Served, Server, started
from jobs.serving.source import Capabilities, FurtherTraining
from policies.checkpoint import INFO_FILE
from policies.serving.remote import Endpoint
from rollyard.policy.external import WEIGHTS
from rollyard.policy.websocket_server import LOOPBACK


@dataclass(frozen=True, kw_only=True)
class RecipeServed(Served):
    recipe: str

    what = "an external tool's model"
    training_advice = "Train it with that tool's recipe."
    page = "recipe.html"

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return cls(recipe=checkpoint.info.recipe) if isinstance(checkpoint.info, RecipeInfo) else None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(chunked=True, stateful=True, correctable=True)

    @property
    def loader(self) -> str | None:
        """The recipe's "module:loader", if it has one."""
        return recipe.policy if (recipe := config.load().recipes.get(self.recipe)) else None

    def requirements(self, options: PolicyOptions | None = None) -> list[Requirement]:
        """Every launch that would load the checkpoint asks this, so it also refuses an upload that may not be."""
        if uploader := self.checkpoint and self._info.uploader:
            with renaming({"recipe": "policy"}):
                uploads.require_permission(config.find(self.recipe, "serve"), uploader)
        return [Requirement("recipe", self.recipe)]

    def gpu_model(self) -> GpuModel | None:
        return (model := super().gpu_model()) and replace(model, shared=True)

    def further_training(self) -> FurtherTraining | None:
        """A recipe takes one dataset and cannot start from our checkpoint, so its training is done again."""
        run = self.stored.run
        if not (run and run.spec.trains and run.spec.on_workers and run.params.get("dataset")):
            return None
        params = run.params | run.stated_placement | {"validate_on": None}
        return FurtherTraining(params, f"repeats the training of {self.name} on them alone")

    def external_server(self) -> ExternalServer:
        serve = recipe.serve if (recipe := config.load().recipes.get(self.recipe)) else None
        return ExternalServer("", serve.connections, serve.varying_metadata) if serve else ExternalServer("")

    def start_server(self, context: RolloutContext) -> Server:
        recipe, serve, info = self._serving
        with socket.create_server((LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        takes_a_file = recipe.policy or (recipe.checkpoints and recipe.checkpoints.may_be_files)
        weights = self.folder / WEIGHTS / info.file if takes_a_file and info.file else self.folder / WEIGHTS
        ours = {"checkpoint": weights, "job": self.folder / INFO_FILE, "port": port}
        values = own_values(recipe.serving_parameters, info.config) | ours
        invocation = commands.invocation(recipe, serve.command, values)
        if info.uploader:
            invocation = uploads.weights_only(recipe, invocation)
        start = partial(ServerProcess, f"{recipe.title} server", *invocation, port, serve.startup_seconds)
        return started(start, self.stored, context, share=True)

    def endpoint(self, url: str, options: PolicyOptions, layout: str) -> Endpoint:
        _, serve, info = self._serving
        return Endpoint(url, serve.protocol, info.mapping, info.specs)

    @property
    def _info(self) -> RecipeInfo:
        assert isinstance(self.stored.info, RecipeInfo)
        return self.stored.info

    @cached_property
    def _serving(self) -> tuple[Recipe, Serving, RecipeInfo]:
        """The recipe as this host has it now, which may differ from what the launch saw."""
        try:
            recipe = config.find(self.recipe, "serve")
            if self._info.uploader:
                uploads.require_permission(recipe, self._info.uploader)
        except BadParameters as error:
            raise RunFailed(f"{self.name} cannot be served here. {error.errors['recipe']}") from error
        assert recipe.serve is not None
        return recipe, recipe.serve, self._info
