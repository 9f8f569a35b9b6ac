"""Everybody can read a server's address, so it holds no credential."""

from urllib.parse import parse_qs, urlsplit

import pytest

from jobs.errors import BadParameters
from jobs.launch import allowlist, registered_servers
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Run
from simulators.remote.entry import RemoteConfig
from tests.support.helpers import run_now, work
from tests.support.scripted_servers import scripted, still

TOY = {"benchmark": "toy/never", "max_steps": 2, "episodes": 1}
HERE = "127.0.0.1:1"


@pytest.mark.parametrize("rest", ["/?token=sekrit", "?a=1&API-Key=sekrit", "?%6Bey=sekrit", "/#access_token=sekrit"])
def test_no_address_takes_a_credential_even_from_an_administrator(records, admin_user, rest):
    attempts = [
        lambda: launch("evaluate", TOY | {"policy": f"ws://{HERE}{rest}"}),
        lambda: launch("evaluate", TOY | {"policy": "zero", "feature_servers": f"http://{HERE},http://{HERE}{rest}"}),
        lambda: registered_servers.register({"name": "lab", "url": f"ws://{HERE}{rest}"}, admin_user),
        lambda: allowlist.check(admin_user, RemoteConfig, {"url": f"ws://{HERE}{rest}"}),
        lambda: allowlist.check(admin_user, RemoteConfig, {"url": f"ws://me:sekrit@{HERE}"}),
    ]
    for attempt in attempts:
        with pytest.raises(BadParameters, match=r"Leave credentials .*API key") as refused:
            attempt()
        assert "sekrit" not in str(refused.value)
    assert not Run.objects.exists() and not Checkpoint.objects.exists()


def test_a_registered_key_travels_beside_harmless_parameters_and_is_shown_nowhere(home, member):
    def quotes_the_request(server, request):
        requests.append(server.here.connection.request)
        server.here.connection.send(f"Bad request to {requests[-1].path}")

    requests, key = [], "sekrit+/&="
    with scripted(quotes_the_request) as server:
        url = f"{server.url}/?max_tokens=5&unnorm_key=a"
        lab = registered_servers.register({"name": "lab", "url": url, "api_key": key, "key_parameter": "token"})
        run = run_now("evaluate", policy="lab", **TOY)
    assert parse_qs(urlsplit(requests[0].path).query) == {"max_tokens": ["5"], "unnorm_key": ["a"], "token": [key]}
    assert "Authorization" not in requests[0].headers
    pages = [f"/runs/{run.pk}/", f"/api/v1/runs/{run.pk}", f"/checkpoints/{lab.pk}/", f"/checkpoints/{lab.pk}/edit/"]
    shown = "".join(member.get(page).text for page in pages)
    assert "token=[key]" in shown and "sekrit" not in shown


def test_stored_addresses_with_a_token_still_open_and_evaluate(home, member):
    with scripted(still) as server:
        url = f"{server.url}/?token=old"
        run = launch("evaluate", TOY | {"policy": server.url})
        Run.objects.update(params=run.params | {"policy": url})
        lab = registered_servers.register({"name": "lab", "url": server.url})
        Checkpoint.objects.update(info_json=lab.info_json | {"config": lab.info_json["config"] | {"url": url}})
        assert work(Run.objects.get()).status == "succeeded"
    assert registered_servers.edit(lab, {"connections": 2}).info_json["config"]["url"] == url
    for page in (f"/runs/{run.pk}/", f"/checkpoints/{lab.pk}/", f"/checkpoints/{lab.pk}/edit/"):
        assert member.get(page).status_code == 200
