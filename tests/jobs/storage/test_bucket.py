"""A bucket, where a move takes many steps and a host keeps copies of what it has read."""

import io
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
from botocore.exceptions import EndpointConnectionError
from django.db import connection
from numpy.testing import assert_array_equal

from jobs.catalog.deletion import Deletion
from jobs.errors import Refused
from jobs.models import Artifact
from jobs.storage import paths, set_aside, storage, tidying
from rollyard.errors import Unreachable
from rollyard.training.uploads import upload_checkpoint
from tests.support.buckets import Objects, use_a_bucket
from tests.support.helpers import run_now
from tests.support.import_fixtures import zipped
from tests.support.lerobot_fixtures import decoded, encode, moving_texture, v3, video_file
from tests.support.uploading import Link, signed_in, training_of, write_files

pytestmark = pytest.mark.postgresql


@pytest.fixture
def objects(home, settings, monkeypatch, tmp_path):
    return use_a_bucket(settings, monkeypatch, tmp_path)


def test_eight_slots_download_one_checkpoint_once(objects, monkeypatch):
    objects["runs/1/1-a/weights"], downloads = b"weights", []

    def slowly(*arguments, download=objects.download_file):
        downloads.append(arguments)
        time.sleep(0.2)
        download(*arguments)

    monkeypatch.setattr(objects, "download_file", slowly)
    with ThreadPoolExecutor(8) as slots:
        read = set(slots.map(lambda each: (each.local_path("runs/1/1-a") / "weights").read_bytes(), [storage()] * 8))
    assert read == {b"weights"} and len(downloads) == 1


@pytest.mark.parametrize("marks", [["owners/20200101-000000/README"], []])
def test_what_a_host_keeps_in_its_home_does_not_make_another_bucket_its_own(objects, settings, marks):
    tidying.tidy()
    (settings.MEDIA_ROOT / Artifact.objects.create(run_id=1, path="runs/1/1-aaaaaaaaaaaa").path).mkdir(parents=True)
    objects.clear()
    objects.update(theirs := dict.fromkeys([*marks, "runs/1/1-bbbbbbbbbbbb/file"], b"1"))
    with pytest.raises(Refused, match="belongs to another database"):
        tidying.tidy()
    assert objects == theirs


def test_a_folder_that_moves_to_a_bucket_is_refused_until_its_files_are_there(objects, settings):
    settings.STORAGE_URL = ""
    tidying.tidy()
    (settings.MEDIA_ROOT / Artifact.objects.create(run_id=1, path="runs/1/1-aaaaaaaaaaaa").path).mkdir(parents=True)
    settings.STORAGE_URL = "s3://lab"
    with pytest.raises(Refused, match="holds none of this database's files"):
        tidying.tidy()
    objects["runs/1/1-aaaaaaaaaaaa/file"] = b"1"
    tidying.tidy()
    assert sorted(key.partition("/")[0] for key in objects) == ["owners", "runs"]


def test_folders_that_are_listed_but_empty_do_not_count(objects):
    tidying.tidy()
    objects["runs/7/1-aaaaaaaaaaaa/file"] = b"1"
    assert [tidying.tidy().set_aside for _ in "12"] == [["runs/7/1-aaaaaaaaaaaa"], []]
    set_aside.restore(7)
    assert (set_aside.run_ids(), tidying.tidy().brought_back) == ([], [])

    (ours,) = (key for key in objects if key.startswith("owners/"))
    objects.delete_object("lab", ours)
    objects["owners/20200101-000000/README"] = b"1"
    with pytest.raises(Refused, match="belongs to another database"):
        tidying.tidy()


def test_a_download_holds_what_was_set_aside_since_the_last_one(objects, client, django_user_model):
    client.force_login(django_user_model.objects.create_superuser("root"))
    names = ["runs/7/1-aaaaaaaaaaaa/file", "runs/7/2-bbbbbbbbbbbb/file"]
    for count, name in enumerate(names, start=1):
        objects[name] = b"1"
        set_aside.move_unknown()
        download = b"".join(client.get("/storage/7/download").streaming_content)
        assert zipfile.ZipFile(io.BytesIO(download)).namelist() == names[:count]


def test_restoring_a_folder_that_is_still_being_set_aside_loses_nothing(objects):
    objects[name := "runs/7/1-aaaaaaaaaaaa/weights"] = b"1"
    restoring = []

    def restore():
        try:
            set_aside.restore(7)
        finally:
            connection.close()

    def delete_late(Bucket, Key):
        if Key == name:
            restoring.append(elsewhere.submit(restore))
            wait(restoring, timeout=0.5)
        objects.pop(Key, None)

    objects.delete_object = delete_late
    with ThreadPoolExecutor(1) as elsewhere:
        set_aside.move_unknown()
    restoring[0].result()
    assert objects == {name: b"1"}


def test_an_upload_outlasts_a_failing_bucket_and_leaves_nothing_on_the_web_host(objects, settings, monkeypatch):
    tidying.tidy()
    monkeypatch.setattr("requests.request", link := Link())
    folder = write_files(settings.ROLLYARD_HOME / "step", files := {"a.bin": b"a" * 1_500_000, "b/c": b"c"})
    upload = partial(upload_checkpoint, signed_in("ada"), training_of("ada").pk, folder, step=1, key="k")

    def fail_on_one(file, bucket, key):
        if key.endswith("b/c"):
            raise EndpointConnectionError(endpoint_url="the bucket")
        Objects.upload_file(objects, file, bucket, key)

    objects.upload_file = fail_on_one
    with pytest.raises(Unreachable, match="The storage at s3://lab failed"):
        upload()
    assert tidying.tidy().set_aside == []
    del objects.upload_file
    upload()
    weights = f"{Artifact.objects.get().path}/weights/"
    assert {key.removeprefix(weights): held for key, held in objects.items() if key.startswith(weights)} == files
    assert len(link.parts) == 3 and not list((settings.MEDIA_ROOT / "incoming").iterdir())


@pytest.mark.usefixtures("runs_in_process")
def test_kept_frames_are_imported_corrected_and_served(objects, member, tmp_path):
    encode(source := video_file(root := v3(tmp_path / "set", [5, 6])), moving_texture(11))
    imported = run_now("import", path=str(zipped(root, tmp_path / "set.zip")))
    assert not storage().exists(paths.work_folder(imported.pk))
    episode = run_now("amend", dataset="set", rate=10).episodes.get(index=1)
    Deletion([imported]).carry_out()
    assert not [key for key in objects if key.startswith(f"{paths.run_folder(imported.pk)}/")]
    served = member.get(f"/episodes/{episode.pk}/videos/top.mp4")
    (tmp_path / "served.mp4").write_bytes(b"".join(served.streaming_content))
    assert_array_equal(decoded(tmp_path / "served.mp4"), decoded(source)[5:])
