"""A dashboard whose storage is a bucket."""

from zipfile import ZipFile

from jobs.catalog.deletion import Deletion
from jobs.models import Run
from jobs.storage import ownership, storage, tidying
from rollyard import pushing
from tests.support.buckets import use_a_bucket
from tests.support.pushing import bundle_of
from tests.support.uploading import signed_in


def test_a_run_arrives_in_a_bucket_while_it_is_tidied_and_leaves_it_whole(link, settings, monkeypatch, tmp_path):
    bundle, tidied = bundle_of(tmp_path), []
    objects = use_a_bucket(settings, monkeypatch, tmp_path)
    ownership.require_own_storage()
    marks, put = {*objects}, storage().put_folder

    def put_then_tidy(*arguments):
        put(*arguments)
        tidied.append(tidying.tidy())

    monkeypatch.setattr(storage(), "put_folder", put_then_tidy)
    run = Run.objects.get(pk=pushing.send(signed_in("mia"), bundle)["run_id"])
    assert [*tidied, tidying.tidy()] == 2 * [tidying.Tidied([], [], [], [])]
    with ZipFile(bundle) as sent:
        files = {name.removeprefix("episodes/"): sent.read(name) for name in sent.namelist() if "/" in name}
    (folder,) = {episode.path.rpartition("/")[0] for episode in run.episodes.all()}
    assert {key.removeprefix(f"{folder}/"): objects[key] for key in objects.keys() - marks} == files
    assert not storage().folders_in("incoming")
    Deletion([run]).carry_out()
    assert {*objects} == marks
