"""Which code an environment runs. It is the same in every process, on every host and in every folder.

A module of the user's own counts with its whole source, and so do the modules of theirs that it imports. A script or a
notebook holds much else, so there only the classes, functions and values count that the environment refers to.
"""

import ast
import dataclasses
import dis
import inspect
import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from rollyard.env import sources
from rollyard.env.sources import hashed
from rollyard.policy.weights import weights_hash

_MOST_NUMBERS_AS_TEXT = 10_000


@dataclasses.dataclass(frozen=True)
class Code:
    facts: frozenset[str]
    packages: frozenset[str]  # name==version

    def __and__(self, other: "Code") -> "Code":
        return Code(self.facts & other.facts, self.packages & other.packages)


def of(env: Any, *functions: Any) -> Code:
    """`functions` are the factory that made `env`, and any that judge it."""
    search, spec = _Search(), getattr(env, "spec", None)
    search.add("functions", functions)
    search.add("layers", tuple(type(layer) for layer in layers_of(env)))
    search.add("registered", (getattr(spec, "id", None), getattr(spec, "kwargs", None)))
    return Code(frozenset(search.facts), frozenset(search.packages))


def digest(tasks: Mapping[str, Code]) -> str:
    return hashed(repr(sorted((name, sorted(code.facts | code.packages)) for name, code in tasks.items())))[:12]


def layers_of(env: Any) -> Iterator[Any]:
    """The wrappers, from the outside in, and then the environment itself."""
    yield env
    if hasattr(inner := getattr(env, "__dict__", {}).get("env"), "step"):
        yield from layers_of(inner)


