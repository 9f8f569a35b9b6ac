"""Uploading a checkpoint, from the client's function to the stored files."""

import hashlib
import random
import shutil
import threading
from datetime import timedelta
from html import escape
from types import SimpleNamespace

import pytest
from django.utils import timezone

from jobs.catalog.deletion import Deletion
from jobs.kinds.logged import attempts
from jobs.models import Artifact, Checkpoint, Dataset, DatasetMember, Output, Run, Upload, WorkItem
from jobs.results import comparison
from jobs.storage import incoming, tidying
from jobs.storage.folder import FolderStorage
from rollyard.errors import RollyardError, Unreachable
from rollyard.training.uploads import upload_checkpoint
from tests.support import synthetic
from tests.support.uploading import Link, cut_at, signed_in, training_of, weights_in, write_files

FILES = {
    "model.bin": random.Random(0).randbytes(2_500_000),
    "checkpoint.json": b"the trainer's own",
    "état/empty": b"",
    "état/x y.txt": b"1",
}


@pytest.fixture
def link(records, settings, monkeypatch, tmp_path):
    settings.MEDIA_ROOT = tmp_path / "storage"
    tidying.tidy()  # marks the storage, as every start of Rollyard does
    monkeypatch.setattr("requests.request", link := Link())
    monkeypatch.setattr("rollyard.training.uploads._POLL_SECONDS", 0)
    return link


@pytest.fixture
def run(link):
    return training_of("ada")


@pytest.fixture
def upload(run, tmp_path):
    site, folder = signed_in("ada"), write_files(tmp_path / "step", FILES)
    return lambda path=folder, site=site, **more: upload_checkpoint(
        site, run.pk, path, **{"step": 30, "key": "k"} | more
    )


def downloaded(client, checkpoint):
    return weights_in(b"".join(client.get(checkpoint["download_url"]).streaming_content))


def stored_files(settings):
    return [file for file in settings.MEDIA_ROOT.rglob("*") if file.is_file() and file.name != "README"]


def test_a_folder_becomes_a_checkpoint_that_can_be_downloaded_and_deleted(
    upload, run, link, member, settings, django_capture_on_commit_callbacks
):
    told = []
    made = upload(progress=lambda *both: told.append(both))
    assert (made["name"], made["run_id"], made["step"], made["validations"]) == ("gru@30", run.pk, 30, [])
    assert downloaded(member, made) == FILES
    size = sum(map(len, FILES.values()))
    assert told == sorted(told) and (told[0], told[-1]) == ((0, size), (size, size))
    assert max(map(len, link.parts)) < 2**20 and Artifact.objects.get().bytes == size
    assert tidying.tidy() == tidying.Tidied([], [], [], [])
    assert "uploaded without a recipe" in member.get(f"/checkpoints/{made['id']}/").text
    refusal = member.post(
        "/api/v1/runs",
        {"kind": "evaluate", "params": {"policy": "gru@30", "benchmark": "toy/point"}},
        "application/json",
    )
    assert "uploaded without a recipe" in refusal.json()["errors"]["policy"]

    run.update(status=Run.Status.SUCCEEDED)
    with django_capture_on_commit_callbacks(execute=True):
        Deletion([Checkpoint.objects.get()]).carry_out()
    assert stored_files(settings) == []
    with pytest.raises(RollyardError, match="has been deleted since"):
        upload()


def test_the_table_and_the_log_name_each_upload(link, member, tmp_path):
    site, folder = signed_in("ada"), write_files(tmp_path / "step", {"x y.txt": b"1"})
    run = Run.objects.get(pk=site.post("trainings", {"name": "gru"})["id"])
    for key, path, saved_as in [
        ("a", folder, None),
        ("b", folder / "x y.txt", None),
        ("c", folder, "x" * 300 + "/<b>\n"),
    ]:
        upload_checkpoint(site, run.pk, path, step=30, key=key, saved_as=saved_as)
    names = {"gru@30": "step/", "gru@30:v2": "x y.txt", "gru@30:v3": f"…{'x' * 93}/<b>?/"}
    assert {line.text for line in run.log.all()} == {f"Stored {file} as {name}." for name, file in names.items()}
    page = member.get(f"/runs/{run.pk}/").text
    assert all(f"<code>{escape(file)}</code>" in page for file in names.values())


