"""The pages of stress tests: their button, form, findings, pairs, overlay and reports."""

import csv
import io
import re

import pytest

from jobs.catalog.deletion import Deletion
from jobs.models import Dataset, DatasetMember, Group, Report, Run
from tests.support.browsing import complaints, press
from tests.support.stress_tests import stress_test
from tests.support.synthetic import checkpoint, evaluation

pytestmark = pytest.mark.usefixtures("records")
GOOD = "S" * 38 + "FF"
WEAK = {"": GOOD, "blur:0.5": GOOD, "blur:2": "S" * 20 + "F" * 18 + "SE"}


def test_a_checkpoint_and_an_evaluation_say_how_many_episodes_the_button_plays(member):
    model = checkpoint("model")
    control = evaluation(model, "S" * 30, platforms=["cpu"])
    buttons = {
        re.search(r'href="(/launch/stress/[^"]*)".*?>([\d,]+) episodes', member.get(page).text).groups()
        for page in (f"/checkpoints/{model.pk}/", f"/runs/{control.pk}/")
    }
    (count,) = {count.replace(",", "") for _, count in buttons}
    form = buttons.pop()[0].replace("&amp;", "&")
    assert f"plays {int(count):,} episodes" in member.get(form).text
    press(member, form, "Launch")
    run = Run.stress_tests().get()
    assert int(count) == 80 * (1 + len(run.params["factors"].split(","))) - 30


def test_the_forecast_follows_the_form_and_keeps_text_as_text(member):
    def told(**values):
        return member.get("/launch/stress/forecast", {"policy": "zero", "benchmark": "metaworld/demo", **values}).text

    assert told(factors="light", episodes=5) == "This plays 60 episodes: a control and 2 conditions of 20 each."
    assert "The expert plays 160 more" in told(factors="mass") and "Choose a policy" in told(policy="")
    assert "&lt;b&gt;" in told(factors="<b>") and 'id="forecast"' not in member.get("/launch/collect/").text


def test_only_the_controls_actions_can_suggest_wrong_units(member):
    run = stress_test(checkpoint("model"), WEAK)
    run.episodes.exclude(perturb="").update(out_of_bounds=5)
    assert "far out of bounds" not in member.get(f"/runs/{run.pk}/").text
    run.episodes.update(out_of_bounds=5)
    assert "far out of bounds" in member.get(f"/runs/{run.pk}/").text


def test_the_page_leads_with_findings_and_gives_none_before_the_end(member):
    model = checkpoint("model")
    run, live = stress_test(model, WEAK), stress_test(model, WEAK, finished=False)
    page = member.get(f"/runs/{run.pk}/").text
    order = ["success falls by 44 points", "nothing measurable", "Success against level", "<h2>Conditions"]
    assert (places := [page.index(each) for each in order]) == sorted(places) and page.count('class="whisker"') == 2
    page = member.get(f"/runs/{live.pk}/").text
    assert "21 of 39" in page and not re.search("falls by|measurable|whisker|p = ", page)
    assert "success falls by" in member.get(f"/checkpoints/{model.pk}/").text.partition("Stress tests")[2]


def test_a_list_does_not_make_a_tiny_test_look_reassuring(member):
    stress_test("zero", {"": "SS", "blur:2": "SS"})
    assert "No weakness found, 1 of 1 conditions left open" in member.get("/runs/").text


def test_a_report_tells_of_training_on_its_episodes(member):
    run = stress_test(model := checkpoint("model"), WEAK)
    dataset = Dataset.objects.create(name="leaked", specs={}, episode_count=1, step_count=5, task_counts={})
    DatasetMember.objects.create(dataset=dataset, episode=run.episodes.first(), position=0)
    model.learnt_from.set([dataset])
    page = press(member, f"/reports/new/?run={run.pk}", "Save the report", name="Paper")
    assert "model was trained on 1 of these initial states." in page.text


def test_pairs_that_were_lost_come_first(member):
    run = stress_test("zero", {"": "SFSSS", "blur:2": "SSEFF"})
    page = member.get(f"/runs/{run.pk}/pairs/?perturb=blur:2")
    assert [pair[0].index for _, pair in page.context["listed"]] == [3, 4, 1, 2, 0] and "3 of 5 flipped" in page.text
    assert [(side["episode"].perturb, side["episode"].index) for side in page.context["sides"]] == [
        ("", 3),
        ("blur:2", 3),
    ]
    assert member.get(f"/runs/{run.pk}/pairs/?perturb=blur:3").status_code == 404


def test_the_failures_of_the_control_and_of_a_condition_are_summed_up_apart(member):
    run = stress_test("zero", {"": "SFFSS", "blur:2": "SFFFF", "noise:0.1": "FFFFF"})
    assert "Show all 2 failures" in member.get(f"/runs/{run.pk}/").text
    assert "Show all 4 failures" in member.get(f"/runs/{run.pk}/pairs/?perturb=blur:2").text


def test_comparable_tests_are_overlaid_in_colours_of_their_own(member):
    runs = [stress_test(checkpoint("one"), WEAK), stress_test(checkpoint("two"), {"": GOOD, "blur:2": GOOD})]
    group, both = Group.objects.create(name="Both"), [run.pk for run in runs]
    Run.objects.update(group=group)
    for page in (f"/runs/{both[0]}/", f"/groups/{group.pk}/"):
        assert "/runs/overlay/?run=" in member.get(page).text
    page = member.post("/bulk/runs/", {"action": "overlay", "selected": both}, follow=True)
    assert len(set(re.findall(r'<g style="color:([^"]+)', page.text))) == 2 and not complaints(page)
    unlike = {
        "seed 1, not 0": stress_test("zero", WEAK, seed=1),
        "episodes 2, not 40": stress_test("zero", {"": "SS", "blur:2": "SS"}),
        "shares no condition": stress_test("zero", {"": GOOD, "noise:0.1": GOOD}),
        "is not one": stress_test("zero", WEAK, finished=False),
        "physics version 2": (upgraded := stress_test("zero", WEAK)),
    }
    upgraded.update(fingerprint=upgraded.fingerprint | {"physics_version": 2})
    for refusal, run in unlike.items():
        assert refusal in complaints(member.get(f"/runs/overlay/?run={both[0]},{run.pk}", follow=True))[0]


@pytest.mark.parametrize("with_clean", [False, True])
def test_a_report_has_a_table_of_its_own_for_them_and_pins_them(member, with_clean):
    model = checkpoint("model")
    runs = [stress_test(model, WEAK), *([evaluation(model, "SSSF")] if with_clean else [])]
    page = press(member, f"/reports/new/?run={','.join(str(run.pk) for run in runs)}", "Save the report", name="Paper")
    assert "53.8*" in page.text and ('class="report"' in page.text) == with_clean and Deletion(runs[:1]).blocked
    exported = {
        each: member.get(f"/reports/{Report.objects.get().pk}/export.{each}").text for each in ("csv", "md", "tex")
    }
    lines = [
        (line["perturb"], float(line["mean"]), line["drop"][:5])
        for line in csv.DictReader(io.StringIO(exported["csv"]))
    ]
    stressed = [("control", 0.95, ""), ("blur:0.5", 0.95, "0.0"), ("blur:2", 21 / 39, "0.435")]
    assert lines == ([("", 0.75, "")] if with_clean else []) + stressed
    assert (
        "| blur:2 | 53.8\\* (drop 43.6; " in exported["md"]
        and exported["tex"].count(r"\begin{table}") == 1 + with_clean
    )
