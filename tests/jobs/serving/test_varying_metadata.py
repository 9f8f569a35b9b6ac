"""A server whose metadata holds a session id is usable everywhere, and its other keys are still watched."""

from contextlib import closing

import pytest

from jobs.launch import registered_servers
from jobs.queue import lifecycle
from jobs.serving.external_servers import RelayedServer
from jobs.serving.recipe import RecipeServed
from policies.base import PolicyUnusable
from policies.serving.remote import Endpoint, RemotePolicy
from tests.jobs.recipes.setting_up import write_recipes
from tests.support.helpers import run_now, work
from tests.support.reading import board
from tests.support.scripted_servers import scripted, still

pytestmark = pytest.mark.usefixtures("runs_in_process")
TOY = {"benchmark": "toy/never", "max_steps": 5, "episodes": 2}


def numbers_its_sessions(server, request):
    server.metadata = server.metadata | {"session": len(server.requests), "clock": {"now": server.steps, "zone": "Z"}}
    return still(server, request)


def test_declared_keys_stop_no_run_and_part_no_row_but_others_do(home, member):
    with scripted(numbers_its_sessions, {"session": 0, "clock": {"now": 0, "zone": "Z"}}) as server:
        lab = registered_servers.register({"name": "lab", "url": server.url})
        first = run_now("evaluate", policy="lab", **TOY)
        assert first.status == "failed" and "session was 0" in first.error and "`varying_metadata`" in first.error
        registered_servers.edit(lab, {"varying_metadata": "session, clock.now"})
        lifecycle.retry(first)
        runs = [work(first), run_now("evaluate", policy="lab", **TOY)]
        assert [run.status for run in runs] == ["succeeded"] * 2
        assert len(board(member, "toy/never")["rows"]) == 1

        def moves(server, request):
            server.metadata = {"session": -1, "clock": {"now": -1, "zone": "A"}}
            return still(server, request)

        server.act = moves
        assert 'now: clock.zone was "Z" and is now "A". Start' in run_now("evaluate", policy="lab", **TOY).error


def test_a_relay_follows_the_recipes_declaration(records, tmp_path, monkeypatch):
    serve = {"command": ["x"], "varying_metadata": ["session"]}
    recipe = {"title": "T", "python": "python", "checkpoints": {"finished": ["done"]}, "serve": serve}
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "recipes.toml", mine=recipe)))
    relayed = RelayedServer(RecipeServed(recipe="mine").external_server())
    with scripted(still) as server:

        def connect_with(**metadata):
            server.metadata = metadata
            with closing(RemotePolicy(relayed.watched(Endpoint(server.url)))):
                pass

        connect_with(session=1, model="a")
        connect_with(session=2, model="a")
        with pytest.raises(PolicyUnusable, match=r'now: model was "a" and is now "b"\. .* the recipe\'s \[serve\]'):
            connect_with(session=3, model="b")
