"""Limited tokens. What each scope allows is written down here, apart from the code that enforces it."""

import io
import re
from itertools import product

import pytest
from django.core.management import call_command
from django.test import Client
from django.urls import URLResolver, get_resolver

from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Run
from webapp.access import member_named
from webapp.models import ApiToken

pytestmark = pytest.mark.usefixtures("records")

EVALUATION = {"policy": "zero", "benchmark": "toy/point", "episodes": 1}
ALL = ["read", "log", "evaluate"]


def every_path(resolver=None, prefix="/"):
    for entry in (resolver or get_resolver()).url_patterns:
        path = prefix + re.sub(r"<[^>]+>", "987", str(entry.pattern))
        yield from every_path(entry, path) if isinstance(entry, URLResolver) else [path]


def bearer(token):
    return Client(headers={"Authorization": f"Bearer {token}"})


def limited(*scopes, user="admin"):
    return bearer(ApiToken.issue(member_named(user), scopes=scopes))


def launching(client, kind, **params):
    return client.post("/api/v1/runs", {"kind": kind, "params": params}, "application/json")


def test_every_route_refuses_an_administrators_limited_token_unless_it_is_listed(caplog):
    caplog.set_level("ERROR", "django.request")  # a traceback for each refusal would take most of the time
    paths = sorted(set(every_path()))
    assert {"/access/", "/api/v1/evaluations", "/api/v1/trainings", "/api/v1/runs/987/retry"} <= set(paths)
    private = ("/access/", "/account/", "/sign-out/", "/unsent/", "/storage/", "/bulk/", "/workers/987/drain/")
    forms = ("/launch/", "/benchmarks/new/", "/checkpoints/987/edit/")
    writes = {"read": (), "log": ("/api/v1/trainings",)}
    writes["evaluate"] = ("/api/v1/evaluations", "/api/v1/environments", "/api/v1/pushes")

    def allowed(scope, method, path):
        if method != "get":
            return path.startswith(writes[scope])
        if scope == "read":
            return not path.startswith(private + forms) or path == "/launch/demo/"  # which takes only a POST
        return path in ("/api/v1/version", "/healthz") or path.startswith("/sign-in/")

    for scope in ALL:
        client = limited(scope)
        for path, method in product(paths, ("get", "post")):
            reply = getattr(client, method)(path)
            refused = reply.status_code == 403 and b"This token is limited" in reply.content
            assert refused != allowed(scope, method, path), (scope, method, path)


def test_it_launches_only_evaluations_and_has_no_freedom_from_the_allowlist(tmp_path):
    client, elsewhere = limited(*ALL), EVALUATION | {"policy": "ws://gpu.invalid:8000"}
    for kind, params in [
        ("collect", {"benchmark": "toy/point"}),
        ("train", {"dataset": "any"}),
        ("import", {"path": str(tmp_path)}),
        ("evaluate", {"results": str(tmp_path)}),
    ]:
        assert "needs an unlimited token" in launching(client, kind, **params).json()["detail"]
    assert "needs the scope evaluate" in launching(limited("read", "log"), "evaluate", **EVALUATION).json()["detail"]
    assert "Members may not use the host" in launching(client, "evaluate", **elsewhere).json()["detail"]
    assert client.head("/launch/import/").status_code == 403  # by which the server decides on a large upload
    assert launching(limited(*ALL, user=member_named("vi", "viewer").username), "evaluate").status_code == 403
    assert not Run.objects.exists() and member_named("admin").is_superuser
    assert launching(client, "evaluate", **EVALUATION).status_code == 201
    assert launching(bearer(ApiToken.issue(member_named("admin"))), "evaluate", **elsewhere).status_code == 201


def test_it_follows_and_cancels_only_its_owners_runs():
    client = limited("evaluate")
    own = launching(client, "evaluate", **EVALUATION).json()["id"]
    others = launch("evaluate", EVALUATION, owner=member_named("mia")).pk
    for method, route in [
        *(("get", f"runs/{{}}{part}") for part in ("", "/log", "/metrics", "/provenance")),
        ("get", "evaluations/{}"),
        ("post", "runs/{}/cancel"),
    ]:
        mine, theirs = (getattr(client, method)(f"/api/v1/{route.format(pk)}").status_code for pk in (own, others))
        assert (mine, theirs) == (200, 403), route
    assert list(Run.objects.order_by("pk").values_list("status", flat=True)) == ["cancelled", "queued"]
    assert client.post(f"/api/v1/runs/{own}/retry").status_code == 403


def test_the_account_page_and_the_command_make_limited_tokens(member):
    assert 'value="limited" checked' in member.get("/account/").text
    for form in ({"rights": "limited", "scopes": ["log", "read"]}, {"rights": "unlimited", "scopes": ["log"]}):
        assert member.post("/account/", {"action": "token", **form}).status_code == 200
    for scopes in ([], ["everything"]):
        reply = member.post("/account/", {"action": "token", "rights": "limited", "scopes": scopes})
        assert reply.status_code == 422 and "Choose at least one scope" in reply.text
        with pytest.raises(BadParameters, match="read, log, evaluate"):
            call_command("token", "mia", f"--scopes={','.join(scopes)}")
    call_command("token", "mia", stdout=io.StringIO())
    call_command("token", "admin", "--scopes=evaluate,read", stdout=(output := io.StringIO()))
    made = ApiToken.objects.order_by("pk").values_list("scopes", flat=True)
    assert list(made) == [["read", "log"], None, None, ["read", "evaluate"]]
    assert not ApiToken.owner_of(output.getvalue().strip()).is_superuser
