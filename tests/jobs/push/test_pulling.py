"""What is pulled gives the same episodes, and its runs return to its row."""

import pytest

from jobs.catalog import benchmarks
from jobs.catalog.deletion import Deletion
from jobs.errors import Refused
from jobs.models import Benchmark, Checkpoint, Output, Run
from jobs.push import pulling
from jobs.push.description import Definition
from jobs.queue import lifecycle
from jobs.results import leaderboard
from jobs.storage import storage, tidying
from rollyard import pushing
from rollyard.errors import RollyardError
from rollyard.recording import Recording
from tests.jobs.recipes.setting_up import EYES, TOOL, write_recipes
from tests.support.helpers import run_now
from tests.support.pushing import packed
from tests.support.uploading import signed_in, write_files

PRESET = """
[presets.paper]
title = "Our paper"
benchmark = "toy/point"
layout = "eyes"
episodes = 2
published = { checkpoint = "lab/best", source = "Table 2", overall = 61.25 }
"""


def there_and_back(local, folder):
    """Pulls the run's checkpoint, evaluates that copy alike, deletes the copy, and pushes its run."""
    site, names = signed_in("mia", scopes=["read", "evaluate"]), [*Checkpoint.objects.values_list("name", flat=True)]
    pulling.download(site, [local.policy], [], folder / "inputs")

    def rename(old, new):
        for model in (Checkpoint, Output):
            for name in names:
                model.objects.filter(name=old + name).update(name=new + name)

    rename("", "hidden ")
    first, second = (pulling.install(folder / "inputs") for _ in range(2))
    assert first[-1][1] and second == [(name, False) for name, _ in first]
    bundle = packed(run_now("evaluate", **lifecycle.cloned_params(local)), folder)
    Deletion(list(Checkpoint.objects.filter(name__in=names))).carry_out()
    rename("hidden ", "")
    run = Run.objects.get(pk=pushing.send(site, bundle)["run_id"])
    assert [row.runs for row in leaderboard.rows_around(run)] == [[local, run]]
    assert {*run.episodes.values_list("content_hash")} == {*local.episodes.values_list("content_hash")}
    assert tidying.tidy() == tidying.Tidied([], [], [], []) and not storage().folders_in("pulled")
    return run


def test_every_column_of_a_benchmark_is_in_its_definition_or_changes_no_episode():
    inert = {"id", "created_at", "archived", "notes", "description", "built_in", "creator", "tunnel"}
    assert {field.name for field in Benchmark._meta.fields} - inert == {*Definition.model_fields}


def test_a_benchmarks_prompts_are_pulled_and_compared(link, tmp_path):
    benchmarks.define("toy", {"name": "lab", "tasks": ["point"], "prompts": {"point": "go there"}}, {})
    site = signed_in("mia")
    pulling.download(site, [], ["lab"], tmp_path)
    Benchmark.objects.filter(name="lab").delete()
    assert pulling.install(tmp_path) == [("lab", True)]
    run = run_now("evaluate", policy="zero", benchmark="lab", episodes=1)
    assert Recording(storage().local_path(run.episodes.get().path)).info.prompt == "go there"
    bundle = packed(run, tmp_path)
    Benchmark.objects.filter(name="lab").update(prompts={})
    with pytest.raises(RollyardError, match=r'prompts\.point is "go there", not null'):
        pushing.send(site, bundle)


def test_a_second_pull_leaves_the_inputs_of_waiting_jobs_alone(link, tmp_path):
    site = signed_in("mia")
    for _ in range(2):
        pulling.download(site, [], ["toy/point"], tmp_path)
    with pytest.raises(Refused, match="holds other inputs"):
        pulling.download(site, [], ["toy/pair"], tmp_path)
    assert pulling.install(tmp_path) == [("toy/point", False)]


@pytest.mark.ci
def test_a_recipes_checkpoint_under_a_preset_returns_to_its_row(link, member, tmp_path, monkeypatch):
    recipes = write_recipes(tmp_path / "recipes.toml", {"eyes": EYES}, tool=TOOL)
    recipes.write_text(recipes.read_text() + PRESET)
    monkeypatch.setenv("ROLLYARD_RECIPES", str(recipes))
    weights = write_files(tmp_path / "step_9", {"mean.txt": b"0.1 0", "done": b""})
    run_now("register", recipe="tool", path=str(weights), gain=2, name="theirs")
    local = run_now("evaluate", policy="theirs", preset="paper")
    run = there_and_back(local, tmp_path)
    assert (run.title, run.result) == (local.title, local.result) and "61.25%" in member.get(f"/runs/{run.pk}/").text


@pytest.mark.slow
def test_a_residual_head_brings_its_base_and_returns_to_its_row(link, tmp_path):
    run_now("collect", benchmark="toy/point", episodes=4, frame_stride=1, name="points")
    run_now("train", dataset="points", steps=3, batch_size=4, name="base")
    run_now("correct", policy="base", dataset="points", steps=3, name="head")
    there_and_back(run_now("evaluate", policy="head", benchmark="toy/point", episodes=2), tmp_path)
