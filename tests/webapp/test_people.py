import re
import time

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client

from jobs.errors import BadParameters
from tests.support.browsing import browser, complaints, form_on, press, send, twin
from tests.support.helpers import rollyard
from webapp.access import member_named, sign_in_path
from webapp.models import ApiToken

pytestmark = pytest.mark.usefixtures("records")

OLD, NEW = "the forgotten password", "correct horse battery"


@pytest.fixture(autouse=True)
def quick_passwords(settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]


@pytest.fixture
def admin():
    return browser(member_named("admin"))


@pytest.fixture
def mia():
    return User.objects.create_user("mia", password=OLD)


def signed_in_as(client):
    page = client.get("/account/")
    return page.context["user"].username if page.status_code == 200 else None


def opened(link):
    """A new browser that has opened the link, and confirmed if it was asked to."""
    page = (client := browser()).get(link, follow=True)
    if page.status_code == 200 and page.wsgi_request.path == link:
        send(client, form_on(page, "Sign in"))
    return client


def with_password(name, password):
    press(client := browser(), "/sign-in/", "Sign in", username=name, password=password)
    return client


class Keys:
    """A session, an unused link and a token of one person."""

    def __init__(self, user):
        self.session = browser(user)
        self.link, self.token = sign_in_path(User.objects.get(pk=user.pk)), ApiToken.issue(user)

    def working(self):
        works = {
            "session": signed_in_as(self.session),
            "link": signed_in_as(opened(self.link)),
            "token": Client(headers={"Authorization": f"Bearer {self.token}"}).get("/api/v1/runs").status_code == 200,
        }
        return {name for name in works if works[name]}


def on_person(admin, person, button):
    assert not complaints(send(admin, form_on(admin.get("/access/"), button, id=person.pk)))


def test_a_preview_does_not_use_a_link_up(mia):
    link, scanner, client = sign_in_path(mia), browser(), browser()
    scanner.head(link), scanner.get(link, follow=True)
    assert signed_in_as(scanner) is None
    scanner.post(link, follow=True)
    assert signed_in_as(scanner) is None, "only the page's own form signs a browser in"
    form = form_on(client.get(link), "Sign in")
    twin(client).post(form.action, form.values)  # the first half of a double click
    assert not complaints(send(client, form)) and signed_in_as(client) == "mia"
    assert not complaints(send(client, form)) and signed_in_as(opened(link)) is None


def test_nothing_comes_back_after_a_suspension(admin, mia):
    keys, bystander = Keys(mia), Keys(member_named("bob"))
    on_person(admin, mia, "Suspend")
    on_person(admin, mia, "Restore")
    assert keys.working() == set()
    assert bystander.working() == Keys(mia).working() == {"session", "link", "token"}
    assert signed_in_as(with_password("mia", OLD)) == "mia"


def test_nothing_comes_back_for_somebody_who_was_only_marked_as_suspended(admin, mia):
    keys = Keys(mia)
    User.objects.filter(pk=mia.pk).update(is_active=False)
    on_person(admin, mia, "Restore")
    assert keys.working() == set()


def test_a_suspended_administrator_keeps_no_link_to_another_account(admin, mia):
    rogue = member_named("rogue", "administrator")
    page = send(client := browser(rogue), form_on(client.get("/access/"), "Sign-in link", id=mia.pk))
    on_person(admin, rogue, "Suspend")
    assert signed_in_as(opened(re.search(r"/sign-in/\d+/[\w-]+/", page.text)[0])) is None
    for command in ("link", "token"):
        with pytest.raises(BadParameters, match="rogue is suspended"):
            call_command(command, "rogue")


def test_a_former_administrator_keeps_no_link_to_another_account(admin, mia):
    former = member_named("former", "administrator")
    page = send(client := browser(former), form_on(client.get("/access/"), "Sign-in link", id=mia.pk))
    send(admin, form_on(admin.get("/access/"), "Change role", id=former.pk), role="viewer")
    assert signed_in_as(opened(re.search(r"/sign-in/\d+/[\w-]+/", page.text)[0])) is None


@pytest.mark.parametrize(
    ("button", "left"), [("End sessions", {"link", "token"}), ("Cancel links", {"session", "token"})]
)
def test_an_administrator_ends_sessions_and_cancels_links(admin, mia, button, left):
    keys = Keys(mia)
    on_person(admin, mia, button)
    assert keys.working() == left and signed_in_as(admin) == "admin"


def test_a_forgotten_password_is_replaced_soon_after_using_a_link(mia, monkeypatch):
    new = {"new_password1": NEW, "new_password2": NEW}
    thief, client = with_password("mia", OLD), opened(sign_in_path(User.objects.get(pk=mia.pk)))
    assert press(thief, "/account/", "Set the password", **new).status_code == 422
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda now=time.time: now() + 3601)
        assert press(client, "/account/", "Set the password", **new).status_code == 422
    assert not complaints(press(client, "/account/", "Set the password", **new))
    assert [signed_in_as(each) for each in (thief, with_password("mia", OLD), with_password("mia", NEW))] == [
        None,
        None,
        "mia",
    ]
    assert press(client, "/account/", "Set the password", **new).status_code == 422, "the link allows one change"


@pytest.mark.parametrize("name", ["ｍｉａ", "Mia", " MIA "])
def test_another_spelling_is_the_same_person(admin, mia, name):
    page = press(admin, "/access/", "Add a person", name=name)
    assert "There is already somebody named &#x27;mia&#x27;" in page.text
    assert form_on(page, "Add a person").values["name"] == [name]
    assert member_named(name) == mia and User.objects.count() == 2
    assert signed_in_as(with_password(name, OLD)) == "mia"


def test_existing_people_whose_names_differ_only_by_case_both_sign_in(mia):
    other = User.objects.create_user("Mia", password=NEW)
    assert [signed_in_as(with_password(*each)) for each in [("mia", OLD), ("Mia", NEW), ("Mia", OLD)]] == [
        "mia",
        "Mia",
        None,
    ]
    assert (member_named("mia"), member_named("Mia")) == (mia, other)
    with pytest.raises(BadParameters, match="mia or Mia"):
        member_named("MIA")


def test_hsts_binds_only_this_host(own_home):
    ask = "from django.test import Client; print(Client().get('/healthz', secure=True, HTTP_HOST='lab.test').headers)"
    headers = rollyard("shell", "-v", "0", "-c", ask, env=own_home | {"ROLLYARD_URL": "https://lab.test"}).stdout
    assert "'Strict-Transport-Security': 'max-age=31536000'" in headers
