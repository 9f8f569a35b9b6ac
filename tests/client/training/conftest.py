import pytest

from rollyard.training import background
from tests.support.proxy import CuttableProxy


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_SPOOL", str(tmp_path / "state"))
    return tmp_path / "state" / "spool"


@pytest.fixture
def link(site, monkeypatch):
    """The way to the site, which a test can close."""
    proxy = CuttableProxy(site.url)
    monkeypatch.setenv("ROLLYARD_URL", proxy.url)
    monkeypatch.setattr(background, "PATIENCE_SECONDS", 0.5)
    yield proxy
    proxy.close()
