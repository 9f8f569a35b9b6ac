"""Compare and reports score their rows as a leaderboard does, and say what differs between them."""

import csv
import io
import re

import pytest

from jobs.models import Checkpoint, Report, Run
from tests.support.reading import board_address, link, opened, won, words
from tests.support.synthetic import checkpoint, evaluation, head_info

pytestmark = pytest.mark.usefixtures("records")


def report(member, *runs):
    return member.post(f"/reports/new/?run={','.join(str(run.pk) for run in runs)}", {"name": "Paper"}).url


def figures(member, address):
    """(method, column) → (mean, seeds), from the CSV."""
    lines = csv.DictReader(io.StringIO(member.get(f"{address}export.csv").text))
    return {(line["method"], line["suite"]): (pytest.approx(float(line["mean"])), int(line["seeds"])) for line in lines}


def suggested(member, *runs):
    page = member.get("/reports/new/", {"run": [run.pk for run in runs]})
    return {name: len(members) for name, members in page.context["methods"]}


def derived(name, parent, way, **params):
    """As GRPO, a residual head or a fine-tuning records itself."""
    made = checkpoint(name, step=10)
    own = {"run": 1, "params": {"name": name, "seed": 0, **params}}
    own["params"]["init_from" if way == "fine-tune" else "policy"] = parent.name
    lineage = parent.info_json["lineage"] | {"reinforced": own} if way == "grpo" else own
    info = head_info(parent, lineage) if way == "head" else made.info_json | {"lineage": lineage}
    Checkpoint.objects.filter(pk=made.pk).update(parent=parent, info_json=info)
    return Checkpoint.objects.get(pk=made.pk)


def limited(run, steps):
    Run.objects.filter(pk=run.pk).update(params=run.params | {"max_steps": steps})
    return run


def test_checkpoints_are_compared_with_equal_settings_on_the_most_shared_episodes(member):
    late, early = checkpoint("late"), checkpoint("early")
    evaluation(late, won(20, 20)), evaluation(early, won(12, 20))
    evaluation(early, "SS", execution={"execute": 16})
    for _ in range(2):
        page = member.get("/compare/", {"checkpoint": [late.pk, early.pk]}, follow=True)
        assert page.context["verdict"].startswith("late is better than early, by 40 points on 20 shared")
        evaluation(late, "SS", execution={"execute": 16})


def test_checkpoints_without_equal_settings_leave_the_choice_to_the_reader(member):
    a, b = checkpoint("a"), checkpoint("b")
    evaluation(a, "SS"), evaluation(b, "SS", execution={"execute": 16})
    page = member.get("/compare/", {"checkpoint": [a.pk, b.pk]})
    assert page.status_code == 200 and " checked" not in page.text and "b (execute 16)" in page.text


def test_ticked_runs_are_compared_themselves_and_ticked_rows_are_pooled(member):
    first, other = evaluation("a", won(20, 20)), evaluation("b", won(5, 20))
    a, b = evaluation("a", "SS", seed=1), evaluation("b", "FF", seed=2)
    page = member.post("/bulk/runs/", {"action": "compare", "selected": [a.pk, b.pk]}, follow=True)
    assert "share no" in page.context["verdict"]
    assert "share no episode" in words(member.get("/compare/flips/", {"run": [a.pk, b.pk]}))
    evaluation("b", "FF", seed=1)
    assert "on 22 shared" in member.get("/compare/", {"row": [first.pk, other.pk]}).context["verdict"]


def test_flips_of_policies_that_share_nothing_say_so(member):
    page = words(member.get("/compare/flips/", {"run": [evaluation("a", "S").pk, evaluation("b", "F", seed=1).pk]}))
    assert "share no episode" in page and "equally well" not in page


def test_compare_scores_all_on_the_same_episodes_and_sets_a_tiny_run_aside(member):
    runs = [evaluation("a", won(10, 10) + won(0, 15)), evaluation("b", won(1, 10)), evaluation("tiny", "S")]
    page = member.get("/compare/", {"run": [run.pk for run in runs]})
    assert [(row.name, row.value, row.episode_count) for row in page.context["rows"]] == [
        ("a", 1, 10),
        ("b", 0.1, 10),
        ("tiny", 1, 1),
    ]
    assert page.context["verdict"].endswith("on 10 shared episodes; tiny lacks some of these episodes.")
    assert opened(member, link(page, "100%")) == "S" * 10
    assert len(member.get(link(page, "1 episode (3 rows)")).context["paired_tests"]) == 3


def test_a_report_gives_each_count_and_sets_a_tiny_run_aside(member):
    runs = [evaluation("tiny", "SS"), evaluation("a", won(19, 20)), evaluation("b", won(10, 20) + "SSSS")]
    runs += [evaluation(name, "SF", benchmark="toy/never") for name in ("a", "b")]
    runs += [evaluation("tiny", "S", benchmark="toy/never")]
    address = report(member, *runs)
    text = member.get(f"{address}export.md").text
    assert text.splitlines()[0] == "| Method | Seeds | toy/point (%, n=20) | toy/never (%, n=2) | Average (%, n=22) |"
    assert text.splitlines()[2:5] == [
        "| a | 1 | 95.0 | 50.0 | 72.5 |",
        "| b | 1 | 50.0 | 50.0 | 50.0 |",
        "| tiny | 1 | 100.0§ (n=2) | 100.0§ (n=1) | – |",
    ]
    page = member.get(address)
    assert opened(member, link(page, "50.0")) == "FS" and opened(member, link(page, "95.0")) == "F" + "S" * 19
    chosen = member.get(link(page, "2 episodes (3 rows)"))
    assert "| tiny | 1 | 100.0 | 100.0§ (n=1) |" in member.get(link(chosen, "Markdown")).text


