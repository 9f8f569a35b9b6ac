"""Runs a module in another virtualenv: `python -I isolated.py '{"package": "its parent folder"}' module ARGUMENT…`.

Only the named packages are lent. A folder on PYTHONPATH would bring its neighbours too, which in an installed
Rollyard are all the packages whose pins conflict.
"""

import json
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder


class _Lender:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


if __name__ == "__main__":
    sys.meta_path.insert(0, _Lender(json.loads(sys.argv[1])))
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
