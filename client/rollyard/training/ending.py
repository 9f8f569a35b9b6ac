"""Finishes a process's runs when it ends, and finds out how it ended, which Python does not tell `atexit`."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from rollyard.scrubbing import scrub

TERMINATED = "Its process got SIGTERM, as at a preemption or a time limit. A requeued job resumes the run."
_STUCK_SECONDS = 10

Finish = Callable[[str], None]  # gets what went wrong, or ""


def failure_of(error: BaseException | None) -> str:
    """What a run's page says of this exception. It is empty for an exit that went well."""
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return ""
        if not isinstance(error.code, int):
            return scrub(f"The script exited: {error.code}")
        status = f"The script exited with the status {error.code}."
        if error.__context__ is None:
            return status
        return f"{status}\n{failure_of(error.__context__)}"  # Hydra and torch's `spawn` turn any error into an exit
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted with Ctrl-C."
    if error is None:
        return ""
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    return scrub(f"{summary}\n\n{''.join(traceback.format_exception(error))}".strip())


class _ThisProcess:
    def __init__(self) -> None:
        self.unfinished: list[Finish] = []
        self._hooked = self._terminated = False
        self._exit: SystemExit | None = None
        self._earlier_error: BaseException | None = None
        self._signals: int | None = None  # a pipe, to which Python writes the number of each signal that it handles
        self._reading = threading.RLock()

    def watch(self, finish: Finish) -> None:
        self.unfinished.append(finish)
        self._exit, self._earlier_error = None, getattr(sys, "last_value", None)
        if not self._hooked:
            self._hooked = True
            self._hook_exit()
        if threading.current_thread() is threading.main_thread():
            self._hook_signals()

    def terminated(self) -> bool:
        """True after SIGTERM, even if the script's own handler took it, saved a checkpoint and exited with 0."""
        with self._reading, suppress(BlockingIOError):
            while self._signals is not None and (numbers := os.read(self._signals, 4096)):
                self._terminated |= signal.SIGTERM in numbers
        return self._terminated

    def forget_the_parent(self) -> None:
        if threading.current_thread() is threading.main_thread():
            if self._signals is not None:
                signal.set_wakeup_fd(-1)  # or a data loader's SIGTERM would count as the training's
            if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.unfinished, self._reading = [], threading.RLock()
        self._hooked, self._terminated, self._signals = False, False, None

    def _hook_exit(self) -> None:
        plain_exit = sys.exit

        def noting_exit(status: Any = None, /) -> NoReturn:
            try:
                plain_exit(status)
            except SystemExit as error:
                if threading.current_thread() is threading.main_thread():
                    self._exit = error
                raise

        sys.exit = noting_exit
        if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
            multiprocessing.util.Finalize(None, self._at_exit_of_a_fork, exitpriority=0)
        else:
            atexit.register(self._at_exit)

    def _hook_signals(self) -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        if self._signals is None:
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            os.set_blocking(writer, False)
            if (taken := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:  # by an event loop
                signal.set_wakeup_fd(taken)
            self._signals = reader
            threading.Thread(target=self._end_if_stuck, name="rollyard_signals", daemon=True).start()

    def _finish_all(self, failure: str) -> None:
        for finish in list(self.unfinished):
            finish(failure)

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        uncaught = error is not self._earlier_error and not hasattr(sys, "ps1")  # a prompt outlives its errors
        self._finish_all(failure_of(error if uncaught else self._exit))

    def _at_exit_of_a_fork(self) -> None:
        """It runs no `atexit`. From Python 3.12 on, its exception is gone by now."""
        unknown = "Its forked process ended without calling `finish`." if sys.version_info >= (3, 12) else ""
        self._finish_all(failure_of(error) if (error := sys.exc_info()[1] or self._exit) else unknown)

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
        if signal.getsignal(signal.SIGTERM) != self._on_sigterm:
            return  # a later handler has called this one, as Lightning's does, and decides what happens
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            self._finish_all(TERMINATED)
        finally:
            signal.raise_signal(signal.SIGTERM)

    def _end_if_stuck(self) -> None:
        """A handler runs only between Python's instructions, yet SIGTERM must end a process that hangs in NCCL."""
        waiting = select.poll()
        waiting.register(self._signals or 0, select.POLLIN)
        while not self.terminated():
            waiting.poll()
        time.sleep(_STUCK_SECONDS)
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            self._finish_all(TERMINATED)
            os._exit(128 + signal.SIGTERM)


this_process = _ThisProcess()
os.register_at_fork(after_in_child=this_process.forget_the_parent)
