"""Moves a home's records from SQLite to another disk, or to PostgreSQL. The stored files stay where they are.

The home switches only once the copy has been read back and found equal. Until then a kill changes nothing.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dj_database_url
from django.apps import apps
from django.core.management import call_command
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections, models, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.recorder import MigrationRecorder
from django.db.utils import load_backend

from jobs.errors import Refused
from jobs.models import Worker
from jobs.storage import location
from jobs.storage.comparing import comparable
from jobs.storage.mounts import network_file_system

_TARGET = "target"
_FILLED_BY_MIGRATING = {"django_migrations", "django_content_type", "auth_permission"}
_NOT_EMPTY = "Nothing was moved: {} is not empty. Give a new file, or a new database."


def move(target: str) -> int:
    """`target` is a file's path or a postgres:// address. Returns the number of records."""
    if (old := location.sqlite_file()) is None:
        raise Refused("This home's records are in PostgreSQL already. Move those with pg_dump and pg_restore.")
    location.require_alone(old)
    if names := list(Worker.online().values_list("name", flat=True)):
        seconds = Worker.SILENT_AFTER.total_seconds()
        raise Refused(f"Stop these workers first, and wait {seconds:g} s: {', '.join(names)}.")
    source = connections[DEFAULT_DB_ALIAS]
    try:
        _shut_others_out(source)
        contents = _contents(DEFAULT_DB_ALIAS)
        url = _to_postgresql(source, target, contents) if "://" in target else _to_file(source, target, contents)
        location.switch(old, url)
    except (DatabaseError, sqlite3.Error) as error:
        raise Refused(f"Nothing was moved. {str(error).strip()}") from error
    finally:
        source.close()
    return sum(count for count, _ in contents.values())


def _shut_others_out(source: BaseDatabaseWrapper) -> None:
    """SQLite grants this only if no other program has the file open, and keeps it until the connection is closed."""
    with source.cursor() as cursor:
        cursor.execute("PRAGMA busy_timeout=2000")
        cursor.execute("PRAGMA locking_mode=EXCLUSIVE")
        try:
            cursor.execute("BEGIN EXCLUSIVE")
        except DatabaseError as error:
            raise Refused(f"Another program has these records open ({error}). Stop it first.") from error
        cursor.execute("COMMIT")
        cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # so that the file which is kept is whole by itself
        if problems := [line for (line,) in cursor.execute("PRAGMA integrity_check(3)").fetchall() if line != "ok"]:
            raise Refused(f"Nothing was moved: the database is damaged. Restore a backup. {' '.join(problems)}")


def _to_file(source: BaseDatabaseWrapper, target: str, contents: dict[str, tuple[int, int]]) -> str:
    file = Path(os.path.realpath(os.path.expanduser(target)))
    if file.is_dir():
        raise Refused(f"{file} is a folder. Give a new file's path, such as {file / 'records.sqlite3'}.")
    if kind := network_file_system(file):
        raise Refused(f"{file} is on a network file system ({kind}). Give a file on a local disk.")
    if file == location.sqlite_file():
        raise Refused(f"The records are in {file} already.")
    if file.exists() and file.stat().st_size:
        if not _file_holds(file, contents):  # as it does if a move was killed just before it switched
            raise Refused(_NOT_EMPTY.format(file))
    else:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = file.with_name(f"{file.name}.partial")
        try:
            _remove(draft)
            draft.touch(mode=0o600)
            with closing(sqlite3.connect(draft)) as copy:
                source.connection.backup(copy)
            if not _file_holds(draft, contents):
                raise Refused(f"Nothing was moved: the copy in {file.parent} reads back otherwise. Check that disk.")
            _remove(file)  # a log of an earlier database of this name would be replayed into the copy
            location.put_in_place(draft, file)
        finally:
            _remove(draft)
    return f"sqlite:///{quote(str(file))}"


def _remove(file: Path) -> None:
    for suffix in ("", *location.SIDE_FILES):
        Path(f"{file}{suffix}").unlink(missing_ok=True)


