import gc
import os
import shutil
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest
from django.conf import settings as django_settings
from django.contrib.contenttypes.management import create_contenttypes
from django.db import connection
from django.db.models.signals import post_migrate
from filelock import FileLock
from hypothesis import settings

from jobs.catalog.benchmarks import sync_built_ins
from jobs.models import AllowlistEntry, Benchmark
from jobs.processes import renderers, shutdown
from jobs.processes.servers import start_env_server
from jobs.worker import supervisor, work
from policies.registry import backends
from simulators.client import EnvClient
from tests import ROOT
from tests.support.helpers import rollyard
from tests.support.stand_in_gpus import StandInGpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
renderers.of_this_process()
# Rollyard uses neither of these tables, and Django would fill them again after each test that commits.
post_migrate.disconnect(dispatch_uid="django.contrib.auth.management.create_permissions")
post_migrate.disconnect(create_contenttypes)
_BUILT_INS = []


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches all of JAX, torch and Django


def add_built_ins():
    """Copies what the first test synchronised, in one query in place of hundreds."""
    if _BUILT_INS:
        Benchmark.objects.bulk_create([Benchmark(**row | {"id": None}) for row in _BUILT_INS], ignore_conflicts=True)
    else:
        sync_built_ins()
        _BUILT_INS.extend(Benchmark.objects.order_by("pk").values())


@pytest.fixture
def home(transactional_db):
    """An empty home whose records are really committed, so that subprocesses see them."""
    add_built_ins()
    shutil.rmtree(django_settings.MEDIA_ROOT, ignore_errors=True)  # a test without a home may have uploaded something
    yield django_settings.ROLLYARD_HOME
    shutil.rmtree(django_settings.MEDIA_ROOT, ignore_errors=True)


@pytest.fixture
def records(db):
    """A database for tests that start no subprocess."""
    add_built_ins()


@pytest.fixture
def runs_in_process(monkeypatch):
    """For tests of what a run makes, and not of its process, which takes seconds to start. Such a run has no log.

    Its simulator and policy server are still processes, and so is whatever `workers` takes on.
    """
    watch = supervisor._watch

    def work_here(run_id, holder, *more):
        if threading.current_thread() is not threading.main_thread():
            return watch(run_id, holder, *more)
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            patch.chdir(scratch)
            for name, value in (supervisor._environment() | more[-1].environment).items() - os.environ.items():
                patch.setenv(name, value)
            work.work_through(run_id, holder, Path(scratch), more[-1].worker)
        return supervisor._Ending("It has no more work.", well=True)

    monkeypatch.setattr(supervisor, "_watch", work_here)
    monkeypatch.setattr(shutdown, "expect", lambda: None)  # no signal comes here, so failures need no pause
    monkeypatch.setattr(work, "_send_heartbeats", lambda holder: None)  # that thread would outlive the test


@pytest.fixture
def example_plug_in(monkeypatch):
    """The back end `linear`, as if it were installed here and in children. It loads no framework, so it is quick."""
    for folder in (ROOT / "tests/plugin/example", ROOT / "examples/plugin"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setitem(vars(backends), "_plug_ins", {"linear": "rollyard_linear:ENTRY"})


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    return StandInGpus(tmp_path / "driver", monkeypatch)


@pytest.fixture
def member(client, django_user_model, tmp_path_factory):
    client.force_login(django_user_model.objects.create_user("member"))
    AllowlistEntry.objects.create(kind="path", pattern=tmp_path_factory.getbasetemp())
    return client


@pytest.fixture(scope="session")
def toy_url():
    with closing(start_env_server("toy_simulator:Toy", {"height": 32, "width": 32})) as server:
        yield server.url


@pytest.fixture
def toy(toy_url):
    with closing(EnvClient(toy_url)) as client:
        yield client


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Migrating takes seconds, so it is done once for all of pytest's processes."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "empty"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "migrated").exists():
            migration = rollyard("migrate", env={**os.environ, "ROLLYARD_HOME": str(folder), "DATABASE_URL": ""})
            assert migration.returncode == 0, migration.stderr
            (folder / "migrated").touch()
    return folder / "rollyard.sqlite3"


@pytest.fixture
def own_home(tmp_path, empty_database):
    """The environment for commands that get a home to themselves."""
    (tmp_path / "home").mkdir(mode=0o700)
    shutil.copy(empty_database, tmp_path / "home")
    return {**os.environ, "ROLLYARD_HOME": str(tmp_path / "home")}


@pytest.fixture(scope="session")
def django_db_keepdb():
    return connection.vendor == "sqlite"


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request, django_db_keepdb):
    """Keeps the database's name: pytest-django would add a suffix that run subprocesses do not know."""
    if django_db_keepdb:
        shutil.copy(request.getfixturevalue("empty_database"), connection.settings_dict["NAME"])
