"""Opens the homes that released versions have stored, and looks at a storage from outside."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from tests import ROOT

STORED = ROOT / "tests/stored_home"


def unpack(stored, home, *statements):
    shutil.rmtree(home, ignore_errors=True)
    shutil.copytree(stored, home)
    sql(home, (stored / "records.sql").read_text(), *statements)


def sql(home, *scripts):
    with closing(sqlite3.connect(Path(home) / "rollyard.sqlite3")) as database:
        for script in scripts:
            database.executescript(script)


def rows(home, query):
    with closing(sqlite3.connect(Path(home) / "rollyard.sqlite3")) as database:
        return database.execute(query).fetchall()


def contents(folder):
    """Path within the folder → bytes."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
