"""What a run's page says of stages and causes, against counts that are made here, episode by episode."""

import csv
import html
import io
import random
import re
from collections import Counter
from zipfile import ZipFile

import pytest
from django.template import Context, Template
from django.test import RequestFactory
from pydantic import ValidationError
from scipy.stats import binomtest

from jobs.catalog.episode_records import episode_record
from jobs.models import Benchmark, Episode
from jobs.models.episodes import MAX_LABEL_LENGTH
from jobs.results import episode_results
from jobs.results.task_figures import summary_of
from rollyard.env.events import LONGEST_NAME, MOST_STAGES
from rollyard.recording import EpisodeInfo
from tests.support.staged import PICK, PUSH, ending, staged
from tests.support.synthetic import earning, evaluation
from webapp import start_maps

pytestmark = [pytest.mark.postgresql, pytest.mark.usefixtures("records")]

STAGES = {"a": PICK, "b": PUSH, "c": PICK}


def part(page, name):
    found = re.search(rf'<section data-part="{name}">(.*?)</section>', page, re.DOTALL)
    return found[1] if found else ""


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def links(markup):
    """(text, address) of each link into the grid."""
    return [
        (words(text), html.unescape(to)) for to, text in re.findall(r'href="([^"]+)#episodes"[^>]*>(.*?)</a>', markup)
    ]


def opened(client, address):
    page = client.get(address).context["list"]["page"]
    assert not page.has_other_pages()
    return sorted((each.task, each.index) for each in page)


def where(endings, test):
    return sorted((task, index) for task, listed in endings.items() for index, each in enumerate(listed) if test(each))


@pytest.fixture
def endings():
    draw = random.Random(3)

    def one(stages):
        stage = draw.choice(["started", *stages, "succeeded", "error"])
        more = {"perturb": draw.choice(["", "light:0.5"]), "object_start": [draw.uniform(-0.1, 0.1), draw.random()]}
        if stage in ("succeeded", "error"):
            return ending(stages, stage, **more)
        cause, label = draw.choice(["dropped", "<i>odd & rare", ""]), draw.choice(["", "", "<b>slips"])
        return ending(stages, stage, cause, cause_step=84 if cause == "dropped" else None, label=label, **more)

    return {task: [one(stages) for _ in range(20)] for task, stages in STAGES.items()}


def test_each_figure_is_a_count_of_episodes_and_its_link_opens_those(member, endings):
    page = member.get(f"/runs/{staged('p', endings).pk}/").text
    assert "<i>odd" not in page and "<b>slips" not in page

    rows = re.findall(r"(\w) (\d+)% of 20 (\d+)–(\d+)%", words(part(page, "tasks")))
    assert [int(row[1]) for row in rows] == sorted(int(row[1]) for row in rows) and len(rows) == 3
    for task, *shown in rows:
        test = binomtest(sum(each["outcome"] == "success" for each in endings[task]), 20)
        expected = [100 * each for each in (test.statistic, *test.proportion_ci(method="wilson"))]
        assert list(map(int, shown)) == pytest.approx(expected, abs=0.5)

    funnels = dict(re.findall(r'<h3 class="line" title="([^"]+)">(.*?)</ol>', part(page, "stages"), re.DOTALL))
    assert sorted(funnels) == ["a, c", "b"]
    for tasks, funnel in funnels.items():
        own, stages = {task: endings[task] for task in tasks.split(", ")}, STAGES[tasks[0]]
        for place, line in enumerate(re.findall(r"<li.*?</li>", funnel, re.DOTALL)):
            reached = where(own, lambda each: each["outcome"] != "error" and each["stage"] in stages[place:])  # noqa: B023
            lost = where(own, lambda each: (each["outcome"], each["stage"]) == ("failure", ["started", *stages][place]))  # noqa: B023
            assert words(line).removesuffix(f" −{len(lost)}") == f"{stages[place].capitalize()} {len(reached)}"
            assert [opened(member, to) for _, to in links(line)] == ([lost] if lost else [])
        assert place == len(stages) - 1

    def failed(column, value):
        return where(endings, lambda each: each["outcome"] == "failure" and each[column] == value)

    cards = {words(re.search("<h3>.*?</h3>", each)[0]): each for each in part(page, "failures").split("<article")[1:]}
    causes = {"Dropped the object": "dropped", "<i>odd & rare": "<i>odd & rare", "No cause is known": ""}
    assert cards.keys() == causes.keys() and "dropped at step 84" in cards["Dropped the object"]
    for heading, cause in causes.items():
        (text, to), example = links(cards[heading])[0], re.search(r"/episodes/(\d+)/", cards[heading])[1]
        assert (text, opened(member, to)) == (f"{len(failed('cause', cause))} episodes", failed("cause", cause))
        assert Episode.objects.filter(pk=example, outcome="failure", cause=cause).exists()
    counted = [(int(text), opened(member, to)) for text, to in links(page.partition('data-part="labels"')[2])[:2]]
    assert counted == [(len(failed("label", label)), failed("label", label)) for label in ("<b>slips", "")]


