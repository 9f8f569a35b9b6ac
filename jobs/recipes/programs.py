"""Runs a recipe's program, and passes its output on to the run's log."""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from jobs.errors import RunFailed
from jobs.processes.process import Process
from jobs.recipes.commands import Invocation
from policies.training import HostLost


class Program(Process):
    def __init__(self, title: str, invocation: Invocation, scratch: Path) -> None:
        """It runs in `scratch` unless its recipe names a directory."""
        self._title, (arguments, environment, directory) = title, invocation
        print(f"Starting {title}: {shlex.join(arguments)}", file=sys.stderr)
        super().__init__(arguments, environment, directory=directory or scratch, grace_seconds=5)

    def output(self) -> Iterator[list[str]]:
        for lines in super().output():
            sys.stderr.writelines(f"{line}\n" for line in lines)
            yield lines

    def check(self, *, may_follow_another: bool = False) -> None:
        """Raises if it failed. A kill is worth another attempt, and so is a rank that another may have taken along."""
        if self.wait() < 0:
            raise HostLost(f"{self._title} {self.ending}")
        if self.returncode:
            message = "\n".join([f"{self._title} {self.ending}.", *self.log.last])
            raise HostLost(message) if may_follow_another else RunFailed(message)
