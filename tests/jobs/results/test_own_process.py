"""What the result pages offer and say for a policy or an environment that runs in a member's own process."""

import pytest
from django.contrib.auth.models import User

from jobs.launch.client_policies import ClientEvaluation, launch_evaluation
from jobs.models import Benchmark, Checkpoint, Output, Run, Tunnel
from jobs.models.checkpoints import ClientInfo
from tests.support.reading import board, board_address, won, words
from tests.support.synthetic import checkpoint, earning, evaluation

pytestmark = pytest.mark.usefixtures("records")


def version(name, weights=None):
    Output.objects.create(kind="checkpoint", name=name, ready=True)
    info = ClientInfo(name=name, weights=weights).model_dump(mode="json")
    return Checkpoint.objects.create(name=name, bytes=0, step=0, colour=0, info_json=info)


def called(policy, outcomes, make=evaluation, **more):
    return make(policy, outcomes, tunnel=Tunnel.objects.create(), repeatable=False, **more)


def queued():
    return sorted(Run.objects.filter(status="queued").values_list("policy", flat=True))


def warnings(member, run):
    return member.get(f"/api/v1/evaluations/{run.pk}").json()["warnings"]


@pytest.mark.parametrize("matrix", [False, True])
def test_missing_cells_are_only_those_that_a_worker_can_fill(member, matrix):
    evaluation("expert", "SSSS"), called(version("whole"), "SSSF"), called(version("also"), "SSFF")
    called(version("hashed", "a"), "S"), called(version("bare"), "S")
    page = member.get(board_address())
    assert "complete it from Python" in words(page).partition("hashed")[2].partition("bare")[0]
    assert words(page).count("complete it from Python") == words(page).count("evaluate a new version") == 1
    (shown,) = page.context["boards"]
    assert [cell.policy for cell in shown["missing"]] == ["zero"]
    form = {"board": shown["board"].digest, "policy": ["zero", "hashed", "bare"]}
    member.post("/leaderboards/" if matrix else board_address(), form)
    assert queued() == ["zero"]


def test_completing_the_other_rows_is_offered_only_if_a_worker_can_run_one(member):
    large = called(version("large"), won(8, 8))
    called(version("one"), "SF"), called(version("two"), "SF")
    for address in (board_address(), "/"):
        said = words(member.get(address))
        assert "leaves out many others" in said and "Complete the other rows" not in said
    evaluation("zero", "FF")
    assert "Complete the other rows" in words(member.get(board_address()))
    page = member.post(board_address(), {"complete_others": large.pk}, follow=True)
    assert queued() == ["zero"] and "in their owner's process: one, two." in words(page)


def test_compare_and_bulk_actions_send_their_owner_to_python(member):
    own, stored = version("own"), checkpoint("stored")
    assert "No worker can load own" in words(member.get("/compare/", {"checkpoint": [own.pk, stored.pk]}))
    sweep = {"action": "sweep", "selected": [own.pk, stored.pk]}
    assert member.post("/bulk/checkpoints/", sweep).url.endswith("?policies=stored")
    assert "No worker can load own" in words(
        member.post("/bulk/checkpoints/", sweep | {"selected": own.pk}, follow=True)
    )
    runs = [called(own, won(6, 10)), evaluation("zero", won(4, 10))]
    said = words(member.get("/compare/", {"run": [run.pk for run in runs]}))
    assert "rematch=True" in said and "Replicate on" not in said
    both = [runs[0].pk, called(version("more"), won(5, 10)).pk]
    report = member.post(f"/reports/new/?run={both[0]},{both[1]}", {"name": "Paper"}, follow=True)
    assert "60" in words(report) and "rematch=True" in words(member.get("/compare/", {"row": both}))
    advised = ClientEvaluation(name="own", params={"benchmark": "toy/point", "rematch": True, "seed": 7})
    assert launch_evaluation(advised, User.objects.get()).params["rematch"]


def test_a_call_that_stopped_early_has_no_row_but_another_policys_run_has(member):
    called(version("broken"), "EE", status="failed"), called(version("stopped"), "S", status="cancelled")
    called(version("going"), "S", status="running"), called(version("done"), "SF")
    evaluation("zero", "E", status="failed")
    assert {row["policy"] for row in board(member)["rows"]} == {"done", "going", "zero"}
    assert "Evaluate broken" in words(member.get("/runs/"))


def test_the_code_that_was_served_last_comes_first(member):
    def serve(code):
        benchmark = Benchmark.objects.get(name="toy/point")
        Benchmark.objects.filter(pk=benchmark.pk).update(tunnel=Tunnel.objects.create(), config={"code_version": code})
        groups = member.get("/api/v1/leaderboard", {"benchmark": "toy/point"}).json()["groups"]
        return [(each["fingerprint"]["simulator_version"], each["earlier_code"]) for each in groups]

    old, new = ({"simulator_version": code} for code in ("old", "new"))
    evaluation("a", "SS", conditions=old), evaluation("b", "SS", conditions=old)
    short = evaluation("zero", "F", conditions=old)
    evaluation("zero", "FF", conditions=new)
    assert serve("old") == [("old", False), ("new", True)]
    assert serve("new") == [("new", False), ("old", True)]
    page = member.get(board_address())
    assert "Separate ranking on 2 episodes: earlier code; simulator version old, not new" in words(page)
    assert not page.context["boards"][1]["missing"] and 'name="complete"' not in page.text
    assert "code has changed" in words(member.post(board_address(), {"complete": short.pk}, follow=True))
    assert serve("newest") == [("old", True), ("new", True)]
    assert "newest, which has no results yet" in words(member.get(board_address()))


def test_a_rerun_that_the_leaderboard_does_not_count_says_so(member):
    fixed = version("fixed", "a")
    first, same, better = called(fixed, "FFFF"), called(fixed, "FFFFF"), called(fixed, "SSSF")
    assert warnings(member, first) == warnings(member, same) == []
    (said,) = warnings(member, better)
    assert "does not count this result on 3 of its 4 episodes" in said and said in words(
        member.get(f"/runs/{better.pk}/")
    )
    assert f"another name, or archive runs {first.pk} and {same.pk}." in said
    Run.objects.filter(pk__in=[first.pk, same.pk]).update(archived=True)
    assert warnings(member, better) == [] and board(member)["rows"][0]["value"] == 0.75

    changed = version("changed", "a")
    before, after = called(changed, won(0, 12)), called(changed, won(12, 12))
    assert warnings(member, before) == []
    assert f"does not rank this result, because it disagrees with run {before.pk}." in warnings(member, after)[0]


def test_many_actions_out_of_bounds_are_a_warning(member):
    run = called(version("wild"), "F")  # of 10 steps
    assert warnings(member, run) == []
    run.episodes.update(out_of_bounds=9)
    assert warnings(member, run)[0].startswith("90% of the actions lay far out of bounds")


def test_nobody_is_told_to_retry_errors_that_cannot_be_retried(member):
    run, other = called(version("flaky"), [-1, None, -2], earning), earning("zero", [-5, -6, -7])
    said = words(member.get(f"/runs/{run.pk}/"))
    assert "Mend what caused the error" in said and "been retried" not in said
    for address in ("/leaderboards/", board_address(), f"/compare/?run={run.pk}&run={other.pk}"):
        assert "retr" not in words(member.get(address)).lower()
