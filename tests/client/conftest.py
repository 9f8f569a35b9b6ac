"""A site for the client to talk to."""

import os
import shutil

import pytest

from tests.support.helpers import Site


def pytest_collection_modifyitems(items):
    """Sends all tests that use the site to one of pytest's processes, so that only one site is started."""
    for item in items:
        if "client_site" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("client"))


@pytest.fixture(scope="session")
def client_site(tmp_path_factory, empty_database):
    """One `rollyard up` for all tests of the client, so each must choose names of its own."""
    home = tmp_path_factory.mktemp("client-site")
    shutil.copy(empty_database, home)
    with Site({**os.environ, "ROLLYARD_HOME": str(home), "DATABASE_URL": ""}, "--slots", "2") as site:
        yield site


@pytest.fixture
def site(client_site, monkeypatch, tmp_path):
    """Points the client at that site, in this process and in its children."""
    monkeypatch.setenv("ROLLYARD_URL", client_site.url)
    monkeypatch.setenv("ROLLYARD_TOKEN", client_site.token)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return client_site