def test_a_result_is_flagged_if_the_training_learnt_from_its_episodes(upload, run, member):
    seen = synthetic.evaluation("expert", "SS")
    dataset = Dataset.objects.create(name="demos", specs={}, task_counts={}, episode_count=2, step_count=0)
    for position, episode in enumerate(seen.episodes.all()):
        DatasetMember.objects.create(dataset=dataset, episode=episode, position=position)
    later = Dataset.objects.create(name="later", specs={}, task_counts={}, episode_count=0, step_count=0)
    for name in ("demos", "later"):  # it was resumed on other data
        Output.objects.create(kind=Output.DATASET, name=name, ready=True)
        attempts._train_on(run, name)
    checkpoint = Checkpoint.objects.get(pk=upload()["id"])
    (row,) = comparison.rows_of([synthetic.evaluation(checkpoint, "SFS")])
    assert row.episodes_trained_on == 2 and set(checkpoint.learnt_from.all()) == {dataset, later}
    assert "demos" in member.get(f"/checkpoints/{checkpoint.pk}/").text


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize(("where", "count"), [("/files/", 3), ("/finish", 1)])
def test_after_a_cut_or_a_lost_reply_nothing_is_sent_twice(upload, link, member, moment, where, count):
    setattr(link, moment, cut_at(where, count))
    with pytest.raises(Unreachable):
        upload()
    assert tidying.tidy() == tidying.Tidied([], [], [], [])
    made = upload()
    assert upload() == made and Checkpoint.objects.count() == 1
    assert sum(map(len, link.parts)) == sum(map(len, FILES.values()))
    assert downloaded(member, made) == FILES


def test_a_part_that_arrives_twice_is_written_once(upload, link, member):
    def repeat(request):
        if request.method == "PUT":
            Link()("PUT", request.url, lambda again: again.headers.update(request.headers) or again, request.body)

    link.before = repeat
    assert downloaded(member, upload()) == FILES
    assert len(link.parts) == 5


def test_a_damaged_file_is_sent_again_and_one_that_changes_is_refused(upload, link, member, settings, tmp_path):
    link.before = cut_at("/finish")
    with pytest.raises(Unreachable):
        upload()
    next(settings.MEDIA_ROOT.rglob("x y.txt")).write_bytes(b"2")
    link.sent.clear()
    assert downloaded(member, upload()) == FILES and link.parts == [b"1"]

    (file := tmp_path / "last.pt").write_bytes(b"old")
    link.after = lambda request: request.path_url.endswith("/checkpoints") and file.write_bytes(b"new")
    with pytest.raises(RollyardError, match=r"changed while it was uploaded: last\.pt"):
        upload(file, key="other")
    assert Checkpoint.objects.count() == 1


def test_a_key_stands_for_one_checkpoint_and_a_step_may_have_several(upload, link, member, tmp_path):
    link.before = cut_at("/files/", 3)
    with pytest.raises(Unreachable):
        upload()
    (file := tmp_path / "model.bin").write_bytes(b"other weights")
    assert downloaded(member, upload(file)) == {"model.bin": b"other weights"}
    with pytest.raises(RollyardError, match="already has another checkpoint under the key 'k'"):
        upload()
    assert upload(key="second")["name"] == "gru@30:v2"


def test_slow_storing_holds_up_no_request_and_is_not_set_aside(upload, link, member, monkeypatch):
    moved, release, put_folder = threading.Event(), threading.Event(), FolderStorage.put_folder

    def slowly(*arguments):
        put_folder(*arguments)
        moved.set()
        assert release.wait(30)

    monkeypatch.setattr(FolderStorage, "put_folder", slowly)
    monkeypatch.setattr("jobs.launch.uploaded_checkpoints._STORING_WAIT_SECONDS", 0.01)
    link.after = cut_at("/finish", 2)
    with pytest.raises(Unreachable):
        upload()
    assert moved.wait(30) and tidying.tidy().set_aside == [] and not Checkpoint.objects.exists()
    link.sent.clear()
    link.after = lambda request: request.path_url.endswith("/finish") and release.set()
    assert downloaded(member, upload()) == FILES and link.parts == []


def stored_but_not_committed(upload, link):
    link.before = cut_at("/finish")
    with pytest.raises(Unreachable):
        upload()
    assert incoming.Incoming(Upload.objects.get()).store(30)
    link.sent.clear()


def test_a_restart_between_storing_and_the_commit_costs_no_part(upload, link, member):
    stored_but_not_committed(upload, link)
    assert downloaded(member, upload()) == FILES and link.parts == []


