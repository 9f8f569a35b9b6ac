"""Saving erases nothing of a colleague's, and what cannot be saved is given back."""

import html

import pytest
from django.apps import apps
from django.contrib.sessions.models import Session
from django.db import connection

from jobs.models import Checkpoint, Run
from tests.support.browsing import browser, complaints, form_on, press, send
from tests.support.synthetic import checkpoint, evaluation
from webapp.access import member_named, sign_in_path

pytestmark = pytest.mark.usefixtures("records")

NOTE = 'Grip <slips> & "drops"'


@pytest.fixture
def ada(settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    (user := member_named("ada")).set_password("a long password")
    user.save()
    return browser(user)


@pytest.fixture
def run():
    return evaluation("a", "SF")


def labels(record):
    record.refresh_from_db()
    return sorted(tag.name for tag in record.tags.all()), record.notes


def sign_in(client, page):
    return send(client, form_on(page, "Sign in"), username="ada", password="a long password")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"tags": "old, a", "notes": "Mine"}, {"tags": "old, b"}, (["a", "b", "old"], "Mine")),
        ({"tags": ""}, {"notes": "One\r\n3"}, ([], "One\n3")),
        ({"tags": "old, a"}, {"tags": ""}, (["a"], "One\nTwo")),
        ({"notes": "One\r\nTwo\r\nA"}, {"notes": "One\r\nTwo\r\nB"}, (["old"], "One\nTwo\nA\n\nB")),
        ({"notes": "1\r\nTwo"}, {"notes": "Uno\r\nTwo"}, (["old"], "1\nTwo\n\nUno")),
        ({"notes": "Grip"}, {"notes": "Grip slips"}, (["old"], "Grip slips")),
        ({"notes": "ok"}, {"notes": "It looks broken"}, (["old"], "ok\n\nIt looks broken")),
        ({"notes": "good"}, {"notes": "not good"}, (["old"], "good\n\nnot good")),
        ({"notes": "seed 1"}, {"notes": "seed 12"}, (["old"], "seed 1\n\nseed 12")),
        ({"notes": "Theirs"}, {"notes": ""}, (["old"], "Theirs")),
        ({}, {"notes": "", "tags": ""}, ([], "")),
    ],
)
def test_two_people_edit_one_record(ada, run, first, second, expected):
    bob, address = browser(member_named("bob")), f"/runs/{run.pk}/"
    press(ada, address, "Save", tags="old", notes="One\r\nTwo")
    hers, his = form_on(ada.get(address), "Save"), form_on(bob.get(address), "Save")
    send(ada, hers, **first)
    page = send(bob, his, **second)
    assert labels(run) == expected
    assert ("changed meanwhile" in page.text) == ("notes" in first and second.get("notes", expected[1]) != expected[1])


def test_refused_notes_can_be_corrected_and_still_erase_nothing(ada, run):
    refused = press(ada, f"/runs/{run.pk}/", "Save", tags="x" * 41, notes=NOTE)
    assert html.escape(NOTE) in refused.text and labels(run) == ([], "")
    Run.objects.update(notes="y" * 19_990)
    too_long = send(ada, form_on(refused, "Save"), tags="x")
    assert "exceed 20,000" in too_long.text and html.escape(NOTE) in too_long.text
    Run.objects.update(notes="Theirs")
    assert send(ada, form_on(too_long, "Save")).wsgi_request.path == f"/runs/{run.pk}/"
    assert labels(run) == (["x"], f"Theirs\n\n{NOTE}")


@pytest.mark.parametrize("button", ["Archive…", "Delete…"])
def test_the_other_buttons_of_the_notes_form_save_first(ada, run, button):
    press(ada, f"/runs/{run.pk}/", button, tags="bad", notes=NOTE)
    assert labels(run) == (["bad"], NOTE) and not run.archived


@pytest.mark.parametrize("after_reading", [False, True])
def test_notes_on_a_record_that_is_being_deleted_are_given_back(ada, after_reading):
    form, reads = form_on(ada.get(f"/checkpoints/{checkpoint('doomed').pk}/"), "Save"), []

    def delete_once_it_is_read(execute, sql, *arguments):
        if sql.startswith("SAVEPOINT") and reads == ["read"]:
            reads.append("deleted")
            Checkpoint.objects.all().delete()
        if not reads and '"jobs_checkpoint"."notes"' in sql:
            reads.append("read")
        return execute(sql, *arguments)

    if not after_reading:
        Checkpoint.objects.all().delete()
    with connection.execute_wrapper(delete_once_it_is_read):
        page = send(ada, form, notes=NOTE)
    assert page.status_code == 404 and "deleted" in page.text and html.escape(NOTE) in page.text


def test_somebody_who_has_become_a_viewer_gets_their_note_back(ada, run):
    form = form_on(ada.get(f"/runs/{run.pk}/"), "Save")
    member_named("ada", "viewer")
    page = send(ada, form, notes=NOTE)
    assert page.status_code == 403 and html.escape(NOTE) in page.text and labels(run) == ([], "")