class _Search:
    """Each setting is a fact of its own, so that a counter beside it can be dropped alone."""

    def __init__(self) -> None:
        self.facts, self.packages = set[str](), set[str]()
        self._modules: set[str] = set()
        self._met: dict[int, tuple[Any, list[str]]] = {}  # which keeps each alive, so that no other gets its id

    def add(self, label: str, value: Any) -> None:
        self.facts.update(f"{label} {fact}" for fact in self._facts_of(value))

    def _facts_of(self, value: Any) -> list[str]:
        if id(value) not in self._met:
            self._met[id(value)] = value, ["itself"]
            self._met[id(value)] = value, self._describe(value)
        return self._met[id(value)][1]

    def _whole(self, value: Any) -> str:
        return hashed(repr(sorted(self._facts_of(value))))

    def _labelled(self, items: Iterable[tuple[Any, Any]]) -> list[str]:
        return [f"{self._whole(key)}: {fact}" for key, value in list(items) for fact in self._facts_of(value)]

    def _describe(self, value: Any) -> list[str]:
        """The code that a value leads to is added to `facts` on the way."""
        match value:
            case Enum():
                return self._facts_of((type(value), value.name))
            case str() | os.PathLike() if os.path.isabs(value) or not isinstance(value, str):
                return [_path(Path(value))]
            case type():
                return [self._class(value)]
            case _ if _is_large_array(value):  # such as the weights of an expert
                return [weights_hash(value)]
            case _ if to_list := getattr(type(value), "tolist", None):  # NumPy's and torch's repr varies by version
                return [repr(to_list(value))]
            case None | int() | float() | str() | bytes() | range():
                return [repr(value)]
            case ModuleType():
                self._module(value.__name__)
                return ["module"]
            case FunctionType():
                return self._function(value)
            case partial():
                return self._facts_of((value.func, value.args, value.keywords))
            case MethodType():
                return self._facts_of((value.__func__, value.__self__))
            case property():
                return self._facts_of((value.fget, value.fset))
            case cached_property():
                return self._facts_of(value.func)
            case tuple():
                return self._labelled(enumerate(value))
            case list():
                return [hashed(repr([self._whole(each) for each in value]))]
            case set() | frozenset():
                return [hashed(repr(sorted(map(self._whole, value))))]
            case Mapping() if value is not os.environ:
                return self._labelled(value.items())
            case _ if inspect.isroutine(value) or "__wrapped__" in getattr(value, "__dict__", ()):
                return self._facts_of(getattr(value, "__wrapped__", None) or getattr(value, "__name__", ""))
        return self._facts_of((type(value), _settings_of(value)))

    def _class(self, cls: type) -> str:
        if sources.is_installed(cls.__module__) or sources.file_of(cls.__module__):
            self._module(cls.__module__, defines_class=True)
            self._facts_of(cls.__bases__)
        else:
            self.add(cls.__name__, (cls.__bases__, _members_of(cls)))
        return cls.__name__

    def _function(self, function: FunctionType) -> list[str]:
        code, module, enclosed = function.__code__, function.__globals__.get("__name__", ""), {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has not been assigned yet
                enclosed[name] = cell.cell_contents
        if sources.is_installed(module):  # such as a decorator's, around the user's own
            self._module(module)
            return self._facts_of((code.co_name, enclosed))
        source = hashed(sources.of_function(code))
        self.add(source, dict(_references(code, function.__globals__, "LOAD_GLOBAL", "LOAD_NAME")))
        for name in sources.imported_by(code, function.__globals__.get("__package__")):
            self._module(name)
        arguments = function.__defaults__, function.__kwdefaults__, dict(_references(code, enclosed, "LOAD_DEREF"))
        return [source, *self._facts_of(arguments)]

    def _module(self, name: str, *, defines_class: bool = False) -> None:
        """An installed module that defines a class also brings the packages that it imports, such as its physics."""
        if (file := sources.file_of(name)) is None:
            return
        if installed := sources.is_installed(name):
            self.packages.update(sources.versions_of(name.partition(".")[0]))
        if name in self._modules or (installed and not defines_class):
            return
        self._modules.add(name)
        content = file.read_bytes()
        if file.suffix == ".py":
            content = sources.without_comments(text := decode_source(content)).encode()
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            for imported in sources.imports_in(ast.parse(text), package):
                if not installed or sources.is_installed(imported):
                    self._module(imported)
        if not installed:
            self.facts.add(hashed(content))


def _references(code: CodeType, known: Mapping[str, Any], *loads: str) -> Iterator[tuple[str, Any]]:
    """What a function reads of `known`. Of `args.size` it is that one attribute, and not all of `args`."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for place, load in enumerate(instructions):
        if load.opname in loads and load.argval in known and not load.argval.startswith("__"):
            name, value = load.argval, known[load.argval]
            for after in instructions[place + 1 :]:
                if after.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    break
                if after.argval not in _settings_of(value):
                    if (setting := _plain_attribute(value, after.argval)) is not None:
                        yield f"{name}.{after.argval}", setting
                    break
                name, value = f"{name}.{after.argval}", _settings_of(value)[after.argval]
            yield name, value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _references(constant, known, *loads)


def _plain_attribute(value: Any, name: str) -> Any:
    """Such as absl's `FLAGS.size`, or `config.SIZE` of the user's own module, which a script may have assigned."""
    if value is sys and name == "argv":
        return sys.argv[1:]
    if name.startswith("__") or (isinstance(value, ModuleType) and sources.is_installed(value.__name__)):
        return None
    return found if isinstance(found := getattr(value, name, None), int | float | str | tuple | list | dict) else None


def _settings_of(value: Any) -> Mapping[str, Any]:
    """The attributes of a plain holder of data, or of an instance of the user's own class. Others' stay closed."""
    if isinstance(value, type):
        return {}
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, Namespace | SimpleNamespace) or not sources.is_installed(type(value).__module__):
        return getattr(value, "__dict__", {})
    return value.to_dict() if hasattr(type(value), "to_dict") else {}  # such as a ConfigDict of ml_collections


def _is_large_array(value: Any) -> bool:
    is_numeric = hasattr(type(value), "tolist") and getattr(getattr(value, "dtype", None), "kind", "f") in "fiub"
    return is_numeric and math.prod(getattr(value, "shape", ())) > _MOST_NUMBERS_AS_TEXT


def _members_of(cls: type) -> dict[str, Any]:
    """Those that the user wrote. Python, ABC and dataclasses add others, which depend on Python's version."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    members: dict[str, Any] = {each.name: each.default_factory for each in fields}
    for name, member in vars(cls).items():
        if not name.startswith(("__", "_abc_", "_is_protocol")):
            members[name] = member
        elif isinstance(member, FunctionType) and not sources.is_installed(member.__module__):
            generated = fields and inspect.unwrap(member).__code__.co_filename == "<string>"
            members |= {} if generated or name.startswith("__annotate") else {name: member}
    return members


def _path(path: Path) -> str:
    """Leaves out where the project lies."""
    if os.path.isfile(path):
        return f"{path.name} {sources.hash_of_file(path)}"
    whole = path.resolve()
    return str(whole.relative_to(next(each for each in (whole, *whole.parents) if sources.holds_the_project(each))))
