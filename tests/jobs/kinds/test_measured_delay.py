"""Latents cost some models a second pass, which a robot would not ask for."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from jobs.serving.corrected import Corrected
from jobs.serving.handle import RolloutContext
from jobs.serving.options import PolicyOptions
from policies.base import blank_observation
from policies.serving.remote import Endpoint, RemoteChunkPolicy
from rollyard.keys import EpisodeKey
from tests.support.helpers import run_now
from tests.support.own_server import specs_of
from tests.support.scripted_servers import scripted

SPECS = specs_of([], 2)


@pytest.fixture
def server():
    with scripted(lambda server, request: [[0, 0]] * 400, {"rollyard": {"horizon": 400}}) as running:
        yield running


def asked(server):
    return [request["rollyard"]["latents"] for connection in server.requests for request in connection]


@pytest.mark.usefixtures("home", "runs_in_process")
def test_the_timed_requests_ask_for_no_latents_and_the_episode_still_does(server):
    run = run_now("evaluate", policy=server.url, benchmark="toy/never", episodes=1, delay="measured")
    assert run.status == "succeeded" and asked(server) == [False] * 11 + [True]


@pytest.mark.parametrize("width", [0, 8])
def test_a_head_that_acts_on_latents_is_timed_with_them(records, server, monkeypatch, width):
    head = SimpleNamespace(info=SimpleNamespace(base=SimpleNamespace(latent_width=width)))
    monkeypatch.setattr(Corrected, "correction", lambda *_: SimpleNamespace(head=head))
    handle = Corrected(base_name=server.url).open(PolicyOptions(policy="head"), RolloutContext("rollyard"))
    with closing(handle), handle.as_on_a_robot() as policy:
        policy.session(EpisodeKey(task="any", split="test", seed=0, index=0), SPECS).act(blank_observation(SPECS))
    assert asked(server) == [bool(width)]


def test_a_relayed_model_is_asked_for_latents_only_if_the_client_asks(server):
    with closing(RemoteChunkPolicy(Endpoint(server.url), SPECS, horizon=400)) as policy:
        for latents in (False, True):
            policy.infer_chunk(blank_observation(SPECS), 0, latents=latents)
    assert asked(server) == [False, True]
