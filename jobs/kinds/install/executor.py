"""Installs a simulator on the worker that takes the run."""

import logging

from jobs.catalog import installations
from jobs.kind import Executor
from jobs.kinds.install.spec import InstallParams
from jobs.queue.claims import Claim

logger = logging.getLogger(__name__)


class InstallExecutor(Executor[InstallParams]):
    def execute(self, claim: Claim) -> None:
        installation = installations.of(self.params.simulator)
        installation.ensure(lambda fraction: claim.update_run(progress=fraction))
        with claim.committing():
            logger.info("Ready in %s", installation.folder)
