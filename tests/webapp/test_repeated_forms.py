import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.apps import apps
from django.conf import settings
from django.db import OperationalError, connection

from jobs.models import Dataset, Group, Run
from tests.support.browsing import browser, complaints, form_on, press, send, twin
from tests.support.helpers import work
from tests.support.import_fixtures import hdf5
from tests.support.synthetic import evaluation
from webapp.access import member_named
from webapp.models import ApiToken

PIPELINE = {"collect.benchmark": "toy/point", "collect.episodes": "2"}


@pytest.fixture
def ada(django_user_model):
    return browser(member_named("ada", "administrator"))


def everything_stored():
    return str([list(model.objects.values()) for model in apps.get_models()])


@pytest.mark.postgresql
def test_simultaneous_clicks_on_launch_queue_one_pipeline(home, ada):
    form, together = form_on(ada.get("/launch/"), "Launch"), threading.Barrier(3)

    def click(client):
        together.wait()
        try:
            return client.post(form.action, form.values | PIPELINE)
        finally:
            connection.close()

    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(click, [twin(ada) for _ in range(3)]))
    assert (Group.objects.count(), Run.objects.count()) == (1, 3)
    assert [answer.url for answer in answers] == [f"/groups/{Group.objects.get().pk}/"] * 3


def test_changed_fresh_and_refused_forms_are_new_work(records, ada):
    form = form_on(ada.get("/launch/collect/"), "Launch")
    for episodes in ("1", "2", "1", "2"):
        send(ada, form, benchmark="toy/point", episodes=episodes)
    assert [run.params["episodes"] for run in Run.objects.order_by("pk")] == [1, 2]
    press(ada, "/launch/collect/", "Launch", benchmark="toy/point", episodes="1")
    assert Run.objects.count() == 3
    taken = Run.objects.latest("pk")
    assert send(ada, form, benchmark="toy/point", name=taken.params["name"]).status_code == 422
    press(ada, f"/runs/{taken.pk}/", "Cancel")
    assert not complaints(send(ada, form, benchmark="toy/point", name=taken.params["name"]))
    assert Run.objects.count() == 4


def test_going_back_to_an_earlier_value_is_saved(records, ada):
    run = evaluation("a", "S", status="queued")
    page = ada.get(f"/runs/{run.pk}/")
    for button in ("High", "Low", "High"):
        send(ada, form_on(page, button))
        assert Run.objects.get().priority == Run.PRIORITIES[button.lower()]


def test_cancel_and_delete_report_success_both_times(records, ada):
    run = evaluation("a", "SSF", status="running")
    doomed = evaluation("b", "S")
    for form in [
        form_on(ada.get(f"/runs/{run.pk}/"), "Cancel"),
        form_on(press(ada, f"/runs/{doomed.pk}/", "Delete…"), "Delete for good"),
    ]:
        first, second = send(ada, form), send(ada, form)
        assert not complaints(first) + complaints(second) and first.redirect_chain == second.redirect_chain
    assert first.text.count("Deleted 1") == second.text.count("Deleted 1") == 1
    assert Run.objects.count() == 1


@pytest.mark.usefixtures("runs_in_process")
def test_an_upload_its_import_and_a_new_version_are_each_done_once(home, ada, tmp_path):
    hdf5(tmp_path / "demo.hdf5")
    content, form = (tmp_path / "demo.hdf5").read_bytes(), form_on(ada.get("/launch/import/"), "Preview")

    def upload():
        file = io.BytesIO(content)
        file.name = "demo.hdf5"
        return send(ada, form, file=file)

    upload()
    preview = form_on(upload(), "Import")
    assert [complaints(send(ada, preview)) for _ in range(2)] == [[], []]
    assert (Run.objects.count(), len(list(settings.MEDIA_ROOT.glob("uploads/*")))) == (1, 1)
    assert work(Run.objects.get()).status == "succeeded"
    assert not complaints(send(ada, preview)), "though the upload is gone by now"
    version = form_on(ada.get(f"/datasets/{Dataset.objects.get().pk}/split/"), "Split")
    assert [complaints(send(ada, version, percent="34")) for _ in range(2)] == [[], []]
    assert Dataset.objects.count() == 3


@pytest.mark.parametrize(
    ("address", "button", "typed", "secret"),
    [
        ("/account/", "Create a token", {}, r"ry_[\w-]+"),
        ("/access/", "Add a person", {"name": "mia"}, r"/sign-in/\d+/[\w-]+"),
    ],
)
def test_a_reload_shows_the_same_secret_which_is_not_stored(records, ada, address, button, typed, secret):
    form = form_on(ada.get(address), button)
    first, second = (re.findall(secret, send(ada, form, **typed).text) for _ in range(2))
    assert first == second and len(first) == 1 and ApiToken.objects.count() <= 1
    assert first[0] not in everything_stored()
    press(ada, "/", "Sign out")
    assert first[0] not in send(ada, form, **typed).text


def test_a_double_click_on_a_new_password_keeps_one_signed_in(records, ada, settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    form, typed = form_on(ada.get("/account/"), "Set the password"), "correct horse battery"
    form.values |= {"new_password1": typed, "new_password2": typed}
    twin(ada).post(form.action, form.values)  # the second click makes the browser drop this answer
    assert "Your password is set" in send(ada, form).text
    assert ada.get("/runs/").status_code == 200


def test_work_that_cannot_be_remembered_still_reports_success(records, ada):
    def full_disk(execute, sql, *arguments):
        if sql.startswith('INSERT INTO "webapp_'):
            raise OperationalError("database or disk is full")
        return execute(sql, *arguments)

    run = evaluation("a", "S", status="running")
    with connection.execute_wrapper(full_disk):
        assert not complaints(press(ada, f"/runs/{run.pk}/", "Cancel"))
    assert Run.objects.get().status == "cancelled"
