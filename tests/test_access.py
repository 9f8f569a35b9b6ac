import re

import pytest
from django.test import Client
from django.urls import URLResolver, get_resolver

from webapp.access import sign_in_path
from webapp.models import ApiToken

pytestmark = pytest.mark.usefixtures("records")

OPEN_TO_ALL = {"/healthz", "/sign-in/", "/sign-in/1/1/"}


def every_path(resolver=None, prefix="/"):
    for entry in (resolver or get_resolver()).url_patterns:
        path = prefix + re.sub(r"<[^>]+>", "1", str(entry.pattern))
        yield from every_path(entry, path) if isinstance(entry, URLResolver) else [path]


@pytest.fixture
def user(django_user_model):
    return django_user_model.objects.create_user("ada", password="a long password")


def test_every_route_needs_a_sign_in(client):
    paths = set(every_path()) - OPEN_TO_ALL
    assert {"/episodes/1/videos/1.mp4", "/runs/1/download", "/api/v1/openapi.json", "/api/v1/runs"} <= paths
    for path in paths:
        for response in (client.get(path), client.post(path)):
            assert (
                response.status_code == 401 if path.startswith("/api/") else response.url.startswith("/sign-in/?next=")
            )
    assert (client.get("/healthz").text, client.get("/sign-in/").status_code) == ("OK\n", 200)
    assert client.get("/storage/runs/1/").status_code == 404


def test_a_token_opens_the_api_and_pages_and_is_not_stored(user):
    token = ApiToken.issue(user)
    script = Client(enforce_csrf_checks=True, headers={"Authorization": f"Bearer {token}"})
    body = {"kind": "collect", "params": {"benchmark": "toy/point"}}
    run = script.post("/api/v1/runs", body, content_type="application/json").json()
    assert script.get(run["download_url"]).status_code == 200
    assert "CollectParams" in script.get("/api/v1/openapi.json").text
    assert token not in str(ApiToken.objects.values())
    assert Client(headers={"Authorization": f"Bearer {token}x"}).get("/api/v1/runs").status_code == 401
    user.is_active = False
    user.save()
    assert script.get("/api/v1/runs").status_code == 401


def test_a_session_alone_cannot_be_made_to_launch_from_another_site(user):
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(user)
    body = {"kind": "collect", "params": {"benchmark": "toy/point"}}
    assert browser.post("/api/v1/runs", body, content_type="application/json").status_code == 403
    assert browser.post("/launch/collect/", body["params"]).status_code == 403
    assert browser.get("/api/v1/runs").json() == {"items": [], "count": 0}


def test_a_sign_in_link_works_once(user):
    link, first, second = sign_in_path(user), Client(), Client()
    assert first.get(link, follow=True).request["PATH_INFO"] == "/"
    assert second.get(link).status_code == 403
    assert second.get("/runs/").status_code == 302


def test_a_password_works_too(user, client):
    assert "do not match" in client.post("/sign-in/", {"username": "ada", "password": "wrong"}).text
    assert (
        client.post("/sign-in/", {"username": "ada", "password": "a long password", "next": "/runs/"}).url == "/runs/"
    )
