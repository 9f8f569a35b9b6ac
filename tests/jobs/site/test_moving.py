"""SQLite on a network file system, and moving a home's records away from it."""

import json
import os
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

from jobs.queue import broker
from jobs.storage.mounts import network_file_system
from tests.support.helpers import MANAGE, rollyard
from tests.support.network_mounts import with_mounts
from tests.support.stored_homes import STORED, contents, rows, sql, unpack

SECRET = "only for the stored home of the tests, and no secret at all"
KILLED_AT = """
import os, pkgutil, signal, sys, django
django.setup()
module, name = sys.argv.pop(1).split(":")
real, calls = getattr(owner := pkgutil.resolve_name(module), name), iter(range(int(sys.argv.pop(1)), -1, -1))
setattr(owner, name, lambda *given: real(*given) if next(calls) else os.kill(os.getpid(), signal.SIGKILL))
from webapp.cli import main
main()
"""


def on_nfs(folder, *arguments, env):
    command = [sys.executable, "-m", "tests.support.network_mounts", f"nfs4={folder}", "--", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=False)


def killed_at(function, earlier_calls, target, env):
    command = [sys.executable, "-c", KILLED_AT, function, str(earlier_calls), "move_database", str(target)]
    ended = subprocess.run(command, env=env | {"DJANGO_SETTINGS_MODULE": "webapp.settings"}, check=False)
    assert ended.returncode == -9


@pytest.fixture
def env(own_home):
    return own_home | {"DATABASE_URL": "", "ROLLYARD_SECRET_KEY": SECRET}


def tables_of(file):
    with closing(sqlite3.connect(file)) as database:
        database.row_factory = sqlite3.Row
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: [dict(row) for row in database.execute(f"SELECT * FROM {name}")] for name in names}


def test_a_network_file_system_is_told_by_the_innermost_and_latest_mount_behind_any_link(tmp_path, monkeypatch):
    mounts = [("autofs", "a"), ("nfs4", "a"), ("xfs", "a/local"), ("lustre", "b"), ("fuse.sshfs", "c d"), ("9p", "e")]
    monkeypatch.setattr("psutil.disk_partitions", with_mounts([(kind, tmp_path / name) for kind, name in mounts]))
    (tmp_path / "link").symlink_to(tmp_path / "b/deep")
    paths = {"a/new/file": "nfs4", "a/local/x": None, "ab": None, "link/x": "lustre", "c d": "sshfs", "e/x": None}
    assert {path: network_file_system(tmp_path / path) for path in paths} == paths