@pytest.mark.parametrize("stored", [False, True])
def test_an_abandoned_upload_is_deleted(upload, link, settings, stored):
    if stored:
        stored_but_not_committed(upload, link)
    else:
        link.before = cut_at("/finish")
        with pytest.raises(Unreachable):
            upload()
    for days, kept in [(6, True), (8, False)]:
        Upload.objects.update(touched_at=timezone.now() - timedelta(days=days))
        assert tidying.tidy().set_aside == []
        assert bool(stored_files(settings)) == Upload.objects.exists() == kept


def test_a_full_disk_is_named_and_the_upload_goes_on_once_there_is_room(upload, link, member, monkeypatch):
    real, free = shutil.disk_usage, [10**6]

    def usage(folder):
        return SimpleNamespace(free=free[0]) if folder.name == "incoming" else real(folder)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with pytest.raises(Unreachable, match=r"disk is too full .* needs at least 107 MB, and 1 MB are free"):
        upload()
    assert link.parts == []
    free[0], link.after = 10**9, lambda request: len(link.parts) == 2 and free.insert(0, 10**6)
    with pytest.raises(Unreachable, match="disk is too full"):
        upload()
    free[0], link.after = 10**9, None
    assert downloaded(member, upload()) == FILES and len(link.parts) == 6


def test_only_the_owner_or_an_administrator_uploads_and_only_to_a_logged_training(upload, run, link):
    link.before = cut_at("/finish")
    with pytest.raises(Unreachable):
        upload()
    other, route = signed_in("bob"), f"trainings/{run.pk}/checkpoints/uploads/{Upload.objects.get().pk}"
    for attempt in (
        lambda: upload(site=other),
        lambda: other.post(f"{route}/finish"),
        lambda: other.request("PUT", f"/api/v1/{route}/files/0?offset=0", data=b"x"),
    ):
        with pytest.raises(RollyardError, match="Only the owner"):
            attempt()
    assert upload(site=signed_in("admin"))["name"] == "gru@30"
    WorkItem.objects.create(run=run, key="train", payload={})
    with pytest.raises(RollyardError, match="not a training that a client logs"):
        upload(key="second")


def test_a_bad_list_of_files_or_a_part_beyond_it_is_refused(run, settings):
    site, route = signed_in("ada"), f"trainings/{run.pk}/checkpoints"

    def begin(*names, size=1, is_folder=True):
        files = [{"name": name, "bytes": size, "sha256": hashlib.sha256(b"x").hexdigest()} for name in names]
        return site.post(route, {"key": "k", "step": 1, "files": files, "is_folder": is_folder})

    for names, more, cause in [
        *(([name], {}, "not a plain path") for name in ("../x", "a/../../x", "/x", "a//b", ".", "", "a\\b", "a\0")),
        (["x" * 256], {}, "too long"),
        (["a", "a"], {}, "given twice"),
        (["a", "a/b"], {}, "both to a file and to a folder"),
        (["a/b"], {"is_folder": False}, "is one file"),
        (map(str, range(4001)), {}, "at most 4000"),
        (["a"], {"size": 0}, "is empty"),
        (["a"], {"size": -1}, "greater than or equal to 0"),
        (["a"], {"size": 10**11 + 1}, "may have 100 GB"),
    ]:
        with pytest.raises(RollyardError, match=cause) as refusal:
            begin(*names, **more)
        assert refusal.value.status == 422
    assert not Upload.objects.exists()
    parts = f"/api/v1/{route}/uploads/{begin('a')['id']}/files"
    for address, cause in [("0?offset=0", "reaches past the 1 bytes"), ("1?offset=0", "has 1 files")]:
        with pytest.raises(RollyardError, match=cause):
            site.request("PUT", f"{parts}/{address}", data=b"xx")
    assert stored_files(settings) == []


def test_the_client_says_what_it_cannot_upload(upload, link, member, settings, tmp_path):
    folder = write_files(tmp_path / "linked", {"a": b"a"})
    (folder / "b").symlink_to("a")
    assert downloaded(member, upload(folder)) == {"a": b"a", "b": b"a"}
    link.sent.clear()
    (folder / "up").symlink_to(tmp_path)
    (tmp_path / "empty").mkdir()
    settings.CHECKPOINT_LIMIT_BYTES = 10**6
    for name, cause in [
        ("linked", "link to a folder"),
        ("none", "not exist"),
        ("empty", "empty"),
        ("step", "0.001 GB"),
    ]:
        with pytest.raises(RollyardError, match=cause):
            upload(tmp_path / name, key=name)
    assert all(request.path_url.endswith("/check") for request in link.sent)
