import re
from contextlib import closing
from datetime import timedelta
from itertools import product

import pytest
from django.test import Client
from django.urls import URLResolver, get_resolver
from django.utils import timezone

from jobs.launch.launching import launch
from jobs.processes.servers import start_env_server
from simulators.client import EnvClient, SimulatorLost
from tests.support.helpers import rollyard
from webapp.access import member_named, sign_in_path
from webapp.models import ApiToken, Role, SignInAttempt

pytestmark = pytest.mark.usefixtures("records")

OPEN_TO_ALL = {"/healthz", "/sign-in/", "/sign-in/1/1/"}


def every_path(resolver=None, prefix="/"):
    for entry in (resolver or get_resolver()).url_patterns:
        path = prefix + re.sub(r"<[^>]+>", "1", str(entry.pattern))
        yield from every_path(entry, path) if isinstance(entry, URLResolver) else [path]


@pytest.fixture
def user(django_user_model):
    return django_user_model.objects.create_user("ada", password="a long password")


def test_every_route_as_nobody_and_as_each_role(django_user_model, settings):
    """The least role of each address is written down here, apart from the code that enforces it."""
    paths = set(every_path()) - OPEN_TO_ALL
    assert {"/episodes/1/videos/1.mp4", "/runs/1/download", "/api/v1/openapi.json", "/api/v1/runs"} <= paths

    def least(path, method):
        if path in ("/access/", "/workers/1/drain/") or path.startswith("/storage/"):
            return 3
        if path in ("/account/", "/sign-out/", "/unsent/"):
            return 1
        forms = ("/launch/", "/benchmarks/new/", "/checkpoints/1/edit/")
        return 2 if method == "post" or (path.startswith(forms) and path not in ("/launch/demo/",)) else 1

    for rank, role in enumerate([None, *Role]):
        person = role and member_named(f"a-{role}", role)
        for path, method in product(sorted(paths), ("get", "post")):
            client = Client()
            if person:
                client.force_login(person)
            response = getattr(client, method)(path)
            if not person:
                turned_away = (
                    response.status_code == 401 if "/api/" in path else response.url.startswith("/sign-in/?next=")
                )
                assert turned_away, path
            else:
                assert (response.status_code == 403) == (rank < least(path, method)), (role, method, path)
    assert (Client().get("/healthz").text, Client().get("/sign-in/").status_code) == ("OK\n", 200)
    assert Client().get("/storage/runs/1/").status_code == 404


def test_a_viewer_compares_and_downloads_but_changes_nothing(client):
    run = launch("collect", {"benchmark": "toy/point"}, inline=True)
    client.force_login(member_named("vi", "viewer"))
    assert client.post("/bulk/runs/", {"action": "curves", "selected": run.pk}).url.startswith("/curves/")
    for action in ("cancel", "delete", "tag", "latents"):
        refusal = client.post("/bulk/runs/", {"action": action, "selected": run.pk, "confirmed": 1})
        assert refusal.status_code == 403 and "needs the role member" in refusal.text


def test_tokens_are_made_and_revoked_by_their_owner_or_an_administrator(user, client):
    def works(token):
        return Client(headers={"Authorization": f"Bearer {token}"}).get("/api/v1/runs").status_code == 200

    client.force_login(user)
    first, second = (client.post("/account/", {"action": "token", "label": "<b>"}).context["new_token"] for _ in "ab")
    assert works(first) and first not in (page := client.get("/account/").text) and "&lt;b&gt;" in page
    (other := Client()).force_login(member_named("eve"))
    oldest = {"action": "revoke", "token": ApiToken.objects.earliest("pk").pk}
    other.post("/account/", oldest)
    assert works(first)
    client.post("/account/", oldest)
    assert not works(first) and works(second)
    other.force_login(admin := member_named("admin"))
    other.post("/access/", {"action": "revoke", "id": user.pk})
    assert not works(second)
    other.post("/access/", {"action": "suspend", "id": user.pk})
    assert client.get("/runs/").status_code == 302
    other.post("/access/", {"id": admin.pk, "role": "viewer"})
    assert Role.of(member_named("admin")) == "administrator", "nobody can lock themselves out"
    link = other.post("/access/", {"action": "add", "name": "new", "role": "viewer"}).context["link"]
    assert Client().post(link, follow=True).context["role"] == "viewer"


def test_guessing_passwords_is_throttled_by_name_and_by_address(user, settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    user.set_password("a long password")
    user.save()

    def attempt(name, password, address):
        return Client(REMOTE_ADDR=address).post("/sign-in/", {"username": name, "password": password}).status_code

    assert [attempt("ada", "wrong", f"127.0.1.{n}") for n in range(11)] == [200] * 10 + [429]
    assert attempt(" ａda", "a long password", "127.0.2.1") == 429
    assert Client().post(sign_in_path(user)).url == "/"
    SignInAttempt.objects.update(at=timezone.now() - timedelta(minutes=16))
    assert [attempt("ada", "a long password", "127.0.2.1") for _ in range(12)] == [302] * 12
    assert [attempt(f"name{n}", "wrong", "127.0.3.1") for n in range(51)][-2:] == [200, 429]


def test_a_deployment_passes_djangos_checks_and_no_server_opens_up_without_a_key(own_home):
    checked = rollyard(
        "check", "--deploy", "--fail-level", "WARNING", env=own_home | {"ROLLYARD_URL": "https://lab.test"}
    )
    assert checked.returncode == 0, checked.stderr
    for *command, variable in [
        ("serve_policy", "zero", "ROLLYARD_POLICY_KEY"),
        ("serve_sim", "toy", "ROLLYARD_ENV_KEY"),
        ("serve_features", "some/model", "ROLLYARD_FEATURE_KEY"),
        ("web", "ROLLYARD_URL"),
    ]:
        refused = rollyard(*command, "--host", "0.0.0.0", "--port", "0", env=own_home)
        assert refused.returncode == 2 and variable in refused.stderr


def test_an_env_server_with_a_key_admits_only_clients_that_have_it(monkeypatch):
    monkeypatch.setenv("ROLLYARD_ENV_KEY", "secret")
    with closing(start_env_server("toy_simulator:Toy", {"height": 8, "width": 8})) as server:
        with closing(EnvClient(server.url)) as client:
            assert client.tasks()
        monkeypatch.setenv("ROLLYARD_ENV_KEY", "guess")
        with pytest.raises(SimulatorLost, match="401"):
            EnvClient(server.url)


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
    assert first.post(link, follow=True).request["PATH_INFO"] == "/"
    assert second.get(link).status_code == second.post(link).status_code == 403
    assert second.get("/runs/").status_code == 302


def test_a_password_works_too(user, client):
    assert "do not match" in client.post("/sign-in/", {"username": "ada", "password": "wrong"}).text
    assert (
        client.post("/sign-in/", {"username": "ada", "password": "a long password", "next": "/runs/"}).url == "/runs/"
    )