@pytest.mark.parametrize("metric", ["success", "score", "return"])
def test_the_figures_are_those_of_the_leaderboard(metric):
    draw = random.Random(5)
    run = evaluation("p", {task: "".join(draw.choices("SFE", k=30)) for task in "ab"} | {"c": "EE"})
    for episode in run.episodes.exclude(outcome="error", task="c"):
        episode.score, episode.total_reward = (draw.choice([None, 0.5, draw.random(), each]) for each in (1e-200, -9))
        episode.save()
    run.benchmark.metric = metric
    summary, results = summary_of(run), episode_results.load_by_run([run.pk])[run.pk]
    for tasks, found in {"abc": summary.overall, **summary.by_task}.items():
        value, interval, count = episode_results.estimate([results[key] for key in results if key[0] in tasks], metric)
        assert found.value == pytest.approx(value) and found.interval == pytest.approx(interval)
        assert found.valued_count == count
    assert list(summary.by_task) in (list("cab"), list("cba"))


def test_the_longest_values_that_a_recording_may_have_are_stored_and_shown(member):
    draw, run = random.Random(1), evaluation("p", "F")

    def widest(length):
        """Of four bytes each, and at random, so that an index cannot compress them."""
        return "".join(chr(draw.randrange(0x20000, 0x2A000)) for _ in range(length))

    with pytest.raises(ValidationError, match="at most 1,000 bytes"):
        EpisodeInfo(task="a", perturb=widest(251))
    stages = [widest(LONGEST_NAME) for _ in range(MOST_STAGES + 1)]
    told = {"task": widest(200), "perturb": widest(250), "stages": stages, "stage": stages[0], "cause": widest(100)}
    for index, x in enumerate((-1e300, 1e300)):
        info = EpisodeInfo(outcome="failure", cause_step=2**31 - 1, object_start=[x, 0], score=0.5, **told)
        more = {"split": "validation", "total_reward": 1, "label": widest(MAX_LABEL_LENGTH)}
        episode_record(info, run=run, path="p", bytes=1, index=index, **more).save()
    page = member.get(f"/runs/{run.pk}/").text
    assert stages[-1] in part(page, "stages") and part(page, "starts").count(told["cause"]) == 2
    assert told["perturb"] in member.get("/episodes/").text


def test_a_summary_of_one_condition_counts_only_its_episodes(member, endings):
    run, template = staged("p", endings), Template("{% load episode_summary %}{% episode_summary run perturb=of %}")
    for condition in ("", "light:0.5"):
        summary = template.render(Context({"run": run, "of": condition, "request": RequestFactory().get("/")}))
        failures = where(endings, lambda each: (each["outcome"], each["perturb"]) == ("failure", condition))  # noqa: B023
        assert opened(member, dict(links(summary))[f"Show all {len(failures)} failures"]) == failures
        points = re.findall(r'href="/episodes/(\d+)/"', part(summary, "starts"))
        assert sorted(map(int, points)) == sorted(run.episodes.filter(perturb=condition).values_list("pk", flat=True))


def test_the_grid_the_api_and_the_manifest_filter_and_tell_the_same(member, endings):
    run = staged("p", endings)
    for column, value in (("stage", "grasped"), ("cause", "dropped"), ("label", "<b>slips"), ("perturb", "light:0.5")):
        expected = where(endings, lambda each: each.get(column) == value)  # noqa: B023
        typed = {column: value.replace(":0.5", " = .50")}
        for route, key in (("episodes", "items"), ("episode-table", "episodes")):
            found = member.get(f"/api/v1/{route}", typed | {"run": run.pk}).json()[key]
            assert sorted((each["task"], each["index"]) for each in found) == expected != []
            assert {each[column] for each in found} == {value}
        for path in ("/episodes/", f"/runs/{run.pk}/"):
            grid = member.get(path, {column: value}).context["list"]
            assert grid["page"].paginator.count == len(expected)
            (control,) = (each for each in grid["controls"] if each["name"] == column)
            assert set(dict(control["options"])) == {each.get(column) or "(none)" for each in sum(endings.values(), [])}  # noqa: RUF017
    clean = member.get("/api/v1/episodes?perturb=").json()["items"]
    assert [each["perturb"] for each in clean] == [None] * len(where(endings, lambda each: not each["perturb"]))
    assert member.get("/api/v1/episode-table?cause=droped").status_code == 422
    card = words(member.get("/episodes/?cause=dropped&perturb=light:0.5").text.split("<article")[1])
    assert "dropped at step 84 light:0.5" in card and "steps" not in card
    with ZipFile(io.BytesIO(member.get(f"/runs/{run.pk}/download").getvalue())) as archive:
        manifest = csv.DictReader(io.StringIO(archive.read("manifest.csv").decode()))
    columns = ("stage", "cause", "perturb", "label")
    assert Counter(tuple(row[name] for name in columns) for row in manifest) == Counter(
        tuple(each.get(name, "") for name in columns) for listed in endings.values() for each in listed
    )


