"""Runs a recipe's trainer as one rank. Its work folder outlives an attempt, so that the next can resume."""

import logging
import math
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from jobs.errors import RunFailed
from jobs.kind import Executor
from jobs.kinds.common.registrar import Registrar, draft_info
from jobs.kinds.common.training_records import lineage
from jobs.kinds.exporting.reuse import copy_export
from jobs.kinds.exporting.spec import exported_specs
from jobs.kinds.train.data_check import check_data
from jobs.kinds.train.params import validation_params
from jobs.kinds.train.recipe_spec import RecipeTrainParams, mapping_after
from jobs.launch.launching import launch
from jobs.models import Dataset, Run, WorkItem
from jobs.models.devices import Basis
from jobs.params import STEP_MARK
from jobs.processes import hardware
from jobs.queue import gangs
from jobs.queue.claims import Claim
from jobs.queue.placement import NEARLY_ALL
from jobs.recipes import commands, config, folders
from jobs.recipes.parameters import own_values
from jobs.recipes.schema import Argument
from jobs.storage import artifacts, paths, storage
from rollyard import devices

logger = logging.getLogger(__name__)

_NAMED_VALUE = re.compile(r"([A-Za-z][\w/.-]{0,99})\s*[=:]\s*([^\s,;]+)")
_POLL_SECONDS = 0.5


def metrics_in(pattern: re.Pattern[str], lines: Iterable[str]) -> Iterator[tuple[int, str, float]]:
    """Yields (step, name, value). The group `values` holds pairs such as loss=0.1, and any other is one metric."""
    for match in filter(None, map(pattern.search, lines)):
        groups = {name: text for name, text in match.groupdict().items() if text is not None}
        step, pairs = groups.pop("step", ""), _NAMED_VALUE.findall(groups.pop("values", ""))
        for name, text in [*groups.items(), *pairs] if step.isdecimal() and len(step) < 16 else []:
            with suppress(ValueError):  # a log line also holds words
                yield int(step), name, float(text)


