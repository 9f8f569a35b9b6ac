"""Finds the source of modules and functions, and the versions of installed packages. It imports none of them."""

import ast
import dis
import hashlib
import inspect
import io
import linecache
import re
import sys
import textwrap
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType

_INERT = {"rollyard", "typing_extensions", *sys.stdlib_module_names}  # packages whose version is left out
_LARGEST_FILE_READ = 2**26


def hashed(content: str | bytes) -> str:
    return hashlib.sha256(content.encode(errors="replace") if isinstance(content, str) else content).hexdigest()


def hash_of_file(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        return f"{size} {hashed(file.read(_LARGEST_FILE_READ))}"


def holds_the_project(folder: Path) -> bool:
    return any(Path(each).resolve().is_relative_to(folder.resolve()) for each in (".", *sys.path))


def file_of(module: str) -> Path | None:
    """None for the script, a notebook, and Python's own modules."""
    if module == "__main__" or module.partition(".")[0] in _INERT:
        return None
    origin = getattr(sys.modules.get(module), "__file__", None) or getattr(_spec_of(module), "origin", None)
    return Path(origin) if origin and Path(origin).is_file() else None


def is_installed(module: str) -> bool:
    """A package that is installed as editable lies in the user's own folder, and so does not count."""
    if (file := file_of(module)) is None:
        return module != "__main__" and module.partition(".")[0] in _INERT
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


@cache
def versions_of(package: str) -> list[str]:
    """One that came from a folder or from git keeps its number while it changes, so its source is added."""
    versions: dict[str, str] = {}
    for distribution, listed in _distributions():
        if any(f"\n{package}{ending}" in listed for ending in "/.\n"):
            version, origin = distribution.version, distribution.read_text("direct_url.json") or ""
            if re.search('"(dir|vcs)_info"', origin) and "conda" not in (distribution.read_text("INSTALLER") or ""):
                files = sorted(file for file in distribution.files or () if file.suffix == ".py")
                version += f"+{hashed(''.join(hashed(file.read_binary()) for file in files))[:8]}"
            versions.setdefault(distribution.name.lower().replace("_", "-"), version)  # a later one is shadowed
    return [f"{name}=={version}" for name, version in versions.items()]


def of_function(code: CodeType) -> str:
    """Code that was typed at a prompt has no source. Its bytecode stands in, which depends on Python's version."""
    with suppress(OSError, SyntaxError):
        if code.co_name != "<lambda>":
            return without_comments(textwrap.dedent(inspect.getsource(code)))
        # Its line also holds the call around it.
        text, names = "".join(linecache.getlines(code.co_filename)), list(code.co_varnames[: code.co_argcount])
        lambdas = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda)]
        here = [each for each in lambdas if each.lineno == code.co_firstlineno]
        if same := [each for each in here if [argument.arg for argument in each.args.args] == names]:
            return "".join("".join((ast.get_source_segment(text, each) or "").split()) for each in same)
    constants = [
        of_function(each)
        if isinstance(each, CodeType)
        else sorted(map(repr, each))
        if type(each) is frozenset
        else each
        for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


def without_comments(source: str) -> str:
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    return "\n".join(line.rstrip() for line in lines if line.strip())


def imports_in(node: ast.AST, package: str | None) -> Iterator[str]:
    """The modules that it imports anywhere, except for a type checker or as a script."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from _from(node.module or "", node.level, [alias.name for alias in node.names], package)
    elif isinstance(node, ast.If) and ast.unparse(node.test).endswith(("TYPE_CHECKING", "== '__main__'")):
        for child in node.orelse:
            yield from imports_in(child, package)
    else:
        for each in ast.iter_child_nodes(node):
            yield from imports_in(each, package)


def imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, names, module in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if module.opname == "IMPORT_NAME":
            yield from _from(module.argval, level.argval, names.argval, package) if names.argval else [module.argval]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imported_by(constant, package)


def _from(module: str, level: int, names: list[str], package: str | None) -> Iterator[str]:
    """`from lab import physics` leads to that module alone, since a package's `__init__` may import all the others."""
    if level and level > len(package.split(".") if package else ()):  # as in a script that tries both kinds of import
        return
    parent = resolve_name("." * level + module, package)
    for name in names:
        yield f"{parent}.{name}" if file_of(f"{parent}.{name}") else parent


def _spec_of(module: str) -> ModuleSpec | None:
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    if "." not in module:
        return find_spec(module) if module else None
    parent, _, name = module.rpartition(".")
    folders = getattr(_spec_of(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(name, list(folders)) if folders else None


@cache
def _distributions() -> list[tuple[metadata.Distribution, str]]:
    """Each with the list of its files. Python 3.10's `packages_distributions` finds only setuptools' builds."""
    return [
        (each, f"\n{each.read_text('RECORD') or each.read_text('top_level.txt') or ''}\n")
        for each in metadata.distributions()
    ]
