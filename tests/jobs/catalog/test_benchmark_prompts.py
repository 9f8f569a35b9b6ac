"""A benchmark's own prompts: how they are given, who gets them, and what they keep apart."""

import json
from contextlib import closing

import pytest
from django.core.management import call_command

from jobs.catalog import benchmarks
from jobs.catalog.prompts import prompts_in
from jobs.errors import BadParameters
from jobs.models import Benchmark
from jobs.results import fingerprints
from jobs.serving.simulator import SimulatorHandle
from tests.support.helpers import constant, external_server, run_now

PAIR = ["point", "point-too"]


def test_policies_and_recordings_get_them_and_other_prompts_are_not_comparable(home, runs_in_process, capsys):
    call_command("define_benchmark", "toy", "name=polite", "tasks=point,point-too", "prompts.point=Bitte: geh, los")
    assert json.loads(capsys.readouterr().out)["prompts"] == {"point": "Bitte: geh, los"}
    benchmarks.define("toy", {"name": "curt", "tasks": PAIR, "prompts": {"point": "go"}}, {})
    benchmarks.define("toy", {"name": "usual", "tasks": PAIR}, {})
    with external_server(constant([0, 0])) as (address, requests):
        polite = run_now("evaluate", policy=address, benchmark="polite", episodes=1)
    sent = {request["prompt"] for request in requests}
    assert sent == set(prompts_in(polite.episodes.all())) == {"Bitte: geh, los", "do point-too"}
    curt, usual = (run_now("evaluate", policy="zero", benchmark=name, episodes=1) for name in ("curt", "usual"))
    assert len({fingerprints.digest(run.fingerprint) for run in (polite, curt, usual)}) == 3
    assert set(polite.fingerprint) - set(usual.fingerprint) == {"prompts"}


def test_a_prompt_holds_where_the_simulator_would_change_its_own(records):
    def prompts_of(prompts):
        values = {"name": str(len(prompts)), "tasks": ["waypoints"], "prompts": prompts}
        env = simulator.use(benchmarks.define("arena", values, {"cameras": ["front"]})).client
        start = env.reset({"task": "waypoints", "seed": 0})
        frame, seen = env.observe([], expert=True), {start.prompt}
        while not frame.done:
            (frame,) = env.step(frame.expert_action[None], expert=True)
            seen.add(frame.prompt or start.prompt)
        return seen, next(task["task"] for task in env.tasks() if task["name"] == "waypoints")

    with closing(SimulatorHandle()) as simulator:
        assert len(prompts_of({})[0]) > 1
        assert prompts_of({"waypoints": "explore"}) == ({"explore"}, "explore")


def test_the_form_takes_a_line_for_each_and_the_leaderboard_shows_them(records, member):
    form = {"name": "mine", "tasks": PAIR, "prompts": "point: go <there>: now\r\n\r\npoint-too"}
    refused = member.post("/benchmarks/new/toy/", form)
    assert refused.status_code == 422 and "point: go &lt;there&gt;: now" in refused.text
    saved = member.post("/benchmarks/new/toy/", form | {"prompts": f"{form['prompts']}: again"})
    assert Benchmark.objects.get(name="mine").prompts == {"point": "go <there>: now", "point-too": "again"}
    assert "go &lt;there&gt;: now" in member.get(saved.url).text


@pytest.mark.parametrize(
    ("prompts", "problem"),
    [
        ({"never": "go"}, "'never' is not among"),
        ({"point": " "}, "at least 1 character"),
        ({"point": "a\0b"}, "Control characters"),
        ("point: a\npoint: b", "each task one line"),
    ],
)
def test_bad_prompts_are_refused(records, prompts, problem):
    with pytest.raises(BadParameters, match=f"prompts: .*{problem}"):
        benchmarks.define("toy", {"name": "mine", "tasks": PAIR, "prompts": prompts}, {})


def test_step_limits_that_differ_by_task_are_told_as_a_range():
    assert fingerprints.difference("horizon", 60, ["10-0 1000", "goal-0 300"]) == "step limit 60, not 300 to 1000"