def _memory_limit(run: Run) -> dict[str, str]:
    """A trainer in JAX takes a share of its GPUs as it starts, which must then be no more than `gpu_memory`."""
    sizes = [gpu["megabytes"] for gpu in hardware.find_gpus()] if run.gpu_basis == Basis.STATED else []
    if not any(sizes):
        return {}
    return {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{min(run.gpu_megabytes / max(sizes), NEARLY_ALL):.3f}"}


class RecipeTrainExecutor(Executor[RecipeTrainParams]):
    def __init__(self, run: Run, scratch: Path) -> None:
        super().__init__(run, scratch)
        self._recipe = recipe = config.find(self.params.recipe, "train")
        assert recipe.train is not None and recipe.checkpoints is not None
        self._training, self._rules = recipe.train, recipe.checkpoints
        self._work_path = paths.work_folder(run.pk)
        self._work = storage().working_path(self._work_path)
        self._export = self.params.export(recipe.train.dataset, run.params) if recipe.train.dataset else None
        self._dataset = Dataset.objects.get(name=self.params.dataset) if self._export else None
        specs = exported_specs(self._export, self._dataset.typed_specs)[0] if self._export and self._dataset else None
        own = own_values(recipe.parameters, run.params)
        origin = lineage(run, self._dataset) if self._dataset else lineage(run)
        self._draft = draft_info(run, recipe, own, specs, trained_here=specs is not None, lineage=origin)
        self._draft = self._draft.model_copy(update={"mapping": mapping_after(self._export, self._draft.mapping)})
        self._registrar = Registrar(recipe, self._draft, self._dataset, scratch)
        places = {"work": self._work, "job": self._work / "job.json"}
        self._values: dict[str, Any] = {**own, **places, "rank": 0, "hosts": run.hosts}
        # An inline run sees all the GPUs, and a process on each would multiply the batch size.
        most_gpus = (run.gpus or 1) if recipe.train.one_gpu_per_host else math.inf
        self._values["gpus"] = min(devices.gpus_given(), most_gpus) or None
        self._values["dataset"] = self._work / recipe.train.dataset.at if recipe.train.dataset else None
        self._output = self._work / commands.fill(recipe.train.output, self._values)
        if self._work.resolve() not in self._output.resolve().parents:
            raise RunFailed(f"The recipe's output, {self._output}, must lie below the run's work folder.")
        self._last_step = own["steps"] if isinstance(own.get("steps"), int) else None

    def execute(self, claim: Claim) -> None:
        leading = claim.item.payload["rank"] == 0
        self._work.mkdir(parents=True, exist_ok=True)
        # An attempt that has lost its claim may still be ending its trainer.
        with FileLock(self._work / f"rank-{claim.item.payload['rank']}.lock"):
            self._train(claim, leading)
        if not leading:
            gangs.wait_for_the_end(claim)
            return
        if not (found := self._finished(ended_well=True)):
            raise RunFailed(f"{self._recipe.title} ended without leaving a checkpoint in {self._output}.")
        self._register_new(claim, before=max(found))
        if not self.run.checkpoints.filter(name=str(self.params.name)).exists():
            self._register(claim, str(self.params.name), max(found), found[max(found)])
        with claim.committing():
            artifacts.discard_working_folders([self._work_path])

    def _train(self, claim: Claim, leading: bool) -> None:
        if leading:
            self._prepare(claim)
        cluster = gangs.rendezvous(claim)  # the others wait here
        host, _, port = cluster.coordinator.rpartition(":")
        latest = next(reversed(self._finished().values()), None)
        coordinator = {"coordinator_host": host or None, "coordinator_port": port or None}
        self._values |= {"rank": cluster.rank, "latest": latest, **coordinator}
        command = (latest and self._training.resume) or self._training.command
        self._run(claim, self._recipe.title, command, watching=leading, together=cluster.hosts > 1)

    def _prepare(self, claim: Claim) -> None:
        if problem := commands.host_problem(self._recipe):
            raise RunFailed(problem)
        claim.update_run(dataset=self._dataset)
        if not (done := self._work / "prepared").exists():
            if self._dataset:
                check_data(claim, {self._dataset: 1}, self._draft.specs, self._draft.mapping)
            self._values["job"].write_text(self._draft.model_dump_json(indent=1), encoding="utf-8")
            if self._export and not (target := self._values["dataset"]).exists():
                copy_export(claim, self._export, arriving := self._work / "arriving", self.scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                arriving.rename(target)  # whole, or not at all
            for number, command in enumerate(self._training.prepare, start=1):
                self._run(claim, f"{self._recipe.title}'s preparation step {number}", command)
            done.touch()
        for _, file in self._finished(ended_well=True).items() - self._finished().items():
            file.unlink()  # it may be cut short, and would pass for whole once a later one exists
        resumed = max(self._finished(), default=None)
        if resumed is None and self._output.exists():
            shutil.rmtree(self._output)  # trainers refuse a used folder
        with claim.writing():
            self.run.metrics.filter(step__gt=-1 if resumed is None else resumed).delete()  # those steps are taken again
        if resumed is not None:
            logger.info("Resuming from step %s", resumed)

    def _run(
        self, claim: Claim, title: str, command: Sequence[Argument], *, watching: bool = False, together: bool = False
    ) -> None:
        environment = self._training.environment | (self._training.cluster or {} if together else {})
        invocation = commands.invocation(self._recipe, command, self._values, environment | _memory_limit(self.run))
        due, lines = 0.0, []
        with commands.Program(title, invocation, self._work) as program:
            for new_lines in program.output():
                lines += new_lines
                if time.monotonic() >= due:
                    self._poll(claim, lines if watching else None)
                    due, lines = time.monotonic() + _POLL_SECONDS, []
            self._poll(claim, lines if watching else None)
            program.check(may_follow_another=together)

    def _poll(self, claim: Claim, lines: list[str] | None) -> None:
        """Records new metrics and checkpoints. Raises ClaimLost, which ends the program, if the claim is lost."""
        with claim.writing():
            if lines and self._training.metrics:
                self._record(claim, metrics_in(self._training.metrics, lines))
        if lines is not None:
            # The last checkpoint gets the plain name, once the trainer has ended well. Some count from 0.
            self._register_new(claim, before=math.inf if self._last_step is None else self._last_step - 1)

    def _record(self, claim: Claim, points: Iterable[tuple[int, str, float]]) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for step, name, value in points:
            if math.isfinite(value):
                by_step[step][name] = value
            else:
                claim.warn(f"The trainer reported NaN or infinity for {name}.")
        for step, metrics in sorted(by_step.items()):
            claim.record_metrics(step, metrics, min(1, step / self._last_step) if self._last_step else None)

    def _finished(self, *, ended_well: bool = False) -> dict[int, Path]:
        found = folders.finished(self._rules, self._output, live=True)
        last = max(found, default=None)
        if last is None or ended_well or self._rules.newest or not found[last].is_file():
            return found
        if not self.run.checkpoints.filter(step=last).exists():
            del found[last]  # only a later one shows that a single file was written to its end
        return found

    def _register_new(self, claim: Claim, before: float) -> None:
        known = set(self.run.checkpoints.values_list("step", flat=True))
        for step, folder in self._finished().items():
            if step < before and step not in known:
                name = f"{self.params.name}{STEP_MARK}{step}"
                self._register(claim, name, step, folder)
                if validation := validation_params(self.run.params, name):
                    launch("evaluate", validation, owner=self.run.owner, group=self.run.group)

    def _register(self, claim: Claim, name: str, step: int, folder: Path) -> None:
        losses = self.run.metrics.filter(name__endswith="loss", step__lte=step).order_by("step")
        self._registrar.register(claim, name, step, folder, dict(losses.values_list("name", "value")))
        with claim.writing() as run:  # only crashes with no progress between them count towards giving up
            run.items.filter(status=WorkItem.Status.CLAIMED).update(attempts=1)