def test_a_step_limit_is_named_against_the_benchmark_and_stays_out_of_the_average(member):
    short = [limited(evaluation(name, "SF", conditions={"horizon": 6}), 6) for name in "ab"]
    other = evaluation("a", "SS", benchmark="toy/never")
    assert list(figures(member, report(member, short[0], other))) == [
        ("a", "toy/point: step limit 6"),
        ("a", "toy/never"),
    ]
    usual = evaluation("a", "SS", conditions={"horizon": 20})
    assert figures(member, report(member, *short, other, usual)) == {
        ("a", "toy/point: step limit 6, not 20"): (0.5, 1),
        ("b", "toy/point: step limit 6, not 20"): (0.5, 1),
        **{("a", column): (1, 1) for column in ("toy/never", "toy/point", "Average")},
    }
    assert "step limit 6, not 20" in words(member.get("/compare/", {"run": [run.pk for run in short]}))
    spelt_out = limited(evaluation("c", "SS", conditions={"horizon": 20}), 20)
    assert list(figures(member, report(member, spelt_out))) == [("c", "toy/point")]


def test_a_report_of_only_delayed_runs_names_the_delay(member):
    assert list(figures(member, report(member, evaluation("a", "S", conditions={"delay": 4})))) == [
        ("a", "toy/point: delay 4, not 0")
    ]


@pytest.mark.parametrize("way", ["grpo", "head", "fine-tune"])
def test_every_training_behind_a_checkpoint_tells_methods_and_seeds_apart(member, way):
    base, reseeded, wide = checkpoint("base"), checkpoint("base-2", seed=2), checkpoint("wide", preset="base")
    loose = evaluation(derived("loose-s0", base, way, kl=0), "SS")
    tight = evaluation(derived("tight", base, way, kl=0.1, seed=1), "FF")
    again = evaluation(derived("loose-s1", base, way, kl=0, seed=1), "SF")
    of_reseeded = evaluation(derived("loose-s2", reseeded, way, kl=0), "FF")
    of_wide = evaluation(derived("of-wide", wide, way, kl=0), "SS")
    assert figures(member, report(member, loose, tight, again, of_reseeded, of_wide)) == {
        ("loose", "toy/point"): (0.5, 3),
        ("tight", "toy/point"): (0, 1),
        ("of-wide", "toy/point"): (1, 1),
    }
    settings = member.get("/compare/", {"run": [loose.pk, tight.pk]}).context["settings"]
    assert [(name.split()[-1], values) for name, values in settings] == [("kl", [0, 0.1]), ("seed", [0, 1])]
    assert dict(member.get("/compare/", {"run": [loose.pk, of_wide.pk]}).context["settings"]) == {
        "preset": ["tiny", "base"]
    }


@pytest.mark.parametrize(
    ("pattern", "method"),
    [
        ("ours-seed{}", "ours"),
        ("ours_s{}@500", "ours@500"),
        ("pi05-{}", "pi05"),
        ("seed{}-glass", "glass"),
        ("glass{}", "glass"),
    ],
)
def test_a_suggested_name_loses_the_seed_and_nothing_else(member, pattern, method):
    runs = [evaluation(checkpoint(pattern.format(seed), seed=seed), "S") for seed in (10, 11, 12)]
    assert suggested(member, *runs) == {method: 3}


def test_save_as_report_takes_the_ticked_rows_or_else_all_and_the_chosen_set(member):
    runs = [evaluation(f"p{number}", won(number, 28)) for number in range(28)]
    rerun = evaluation("p3", won(3, 28))
    page = member.get(board_address())
    button = re.search(r'name="board" value="([^"]+)"[^>]*>Save as report', page.text)
    everything = f"/reports/new/?board={button[1]}" if button else link(page, "Save as report")
    assert len(member.get(everything).context["methods"]) == 28
    ticked = f"{everything}&row={runs[3].pk}&row={runs[27].pk}&set=0:0-5"
    assert figures(member, member.post(ticked, {"name": "Two"}).url) == {
        ("p3", "toy/point"): (0.5, 1),
        ("p27", "toy/point"): (1, 1),
    }
    assert {entry.run for entry in Report.objects.get().entries.all()} == {runs[3], runs[27], rerun}


def test_a_report_is_saved_once_and_holds_the_runs_that_its_form_showed(member):
    first = evaluation("a", "SF")
    address = "/reports/new/?board=" + re.search(r'name="board" value="(\d+-\w+)"', member.get(board_address()).text)[1]
    form = dict(re.findall(r'name="(csrfmiddlewaretoken|runs)" value="([^"]+)"', member.get(address).text))
    evaluation("b", "SS")
    assert len({member.post(address, form | {"name": "Paper", "method": "mine"}).url for _ in range(2)}) == 1
    assert [(entry.run, entry.method) for entry in Report.objects.get().entries.all()] == [(first, "mine")]
