"""The dashboard, served by a thread of the tests' own process, so that a test can write its records."""

import pytest
from django.core.signals import request_started

from webapp.models import ApiToken


@pytest.fixture
def requested(live_server, home, django_user_model, monkeypatch, tmp_path):
    """Points the client at it, and gives the paths that have been asked for."""
    paths = []

    def note(environ, **_):
        paths.append(environ["PATH_INFO"])

    reader = django_user_model.objects.create_user("reader")
    monkeypatch.setenv("ROLLYARD_URL", live_server.url)
    monkeypatch.setenv("ROLLYARD_TOKEN", ApiToken.issue(reader, scopes=["read"]))
    monkeypatch.setenv("ROLLYARD_CACHE", str(tmp_path / "cache"))
    request_started.connect(note)
    yield paths
    request_started.disconnect(note)
