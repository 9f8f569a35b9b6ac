"""The command line of `watch`."""

import argparse
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rollyard.dashboard import dashboard
from rollyard.errors import RollyardError, Unreachable
from rollyard.training import cluster, uploads
from rollyard.training.background import say
from rollyard.training.ending import failure_of
from rollyard.training.run import TrainingRun, begin
from rollyard.training.watch.folder import contents_of
from rollyard.training.watch.memory import Memory
from rollyard.training.watch.watcher import Watcher

_LOOK_SECONDS = 5.0
_DESCRIPTION = """Logs a training from the checkpoints and the TensorBoard files that it writes to a folder.
It goes on until Ctrl-C. Given a command after --, it runs that, and ends when that does."""


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"'{text}' is no KEY=VALUE. A command to run goes after --")
    return name, value


def parser(program: str) -> argparse.ArgumentParser:
    usage = "%(prog)s FOLDER [options] [KEY=VALUE ...] [-- COMMAND ...]"
    made = argparse.ArgumentParser(program, usage, _DESCRIPTION)
    add = made.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("params", nargs="*", type=_pair, metavar="KEY=VALUE", help="parameters of the validations, such as episodes=20")
    add("--name", help="of the run; the default is the folder's")
    add("--recipe", help="with which workers load the checkpoints")
    add("--validate-on", action="append", default=[], metavar="BENCHMARK", help="evaluate each checkpoint on it")
    add("--config", action="append", default=[], type=_pair, metavar="KEY=VALUE", help="a setting, such as seed=1")
    add("--tag", action="append", default=[])
    add("--notes", default="")
    add("--dataset", help="the Rollyard dataset that it trains on")
    add("--steps", type=int, help="how many the training will take")
    add(
        "--pattern", action="append", default=[], metavar="GLOB", help="what counts as a checkpoint, such as 'ema_*.pt'"
    )
    add("--settle", type=float, default=10, metavar="SECONDS", help="for which a checkpoint must not change (10)")
    add("--once", action="store_true", help="send what is there, and end")
    add("--new", action="store_true", help="make a new run, even if this folder has one")
    return made


def main(program: str, arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    command, reading = list(arguments[split + 1 :]), parser(program)
    options = reading.parse_intermixed_args(arguments[:split])
    root = options.folder.expanduser().resolve()
    if options.once and command:
        reading.error("--once sends what is there already, so it takes no command")
    if not root.is_dir() and (options.once or root.exists()):
        reading.error(f"{root} is no folder")
    if not cluster.should_write():
        return _exit_status(subprocess.call(command)) if command else 0
    if taken := {"step", "key", "recipe", "validate_on", "path", "progress"}.intersection(dict(options.params)):
        reading.error(f"{taken.pop()} is no parameter of a validation")
    settings = {"recipe": options.recipe, "validate_on": options.validate_on, **dict(options.params)}
    if any(settings.values()):
        with suppress(Unreachable):  # then each upload checks them
            uploads.check_checkpoint(dashboard(), **settings)

    memory = Memory.of(root)
    if options.new or not memory.continues_in(root, contents_of(root, options.pattern)):
        memory = Memory()
    name, config = options.name or root.name[:80], dict(options.config)
    background = begin(name, config, options.tag, options.notes, options.dataset, memory.key, options.steps, False)
    assert background is not None
    if memory.run_id and background.spool.opening.run_id not in (None, memory.run_id):  # its run has been deleted
        memory = Memory(memory.key)
    watcher = Watcher(
        root, background, memory, patterns=options.pattern, settle_seconds=options.settle, upload_settings=settings
    )
    watcher.remember()
    if not (root.exists() or command):
        say(f"Waiting for {root} to be made.")
    pause = min(_LOOK_SECONDS, max(0.05, options.settle / 2))
    status = 0
    with TrainingRun(background) as run:
        if command:
            status = _follow(command, watcher, pause)
        elif not options.once:
            with suppress(KeyboardInterrupt):
                while not background.stopped:
                    watcher.look()
                    time.sleep(pause)
            say("Sending the rest. Another Ctrl-C stops that.")
        while watcher.look(settled=bool(command) and status == 0):
            time.sleep(pause)
        if not (memory.signatures or background.stopped):
            say(f"No checkpoint was found in {root}. --pattern says what one is called.")
        run.finish(error=failure_of(SystemExit(status)))
    return status


def _follow(command: list[str], watcher: Watcher, pause: float) -> int:
    """Runs the training. A terminal sends its Ctrl-C to both, while other signals reach only this process."""
    try:
        training = subprocess.Popen(command)
    except OSError as error:
        raise RollyardError(f"Cannot run {command[0]}: {error.strerror}.") from None
    signal.signal(signal.SIGINT, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: training.send_signal(number))
    try:
        while training.poll() is None:
            watcher.look()
            with suppress(subprocess.TimeoutExpired):
                training.wait(pause)
    finally:
        training.wait()  # whatever has gone wrong here, the training goes on
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return _exit_status(training.returncode)


def _exit_status(code: int) -> int:
    """As a shell reports it."""
    return code if code >= 0 else 128 - code
