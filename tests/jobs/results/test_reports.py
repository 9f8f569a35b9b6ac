import csv
import io

import pytest

from jobs.catalog.deletion import Deletion
from jobs.errors import Refused
from jobs.models import Dataset, DatasetMember, Report, Run
from jobs.queue import lifecycle
from jobs.results import methods, reports
from tests.support.synthetic import checkpoint, evaluation, training

pytestmark = pytest.mark.usefixtures("records")


def saved(runs, name="Results"):
    return reports.save(name, list(methods.suggest(runs).items()))


@pytest.fixture
def three_seeds():
    for seed, (point, never) in enumerate([(4, 10), (6, 8), (8, 9)]):
        trained = checkpoint(f"flow-seed{seed}", seed=seed)
        for benchmark, wins in (("toy/point", point), ("toy/never", never)):
            evaluation(trained, "S" * wins + "F" * (10 - wins), benchmark=benchmark)
    evaluation(checkpoint("big", preset="base"), "S" * 10)
    return list(Run.objects.order_by("pk"))


def test_methods_are_rows_with_mean_and_spread_over_training_seeds(three_seeds):
    assert reports.build(saved(three_seeds)).as_text() == [
        ["Method", "Seeds", "toy/point (%, n=10)", "toy/never (%, n=10)", "Average (%, n=20)"],
        ["flow", "3", "60.0 ± 20.0", "90.0 ± 10.0", "75.0 ± 8.7"],  # the seeds average 70, 70 and 85
        ["big", "1", "100.0", "–", "–"],
    ]


def test_a_report_pins_its_runs():
    run = evaluation(trained := checkpoint("a"), "SE", result={"errors": 1})
    report = saved([run])
    before = reports.build(report).as_text()
    evaluation(trained, "SSSS")
    Run.objects.update(archived=True)
    assert reports.build(report).as_text() == before
    for change in (lambda: lifecycle.retry(run), Deletion([run]).carry_out, Deletion([trained]).carry_out):
        with pytest.raises(Refused, match="pins"):
            change()


def test_unlike_results_get_columns_of_their_own():
    table = reports.build(saved([evaluation("a", "S"), evaluation("b", "F", conditions={"delay": 4})]))
    assert [column.title for column in table.columns] == ["toy/point", "toy/point: delay 4, not 0"]


def test_training_on_the_reported_episodes_is_flagged():
    source = evaluation("expert", "SS")
    dataset = Dataset.objects.create(name="leak", specs={}, episode_count=2, step_count=2, task_counts={})
    DatasetMember.objects.bulk_create(
        DatasetMember(dataset=dataset, episode=each, position=each.index) for each in source.episodes.all()
    )
    leaky = checkpoint("leaky", dataset=dataset)
    tested = evaluation(leaky, "SSS")
    assert reports.build(saved([tested])).flags == ["† leaky was trained on 2 of the reported episodes of toy/point."]
    assert reports.build(saved([evaluation(leaky, "SSS", seed=1)])).flags == []
    Report.objects.all().delete()
    Deletion([leaky]).carry_out()
    assert "was trained on 2" in reports.build(saved([tested])).flags[0]


def test_selection_on_the_reported_episodes_is_flagged_and_on_validation_episodes_is_not():
    run = training()
    early, late = checkpoint("p@1", training=run, step=1), checkpoint("p", training=run, step=2)
    _, on_validation = (evaluation(each, "SS", split="validation") for each in (early, late))
    tested = evaluation(late, "SS")
    assert reports.build(report := saved([tested])).flags == []
    assert reports.build(saved([on_validation])).as_text()[1] == ["p", "1", "100.0‡"]
    peeked = evaluation(early, "SF", archived=True)
    assert "p may have been selected" in reports.build(report).flags[0]
    both = saved([tested, peeked])
    assert reports.build(both).flags == []
    both.delete()
    Deletion([peeked]).carry_out()
    assert "p may have been selected" in reports.build(report).flags[0]


def test_checkpoints_of_one_training_seed_count_as_one_seed():
    first, same_seed, other = checkpoint("m-a", seed=0), checkpoint("m-b", seed=0), checkpoint("m-c", seed=1)
    runs = [evaluation(first, "SS"), evaluation(same_seed, "FF"), evaluation(other, "SS")]
    assert reports.build(saved(runs)).as_text()[1] == ["m", "2", "75.0 ± 35.4"]


def test_exports_keep_names_as_text(three_seeds, member):
    name = r"=a_b & 50% |\input{x} <b>"
    address = f"/reports/new/?run={','.join(str(run.pk) for run in three_seeds)}"
    assert member.post(address, {"name": "", "method": [name, "big"]}).status_code == 422
    page = member.post(address, {"name": "Paper #1", "method": [name, "big"]}, follow=True)
    assert "<b>" not in page.text.partition("<main")[2]
    exported = {
        ending: member.get(f"/reports/{Report.objects.get().pk}/export.{ending}").text
        for ending in ("csv", "md", "tex")
    }
    first = next(csv.DictReader(io.StringIO(exported["csv"])))
    assert (first["method"], float(first["mean"]), float(first["deviation"])) == (
        f"'{name}",
        pytest.approx(0.6),
        pytest.approx(0.2),
    )
    assert r"| =a\_b \& 50% \|\\input{x} \<b\> | 3 | 60.0 ± 20.0 |" in exported["md"]
    assert (
        r"=a\_b \& 50\% \textbar{}\textbackslash{}input\{x\} \textless{}b\textgreater{} & 3 & 60.0 $\pm$ 20.0"
        in exported["tex"]
    )
    assert r"\caption{Paper \#1." in exported["tex"]


def test_an_unfinished_run_is_refused():
    with pytest.raises(Refused, match="finished evaluations only"):
        saved([evaluation("a", "S", status="running")])
