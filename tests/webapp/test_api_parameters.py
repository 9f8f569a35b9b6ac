"""No query parameter of the API is ignored."""

import re

import pytest

from tests.support.synthetic import evaluation

pytestmark = pytest.mark.usefixtures("records")


def test_episodes_and_runs_are_filtered_by_policy(member):
    run, _ = evaluation("mine", "SF"), evaluation("theirs", "SSS")
    assert {each["run_id"] for each in member.get("/api/v1/episodes?policy=mine").json()["items"]} == {run.pk}
    assert [each["id"] for each in member.get("/api/v1/runs?policy=mine&limit=5").json()["items"]] == [run.pk]
    assert member.get("/api/v1/episodes?policy=mine&policy=theirs").status_code == 422


def test_every_route_refuses_an_unknown_parameter_before_it_does_anything(member):
    run = evaluation("a", "S", status="running")
    routes = member.get("/api/v1/openapi.json").json()["paths"] | {"/api/v1/openapi.json": ["get"]}
    assert len(routes) > 15
    for path, methods in routes.items():
        for method in methods:
            answer = member.generic(method.upper(), re.sub(r"{\w+}", str(run.pk), path) + "?polcy=a")
            assert answer.status_code == 422 and "polcy" in answer.json()["errors"], (method, path)
    assert member.get(f"/api/v1/runs/{run.pk}").json()["status"] == "running"
    assert "policy" in member.get("/api/v1/episodes?polcy=a").json()["detail"]


def test_a_stranger_learns_no_parameter(client):
    assert client.get("/api/v1/episodes?polcy=a").status_code == 401
