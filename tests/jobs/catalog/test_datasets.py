"""A dataset's page, and new versions."""

import numpy as np
import pytest

from jobs.catalog import versions
from jobs.errors import BadParameters
from jobs.models import Dataset
from jobs.storage import storage
from tests.support.export_fixtures import dataset, make

pytestmark = pytest.mark.usefixtures("home")

SMALL = {"front": (16, 16)}


def members(name):
    return [episode.index for episode in Dataset.objects.get(name=name).ordered_episodes()]


@pytest.fixture
def untidy():
    episodes = make([10, 20, 30, 40, 50], SMALL)
    for made in episodes:
        made.labels[:, 1] = 0.25
    episodes[1].states[3, 0] = np.nan
    episodes[3].frames["front"][:] = 7
    return dataset("untidy", [*episodes, episodes[0]]), [*episodes, episodes[0]]


def test_distributions_and_warnings(member, untidy):
    stored, episodes = untidy
    for _ in range(2):  # the second time from the database
        page = member.get(f"/datasets/{stored.pk}/contents/").context
        values = np.concatenate([made.states[:, 0] for made in episodes])
        first = page["summary"]["state"][0]
        expected = [measure(values) for measure in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
        assert [first[name] for name in ("least", "most", "mean", "deviation")] == pytest.approx(expected, abs=1e-6)
        assert first["bins"] == np.histogram(values[np.isfinite(values)], 24)[0].tolist()
    assert [[task[name] for name in ("name", "count", "least", "most", "success")] for task in page["tasks"]] == [
        ["task-0", 4, 10, 50, 0.75],
        ["task-1", 2, 20, 40, 1],
    ]
    assert [(each.text[:26], [episode.index for episode in each.episodes]) for each in page["concerns"]] == [
        ("Constant in the action: a1", []),
        ("Frozen video from front wh", [3]),
        ("NaN or infinite values, in", [1]),
        ("The same prompt, states an", [5]),
    ]


def test_a_clean_dataset_has_no_warning_and_a_lost_file_is_named(member):
    clean, lost = dataset("clean", make()), dataset("lost", make())
    assert member.get(f"/datasets/{clean.pk}/contents/").context["concerns"] == []
    (storage().local_path(lost.episodes.first().path) / "steps.parquet").unlink()
    assert "steps.parquet" in member.get(f"/datasets/{lost.pk}/contents/").text


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ({"drop_flawed": "on"}, [0, 2, 4, 5]),
        ({"drop_duplicates": "on", "drop_failures": "on"}, [0, 1, 3, 4]),
        ({"min_steps": 20, "max_steps": 40}, [1, 2, 3]),
        ({"tasks": ["task-1"]}, [1, 3]),
    ],
)
def test_filter(member, untidy, rule, kept):
    stored, _ = untidy
    member.post(f"/datasets/{stored.pk}/filter/", {"name": "new", "tasks": ["task-0", "task-1"]} | rule)
    assert (members("new"), members("untidy")) == (kept, list(range(6)))
    assert list(Dataset.objects.get(name="new").parents.all()) == [stored]


def test_a_split_is_seeded_even_over_tasks_and_keeps_copies_together():
    episodes = make([2] * 20, SMALL)
    stored = dataset("all", episodes * 2)
    held = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        first, second = versions.split(stored, {"name": name, "other_name": name * 2, "percent": 20, "seed": seed})
        assert second.task_counts == {"task-0": 4, "task-1": 4}
        assert sorted(members(first.name) + members(second.name)) == list(range(40))
        assert not {index % 20 for index in members(first.name)} & {index % 20 for index in members(second.name)}
        held.append(members(second.name))
    assert held[0] == held[1] != held[2]


def test_merge_takes_shared_episodes_once(member, untidy):
    stored, _ = untidy
    versions.filtered(stored, {"name": "short", "max_steps": 20})
    dataset("more", make([3], SMALL)), dataset("faster", make([3], SMALL), dt=0.01)
    address = f"/datasets/{stored.pk}/merge/"
    assert member.get(address).context["sections"][0]["basic"][1].options == [("more", ""), ("short", "")]
    assert "faster differs in rate" in member.post(address, {"name": "all", "others": ["faster"]}).text
    member.post(address, {"name": "all", "others": ["short", "more"]})
    assert members("all") == [*range(6), 0]


@pytest.mark.parametrize(
    ("make_version", "values", "field"),
    [
        (versions.filtered, {"min_steps": 999}, "filter"),
        (versions.filtered, {}, "filter"),
        (versions.filtered, {"tasks": ["other"]}, "tasks"),
        (versions.split, {"other_name": "untidy", "percent": 40}, "other_name"),
        (versions.split, {"other_name": "b", "percent": 1}, "percent"),
        (versions.merged, {"others": ["untidy"]}, "others"),
    ],
)
def test_a_refused_version_leaves_nothing(untidy, make_version, values, field):
    with pytest.raises(BadParameters) as refusal:
        make_version(untidy[0], {"name": "new", **values})
    assert (list(refusal.value.errors), Dataset.objects.count()) == ([field], 1)
