"""Installs a simulator on the worker that takes the run."""

import logging

from jobs import installations
from jobs.claims import Claim
from jobs.executors.base import Executor
from jobs.models import Run

logger = logging.getLogger(__name__)


class InstallExecutor(Executor):
    def execute(self, claim: Claim) -> None:
        def report(fraction: float) -> None:
            with claim.writing():
                Run.objects.filter(pk=self.run.pk).update(progress=fraction)

        installation = installations.of(self.run.params["simulator"])
        installation.ensure(report)
        with claim.committing():
            logger.info("Ready in %s", installation.folder)
