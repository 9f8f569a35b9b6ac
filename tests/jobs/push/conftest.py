"""One database plays both homes: a run is packed, and then deleted before its bundle is sent."""

import pytest

from jobs.storage.ownership import require_own_storage
from tests.support.uploading import Link


@pytest.fixture
def link(home, runs_in_process, monkeypatch):
    monkeypatch.setattr("requests.request", link := Link())
    monkeypatch.setattr("rollyard.pushing._POLL_SECONDS", 0)
    require_own_storage()
    return link
