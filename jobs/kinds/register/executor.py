"""Copies each checkpoint of an experiment's folder into storage."""

from pathlib import Path

from jobs.kind import Executor
from jobs.kinds.common.registrar import Registrar, draft_info
from jobs.kinds.register.spec import RegisterParams
from jobs.launch import allowlist
from jobs.models import Dataset, Run
from jobs.queue.claims import Claim
from jobs.recipes import config
from jobs.recipes.parameters import own_values


class RegisterExecutor(Executor[RegisterParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        recipe = config.find(self.params.recipe, "serve")
        self._dataset = Dataset.objects.filter(name=self.params.dataset or "").first()
        specs = self._dataset.typed_specs if self._dataset else None
        values = own_values(recipe.serving_parameters, run.params)
        draft = draft_info(run, recipe, values, specs, lineage={"run": run.pk, "source": self.params.path})
        self._registrar = Registrar(recipe, draft, self._dataset, scratch)

    def execute(self, claim: Claim) -> None:
        wanted = claim.item.payload
        if not self.run.checkpoints.filter(name=wanted["name"]).exists():  # an earlier attempt may have got that far
            # A link may have changed while the earlier steps were copied.
            allowlist.check(self.run.owner, RegisterParams, {"path": wanted["folder"]}, only_paths=True)
            self._registrar.register(claim, wanted["name"], wanted["step"], Path(wanted["folder"]), {})
        with claim.committing():
            self.run.update(dataset=self._dataset)
