"""Gives each connection an instance of the user's policy."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from rollyard.errors import RollyardError
from rollyard.policy.connection import PolicyConnection, Runner, reporting
from rollyard.policy.traits import Traits

logger = logging.getLogger(__name__)

_HANDOVER_SECONDS = 5  # a connection that has just been closed may still hold the instance


class Policy(Protocol):
    def reset(self) -> object:
        """Called before every episode."""

    def act(self, obs: dict[str, Any], /) -> Any:
        """Returns one action, a chunk of them, or a dict with `actions` and `latents`."""


PolicyFactory = Callable[[], Policy] | Policy  # a class, a function, or one instance that serves every connection


class Instances:
    """Builds the first at once, so that a mistake shows where it was made."""

    def __init__(
        self,
        policy: PolicyFactory,
        given: Mapping[str, Any],
        say: Callable[[str], None] = logger.info,
        check_built: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_built` raises if a new instance may be another policy than the first."""
        self._given, self._say, self._check_built = policy, say, check_built
        is_model = hasattr(policy, "act") or hasattr(policy, "forward")  # a torch module can be called, too
        if not callable(policy) or (is_model and not inspect.isclass(policy)):
            self._build: Callable[[], Any] = lambda: policy
        else:
            _require_no_arguments(policy)
            self._build = policy
        self._unused = [first := self._build()]
        if missing := [name for name in ("reset", "act") if not callable(getattr(first, name, None))]:
            raise RollyardError(
                f"A policy needs the methods reset() and act(obs), and {type(first).__name__} has no {missing[0]}. "
                "If it remembers nothing between steps, its reset can be empty."
            )
        self.name, self.traits = type(first).__name__, Traits.of(first, given)
        if first is policy and self.traits.connections > 1:
            raise RollyardError("One instance cannot be in several episodes at once. Give its class, or a function.")
        self._in_use: set[int] = set()
        self._freed, self._calls = threading.Condition(), threading.Semaphore(self.traits.connections)

    @contextmanager
    def connect(self, run: Runner | None = None) -> Iterator[PolicyConnection]:
        """The user's code is called through `run`, or else on this thread."""
        run = run or self._run_here
        instance = run(self._take)
        with self._freed:
            if not self._freed.wait_for(lambda: id(instance) not in self._in_use, _HANDOVER_SECONDS):
                raise RollyardError("Another connection is using this instance. Make a new one for each connection.")
            self._in_use.add(id(instance))
        try:
            yield PolicyConnection(instance, self.traits, run, self._say)
        finally:
            with self._freed:
                self._in_use.remove(id(instance))
                self._freed.notify_all()

    def _run_here(self, work: Callable[[], Any]) -> Any:
        with self._calls:
            return work()

    def _take(self) -> Any:
        with reporting():
            with self._freed:
                instance = self._unused.pop() if self._unused else None
            if instance is None and (instance := self._build()) is not self._given:
                self._check_built()
        return instance


def _require_no_arguments(factory: Callable[..., Any]) -> None:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise RollyardError(
            f"Cannot call {getattr(factory, '__name__', 'the policy')} to make a policy ({error}). Give a class with "
            "the methods reset() and act(obs), or a function that makes one, such as `lambda: Mine(checkpoint)`."
        ) from None
    except ValueError:  # a built-in has no signature, and calling it will tell
        return