def _file_holds(file: Path, contents: dict[str, tuple[int, int]]) -> bool:
    with _connected({"ENGINE": "django.db.backends.sqlite3", "NAME": file}, _TARGET):
        try:
            return _contents(_TARGET) == contents
        except DatabaseError:  # it is no database, or another program's
            return False


def _to_postgresql(source: BaseDatabaseWrapper, url: str, contents: dict[str, tuple[int, int]]) -> str:
    if not url.startswith(("postgres://", "postgresql://")):
        raise Refused("Give a file's path, or an address like postgres://user:password@host/name.")
    try:
        config = dict(dj_database_url.parse(url))
    except ValueError as error:
        raise Refused("The address must look like postgres://user:password@host/name.") from error
    if unknown := set(source.introspection.table_names()) - set(contents):
        raise Refused(
            f"Nothing was moved: PostgreSQL would lack these tables, which are not Rollyard's: {min(unknown)}."
        )
    config["OPTIONS"] = {"connect_timeout": 10, **config.get("OPTIONS", {})}  # type: ignore[dict-item]
    # As the default, since the migrations' own queries go there.
    with _connected(config, DEFAULT_DB_ALIAS) as target, target.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(hashtext('rollyard move_database'))")
        tables = set(target.introspection.table_names(include_views=True))
        filled = (
            cursor.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone() for name in tables - _FILLED_BY_MIGRATING
        )
        if not tables <= set(contents) or any(filled):
            if tables != set(contents) or _contents(DEFAULT_DB_ALIAS) != contents:
                raise Refused(_NOT_EMPTY.format(f"the database {config['NAME']}"))
            return url  # a move was killed just before it switched
        call_command("migrate", verbosity=0, interactive=False)
        with transaction.atomic():
            for name in contents:
                _copy_table(source.connection, cursor, name)
            cursor.execute("SET CONSTRAINTS ALL IMMEDIATE")
            if unlike := [name for name, each in _contents(DEFAULT_DB_ALIAS).items() if each != contents[name]]:
                raise Refused(f"Nothing was moved: PostgreSQL reads these tables back otherwise: {', '.join(unlike)}.")
            # SQLite also remembers the ids of deleted records, whose folders a new record must not inherit.
            for name, last in source.connection.execute("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
                if name in contents:
                    cursor.execute("SELECT setval(pg_get_serial_sequence(%s, 'id'), %s)", [name, last])
        cursor.execute("ANALYZE")
    return url


def _copy_table(source: sqlite3.Connection, cursor: Any, name: str) -> None:
    """PostgreSQL reads SQLite's own form of every type, so no value passes through a model that might change it."""
    rows = source.execute(f'SELECT * FROM "{name}"')
    columns = ", ".join(f'"{column[0]}"' for column in rows.description)
    cursor.execute(f'DELETE FROM "{name}"')
    with cursor.db.wrap_database_errors, cursor.copy(f'COPY "{name}" ({columns}) FROM STDIN') as copy:
        for row in rows:
            copy.write_row(row)


@contextmanager
def _connected(config: dict[str, Any], alias: str) -> Iterator[BaseDatabaseWrapper]:
    whole = connections.configure_settings({DEFAULT_DB_ALIAS: config})[DEFAULT_DB_ALIAS]
    usual = connections[DEFAULT_DB_ALIAS]
    connections[alias] = opened = load_backend(whole["ENGINE"]).DatabaseWrapper(whole, alias)
    try:
        yield opened
    finally:
        opened.close()
        connections[DEFAULT_DB_ALIAS] = usual


def _contents(alias: str) -> dict[str, tuple[int, int]]:
    """Maps each table to its number of rows and a hash of them, as Rollyard reads them, whatever their order."""
    every: list[type[models.Model]] = [MigrationRecorder.Migration, *apps.get_models(include_auto_created=True)]
    found = {}
    for model in every:
        count = total = 0
        for row in model._base_manager.using(alias).order_by().values_list().iterator(200):
            text = json.dumps(comparable(row), sort_keys=True, default=str)
            count, total = count + 1, total + int.from_bytes(hashlib.sha256(text.encode()).digest())
        found[model._meta.db_table] = count, total
    return found
