"""An import spreads over slots and goes on where it stopped, while its dataset appears whole or not at all."""

import errno
import io
import json
import os
import shutil
import socket
import time
import zipfile
from collections import namedtuple
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from episodes import kept_frames
from episodes.formats.sources import SourceAway
from jobs.errors import ClaimLost
from jobs.kinds.importing import executor
from jobs.kinds.importing.executor import ImportExecutor
from jobs.kinds.importing.reading import Reading
from jobs.launch.launching import launch
from jobs.models import Artifact, Dataset, Episode, Run, Worker
from jobs.queue import claims, lifecycle
from jobs.storage import storage, tidying
from rollyard.recording import Recording
from tests.support.helpers import run_now, run_processes, wait_until, work, workers
from tests.support.import_fixtures import hdf5, stored_frames, zipped
from tests.support.lerobot_fixtures import decoded, encode, moving_texture, v3, video_file

pytestmark = pytest.mark.usefixtures("home")


def filmed(root, lengths):
    encode(video_file(v3(root, lengths)), moving_texture(sum(lengths)))
    return str(root)


def do_items(run, count, scratch):
    """As a process does that then ends."""
    process = ImportExecutor(run, scratch)
    for _ in range(count):
        process.execute(claims.claim_next(run.pk, "host/process"))
    return process


def stored_files():
    return {path for path in storage().local_path("runs").rglob("*") if path.is_file()}


def assert_whole(run, root, lengths):
    assert (run.status, run.error) == ("succeeded", "")
    episodes = list(run.datasets.get().ordered_episodes())
    assert [(each.index, each.steps) for each in episodes] == list(enumerate(lengths))
    frames = [stored_frames(Recording(storage().local_path(each.path)), "top") for each in episodes]
    assert_array_equal(np.concatenate(frames), decoded(video_file(root)))
    assert sorted(Artifact.kept().values_list("path", flat=True)) == sorted(each.path for each in episodes)
    assert sum(file.stat().st_size for file in stored_files()) == run.result["bytes"]


@pytest.mark.ci
def test_two_processes_share_an_import_and_one_is_killed(tmp_path):
    run = launch("import", {"path": filmed(tmp_path / "set", lengths := [3, 4] * 60)}, inline=True)
    do_items(run, 1, tmp_path)  # these supervisors, unlike a worker, would not come back for the items that it lists
    withheld = claims.claim_next(run.pk, "host/slow")  # so that the run cannot end before the kill
    with workers(run, 2):
        wait_until(lambda: run.items.filter(status="done", stage=1).values("holder").distinct().count() == 2)
        run_processes()[0].kill()
        before = set(Artifact.kept().values_list("path", flat=True))
        withheld.release("It was too slow.")
    tidying.tidy()
    run.refresh_from_db()
    assert before < set(run.episodes.values_list("path", flat=True)) and len(run.datasets.get().members.all()) == 120
    assert [each.steps for each in run.datasets.get().ordered_episodes()] == lengths


@pytest.mark.usefixtures("runs_in_process")
@pytest.mark.parametrize("most_items", [1000, 3])
def test_a_cancelled_import_of_a_zip_shows_nothing_and_goes_on(tmp_path, monkeypatch, most_items):
    monkeypatch.setattr(executor, "_MOST_ITEMS", most_items)
    filmed(root := tmp_path / "set", lengths := [3, 9, 4, 1, 5, 6, 2, 7])
    run = launch("import", {"path": str(zipped(root, tmp_path / "set.zip"))}, inline=True)
    do_items(run, 2, tmp_path)
    lifecycle.cancel(run)
    assert (Dataset.objects.count(), Episode.objects.count(), tidying.tidy().set_aside) == (0, 0, [])
    before = set(Artifact.kept().values_list("path", flat=True))
    lifecycle.retry(run)
    assert_whole(run := work(run), root, lengths)
    assert len(before) > 1 and before < set(run.episodes.values_list("path", flat=True))


@pytest.mark.usefixtures("runs_in_process")
def test_a_source_that_has_changed_is_not_mixed_with_its_earlier_self(tmp_path):
    run = launch("import", {"path": filmed(root := tmp_path / "set", [3, 4, 5])}, inline=True)
    do_items(run, 2, tmp_path)
    filmed(root, lengths := [6, 2, 7])
    assert "set has changed since the import began" in work(run).error
    assert stored_files() == set()
    lifecycle.retry(run)
    assert_whole(work(run), root, lengths)


@pytest.mark.usefixtures("runs_in_process")
def test_a_source_that_is_away_costs_no_work_and_gets_no_further_worker(tmp_path):
    run = launch("import", {"path": filmed(root := tmp_path / "set", lengths := [3, 4, 5])}, inline=True)
    do_items(run, 2, tmp_path)
    run.refresh_from_db()
    assert run.spec.suits(Worker(), run)
    root.rename(tmp_path / "unmounted")
    assert not run.spec.suits(Worker(), run)
    assert f"sees no {root}" in work(run).error and Artifact.kept().count() == 2
    (tmp_path / "unmounted").rename(root)
    lifecycle.retry(run)
    assert_whole(work(run), root, lengths)


def test_an_import_that_cannot_fit_is_refused_after_one_episode(tmp_path, monkeypatch):
    hdf5(tmp_path / "a.hdf5", demos=range(40), size=48)  # 1.7 MB of noise
    run = launch("import", {"path": str(tmp_path / "a.hdf5")}, inline=True)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(10**12, 10**6))
        do_items(run, 1, tmp_path)
    run = Run.objects.get()
    assert (run.status, stored_files()) == ("failed", set())
    assert "The import needs about 2." in run.error and "has 976.6 KB free" in run.error


