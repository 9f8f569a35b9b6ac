"""Deletion knows all that needs a record, and frees all that nothing needs."""

import pytest
from django.conf import settings

from jobs.catalog import versions
from jobs.catalog.deletion import Deletion
from jobs.errors import Refused
from jobs.launch.launching import launch
from jobs.models import Dataset, Episode, Run, Worker
from jobs.queue import lifecycle
from jobs.queue.scheduling import queued_for
from tests.support.helpers import run_now, work
from tests.support.import_fixtures import hdf5
from tests.support.stored_homes import contents
from tests.support.synthetic import checkpoint

pytestmark = [pytest.mark.postgresql, pytest.mark.usefixtures("runs_in_process")]


def blockers(*records):
    return [each.record for each in Deletion(records).dependents if each.blocks]


def test_replays_maps_and_imports_keep_what_they_read(home):
    collect = run_now("collect", benchmark="toy/point", episodes=2, frame_stride=1, name="points")
    dataset, export = Dataset.objects.get(), run_now("export", dataset="points", format="hdf5")
    Episode.objects.update(has_latents=True)
    replay = launch("replay", {"episodes": [collect.episodes.first().pk]}, inline=True)
    latents = launch("latents", {"runs": [collect.pk]}, inline=True)
    imported = launch("import", {"path": export.result["path"]}, inline=True)
    assert set(blockers(collect)) == set(blockers(dataset)) == {replay, latents}
    assert blockers(export) == [imported]
    with pytest.raises(Refused, match="is active and needs this"):
        Deletion([dataset]).carry_out()

    lifecycle.cancel(replay)
    Run.objects.filter(pk=latents.pk).update(status="succeeded")
    assert blockers(dataset) == [latents]
    Deletion([collect, latents]).carry_out()
    lifecycle.retry(replay)
    assert (work(replay).status, "has been deleted" in work(replay).error) == ("failed", True)


@pytest.mark.parametrize("within", ["", "/work", "/work/output/100"])
def test_a_stopped_training_stays_while_its_work_folder_is_read(home, within):
    stopped, other = (Run.objects.create(kind="train", params={}, status="cancelled") for _ in range(2))
    path = f"{settings.MEDIA_ROOT}/runs/{stopped.pk}{within}"
    registering = Run.objects.create(kind="register", params={"path": path})
    assert (blockers(stopped), blockers(other)) == ([registering], [])


def test_a_finished_map_keeps_its_checkpoint_and_the_training_data_that_it_shows(home):
    run_now("collect", benchmark="toy/point", episodes=1, name="points")
    trained = checkpoint("trained", dataset=Dataset.objects.get())
    shown = Run.objects.create(kind="latents", params={"runs": []}, status="succeeded", checkpoint=trained)
    assert blockers(trained) == [shown] and shown in blockers(trained.dataset)


def test_imported_episodes_go_with_the_last_dataset_that_holds_them(home, member, tmp_path):
    hdf5(tmp_path / "demos.hdf5", demos=range(4))
    run_now("import", path=str(tmp_path / "demos.hdf5"), name="all")
    whole = Dataset.objects.get()
    parts = versions.split(whole, {"name": "a", "other_name": "b", "percent": 25})
    asked = member.post("/bulk/datasets/", {"action": "delete", "selected": whole.pk})
    for dataset, episodes_left in zip((whole, *parts), (4, 1, 0), strict=True):
        before, promised = contents(settings.MEDIA_ROOT), Deletion([dataset]).bytes_freed
        Deletion([dataset]).carry_out()
        after = contents(settings.MEDIA_ROOT)
        assert sum(len(before[name]) for name in before.keys() - after.keys()) == promised
        assert Episode.objects.count() == sum(name.endswith("episode.json") for name in after) == episodes_left
    assert "4 episodes stay on disk" in asked.text


def test_an_evaluations_episodes_outlive_a_dataset_made_of_them(home, member):
    run = run_now("evaluate", policy="expert", benchmark="toy/point", episodes=1)
    member.post("/bulk/episodes/", {"action": "dataset", "selected": run.episodes.get().pk, "dataset_name": "picked"})
    Deletion([Dataset.objects.get(name="picked")]).carry_out()
    assert (settings.MEDIA_ROOT / run.episodes.get().path / "episode.json").exists()


def test_an_export_that_must_replay_waits_for_a_worker_with_the_simulator(home):
    Worker.objects.create(name="bare", slots=1)
    collect = launch("collect", {"benchmark": "toy/point", "episodes": 1, "name": "sparse"}, inline=True)
    early = launch("export", {"dataset": "sparse"}, inline=True)
    work(collect)
    late = launch("export", {"dataset": "sparse"}, inline=True)
    without_frames = launch("export", {"dataset": "sparse", "cameras": "none"}, inline=True)
    Worker.objects.update(seen_at="2999-01-01T00:00Z")
    waits = [queued_for(Run.objects.get(pk=run.pk)) for run in (early, late, without_frames)]
    assert waits == ["a worker with the simulator toy", "a worker with the simulator toy", "a free slot"]
