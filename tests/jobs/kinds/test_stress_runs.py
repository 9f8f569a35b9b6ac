"""Real stress tests of planted policies."""

import io
import shutil
import zipfile

import numpy as np
import pytest

from jobs.catalog.deletion import Deletion
from jobs.kinds.stress import executor
from jobs.kinds.stress.result import findings_of
from jobs.launch.launching import launch
from jobs.models import Benchmark, Episode, Run
from jobs.queue import lifecycle
from jobs.serving import baseline
from jobs.storage import storage
from policies.base import Decision, Needs, Policy, Session
from tests.support.helpers import external_server, run_now, run_processes, wait_until, work, workers
from tests.support.stress_tests import LEFT, add_two_cameras, planted

pytestmark = pytest.mark.usefixtures("home", "runs_in_process")
INPUTS = "prompt:swap,swap:left,swap:right,state:none,blur:0"


@pytest.fixture
def dots(monkeypatch):
    return add_two_cameras(monkeypatch)


def stressed(answer, benchmark, **params):
    with external_server(answer) as (url, _):
        run = run_now("stress", policy=url, benchmark=benchmark, **params)
    assert (run.status, run.error) == ("succeeded", "")
    return run


def claims(run):
    """All that it says, but for the control's figure and for where it found nothing."""
    return [each.text for each in findings_of(run) if each.kind not in ("control", "unclear", "harmless")]


@pytest.mark.parametrize(
    ("habit", "expected"),
    [
        pytest.param({}, [], marks=pytest.mark.ci),
        ({"listens": False}, ["It ignores the instruction."]),
        ({"cameras": [LEFT]}, ["It ignores the right camera."]),
    ],
)
def test_a_planted_policy_is_diagnosed_and_nothing_else_is_claimed(dots, habit, expected):
    assert claims(stressed(planted(**habit), dots, episodes=1, factors=INPUTS)) == expected


class Butterfingers(Policy, Session):
    """The expert, but in every other episode it lets go once it has lifted the puck."""

    privileged, first_needs = True, Needs(expert_action=True)

    def session(self, key, specs):
        self.clumsy, self.was_low, self.let_go = key.index % 2, False, False
        return self

    def act(self, observation):
        self.was_low |= observation.state[2] < 0.08
        self.let_go |= bool(self.clumsy and self.was_low and observation.state[2] > 0.1)
        return Decision(np.float32([[0, 0, 0, -1] if self.let_go else observation.expert_action]), self.first_needs)


@pytest.mark.ci
def test_a_policy_that_drops_the_object_has_that_as_its_cause_and_no_factor_is_blamed(monkeypatch):
    monkeypatch.setattr(baseline, "ExpertPolicy", Butterfingers)
    benchmark = Benchmark.objects.get(name="metaworld/pick-place")
    benchmark.config |= {"cameras": ["corner"], "resolution": 16}
    benchmark.save()
    run = run_now(
        "stress", policy="expert", benchmark=benchmark.name, episodes=4, max_steps=90, factors="light:0.5,mass:2"
    )
    assert claims(run) == [] and [each["drop"] for each in run.result["conditions"]] == [0, 0]
    assert "2 of 4 episodes. The commonest cause of failure is “dropped” (2 of 2)." in run.spec.result_lines(run)[0]


def test_of_a_policy_that_does_not_repeat_it_cannot_be_told(dots):
    run = stressed(planted(listens=False, jitter=1e-3), dots, episodes=1, factors="prompt:swap")
    assert claims(run) == ["Whether it uses the instruction cannot be told."]


def test_the_baselines_come_out_truthfully(dots):
    blind = ["It never asks for the left camera.", "It never asks for the right camera."]
    truths = ["It ignores the instruction.", *blind, "It ignores the state."]
    expert, zero = (
        run_now("stress", policy=name, benchmark=dots, episodes=1, factors=f"{INPUTS},mass:2")
        for name in ("expert", "zero")
    )
    assert claims(expert) == truths and "reads the simulator's own state" in " ".join(expert.spec.result_lines(expert))
    assert claims(zero) == ["Without any perturbation, it succeeds in 0 of 2 episodes.", *truths]
    assert (expert.items.count(), zero.items.count()) == (14, 18)


@pytest.mark.ci
def test_the_expert_referees_physics_and_is_never_counted_as_the_policy(dots, member):
    run = stressed(planted(), dots, episodes=4, factors="mass:3,mass:20")
    hard, impossible = findings_of(run)[:2]
    assert hard.text == "At 3 times the object's mass, success falls by 100 points."
    assert "succeeds in 8 of 8 episodes, against 8 without the change, so the task is still possible" in hard.detail
    assert "leaves open whether the task is still possible" in impossible.detail
    listed = [
        [each[name] for name in ("perturb", "successes", "episodes", "drop", "p_value")]
        for each in run.result["conditions"]
    ]
    assert listed == [[perturb, 0, 8, 1.0, pytest.approx(2 * 2 / 2**8)] for perturb in ("mass:3", "mass:20")]
    assert Episode.objects.count() == run.result["episodes"] == 24 and not Run.evaluations().exists()
    names = zipfile.ZipFile(io.BytesIO(b"".join(member.get(f"/runs/{run.pk}/download").streaming_content))).namelist()
    assert (
        sorted(name.split("/")[0] for name in names if name.endswith("episode.json"))
        == ["episodes"] * 24 + ["expert"] * 24
    )
    assert member.get(f"/runs/{run.pk}/pairs/?perturb=mass:3").text.partition("<aside>")[0].count("<video") == 4
    Deletion([run]).carry_out()
    assert not Episode.objects.exists()


