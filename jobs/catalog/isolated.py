"""Runs a module in another virtualenv: `python -I isolated.py '{"package": "its parent folder"}' module ARGUMENT…`.

Only the named packages become importable. Putting their folder on PYTHONPATH would bring the packages beside them
too, and in an installed Rollyard those conflict with the virtualenv's pins.
"""

import json
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder


class _PackageFinder:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


if __name__ == "__main__":
    sys.meta_path.insert(0, _PackageFinder(json.loads(sys.argv[1])))
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