def test_a_map_is_to_scale_and_samples_by_number_whatever_the_outcome(member, monkeypatch):
    places = [[0.0, 0.6], [0.2, 0.6], [0.0, 0.7], [0.2, 0.7], [9.0, 9.0]]
    stages = ["succeeded", "started", "error", "succeeded", "started"]
    moving = [ending(PUSH, stage, object_start=place) for stage, place in zip(stages, places, strict=True)]
    run = staged("p", {"a": moving, "b": [ending(PUSH, "started", object_start=[0.1, 0.1])] * 2})
    monkeypatch.setattr(start_maps, "MOST_PER_TASK", 4)
    maps = part(member.get(f"/runs/{run.pk}/").text, "starts")
    marks = re.findall(r'/episodes/(\d+)/" class="(\w+)".*?d="M([\d.]+) ([\d.]+)(m[^"]+)"', maps)
    assert "4 of 5" in words(maps) and "starts in one place in b." in words(maps)
    top, bottom, left, right = map(float, re.findall(r"<span>(-?[\d.]+)</span>", maps.replace("−", "-")))
    for pk, outcome, x, y, _ in marks:
        episode = Episode.objects.get(pk=pk)
        read_off = [left + float(x) / 100 * (right - left), top - float(y) / 100 * (top - bottom)]
        assert outcome == episode.outcome and read_off == pytest.approx(episode.object_start, abs=0.006)
    assert len(marks) == 4 and len({shape for *_, shape in marks}) == 3 and marks[-1][1] == "failure"


def test_runs_without_failures_stages_or_a_goal(member):
    def page(run, query=""):
        return member.get(f"/runs/{run.pk}/{query}").text

    perfect = page(staged("one", {"a": [ending(PICK, "succeeded", object_start=[0, 0])]}))
    assert "No episode has failed." in perfect and "Lifted 1 Succeeded 1" in words(perfect)
    assert not part(perfect, "tasks") and not part(perfect, "starts")
    assert "data-part" not in page(evaluation("broken", "EE"))
    old = page(evaluation("old", "S" * 40 + "F" * 7))
    assert part(old, "failures").count("<article") == 6 and "these are the first 6" in old and not part(old, "stages")

    many = staged(
        "many", {f"t{n:02}": [ending(PUSH, "succeeded" if n < 45 else "touched", "stalled")] for n in range(50)}
    )
    assert [text for text, _ in links(part(page(many), "tasks"))][4:6] == ["t49", "t00"]
    assert [len(links(part(page(many, query), "tasks"))) for query in ("", "?tasks=all")] == [10, 50]
    assert "Approached 50 Touched 50 Succeeded 45 −5" in words(page(many))

    scored = evaluation("scored", {"point": "FF", "point-too": "FFF"}, benchmark="toy/pair", scores=[0.2, 0.4, 0.9])
    Benchmark.objects.filter(name="toy/pair").update(metric="score")
    assert re.search("Score by task point 0.30 of 2 .* point-too 0.50 of 3", words(page(scored)))
    earned = page(earning("earner", {"point": [-3, -5, None], "point-too": [7, 9, 11]}, benchmark="toy/pair"))
    assert re.search("point −4 of 2 .* point-too 9 of 3", words(earned)) and not part(earned, "failures")


def compared(client, *runs):
    return words(part(client.get("/compare/", {"run": [run.pk for run in runs]}).text, "partings"))


def test_compare_says_where_two_policies_part(member):
    def run(name, pick, push):
        tasks = {"point": [ending(PICK, each) for each in pick], "point-too": [ending(PUSH, each) for each in push]}
        return staged(name, tasks)

    done = ["succeeded"]
    good = run("good", done * 13 + ["approached", "error"], done * 14 + ["started"])
    drops = run("drops", ["grasped"] * 11 + done * 4, ["touched"] + done * 14)
    said = compared(member, drops, good)
    assert "They part at “lifted” in 11 of the 14 episodes where they get unequally far: only good reaches" in said
    assert "in 11, and only drops in 0. This leaves out 1 episode" in said
    table = re.findall(r"([A-Z]\w+) (\d+) (\d+) (\d+)", said)
    assert {stage: tuple(map(int, counts)) for stage, *counts in table} == {
        "Approached": (29, 1, 0),
        "Grasped": (14, 1, 0),
        "Lifted": (13, 0, 11),
        "Touched": (14, 0, 0),
        "Succeeded": (16, 0, 1),
    }
    assert f"p = {5 * binomtest(0, 11).pvalue:.3f}" in said

    near = run("near", ["grasped"] * 3 + done * 10 + ["approached", "error"], done * 14 + ["started"])
    assert "different stages in 3 of 29 episodes, but at no single stage is" in compared(member, good, near)
    old = evaluation("old", {"point": "F" * 15, "point-too": "F" * 15}, benchmark="toy/pair")
    assert compared(member, good, old).endswith(
        "No stages were recorded for old, so nothing says where good and old part."
    )
    one, other = evaluation("one", "S"), evaluation("other", "F")
    assert not compared(member, one, other)
    assert "This one episode cannot separate" in member.get("/compare/", {"run": [one.pk, other.pk]}).text
