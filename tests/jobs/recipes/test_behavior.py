"""The shipped BEHAVIOR recipes, unchanged, against a stand-in that sits where the evaluator would."""

import json
import shutil
import sys

import numpy as np
import pytest

from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Benchmark
from jobs.results import cached_boards
from jobs.storage import storage
from rollyard.recording import Recording
from tests.jobs.recipes.behavior_stand_in import write_result
from tests.jobs.recipes.setting_up import HERE
from tests.support.helpers import constant, external_server, run_now, workers
from tests.support.uploading import write_files

RADIO = "Turn on the radio <b>now</b>."


@pytest.fixture(autouse=True)
def checkout(home, set_up, tmp_path):
    for place in ("omnigibson/eval", "OmniGibson/omnigibson/learning"):
        (tmp_path / place).mkdir(parents=True)
        shutil.copy(HERE / "behavior_stand_in.py", tmp_path / place / "eval.py")
    (tmp_path / "prompts.json").write_text(json.dumps({"radio": {"task": RADIO}, "trash": "Take it out."}))
    where = {"python": sys.executable, "directory": tmp_path}
    set_up(**{"behavior": where | {"evaluate": {"prompts": "prompts.json"}}, "behavior-2025": where})


def recordings(run):
    return [Recording(storage().local_path(each.path)) for each in run.episodes.order_by("task", "index")]


def test_an_openpi_policy_is_served_prompted_recorded_and_ranked_by_q_score(member):
    with external_server(constant([2, 2, 0.5, 0.5, *range(19)], horizon=4)) as (url, requests):
        run = run_now("evaluate", recipe="behavior", policy=url, label="comet", tasks="radio,trash", instances="0-1")
    assert (run.error, run.warnings, run.result.get("successes")) == ("", [], 2)
    assert [each["prompt"] for each in requests] == [RADIO] * 6 + ["Take it out."] * 6
    cameras = ("egocentric_camera", "wrist_image_left", "wrist_image_right")
    assert [requests[1][f"observation/{name}"][9, 9].tolist() for name in cameras] == [
        [40, 4, 0],
        [120, 4, 0],
        [200, 4, 0],
    ]

    recorded = recordings(run)
    assert [(each.info.outcome, each.info.score) for each in recorded] == [("success", 1), ("failure", 0.5)] * 2
    first = recorded[0]
    np.testing.assert_array_equal(first.states, np.arange(256) + np.arange(10)[:, None])
    assert first.actions.shape == (10, 23) and first.column("offset").tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert first.info.frame_steps["head"] == [0, 4, 8] and first.info.metrics["agent_distance_left"] == 1.5
    shown = {step: round(pixels.mean() / 20) for step, pixels in first.frames("evaluator")}
    assert shown == {step + 1: step for step in range(9)}

    zero = run_now("evaluate", recipe="behavior", policy="zero", tasks="trash radio", instances=[0, 1])
    (board,) = cached_boards.boards(run.benchmark)
    assert [(row.name, row.value) for row in board.rows] == [("comet", 0.75), ("zero", 0)]
    episode = run.episodes.first().pk
    pages = [f"/runs/{run.pk}/", f"/leaderboards/{run.benchmark_id}/", "/leaderboards/", "/", f"/episodes/{episode}/"]
    for address in [*pages, f"/episodes/{episode}/videos/evaluator.mp4", f"/compare/?run={run.pk}&run={zero.pk}"]:
        assert member.get(address).status_code == 200, address


MEETING = b"""
import os, time

class Policy:
    cameras, connections = [], 2

    def __init__(self, folder):
        self.folder = folder

    def reset(self):
        open(f"{self.folder}/{os.getpid()}-{id(self)}", "w").close()

    def act(self, obs):
        time.sleep(0 if len(os.listdir(self.folder)) > 1 else 1)  # the other slot gets time to join
        return [0] * 23

def load(path):
    return Policy(path.read_text())
"""


@pytest.mark.ci
def test_two_slots_share_one_policy_server(set_up, tmp_path):
    (met := tmp_path / "met").mkdir()
    write_files(tmp_path, {"meeting.py": MEETING, "weights": bytes(met)})
    where = {"python": sys.executable, "directory": tmp_path}
    set_up(behavior=where, mine=where | {"policy": "meeting:load"})
    run_now("register", recipe="mine", path=str(tmp_path / "weights"), name="mine")
    form = {"recipe": "behavior", "policy": "mine", "tasks": "radio", "instances": "0-1", "connections": 2}
    with workers(run := launch("evaluate", form, inline=True), 2):
        pass
    assert (run.status, run.error) == ("succeeded", "")
    processes = [file.name.partition("-")[0] for file in met.iterdir()]
    assert (len(processes), len(set(processes))) == (2, 1)


