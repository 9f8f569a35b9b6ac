"""A perturbed evaluation has its own figure, and is in no clean one."""

import pytest

from jobs.catalog.deletion import Deletion
from jobs.errors import Refused
from jobs.launch import row_actions, sweeps
from jobs.models import Benchmark, Checkpoint, Dataset, Run
from jobs.results import cached_boards, comparison, leaks, methods, reports, run_figures, validation
from tests.support.synthetic import checkpoint, evaluation, training

pytestmark = pytest.mark.usefixtures("records")

DARK = "brightness:0.5"


def board_rows(benchmark="toy/point"):
    boards = cached_boards.boards(Benchmark.objects.get(name=benchmark))
    return [(row.name, row.value, row.run_ids) for board in boards for row in board.rows]


@pytest.mark.parametrize("status", ["succeeded", "running"])
def test_a_benchmark_with_only_perturbed_runs_has_no_board(member, status):
    policy = checkpoint("dimmed")
    run = evaluation(policy, "SFFF", perturb=DARK, status=status)
    assert board_rows() == []
    for address in ("/leaderboards/", f"/leaderboards/{run.benchmark_id}/", "/compare/"):
        assert "dimmed" not in member.get(address).text
    assert member.get("/").context["board"] is None
    assert member.get(f"/checkpoints/{policy.pk}/").context["leaderboard_rows"] == []
    page = member.get(f"/runs/{run.pk}/")
    assert page.context["row"].value == 0.25 and "no leaderboard counts them" in page.text
    assert member.get(f"/api/v1/evaluations/{run.pk}").json()["value"] == 0.25
    assert run_figures.warnings_of(run) == [f"It ran under {DARK}, so no leaderboard counts it."]


def test_it_neither_joins_nor_disputes_nor_completes_its_policys_row():
    policy = checkpoint("ours")
    agreeing = evaluation(policy, "SSSSFFFF", perturb="blur:1")
    clean, rival = evaluation(policy, "SSSS"), evaluation("expert", "SSSS")
    dark = evaluation(policy, "FFFF", perturb=DARK)
    evaluation("zero", "FFFF", perturb=DARK, status="running")
    assert sorted(board_rows()) == [("expert", 1, [rival.pk]), ("ours", 1, [clean.pk])]
    assert run_figures.warnings_of(clean) == []
    for run in (agreeing, dark):
        with pytest.raises(Refused, match="in no row"):
            row_actions.complete(run, None, None)
        with pytest.raises(Refused, match="in no row"):
            row_actions.supersede(run)
    (board,) = cached_boards.boards(clean.benchmark)
    assert [cell.policy for cell in sweeps.missing_cells(clean.benchmark, board, ["ours"])] == ["zero"]


def test_its_episodes_join_no_table_or_sample_of_its_policys_unless_asked(member):
    trained = training()
    policy = checkpoint("ours", training=trained)
    clean, dark, blurred = (evaluation(policy, "S", perturb=each) for each in ("", DARK, "blur:1"))
    for run in (dark, blurred):
        run.episodes.update(perturb=run.perturb)
    data = Dataset.objects.create(name="dark", specs={}, episode_count=1, step_count=1, task_counts={})
    data.episodes.add(dark.episodes.get(), through_defaults={"position": 0})
    for filters, runs in [
        ({"policy": "ours"}, [clean]),
        ({"run": trained.pk}, [clean]),
        ({"run": dark.pk}, [dark]),
        ({"dataset": "dark"}, [dark]),
        ({"policy": "ours", "perturb": DARK}, [dark]),
        ({"policy": "ours", "perturb": "any"}, [clean, dark, blurred]),
    ]:
        table = member.get("/api/v1/episode-table", filters).json()
        assert [each["run_id"] for each in table["episodes"]] == [run.pk for run in runs], filters
    assert [each.run for each in member.get(f"/checkpoints/{policy.pk}/").context["episodes"]] == [clean]
    assert [each.run for each in member.get(f"/episodes/{dark.episodes.get().pk}/").context["same_start"]] == [clean]


def test_it_is_on_no_validation_curve():
    trained = training()
    policy = checkpoint("trained", training=trained)
    evaluation(policy, "FFFF", split="validation", perturb=DARK)
    evaluation(policy, "SSSF", split="validation")
    assert [point.value for each in validation.candidates(trained) for point in each.points] == [0.75]


def test_a_report_gives_each_condition_a_column_that_no_average_counts():
    policy = checkpoint("ours")
    runs = [evaluation(policy, "FFFS", perturb=DARK), evaluation(policy, "SSSS")]
    runs += [evaluation(policy, "SSFF", benchmark="toy/never"), evaluation(policy, "SFSF", perturb="blur:1")]
    table = reports.build(reports.save("Ours", list(methods.suggest(runs).items())))
    (method,) = table.methods
    assert (method.name, table.flags) == ("ours", [])
    assert {column.title: cell.mean for column, cell in zip(table.columns, method.cells, strict=True)} == {
        f"toy/point: under {DARK}": 0.25,
        "toy/point": 1,
        "toy/never": 0.5,
        "toy/point: under blur:1": 0.5,
        "Average": 0.75,
    }


def test_compare_pairs_it_with_its_control(member):
    policy = checkpoint("ours")
    dark = evaluation(policy, "SSFFFFFFFF", perturb=DARK)
    evaluation(policy, "S" * 12, seed=1), evaluation("expert", "S" * 12), evaluation(policy, "S" * 12, perturb="blur:1")
    assert comparison.control_of(dark) is None
    clean = evaluation(policy, "S" * 10)
    assert f"?run={clean.pk}&amp;run={dark.pk}" in member.get(f"/runs/{dark.pk}/").text
    for parameter in ("run", "row"):
        page = member.get("/compare/", {parameter: [clean.pk, dark.pk]}).context
        assert page["verdict"].startswith(f"ours is better than ours under {DARK}, by 80")
        assert page["settings"] == [("perturbation", [None, DARK])]


def test_leaks_are_found_and_outlive_the_checkpoint():
    seen = evaluation("expert", "SS").episodes.all()
    data = Dataset.objects.create(name="seen", specs={}, episode_count=2, step_count=2, task_counts={})
    for position, episode in enumerate(seen):
        data.episodes.add(episode, through_defaults={"position": position})
    trained = training()
    policy = checkpoint("ours", training=trained, dataset=data)
    evaluation(checkpoint("ours@50", training=trained), "SS", perturb=DARK)
    dark = evaluation(policy, "SSSS", perturb=DARK)
    (row,) = comparison.rows_of([dark])
    assert (row.episodes_trained_on, leaks.selected_on_test([dark], row.results, [])) == (2, ["ours@50"])
    Deletion([Checkpoint.objects.get(pk=policy.pk)]).carry_out()
    assert comparison.rows_of([Run.objects.get(pk=dark.pk)])[0].episodes_trained_on == 2
