"""A board's episodes, its ties, and completing a row."""

import pytest

from jobs.catalog.deletion import Deletion
from jobs.models import Benchmark, Episode, Ranking, Run
from jobs.results import cached_boards
from tests.support.helpers import constant, external_server, run_now, work
from tests.support.reading import board, board_address, link, opened, won, words
from tests.support.synthetic import checkpoint, evaluation

pytestmark = pytest.mark.usefixtures("runs_in_process")


def ranks(member, **query):
    return [(row["policy"], row["rank"], row["episodes"]) for row in board(member, **query)["rows"]]


@pytest.fixture
def three_rows(records):
    return [evaluation(checkpoint(name), won(count, 20)) for name, count in (("a", 20), ("b", 19), ("c", 2))]


@pytest.mark.parametrize("outcomes", ["FF", "SS"])
def test_a_tiny_run_stands_unranked_below_the_others(three_rows, member, outcomes):
    evaluation("tiny", outcomes)
    assert ranks(member) == [("a", 1, 20), ("b", 1, 20), ("c", 3, 20), ("tiny", None, 2)]
    page = words(member.get(board_address()))
    assert "Ranking on 20 episodes" in page
    assert "1–2 a 100%" in page and "1–2 b 95%" in page and " 3 c 10%" in page
    assert "– tiny lacks 18 episodes Complete" in page
    matrix = words(member.get("/leaderboards/"))
    assert "a 100% rank 1–2 · 20 episodes" in matrix and "unranked · 2 episodes" in matrix


def test_a_larger_run_is_scored_on_the_boards_episodes(three_rows, member):
    evaluation("large", won(0, 20) + won(200, 200))
    assert [(row["policy"], row["value"], row["episodes"]) for row in board(member)["rows"]][-1] == ("large", 0, 20)


def test_a_tie_between_sets_goes_to_the_larger(records, member):
    evaluation("a", won(8, 8)), evaluation("b", won(8, 8)), evaluation("c", won(4, 4))  # 1 × 8 and 2 × 4
    assert ranks(member) == [("a", 1, 8), ("b", 1, 8), ("c", None, 4)]


def test_no_rank_is_better_than_that_of_a_higher_value(records, member):
    """Only `steady` loses every flip to `top`; the lower `noisy` wins a few, so no test finds it worse."""
    evaluation("top", won(30, 40)), evaluation("steady", won(22, 40))
    evaluation("noisy", "F" * 19 + "S" * 21)
    assert ranks(member) == [("top", 1, 40), ("steady", 2, 40), ("noisy", 2, 40)]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_reader_can_choose_another_set(home, member, monkeypatch, elsewhere):
    evaluation("a", won(20, 20)), evaluation("b", "FF" + won(17, 18)), evaluation("tiny", "SF")
    if elsewhere:
        monkeypatch.setattr(cached_boards, "_FEW_EPISODES", 1)
    address = link(member.get(board_address()), "2 episodes (3 rows)")
    assert "Ranking on 2 episodes" in words(member.get(address))
    assert ranks(member, set="0:0-1") == [("a", 1, 2), ("tiny", 1, 2), ("b", 1, 2)]


def test_any_set_that_a_row_has_can_be_named_and_no_other(three_rows, member):
    assert ranks(member, set="0:1,18-19") == [("a", 1, 3), ("b", 1, 3), ("c", 1, 3)]
    assert [row["successes"] for row in board(member, set="0:1,18-19")["rows"]] == [3, 2, 1]
    assert board(member)["episodes"] == 20
    for name in ("0:0-20", "7:0", "twenty", "0:0-999999999", "0:0:other-task"):
        answer = member.get("/api/v1/leaderboard", {"benchmark": "toy/point", "set": name})
        assert (answer.status_code, list(answer.json()["errors"])) == (422, ["set"]), name
    assert "so the default set is shown" in words(member.get(board_address(), {"set": "7:0"}))
    assert member.get(board_address(), {"set": "twenty"}).status_code == 400
    for index in range(15):
        board(member, set=f"0:{index}")
    assert Ranking.objects.count() <= 10


def test_an_episode_from_another_initial_state_is_lacking(three_rows, member):
    moved, crashed = evaluation("moved", won(20, 20)), evaluation("crashed", "E" + won(19, 19))
    moved.episodes.filter(index__lt=15).update(start_hash="elsewhere")
    crashed.episodes.filter(index=0).update(start_hash="")
    assert {name: rank for name, rank, _ in ranks(member)} == {"a": 1, "b": 1, "crashed": 1, "c": 4, "moved": None}


def test_complete_says_why_it_cannot_replace_episodes_from_other_initial_states(three_rows, member):
    moved = evaluation(checkpoint("moved"), won(20, 20))
    moved.episodes.filter(index__lt=15).update(start_hash="elsewhere")
    page = words(member.post(board_address(), {"complete": moved.pk}, follow=True))
    assert "15 of its episodes began in other states" in page
    assert not Run.objects.filter(status="queued").exists()


def test_a_set_that_names_a_task_with_a_null_character_is_refused(three_rows, member):
    assert member.get("/api/v1/episodes", {"set": "0:0:%00"}).status_code == 422


def test_complete_launches_what_a_row_lacks_with_its_own_settings_once(records, member):
    for name in "ab":
        evaluation(name, won(3, 6)), evaluation(name, won(3, 4), seed=5)
    tiny = evaluation(checkpoint("tiny"), "S", execution={"execute": 2})
    Run.objects.filter(pk=tiny.pk).update(params=tiny.params | {"execute": 2})
    first, second = (member.post(board_address(), {"complete": tiny.pk}) for _ in range(2))
    by_api = member.post(f"/api/v1/runs/{tiny.pk}/complete").json()
    queued = Run.objects.filter(status="queued").order_by("pk")
    assert [[run.params[name] for name in ("policy", "execute", "seed", "episodes")] for run in queued] == [
        ["tiny", 2, 0, 6],
        ["tiny", 2, 5, 4],
    ]
    assert first.url == second.url and [run["id"] for run in by_api] == [run.pk for run in queued]
    assert "being completed" in words(member.get(board_address()))