@pytest.mark.usefixtures("runs_in_process")
def test_a_gpu_without_memory_makes_no_episode_an_error(set_up, gpus, tmp_path):
    failing = MEETING.replace(b"return [0] * 23", b"raise RuntimeError('CUDA out of memory')")
    write_files(tmp_path, {"failing.py": failing, "weights": bytes(tmp_path)})
    where = {"python": sys.executable, "directory": tmp_path}
    set_up(behavior=where, mine=where | {"policy": "failing:load"})
    run_now("register", recipe="mine", path=str(tmp_path / "weights"), name="mine")
    gpus.install(46_068, name="NVIDIA L40S")
    run = run_now("evaluate", recipe="behavior", policy="mine", tasks="radio", instances=0)
    assert "CUDA out of memory" in run.error and not run.episodes.exists()


@pytest.mark.usefixtures("runs_in_process")
def test_the_2025_form_reaches_a_behavior_server_with_all_that_the_evaluator_sent():
    def comet(request):
        return None if "reset" in request else {"action": np.full((1, 23), 0.5)}

    with external_server(comet) as (url, requests):
        run = run_now(
            "evaluate",
            recipe="behavior-2025",
            policy=url,
            protocol="behavior",
            tasks="turn_it_on",
            instances=0,
            max_steps=3,
        )
    (recorded,) = recordings(run)
    assert (recorded.info.prompt, recorded.info.steps, recorded.info.outcome) == ("turn it on", 3, "success")
    assert "no file of prompts" in run.warnings[0] and run.fingerprint["max_steps"] == 3
    assert requests[0] == {"reset": True} and len(requests) == 4
    assert requests[3]["task_id"].tolist() == [7] and requests[3]["robot_r1::proprio"].shape == (256,)
    assert requests[3]["robot_r1::robot_r1:zed_link:Camera:0::rgb"][0, 0].tolist() == [40, 2, 0, 255]


@pytest.mark.usefixtures("runs_in_process")
def test_a_bad_reply_makes_that_episode_an_error_and_a_failed_evaluator_fails_the_run():
    replies = iter([{"actions": np.ones((4, 23))}, {"actions": np.full((4, 23), np.nan)}])
    with external_server(lambda request: next(replies, {"actions": np.ones((4, 23))})) as (url, _):
        run = run_now("evaluate", recipe="behavior", policy=url, tasks="radio", instances="0,2")
    spoilt, whole = (each.info for each in recordings(run))
    assert (spoilt.outcome, spoilt.score, spoilt.steps, whole.outcome) == ("error", None, 4, "failure")
    assert "NaN" in spoilt.error
    form = {"recipe": "behavior", "policy": "zero", "tasks": "no_such_task"}
    assert "has no prompt under 'no_such_task'" in run_now("evaluate", **form).error
    assert "Got invalid task name" in run_now("evaluate", **form, prompt="go").error
    for wrong in [{"tasks": "a;b"}, {"instances": "3-1"}, {"instances": "0-"}, {"policy": "expert"}]:
        with pytest.raises(BadParameters) as refusal:
            launch("evaluate", form | wrong)
        assert list(refusal.value.errors) == list(wrong)


@pytest.mark.usefixtures("runs_in_process")
def test_past_results_are_imported_with_their_videos(tmp_path, member):
    output = tmp_path / "past"
    for name, score in [("turn_it_on_242_0", 1.0), ("turn_it_on_242_1", 0.0), ("turn_it_on_7_0", 0.25)]:
        write_result(output, "metrics", name, score, 5)
    (output / "videos/turn_it_on_7_0.mp4").write_bytes(b"cut short")
    run = run_now("evaluate", results=str(output), policy="last year")
    assert (run.status, run.benchmark.name, len(run.warnings)) == ("succeeded", "behavior/turn_it_on", 2)
    found = run.episodes.order_by("index", "sample").values_list("index", "outcome", "steps", "cameras")
    assert list(found) == [
        (7, "failure", 5, []),
        (242, "success", 5, ["evaluator"]),
        (242, "failure", 5, ["evaluator"]),
    ]
    assert cached_boards.boards(run.benchmark)[0].rows[0].value == 0.625
    for address in [f"/episodes/{each.pk}/" for each in run.episodes.all()] + [f"/launch/evaluate/?clone={run.pk}"]:
        assert member.get(address).status_code == 200

    for text, cause in [("{", "Cannot read"), ('{"q_score": {"final": NaN}}', "q_score.final"), ("[]", "dictionary")]:
        (output / "metrics/other_1_0.json").write_text(text)
        with pytest.raises(BadParameters, match=rf"other_1_0.json.*{cause}|{cause}.*other_1_0.json"):
            launch("evaluate", {"results": str(output), "policy": "x"})
    assert Benchmark.objects.filter(simulator="behavior").count() == 1
