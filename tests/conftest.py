import gc
import os
import shutil
from contextlib import closing

import pytest
from django.conf import settings as django_settings
from hypothesis import settings

from jobs.catalog.benchmarks import sync_built_ins
from jobs.models import AllowlistEntry
from jobs.processes.servers import start_env_server
from simulators import gl
from simulators.client import EnvClient
from tests.support.helpers import rollyard

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
gl.ensure_backend()


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches all of JAX, torch and Django


@pytest.fixture
def home(transactional_db):
    """An empty home whose records are really committed, so that subprocesses see them."""
    sync_built_ins()
    shutil.rmtree(django_settings.MEDIA_ROOT, ignore_errors=True)  # a test without a home may have uploaded something
    yield django_settings.ROLLYARD_HOME
    shutil.rmtree(django_settings.MEDIA_ROOT, ignore_errors=True)


@pytest.fixture
def records(db):
    """A database for tests that start no subprocess."""
    sync_built_ins()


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
    """Migrating takes seconds, so it is done once."""
    folder = tmp_path_factory.mktemp("empty")
    assert rollyard("migrate", env={**os.environ, "ROLLYARD_HOME": str(folder), "DATABASE_URL": ""}).returncode == 0
    return folder / "rollyard.sqlite3"


@pytest.fixture
def own_home(tmp_path, empty_database):
    """The environment for commands that get a home to themselves."""
    (tmp_path / "home").mkdir(mode=0o700)
    shutil.copy(empty_database, tmp_path / "home")
    return {**os.environ, "ROLLYARD_HOME": str(tmp_path / "home")}


@pytest.fixture(scope="session")
def django_db_modify_db_settings():
    """Keeps the database's name: pytest-django would add a suffix that run subprocesses do not know."""