@pytest.mark.usefixtures("runs_in_process")
def test_kept_frames_are_served_downloaded_and_imported_again(member, tmp_path):
    run = run_now("import", path=filmed(root := tmp_path / "set", [5, 6]))
    assert "observation.state" in member.get(f"/runs/{run.pk}/").text
    page = member.get(f"/episodes/{run.episodes.get(index=1).pk}/").text
    assert "<dd>episode 1</dd>" in page and "seed None" not in page
    video = b"".join(member.get(f"/episodes/{run.episodes.get(index=1).pk}/videos/top.mp4").streaming_content)
    (tmp_path / "served.mp4").write_bytes(video)
    assert_array_equal(decoded(tmp_path / "served.mp4"), decoded(video_file(root))[5:])
    assert video.index(b"moov") < video.index(b"mdat")
    download = b"".join(member.get(f"/datasets/{run.datasets.get().pk}/download").streaming_content)
    with zipfile.ZipFile(io.BytesIO(download)) as archive:
        assert archive.read(json.loads(archive.read("manifest.json"))["episodes"][1]["videos"]["top"]) == video
    (tmp_path / "copy.zip").write_bytes(download)
    copy = run_now("import", path=str(tmp_path / "copy.zip")).episodes.get(index=1)
    assert_array_equal(stored_frames(Recording(storage().local_path(copy.path)), "top"), decoded(video_file(root))[5:])


@pytest.mark.usefixtures("runs_in_process")
@pytest.mark.parametrize("done", [2, 3])
@pytest.mark.parametrize("mount_point", [False, True])
def test_a_source_that_goes_away_under_a_process_costs_no_work(tmp_path, done, mount_point):
    run = launch("import", {"path": filmed(root := tmp_path / "set", lengths := [3, 4, 5])}, inline=True)
    process = do_items(run, done, tmp_path)
    root.rename(tmp_path / "unmounted")
    if mount_point:
        root.mkdir()
    with pytest.raises(SourceAway, match="sees no"):
        process.execute(claims.claim_next(run.pk, "host/process"))
    lifecycle.cancel(run)
    assert Artifact.kept().count() == done
    (tmp_path / "unmounted").rename(root)
    lifecycle.retry(run)
    assert_whole(work(run), root, lengths)


@pytest.mark.usefixtures("runs_in_process")
def test_a_network_disk_that_fails_once_costs_no_work(tmp_path, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    run = launch("import", {"path": filmed(root := tmp_path / "set", lengths := [3, 4, 5])}, inline=True)
    do_items(run, 2, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(kept_frames, "open_video", stale)
        assert "Stale file handle" in work(run).error
    assert Artifact.kept().count() == 2
    lifecycle.retry(run)
    assert_whole(work(run), root, lengths)


@pytest.mark.usefixtures("runs_in_process")
def test_a_zip_that_is_replaced_before_the_first_episode_is_unpacked_again(tmp_path):
    filmed(tmp_path / "old", [3, 4])
    run = launch("import", {"path": str(zipped(tmp_path / "old", tmp_path / "set.zip"))}, inline=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ClaimLost):
        patch.setattr(ImportExecutor, "_require_room", lambda *_: lifecycle.cancel(run))
        do_items(run, 1, tmp_path)
    filmed(root := tmp_path / "new", lengths := [6, 2, 7])
    zipped(root, tmp_path / "set.zip")
    lifecycle.retry(run)
    assert_whole(work(run), root, lengths)


@pytest.mark.usefixtures("runs_in_process")
@pytest.mark.parametrize(
    ("host", "seconds", "accepted"), [("other", -3600, True), ("other", 5, False), ("", -3600, False)]
)
def test_another_host_may_have_its_own_copy_of_the_source(tmp_path, monkeypatch, host, seconds, accepted):
    run = launch("import", {"path": filmed(root := tmp_path / "set", lengths := [3, 4, 5])}, inline=True)
    do_items(run, 2, tmp_path)
    os.utime(video_file(root), (time.time() + seconds,) * 2)
    if host:
        monkeypatch.setattr(socket, "gethostname", lambda: host)
    if accepted:
        assert_whole(work(run), root, lengths)
    else:
        assert "has changed" in work(run).error


@pytest.mark.postgresql
def test_a_host_that_lacks_the_source_leaves_a_resumed_import_to_the_others(tmp_path, monkeypatch):
    run = launch("import", {"path": filmed(root := tmp_path / "set", [3, 4, 5])}, inline=True)
    do_items(run, 1, tmp_path)
    lifecycle.cancel(run)
    lifecycle.retry(run)
    run.refresh_from_db()
    shutil.rmtree(root)
    assert run.spec.suits(Worker(), run)  # where it began, it fails and says why
    monkeypatch.setattr(socket, "gethostname", lambda: "other")
    assert not run.spec.suits(Worker(), run)


@pytest.mark.postgresql
@pytest.mark.usefixtures("runs_in_process")
def test_a_straggler_leaves_no_unpacked_zip_behind(tmp_path, monkeypatch):
    filmed(root := tmp_path / "set", [3, 4, 5])
    run = launch("import", {"path": str(zipped(root, tmp_path / "set.zip"))}, inline=True)
    do_items(run, 1, tmp_path)
    late = claims.claim_next(run.pk, "host/late")

    def overtaken(*arguments):
        monkeypatch.setattr(executor, "Reading", Reading)
        late.release("It was silent.")
        do_items(run, 3, tmp_path)
        return Reading(*arguments)

    monkeypatch.setattr(executor, "Reading", overtaken)
    with pytest.raises(ClaimLost), closing(ImportExecutor(run, tmp_path)) as process:
        process.execute(late)
    assert_whole(Run.objects.get(), root, [3, 4, 5])
