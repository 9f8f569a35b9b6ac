"""Runs a recipe's commands: fills in their arguments, environment and working directory, and starts them."""

import hashlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from django.conf import settings

from jobs.errors import RunFailed
from jobs.processes import child_environment
from jobs.processes.process import Process, ProcessFailed, output_of
from jobs.recipes import config
from jobs.recipes.schema import PLACEHOLDER, Argument, Conditional, Recipe
from policies.training import HostLost

_SHIMS = "rollyard.shims."


class Invocation(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    directory: Path | None


class Program(Process):
    """A recipe's running program, whose output goes to the run's log."""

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
        """Raises if it failed. It is retried if it was killed, or if another rank's failure may have caused its own."""
        if self.wait() < 0:
            raise HostLost(f"{self._title} {self.ending}")
        if self.returncode:
            message = "\n".join([f"{self._title} {self.ending}.", *self.log.last])
            raise HostLost(message) if may_follow_another else RunFailed(message)


def invocation(
    recipe: Recipe, command: Sequence[Argument], values: Mapping[str, Any], more: Mapping[str, str] | None = None
) -> Invocation:
    """`more` holds further environment variables, whose values may have placeholders."""
    if problem := host_problem(recipe):
        raise RunFailed(problem)
    python = _python(recipe)
    words = {name for name, each in recipe.parameters.items() if each.type == "words"}
    lists = {name: value.split() if name in words and value else value for name, value in values.items()}
    arguments = [text for argument in command for text in _filled(argument, lists)]
    environment = child_environment.listed(*recipe.pass_environment)
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # ours is for our own version of JAX
    environment |= {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ.get('PATH', '')}", "PYTHONUNBUFFERED": "1"}
    environment |= recipe.environment | {name: fill(text, values) for name, text in (more or {}).items()}
    if any(isinstance(argument, str) and argument.startswith(_SHIMS) for argument in command):
        folders = [environment.get("PYTHONPATH"), str(_client_path(python, environment))]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return Invocation([python, *arguments], environment, directory(recipe))


def host_problem(recipe: Recipe) -> str | None:
    mend = f"Correct [recipes.{recipe.name}] in {config.path()}."
    if not shutil.which(_python(recipe)):
        return f"The recipe '{recipe.name}' needs the interpreter {recipe.python}, which this host lacks. {mend}"
    if (folder := directory(recipe)) and not folder.is_dir():
        return f"The recipe '{recipe.name}' runs in {folder}, which this host lacks. {mend}"
    return None


def directory(recipe: Recipe) -> Path | None:
    return _located(recipe.directory) if recipe.directory else None


def fill(text: str, values: Mapping[str, Any]) -> str:
    """Fills the placeholders in one pass, so that braces in a value stay text."""

    def shown(value: Any) -> str:
        return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)

    return PLACEHOLDER.sub(lambda match: shown(values.get(match[1])), text)


def _filled(argument: Argument, values: Mapping[str, Any]) -> list[str]:
    """An argument, or a group of them, is dropped if a value is empty, and repeated for each word of a list."""
    if isinstance(argument, Conditional):
        wanted = not argument.when or _is_set(values.get(argument.when))
        if not wanted or (argument.unless and _is_set(values.get(argument.unless))):
            return []
        return [text for each in argument.then for text in _filled(each, values)]
    group = (argument,) if isinstance(argument, str) else argument
    names = PLACEHOLDER.findall(" ".join(group))
    if any(values.get(name) is None for name in names):
        return []
    if name := next((name for name in names if isinstance(values[name], list)), None):
        return [text for word in values[name] for text in _filled(group, {**values, name: word})]
    return [fill(text, values) for text in group]


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def _python(recipe: Recipe) -> str:
    """The recipe's interpreter. Its link is not resolved, because that would leave the virtualenv."""
    return str(_located(recipe.python)) if os.sep in recipe.python else shutil.which(recipe.python) or recipe.python


def _located(text: str) -> Path:
    return config.path().absolute().parent / os.path.expanduser(text)


def _client_path(python: str, environment: Mapping[str, str]) -> Path:
    """A folder that holds only `rollyard`, and msgpack or websockets if that Python lacks them.

    The folder that we import `rollyard` from may be site-packages, whose other packages would conflict.
    """
    probe = "import importlib.util as u; print(*(name for name in ('msgpack', 'websockets') if not u.find_spec(name)))"
    try:
        names = ["rollyard", *output_of([python, "-c", probe], environment).split()]
    except ProcessFailed as error:
        raise RunFailed(f"{python} does not start: {error}") from error
    packages = {name: Path(child_environment.parent_of(name), name) for name in names}
    folder = settings.ROLLYARD_HOME / "cache" / "lent" / hashlib.sha256(repr(packages).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    for name, package in packages.items():
        with suppress(FileExistsError):
            (folder / name).symlink_to(package)
    return folder
