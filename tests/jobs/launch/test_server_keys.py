"""Registered servers: their keys, and editing them."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from jobs.errors import RunFailed
from jobs.models import Checkpoint, Run
from tests.support.browsing import browser, complaints, form_on, press, send
from tests.support.helpers import rollyard
from tests.support.stored_homes import STORED, unpack
from tests.support.synthetic import evaluation
from webapp.access import member_named

KEY, HERE, THERE = "sesame-0123456789", "ws://127.0.0.1:1", "ws://127.0.0.1:2"


@pytest.fixture
def ada(records):
    return browser(member_named("ada"))


@pytest.fixture
def edit(ada):
    press(ada, "/launch/server/", "Register", name="lab", url=HERE, api_key=KEY)
    return f"/checkpoints/{Checkpoint.objects.get().pk}/edit/"


def stored():
    server = Checkpoint.objects.get()
    return server.info_json["config"]["url"], server.api_key, server.info_json["connections"]


def test_the_database_holds_no_key_and_another_secret_is_told_the_remedy(edit, ada, settings, tmp_path):
    assert KEY not in str(list(Checkpoint.objects.values())) and Checkpoint.objects.get().api_key == KEY
    settings.SECRET_KEY = "x" * 50
    assert Checkpoint.objects.get().api_key == KEY, "the home's own secret still opens it"
    settings.SECRET_KEY_FILE = tmp_path / "another host's"
    with pytest.raises(RunFailed, match="Set ROLLYARD_SECRET_KEY on every host"):
        _ = Checkpoint.objects.get().api_key
    ada = browser(member_named("ada"))
    assert not complaints(ada.get(edit.removesuffix("edit/")))
    press(ada, edit, "Save", api_key="new")
    assert Checkpoint.objects.get().api_key == "new"


def test_plain_keys_of_an_earlier_home_are_encrypted_and_leave_no_trace(own_home):
    unpack(STORED, home := Path(own_home["ROLLYARD_HOME"]))
    with closing(sqlite3.connect(home / "rollyard.sqlite3")) as database:
        database.executescript(f"""
            PRAGMA secure_delete = OFF;
            UPDATE jobs_checkpoint SET api_key = '{KEY}' WHERE id = 1;
            UPDATE jobs_checkpoint SET api_key = '{KEY * 5000}' WHERE id = 2;
            UPDATE jobs_checkpoint SET api_key = '' WHERE id = 2;
        """)
    keys = rollyard(
        "shell", "-v", "0", "-c", "print([c.api_key for c in Checkpoint.objects.order_by('pk')])", env=own_home
    )
    assert keys.stdout.strip() == str([KEY, ""]), keys.stderr
    assert not [file.name for file in home.glob("rollyard.sqlite3*") if KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("last_try", "key"), [({}, KEY), ({"api_key": "other"}, "other"), ({"api_key.none": "on"}, "")]
)
def test_a_refused_form_keeps_the_key_without_showing_it(ada, last_try, key):
    first = press(ada, "/launch/server/", "Register", name="lab", url="gpu-1", api_key=KEY)
    second = send(ada, form_on(first, "Register"), url="gpu-2")
    assert (first.status_code, second.status_code) == (422, 422) and KEY not in first.text + second.text
    send(ada, form_on(second, "Register"), url=HERE, **last_try)
    assert Checkpoint.objects.get().api_key == key


def test_a_kept_key_is_of_no_use_to_somebody_else(ada):
    kept = form_on(press(ada, "/launch/server/", "Register", api_key=KEY), "Register").values["api_key.kept"]
    page = press(
        browser(member_named("bob")), "/launch/server/", "Register", name="b", url=HERE, **{"api_key.kept": kept}
    )
    assert "Type it again" in page.text and not Checkpoint.objects.exists()


def test_a_server_is_edited_and_its_key_never_follows_it_to_another_address(ada, edit):
    assert KEY not in ada.get(edit).text
    assert not complaints(press(ada, edit, "Save", connections="4")) and stored() == (HERE, KEY, 4)
    for refused in ({"connections": "0"}, {"url": THERE}, {"url": "ws://not-allowed.test:1", "api_key": "new"}):
        assert press(ada, edit, "Save", **refused).status_code == 422 and stored() == (HERE, KEY, 4)
    press(ada, edit, "Save", url=THERE, api_key="new", connections="")
    assert stored() == (THERE, "new", None)
    press(ada, edit, "Save", layout="libero", **{"api_key.none": "on"})
    assert stored() == (THERE, "", None) and Checkpoint.objects.get().info_json["mapping"]


def test_an_edit_never_joins_two_policies_in_one_row(ada, edit):
    evaluation(Checkpoint.objects.get(), "SF", status="running")
    moved = {"url": THERE, "api_key": KEY}
    assert "is using the server" in press(ada, edit, "Save", **moved, same_model="on").text
    Run.objects.update(status="succeeded")
    assert "under a new name" in press(ada, edit, "Save", layout="libero", same_model="on").text
    unconfirmed = press(ada, edit, "Save", **moved)
    assert unconfirmed.status_code == 422 and stored() == (HERE, KEY, None)
    send(ada, form_on(unconfirmed, "Save"), same_model="on")
    assert stored() == (THERE, KEY, None)


def test_two_people_edit_one_server(ada, edit):
    bob = browser(member_named("bob"))
    his = form_on(bob.get(edit), "Save")
    press(ada, edit, "Save", url=THERE, api_key="hers")
    assert not complaints(send(bob, his, connections="2")) and stored() == (THERE, "hers", 2)
    refused = send(bob, his, api_key="for-the-old-address")
    assert "A colleague has just changed" in refused.text and stored() == (THERE, "hers", 2)
    send(bob, form_on(refused, "Save"), api_key="his")
    assert stored() == (THERE, "his", 2)