@pytest.mark.ci
@pytest.mark.parametrize(("metric", "words"), [("score", "the score falls by 1.00"), ("return", "the return falls by")])
def test_other_metrics_are_tested_too(monkeypatch, member, metric, words):
    run = stressed(planted(), add_two_cameras(monkeypatch, metric), episodes=3, factors="prompt:swap")
    assert words in claims(run)[0] and words in member.get(f"/runs/{run.pk}/").text
    assert "go opposite the dot" in member.get(f"/runs/{run.pk}/pairs/?perturb=prompt:swap").text


def test_errors_are_told_and_a_retry_replaces_them(dots):
    sound, mended = planted(), []
    with external_server(lambda request: sound(request) if request["prompt"] or mended else "no prompt") as (url, _):
        run = run_now("stress", policy=url, benchmark=dots, episodes=1, factors="prompt:empty")
        assert claims(run) == ["With an empty instruction, 2 of 2 episodes ended in an error."]
        mended.append(True)
        lifecycle.retry(run, inline=True)
        run = work(run)
    assert (run.result["errors"], run.result["conditions"][0]["pairs"], run.episodes.count()) == (0, 2, 4)


@pytest.fixture
def control(dots):
    return run_now("evaluate", policy="expert", benchmark=dots, episodes=2)


SMALL = {"policy": "expert", "benchmark": "dots", "episodes": 3, "factors": "prompt:swap"}


def test_a_control_is_reused_and_outlives_its_run(control, monkeypatch, member):
    played, roll_out = [], executor.roll_out
    monkeypatch.setattr(executor, "roll_out", lambda *given: played.append(given[3]) or roll_out(*given))
    told = member.get("/launch/stress/forecast", SMALL).text
    assert "plays 8 episodes" in told and f"4 of the control&#x27;s are reused from run {control.pk}" in told
    run = run_now("stress", **SMALL)
    assert len(played) == 8 + 2 and (run.result["reused"], run.result["reused_from"]) == (4, control.pk)
    assert claims(run) == ["It ignores the instruction."] and not run.warnings
    Deletion([control]).carry_out()
    assert all((storage().local_path(each.path) / "steps.parquet").exists() for each in run.episodes.all())
    assert "plays 6 episodes" in member.get("/launch/stress/forecast", SMALL).text


@pytest.mark.ci
@pytest.mark.parametrize("change", ["version", "behaviour", "platform", "stages", "deleted", "files"])
def test_a_control_that_no_longer_holds_is_played(control, monkeypatch, change):
    run = launch("stress", SMALL | {"episodes": 2}, inline=True)
    {
        "version": lambda: monkeypatch.setenv("TOY_VERSION", "2"),
        "behaviour": lambda: monkeypatch.setenv("TOY_EXPERT_BIAS", "0.001"),
        "platform": lambda: control.update(platforms=["another renderer"]),
        "stages": lambda: control.episodes.update(stages=["other", "succeeded"]),
        "deleted": Deletion([control]).carry_out,
        "files": lambda: [shutil.rmtree(storage().local_path(each.path)) for each in control.episodes.all()],
    }[change]()
    run = work(run)
    assert (run.result["control"]["successes"], claims(run)) == (4, ["It ignores the instruction."])
    assert (run.result["reused"], len(run.warnings)) == ((2, 0) if change == "files" else (0, 1))


def test_a_control_that_finishes_after_the_launch_is_reused_for_the_tasks_that_still_repeat(dots):
    run = launch("stress", SMALL, inline=True)
    later = run_now("evaluate", policy="expert", benchmark=dots, episodes=3)
    later.episodes.filter(task="opposite").update(content_hash="of an earlier version of this task")
    run = work(run)
    assert (run.result["reused"], run.result["reused_from"]) == (3, later.pk)
    assert "went differently now" in run.warnings[0]


def test_only_a_run_that_would_repeat_is_offered(control):
    def reuses(**params):
        return "reused" in Run(kind="stress").spec.forecast(SMALL | params)

    assert reuses()
    for params in ({"seed": 1}, {"split": "validation"}, {"max_steps": 3}, {"policy": "zero"}, {"perceive_every": 2}):
        assert not reuses(**params), params
    unfit = {"repeatable": False, "reported_by": "ann", "server_address": "ws://a", "status": "cancelled"}
    unfit |= {"archived": True, "platforms": ["one", "another"], "perturb": "blur:2", "fingerprint": {"delay": 2}}
    for name, value in unfit.items():
        control.update(**{name: value})
        assert not reuses(), name
        control.update(**{name: getattr(control, name)})
    control.superseded_by.add(launch("evaluate", {"policy": "expert", "benchmark": "dots"}, inline=True))
    assert not reuses()


@pytest.mark.ci
def test_a_killed_worker_and_a_cancellation_lose_and_repeat_nothing():
    run = launch(
        "stress", {"policy": "zero", "benchmark": "toy/slow", "episodes": 2, "factors": "action_noise"}, inline=True
    )
    with workers(run):
        wait_until(run.episodes.exists)
        run_processes()[0].kill()
        wait_until(lambda: run.episodes.count() > 1)
        lifecycle.cancel(run)
    lifecycle.retry(run, inline=True)
    run = work(run)
    (condition,) = run.result["conditions"]
    assert (run.episodes.count(), condition["pairs"], condition["expert"]["episodes"]) == (4, 2, 2)
