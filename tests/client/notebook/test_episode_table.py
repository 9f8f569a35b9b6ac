"""The table of episodes."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

import rollyard
from jobs.catalog.labels import add_tags
from jobs.models import Episode, Run, WorkItem
from rollyard.dashboard import Dashboard
from rollyard.notebook import episode_table
from tests.support.synthetic import checkpoint, evaluation, training

pytestmark = pytest.mark.usefixtures("requested", "records")

CONFIG = {"hidden": 32, "optimizer": {"lr": 0.001}}


def tag(record, names):
    add_tags(type(record).objects.filter(pk=record.pk), names)


def test_each_row_has_its_policy_step_config_and_tags_and_each_filter_finds_its_rows(monkeypatch):
    logged = Run.objects.create(kind="logged", params={"name": "gru", "config": CONFIG}, status="succeeded")
    early, late = (checkpoint(f"gru@{step}", training=logged, step=step) for step in (0, 60))
    runs = [evaluation(early, "SF", split="validation"), evaluation(late, "SE"), evaluation("zero", "F")]
    runs.append(evaluation(checkpoint("flow", training=training("flow")), "S", benchmark="toy/pair"))
    ids = list(Episode.objects.order_by("pk").values_list("pk", flat=True))
    tag(logged, "ablation,both"), tag(late, "best,both"), tag(runs[2], "baseline"), tag(Episode(pk=ids[1]), "odd,best")

    table = rollyard.episodes()
    assert [[row[name] for name in ("policy", "step", "config", "tags", "success")] for row in table] == [
        ["gru@0", 0, CONFIG, ["ablation", "both"], True],
        ["gru@0", 0, CONFIG, ["ablation", "best", "both", "odd"], False],
        ["gru@60", 60, CONFIG, ["ablation", "best", "both"], True],
        ["gru@60", 60, CONFIG, ["ablation", "best", "both"], False],
        ["zero", None, {}, ["baseline"], False],
        ["flow", 100, {"name": "flow"}, [], True],
    ]
    assert [(row["id"], row["run"], row["training"]) for row in table[3:5]] == [
        (ids[3], runs[1].pk, logged.pk),
        (ids[4], runs[2].pk, None),
    ]
    for filters, positions in [
        ({"run": np.int64(runs[1].pk)}, [2, 3]),
        ({"run": SimpleNamespace(id=logged.pk)}, [0, 1, 2, 3]),
        ({"run": [runs[2].pk, runs[0].pk]}, [0, 1, 4]),
        ({"run": []}, []),
        ({"policy": "gru@60"}, [2, 3]),
        ({"benchmark": "toy/point", "outcome": ["error", "success"]}, [0, 2, 3]),
        ({"task": runs[3].episodes.get().task, "benchmark": "toy/pair"}, [5]),
        ({"split": "validation"}, [0, 1]),
        ({"tag": "both"}, [0, 1, 2, 3]),
        ({"tag": ["best", "odd", "baseline"]}, [1, 2, 3, 4]),
        ({"tag": "ablation", "policy": "zero"}, []),
    ]:
        assert [row["id"] for row in rollyard.episodes(**filters)] == [ids[each] for each in positions], filters
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install pandas .*rollyard-client\[pandas\]"):
        table.to_pandas()


def test_stages_causes_conditions_and_labels_are_columns_and_filters(monkeypatch):
    monkeypatch.syspath_prepend(f"{sys.prefix}/pandas")
    dropped = {"stage": "lifted", "cause": "dropped", "cause_step": 84, "perturb": "light:0.5", "label": "slips"}
    evaluation("p", "SF").episodes.filter(outcome="failure").update(**dropped)
    frame = rollyard.episodes(perturb="any").to_pandas()[list(dropped)]
    assert frame.iloc[0].isna().all() and frame.iloc[1].to_dict() == dropped and frame.cause_step.dtype == "Int64"
    for name in dropped.keys() - {"cause_step"}:
        tables = [rollyard.episodes(**{"perturb": "any", name: each}) for each in (dropped[name], "")]
        assert [row["index"] for table in tables for row in table] == [1, 0]


def test_pandas_gets_a_column_for_each_setting_and_rounds_no_seed(monkeypatch):
    monkeypatch.syspath_prepend(f"{sys.prefix}/pandas")  # where bin/test installs it
    config = CONFIG | {"seed": 2**60 + 1}
    logged = Run.objects.create(kind="logged", params={"name": "gru", "config": config}, status="succeeded")
    evaluation(checkpoint("gru@60", training=logged, step=60), "SFSS"), evaluation("zero", "FE")
    frame = rollyard.episodes().to_pandas()
    assert frame.groupby("policy")["success"].mean().to_dict() == {"gru@60": 0.75, "zero": 0}
    assert [frame[name][0] for name in ("step", "config.optimizer.lr", "config.seed")] == [60, 0.001, 2**60 + 1]
    assert frame["config.seed"].isna().tolist() == [False] * 4 + [True] * 2
    assert list(rollyard.episodes(run=[]).to_pandas()) == [name for name in frame if not name.startswith("config.")]


def test_a_mistyped_filter_is_refused_by_name():
    evaluation("zero", "S")
    for filters, message in [
        ({"run": 999}, "There is no run 999"),
        ({"policy": "zeros"}, "named 'zeros'. Known: zero"),
        ({"benchmark": "toy/pont"}, "toy/point"),
        ({"task": "other"}, "No task with an episode is named 'other'"),
        ({"tag": "other"}, "No tag is named 'other'"),
        ({"dataset": "other"}, "dataset is named 'other'"),
        ({"outcome": "failed"}, "'success', 'failure' or 'error'"),
    ]:
        with pytest.raises(rollyard.RollyardError, match=message):
            rollyard.episodes(**filters)
    for filters in ({"run": SimpleNamespace(id=None)}, {"run": "gru"}, {"policy": [None]}):
        with pytest.raises(TypeError, match="takes"):
            rollyard.episodes(**filters)


def test_what_is_deleted_or_retried_between_two_pages_neither_hides_nor_doubles_an_episode(monkeypatch):
    deleted, run = evaluation("a", "S"), evaluation("b", "ESFSF")
    run.episodes.filter(index=0).update(item=WorkItem.objects.create(run=run, key="0", payload={}))
    get = Dashboard.get

    def meanwhile(site, route, **query):
        if "after" in query and (error := run.episodes.filter(outcome="error").first()):
            deleted.delete()
            error.delete()
            error.outcome = "success"
            error.save()
        return get(site, route, **query)

    monkeypatch.setattr(episode_table, "_PAGE", 2)
    monkeypatch.setattr(Dashboard, "get", meanwhile)
    rows = [(row["index"], row["success"]) for row in rollyard.episodes() if row["policy"] == "b"]
    assert rows == [(1, True), (2, False), (3, True), (4, False), (0, True)]


def test_more_runs_take_no_more_queries(member):
    counts = []
    for size in (1, 8):
        for number in range(size):
            name = f"{size}-{number}"
            tag(evaluation(checkpoint(name, training=training(name)), "SF"), "mine")
        for route in ("episode-table?tag=mine", "runs"):
            with CaptureQueriesContext(connection) as queries:
                answer = member.get(f"/api/v1/{route}").json()
            counts.append(len(queries))
    assert counts[2] <= counts[0] and counts[3] <= counts[1]
    assert (answer["items"][0]["tags"], answer["items"][0]["notes"]) == (["mine"], "")
