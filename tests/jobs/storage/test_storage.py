"""What is stored stays until a record says that it may go."""

import io
import os
import shutil
import time
import zipfile

import pytest
from django.conf import settings
from django.core.management import call_command

from jobs.catalog.deletion import Deletion
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Run
from jobs.queue import claims
from jobs.storage import storage
from tests.support.helpers import run_now
from tests.support.stored_homes import contents
from tests.support.synthetic import checkpoint, recipe_info

pytestmark = pytest.mark.postgresql


def put(*paths):
    for path in paths:
        (folder := settings.MEDIA_ROOT / path).mkdir(parents=True, exist_ok=True)
        (folder / "file").write_text(path)


def present(*paths):
    return [path for path in paths if (settings.MEDIA_ROOT / path / "file").exists()]


def claimed():
    run = launch("evaluate", {"policy": "zero", "benchmark": "toy/point", "episodes": 2}, inline=True)
    return run, claims.claim_next(run.pk, "host/live")


def finished_folder(tmp_path):
    (tmp_path / "made/deep").mkdir(parents=True)
    (tmp_path / "made/file").write_text("top")
    (tmp_path / "made/deep/weights").write_text("deep")
    return tmp_path / "made"


@pytest.fixture
def administrator(client, django_user_model):
    client.force_login(django_user_model.objects.create_superuser("root"))
    return client


def test_unknown_folders_are_set_aside_and_everything_in_use_stays(home):
    call_command("tidy")
    active, held = claimed()
    (lost := claims.claim_next(active.pk, "host/dead")).release("Killed.")
    kept = [f"runs/{active.pk}/work", f"runs/{active.pk}/{held.item.attempt_name}-step-5"]
    kept += ["plans/77", "features/77", "uploads/0123456789abcdef"]
    unknown = [f"runs/{active.pk}/{lost.item.attempt_name}", "runs/999999/1-aaaaaaaaaaaa"]
    put(*kept, *unknown)
    for name in ("live-a", "dead-a"):
        (home / "scratch" / name).mkdir(parents=True, exist_ok=True)
        os.utime(home / "scratch" / name, (time.time() - 7200,) * 2)
    for _ in "twice":
        call_command("tidy")
    assert present(*kept, *unknown) == kept
    assert contents(settings.MEDIA_ROOT / "set-aside") == {f"{path}/file": path.encode() for path in unknown}
    assert [(home / "scratch" / name).exists() for name in ("live-a", "dead-a")] == [True, False]
    assert launch("evaluate", active.params, inline=True).pk == 1_000_000


def test_a_kind_keeps_its_files_under_any_key(home, tmp_path):
    run, claim = claimed()
    with claim.storing(finished_folder(tmp_path)) as (path, _), claim.committing():
        Run.objects.filter(pk=run.pk).update(result={"my_figure": path}, status="succeeded")
    call_command("tidy")
    assert present(path) == [path]
    assert Deletion([run]).bytes_freed == len("top" + "deep")
    Deletion([run]).carry_out()
    assert not (settings.MEDIA_ROOT / f"runs/{run.pk}").exists()


