"""Builds a simulator's own virtualenv from its pins, and gives the command that runs our modules in it."""

import hashlib
import json
import logging
import shutil
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from jobs.errors import RunFailed
from jobs.processes import child_environment
from jobs.processes.process import Process
from simulators.registry import SimulatorEntry

logger = logging.getLogger(__name__)

Progress = Callable[[float], None]
_PYTHON = "3.11"  # that the pins were resolved for
_SERVER_NEEDS = ("numpy", "msgpack", "websockets")


class InstallFailed(RunFailed):
    pass


class Installation:
    """The folder's name holds a hash of the pins, so new pins never change what a running worker uses."""

    def __init__(self, name: str, entry: SimulatorEntry, cache: Path) -> None:
        self._entry = entry
        lines = entry.pins.read_text("utf-8-sig").splitlines() if entry.pins else []
        self.pins = [pin for line in lines if (pin := line.partition(" #")[0].strip()) and not pin.startswith("#")]
        self.folder = cache / f"{name}-{hashlib.sha256(json.dumps(self.pins).encode()).hexdigest()[:10]}"
        self._python = str(self.folder / "bin" / "python")

    @property
    def ready(self) -> bool:
        return self._entry.pins is None or (self.folder / "ready").exists()

    def command(self, module: str) -> list[str]:
        if self._entry.pins is None:
            return [sys.executable, "-m", module]
        packages = {"rollyard", self._entry.adapter.partition(":")[0].partition(".")[0]}
        parents = json.dumps({package: child_environment.parent_of(package) for package in sorted(packages)})
        return [self._python, "-I", str(Path(__file__).with_name("isolated.py")), parents, module]

    def ensure(self, progress: Progress = lambda fraction: None) -> None:
        """Installs it if need be. Waits if another process is installing it, and resumes an interrupted install."""
        if self.ready:
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{self.folder}.lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            logger.info("Another process is installing %s; waiting for it", self._entry.title)
            held = lock.acquire()
        with held:
            if not self.ready:
                self._build(progress)

    def _build(self, progress: Progress) -> None:
        if not (self.folder / "packages").exists():  # so a failed download of assets keeps the packages
            logger.info("Installing %s into %s", self._entry.title, self.folder)
            self._run("Making the virtualenv", [_base_python(), "-m", "venv", "--clear", str(self.folder)])
            self._install_packages(progress)
            (self.folder / "packages").write_text("\n".join(self.pins))
        progress(0.8)
        if self._entry.assets:
            logger.info("Fetching the assets of %s", self._entry.title)
            self._run("Fetching the assets", self.command(self._entry.assets))
        (self.folder / "ready").touch()

    def _install_packages(self, progress: Progress) -> None:
        named = {pin.partition("==")[0].lower() for pin in self.pins}
        wanted, found = [*self.pins, *(name for name in _SERVER_NEEDS if name not in named)], []

        def count(line: str) -> None:
            if line.startswith(("Collecting", "Processing")):
                found.append(line)
                progress(0.5 * min(1, len(found) / len(wanted)))

        options = ["--no-deps", "--no-input", "--disable-pip-version-check", "--progress-bar", "off"]
        command = [self._python, "-I", "-m", "pip", "install", *options, *wanted]
        self._run("Installing packages", command, count, child_environment.PIP)

    def _run(
        self,
        what: str,
        command: Sequence[str],
        on_line: Callable[[str], None] = lambda line: None,
        variables: Sequence[str] = (),
    ) -> None:
        with Process(command, child_environment.listed(*variables)) as process:
            for line in chain.from_iterable(process.output()):
                logger.info("%s", line)
                on_line(line)
        if process.returncode:
            raise InstallFailed("\n".join([f"{what} failed for {self._entry.title}.", *process.log.last]))


def _base_python() -> str:
    if f"{sys.version_info.major}.{sys.version_info.minor}" == _PYTHON:
        return sys.executable
    if found := shutil.which(f"python{_PYTHON}"):
        return found
    raise InstallFailed(f"Simulators are pinned for Python {_PYTHON}. Put python{_PYTHON} on the worker's PATH.")