def test_the_sqlite_broker_leaves_a_home_that_is_on_the_network(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(broker, "_LOCAL", (tmp_path / "nfs", tmp_path))
    (tmp_path / "nfs").mkdir()
    settings.ROLLYARD_HOME, folder_of = tmp_path / "nfs/home", broker.sqlite_folder.__wrapped__
    assert folder_of() == settings.ROLLYARD_HOME
    monkeypatch.setattr("psutil.disk_partitions", with_mounts([("gpfs", tmp_path / "nfs")]))
    assert folder_of().parent == tmp_path and folder_of().stat().st_mode & 0o777 == 0o700


def test_a_new_home_on_the_network_is_refused_each_time(env, tmp_path):
    for command in (["token", "ada"], ["migrate"]):
        refused = on_nfs(tmp_path, *command, env=env | {"ROLLYARD_HOME": str(tmp_path / "new")})
        assert refused.returncode == 1 and "(nfs4)" in refused.stderr and "Set ROLLYARD_HOME" in refused.stderr
    assert not list(tmp_path.glob("new/*.sqlite3"))


@pytest.mark.ci
def test_an_existing_home_is_warned_and_moves_to_a_local_disk_although_it_is_killed(env, tmp_path):
    home, target = Path(env["ROLLYARD_HOME"]), tmp_path / "local disk/records.sqlite3"
    unpack(stored := STORED.with_name("stored_home_0012"), home)
    warned = on_nfs(home, "token", "ada", env=env)
    assert warned.returncode == 0 and "rollyard move_database" in warned.stderr
    before = tables_of(home / "rollyard.sqlite3")

    killed_at("jobs.storage.location:switch", 0, target, env)
    assert tables_of(home / "rollyard.sqlite3") == before and not (home / "database.json").exists()
    killed_at("jobs.storage.location:_retire", 0, target, env)
    stale = rollyard("token", "ada", env=env | {"DATABASE_URL": f"sqlite:///{home}/rollyard.sqlite3"})
    assert stale.returncode == 1 and "have been moved" in stale.stderr
    assert tables_of(target) == before == tables_of(home / "rollyard.sqlite3/before-the-move.sqlite3")
    with pytest.raises(sqlite3.OperationalError):
        rows(home, "SELECT 1")

    opened = on_nfs(home, "shell", "-v", "0", "-c", "print(Checkpoint.objects.get().api_key)", env=env)
    assert (opened.stdout, opened.stderr) == ("stored-key\n", "")
    assert contents(home / "storage") == contents(stored / "storage")
    target.rename(tmp_path / "elsewhere")
    assert "has no such file" in rollyard("token", "ada", env=env).stderr and not target.exists()


@pytest.mark.ci
def test_nothing_is_moved_while_others_could_write_or_onto_other_data(env, tmp_path):
    home, target = Path(env["ROLLYARD_HOME"]), tmp_path / "records.sqlite3"

    def refusal():
        moved = rollyard("move_database", str(target), env=env)
        assert moved.returncode == 1 and not (home / "database.json").exists()
        return moved.stderr

    with subprocess.Popen([*MANAGE, "web", "--port", "0"], env=env, stdout=subprocess.PIPE) as web:
        try:
            web.stdout.readline()
            assert "Rollyard is running" in refusal()
        finally:
            web.terminate()
    with closing(sqlite3.connect(home / "rollyard.sqlite3")) as other:
        other.execute("SELECT * FROM jobs_run").fetchall()
        assert "Another program" in refusal()
    target.write_text("somebody's notes")
    assert "is not empty" in refusal() and target.read_text() == "somebody's notes"


@pytest.fixture
def postgresql():
    if not (server := os.environ.get("ROLLYARD_TEST_POSTGRESQL")):
        pytest.skip("needs ROLLYARD_TEST_POSTGRESQL")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {(name := f'moved_{uuid.uuid4().hex}')}")
        yield f"{server}/{name}"
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def assert_same_records(file, url):
    """Reads both with their own drivers."""
    expected = tables_of(file)
    last_ids = {row["name"]: row["seq"] for row in expected.pop("sqlite_sequence")}
    with psycopg.connect(url) as database:
        for table, stored in expected.items():
            found = database.execute(f"SELECT * FROM {table}")
            kinds = {column.name: column.type_display for column in found.description}
            read = {"jsonb": json.loads, "timestamptz": lambda text: datetime.fromisoformat(text).replace(tzinfo=UTC)}
            wanted = [
                tuple(
                    read[kind](row[name]) if kind in read and row[name] else row[name] for name, kind in kinds.items()
                )
                for row in stored
            ]
            assert sorted(found, key=lambda row: row[0]) == sorted(wanted, key=lambda row: row[0]), table
            if table in last_ids:
                next_id = database.execute("SELECT nextval(pg_get_serial_sequence(%s, 'id'))", [table]).fetchone()
                assert next_id == (last_ids[table] + 1,), table


@pytest.mark.postgresql
@pytest.mark.parametrize(
    "name",
    [
        "stored_home_0014",
        *(pytest.param(f"stored_home{each}", marks=pytest.mark.slow) for each in ("", "_0012", "_recording_2")),
    ],
)
def test_a_stored_home_moves_to_postgresql_whole(name, env, postgresql):
    home, stored = Path(env["ROLLYARD_HOME"]), STORED.with_name(name)
    unpack(stored, home, "UPDATE sqlite_sequence SET seq = 90 WHERE name = 'jobs_run';")
    killed_at("jobs.site.moving:_copy_table", 20, postgresql, env)
    sql(home, """UPDATE jobs_run SET notes = 'a\\b\t\\N ✓', server_metadata = '[1e16, -0.0, null]' WHERE id = 1""")
    moved = rollyard("move_database", postgresql, env=env)
    assert moved.returncode == 0, moved.stderr
    assert_same_records(home / "rollyard.sqlite3/before-the-move.sqlite3", postgresql)
    assert (home / "database.json").stat().st_mode & 0o777 == 0o600
    script = "from django.db import connection; from jobs.storage import tidying; "
    script += "keys = [each.api_key for each in Checkpoint.objects.all()]; "
    script += "print(connection.vendor, tidying.tidy().set_aside, *keys)"
    opened = rollyard("shell", "-v", "0", "-c", script, env=env)
    assert opened.stdout.split() == ["postgresql", "[]", *(["stored-key"] if "0012" in name else [])], opened.stderr
    assert contents(stored / "storage").items() <= contents(home / "storage").items()


@pytest.mark.postgresql
def test_postgresql_is_refused_if_it_holds_anything_or_cannot_hold_a_record(env, postgresql):
    home = Path(env["ROLLYARD_HOME"])
    with psycopg.connect(postgresql, autocommit=True) as database:
        database.execute("CREATE TABLE theirs (id int)")
        assert "is not empty" in rollyard("move_database", postgresql, env=env).stderr
        database.execute("DROP TABLE theirs")
        sql(home, f"INSERT INTO jobs_tag (name) VALUES ('{'x' * 41}')")
        refused = rollyard("move_database", postgresql, env=env).stderr
        assert refused.startswith("Nothing was moved") and "jobs_tag" in refused
        assert database.execute("SELECT count(*) FROM jobs_benchmark").fetchone() == (0,)
    assert rows(home, "SELECT count(*) FROM jobs_tag") == [(1,)] and not (home / "database.json").exists()