def test_files_are_on_the_disk_before_their_commit_and_go_with_a_failed_one(home, tmp_path, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    _, claim = claimed()
    with pytest.raises(ZeroDivisionError), claim.storing(finished_folder(tmp_path)) as (path, _), claim.committing():
        stored = settings.MEDIA_ROOT / path
        assert flushed >= {each.stat().st_ino for each in (stored.parent, stored, *stored.rglob("*"))}
        raise ZeroDivisionError
    assert not stored.exists()


def test_an_error_after_a_commit_costs_no_committed_file(home, tmp_path):
    _, claim = claimed()
    with pytest.raises(ZeroDivisionError), claim.storing(finished_folder(tmp_path)) as (path, _):
        with claim.committing():
            pass
        raise ZeroDivisionError
    assert present(path) == [path]


def test_a_deletion_that_was_cut_short_is_finished_and_keeps_what_it_never_knew(home, monkeypatch):
    run = run_now("collect", benchmark="toy/point", episodes=1, name="points")
    call_command("tidy")
    put(stranger := f"runs/{run.pk}/9-aaaaaaaaaaaa", f"runs/{run.pk}/work")
    with monkeypatch.context() as crash:
        crash.setattr(storage(), "delete_folder", lambda path: 1 / 0)
        Deletion([run]).carry_out()
    call_command("tidy")
    assert [name for name in contents(settings.MEDIA_ROOT) if "runs/" in name] == [f"set-aside/{stranger}/file"]


def test_a_folder_that_cannot_be_deleted_holds_up_no_other(home, tmp_path, monkeypatch, caplog):
    call_command("tidy")
    run, claim = claimed()
    with claim.storing(finished_folder(tmp_path)) as (stuck, _), claim.committing():
        Run.objects.filter(pk=run.pk).update(status="succeeded")
    put(work := f"runs/{run.pk}/work", unknown := "runs/999/1-aaaaaaaaaaaa")

    def refusing(path, rmtree=shutil.rmtree):
        if str(path).endswith(stuck):
            raise PermissionError(f"{path} is another user's")
        rmtree(path)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refusing)
        Deletion([run]).carry_out()
        call_command("tidy", stdout=(said := io.StringIO()))
    assert present(stuck, work, unknown) == [stuck] and "is another user's" in caplog.text
    assert said.getvalue() == f"Set aside {unknown}\n"
    call_command("tidy")
    assert not present(stuck)


def test_linked_weights_that_cannot_be_copied_hold_up_no_others(home, tmp_path, monkeypatch, caplog):
    for name in ("large", "small"):
        put(path := f"weights/{name}")
        os.link(settings.MEDIA_ROOT / path / "file", tmp_path / name)
        Checkpoint.objects.filter(pk=checkpoint(name).pk).update(path=path, info_json=recipe_info("tool"))

    def short_of_room(source, target, copyfile=shutil.copyfile):
        if "large" in source.parts:
            raise OSError("No space left on device")
        return copyfile(source, target)

    monkeypatch.setattr(shutil, "copyfile", short_of_room)
    call_command("tidy")
    assert [(tmp_path / name).stat().st_nlink for name in ("large", "small")] == [2, 1]
    assert "large" in caplog.text and "No space left" in caplog.text


def test_an_administrator_sees_downloads_restores_and_deletes_what_is_set_aside(home, administrator):
    call_command("tidy")
    put(wanted := "runs/41/1-aaaaaaaaaaaa", "runs/42/2-bbbbbbbbbbbb")
    page = administrator.post("/storage/tidy/", follow=True)
    assert [(pile.run_id, pile.bytes) for pile in page.context["piles"]] == [(42, len(wanted)), (41, len(wanted))]
    download = zipfile.ZipFile(io.BytesIO(b"".join(administrator.get("/storage/41/download").streaming_content)))
    assert download.read(f"{wanted}/file") == wanted.encode()

    administrator.post("/storage/41/", {"action": "restore"})
    administrator.post("/storage/42/", {"action": "delete"})
    page = administrator.post("/storage/tidy/", follow=True)
    assert [name for name in contents(settings.MEDIA_ROOT) if "runs/" in name] == [f"{wanted}/file"]
    assert (page.context["piles"], [each["run_id"] for each in page.context["restored"]]) == ([], [41])
    administrator.post("/storage/41/", {"action": "delete-restored"})
    assert not present(wanted)


def test_files_that_are_recorded_and_gone_are_reported_until_they_return(home, administrator, tmp_path, capsys):
    run = run_now("collect", benchmark="toy/point", episodes=2, name="points")
    call_command("tidy")
    lost, kept = run.episodes.order_by("pk")
    shutil.move(settings.MEDIA_ROOT / lost.path, tmp_path / "backup")
    call_command("tidy")
    assert capsys.readouterr().out == f"Missing {lost.path}\n"
    page = administrator.get("/storage/").context
    assert ([(each["run"], each["folders"]) for each in page["missing"]], page["stored"]) == ([(run, 1)], kept.bytes)
    assert "The storage lacks 1 of" in administrator.get(f"/runs/{run.pk}/").text
    shutil.move(tmp_path / "backup", settings.MEDIA_ROOT / lost.path)
    call_command("tidy")
    assert administrator.get("/storage/").context["missing"] == []


def test_the_storage_page_is_for_administrators(home, member):
    assert {member.get("/storage/").status_code, member.post("/storage/1/", {"action": "delete"}).status_code} == {403}