def test_complete_and_filling_the_missing_cells_do_not_both_launch(three_rows, member):
    tiny = evaluation(checkpoint("tiny"), "S")
    filled = member.post("/leaderboards/")
    assert member.post(board_address(), {"complete": tiny.pk}).url == filled.url
    assert Run.objects.filter(status="queued", policy="tiny").count() == 1


def test_complete_never_evaluates_a_namesake(three_rows, member):
    old = checkpoint("tiny")
    tiny = evaluation(old, "S", inputs=["checkpoint tiny"])
    Deletion([old]).carry_out()
    checkpoint("tiny")
    assert "has been deleted" in member.post(board_address(), {"complete": tiny.pk}, follow=True).text
    assert not Run.objects.filter(status="queued").exists()


def test_complete_ranks_even_an_address_without_a_label(home, member, django_user_model):
    django_user_model.objects.update(is_superuser=True)
    with external_server(constant([0, 0])) as (url, _):
        tiny = run_now("evaluate", policy=url, benchmark="toy/brief", episodes=1)
        for name in "ab":
            evaluation(name, "FFF", benchmark="toy/brief")
        Run.objects.update(fingerprint=tiny.fingerprint)
        Episode.objects.exclude(run=tiny).update(start_hash="")
        assert board(member, "toy/brief")["rows"][-1]["rank"] is None
        member.post(board_address("toy/brief"), {"complete": tiny.pk})
        completion = work(Run.objects.get(status="queued"))
    rows = board(member, "toy/brief")["rows"]
    assert [(row["runs"], row["rank"]) for row in rows if row["policy"] == url] == [([tiny.pk, completion.pk], 1)]


def test_a_rerun_adds_nothing_to_what_a_heat_cell_opens(records, member):
    evaluation("a", won(15, 20)), evaluation("a", "S")
    assert opened(member, link(member.get(board_address()), "75%")) == "F" * 5 + "S" * 15


def test_a_figure_opens_exactly_the_episodes_that_it_counts(records, member):
    evaluation("a", "SEEF"), evaluation("a", "SSE"), evaluation("a", "S"), evaluation("a", "SSS", seed=1)
    evaluation("b", "FFFF"), evaluation("b", "F", status="cancelled")
    page = member.get(board_address())
    for address in (link(page, "50%"), link(page, "50% of 4"), link(member.get("/leaderboards/"), "50%")):
        assert opened(member, address) == "EFSS"
    row = board(member)["rows"][0]
    counted = member.get("/api/v1/episodes", {"row": ",".join(map(str, row["runs"])), "set": row["set"]}).json()
    assert sorted(each["outcome"] for each in counted["items"]) == ["error", "failure", "success", "success"]


def test_the_board_under_the_benchmarks_rules_comes_first_and_the_others_name_theirs(records, member):
    for name in "ab":
        short = evaluation(name, "SF", conditions={"horizon": 6})
        Run.objects.filter(pk=short.pk).update(params=short.params | {"max_steps": 6})
    assert "toy/point step limit 6" in words(member.get("/leaderboards/"))
    evaluation("c", "SS", conditions={"horizon": 20})
    groups = member.get("/api/v1/leaderboard?benchmark=toy/point").json()["groups"]
    assert [group["differences"] for group in groups] == [[], ["step limit 6, not 20"]]
    Benchmark.objects.filter(name="toy/point").update(max_steps=6)
    assert [len(board(member)["rows"]), board(member)["differences"]] == [2, []]


def test_waived_checks_and_wild_actions_show_wherever_the_result_does(records, member):
    wild, tame = evaluation("wild", "FF", waived=["Control rate"]), evaluation("tame", "SF")
    Run.objects.filter(pk=wild.pk).update(
        preflight=[{"name": "Control rate", "verdict": "mismatch", "detail": "20 Hz"}]
    )
    wild.episodes.filter(index=0).update(out_of_bounds=7)  # of 10 + 11 steps
    assert "wild waived: Control rate 33% out of bounds" in words(member.get(board_address()))
    page = words(member.get(f"/runs/{wild.pk}/"))
    assert "Waived: Control rate" in page and "Actions far out of bounds 33%" in page
    assert "checks waived: Control rate" in words(member.get("/compare/", {"run": [wild.pk, tame.pk]}))
    report = member.post(f"/reports/new/?run={wild.pk}", {"name": "Paper"}).url
    assert "checks waived: Control rate" in member.get(f"{report}export.md").text
    listed = member.get("/api/v1/runs").json()["items"]
    for answer in (member.get(f"/api/v1/runs/{wild.pk}").json(), listed[1], board(member)["rows"][1]):
        assert (answer["waived"], answer["out_of_bounds"]) == (["Control rate"], pytest.approx(1 / 3))
    assert listed[0]["out_of_bounds"] == 0


def test_a_collect_shows_its_errors_as_an_evaluation_does(records, member):
    run = evaluation("a", "SSEE", split="train", result={"episodes": 2, "successes": 2, "errors": 2})
    Run.objects.update(kind="collect")
    assert "2 episodes, 2 errors" in words(member.get("/runs/"))
    assert "Errors 2" in words(member.get(f"/runs/{run.pk}/"))