def test_a_refused_bulk_action_keeps_its_text_and_ticks(ada, run):
    chosen = run.episodes.first()
    page = press(ada, "/episodes/", "Make dataset", selected=chosen.pk, dataset_name="a@b", tags="later")
    values = form_on(page, "Make dataset").values
    assert complaints(page) and (values["dataset_name"], values["tags"]) == (["a@b"], ["later"])
    assert page.context["list"]["selected"] == [chosen.pk]
    assert form_on(ada.get("/episodes/"), "Make dataset").values["dataset_name"] == [""]


def test_a_refused_form_keeps_a_choice_that_is_no_longer_offered(ada):
    checkpoint("shelved")
    form = form_on(ada.get("/launch/sweep/"), "Launch")
    Checkpoint.objects.update(archived=True)
    refused = send(ada, form, policies=["shelved", "zero"], benchmarks="toy/point", episodes="many")
    assert sorted(form_on(refused, "Launch").values["policies"]) == ["shelved", "zero"]


@pytest.mark.parametrize("by", ["password", "link", "password, with no cookie left"])
def test_a_note_outlasts_the_end_of_a_session(ada, run, by):
    form = form_on(ada.get(f"/runs/{run.pk}/"), "Save")
    Session.objects.all().delete()
    if "no cookie" in by:
        ada.cookies.clear()
    page = send(ada, form, notes=NOTE)
    page = press(ada, sign_in_path(member_named("ada")), "Sign in") if by == "link" else sign_in(ada, page)
    assert page.status_code == 200 and html.escape(NOTE) in page.text
    assert not complaints(send(ada, form_on(page, "Send it again")))
    assert labels(run) == ([], NOTE) and ada.get("/unsent/").url == "/"


def test_a_held_form_keeps_its_key_but_never_shows_or_stores_it(ada):
    form = form_on(ada.get("/launch/server/"), "Register")
    Session.objects.all().delete()
    page = send(ada, form, name="lab", url="ws://127.0.0.1:1", api_key="sesame-123")
    sessions = [each.get_decoded() for each in Session.objects.all()]
    assert "sesame" not in str([sessions, *(list(model.objects.values()) for model in apps.get_models())])
    page = sign_in(ada, page)
    assert "sesame" not in page.text
    send(ada, form_on(page, "Send it again"))
    assert Checkpoint.objects.get().api_key == "sesame-123"


def test_a_button_pressed_after_the_session_ended_leads_back_to_its_page(ada):
    address = f"/runs/{evaluation('a', 'S', status='running').pk}/"
    form = form_on(ada.get(address), "Cancel")
    Session.objects.all().delete()
    page = ada.post(
        form.action, form.values, follow=True, headers={"Host": "testserver", "Referer": f"http://testserver{address}"}
    )
    assert sign_in(ada, page).wsgi_request.path == address
    assert "Go to the overview" in ada.get(form.action).text


def test_a_stranger_cannot_fill_the_database_with_forms():
    pages = [browser().post("/bulk/runs/", {"notes": NOTE}) for _ in range(12)]
    assert Session.objects.count() == 10 and html.escape(NOTE) in pages[-1].text


def test_a_page_from_before_the_last_sign_in_offers_its_form_again(ada, run):
    form, old_sign_in = form_on(ada.get(f"/runs/{run.pk}/"), "Save"), ada.get("/sign-in/?next=/runs/")
    sign_in(ada, ada.get("/sign-in/"))
    assert sign_in(ada, old_sign_in).wsgi_request.path == "/runs/"
    forged = ada.post(form.action, form.values | {"notes": NOTE}, headers={"Origin": "http://elsewhere.test"})
    assert forged.status_code == 403 and "Send it again" not in forged.text
    page = send(ada, form, notes=NOTE)
    assert html.escape(NOTE) in page.text and labels(run) == ([], "")
    send(ada, form_on(page, "Send it again"))
    assert labels(run) == ([], NOTE)


def test_a_stale_sign_in_form_asks_again(ada):
    page = (client := browser()).get("/sign-in/?next=/runs/")
    client.cookies.clear()
    again = sign_in(client, page)
    assert "CSRF verification" not in again.text and form_on(again, "Sign in").values["username"] == ["ada"]
    assert sign_in(client, again).wsgi_request.path == "/runs/"


def test_a_clone_does_not_land_on_the_namesake_of_a_deleted_input(ada):
    original = evaluation("gone", "S", inputs=["checkpoint gone"])
    Run.objects.update(params={"policy": "gone", "benchmark": "toy/point"})
    checkpoint("gone")
    page = ada.get(f"/launch/evaluate/?clone={original.pk}")
    values = form_on(page, "Launch").values
    assert (values["policy"], values["benchmark"]) == ([""], ["toy/point"]) and "the checkpoint gone" in page.text
