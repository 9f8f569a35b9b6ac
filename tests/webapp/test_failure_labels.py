"""Labelling failures, through the viewer's own forms."""

import pytest

from jobs.catalog.failure_labels import key_names
from tests.support.browsing import browser, complaints, form_on, press, send
from tests.support.synthetic import evaluation
from webapp.access import member_named

pytestmark = [pytest.mark.postgresql, pytest.mark.usefixtures("records")]


@pytest.fixture
def failure():
    return evaluation("p", "FSE").episodes.get(outcome="failure")


def stored(episode):
    episode.refresh_from_db()
    return episode.label, episode.labelled_by


def test_a_key_sets_and_clears_and_never_replaces_a_label_unseen(failure):
    ada, bo, page = browser(member_named("ada")), browser(member_named("bo")), f"/episodes/{failure.pk}/"
    stale, agreeing = form_on(bo.get(page), "2collision"), form_on(bo.get(page), "4stuck")
    assert "by ada" in press(ada, page, "4stuck").text and stored(failure) == ("stuck", "ada")
    assert not complaints(send(bo, agreeing)) and stored(failure) == ("stuck", "ada")
    assert "ada has meanwhile labelled it" in complaints(send(bo, stale))[0] and stored(failure) == ("stuck", "ada")
    clearing = form_on(ada.get(page), "4stuck")
    press(bo, page, "2collision")
    assert complaints(send(ada, clearing)) and stored(failure) == ("collision", "bo")
    press(ada, page, "2collision")
    assert stored(failure) == ("", "")


def test_a_viewer_only_reads_labels_and_only_failures_take_one(failure, member):
    member.post(f"/episodes/{failure.pk}/label/", {"label": " too\u00a0 slow "})
    page = browser(member_named("vi", "viewer")).get(f"/episodes/{failure.pk}/").text
    assert "<p>too slow</p>" in page and "by member" in page and "/label/" not in page
    for label in ("x" * 41, "(none)", "a\x07"):
        assert complaints(
            member.post(f"/episodes/{failure.pk}/label/", {"label": label, "seen": "too slow"}, follow=True)
        )
    for other in failure.run.episodes.exclude(pk=failure.pk):
        refusal = member.post(f"/episodes/{other.pk}/label/", {"label": "stuck"}, headers={"HX-Request": "true"})
        assert refusal.status_code == 422 and "Only a failure" in refusal.text and stored(other) == ("", "")
    assert stored(failure) == ("too slow", "member")


def test_two_people_name_keys_and_episodes_keep_their_labels(failure):
    ada, bo, page = browser(member_named("ada")), browser(member_named("bo")), f"/episodes/{failure.pk}/"
    press(ada, page, "4stuck")
    stale = form_on(bo.get(page), "Save the names")
    press(ada, page, "Save the names", **{"name.4": "", "name.6": "<b>slips"})
    assert "has just changed key 6" in complaints(send(bo, stale, **{"name.1": "lost", "name.6": "wobbles"}))[0]
    assert "cannot both" in complaints(send(bo, stale, **{"name.7": "collision"}))[0]
    assert not complaints(send(bo, stale, **{"name.7": "wobbles"}))
    assert [key_names()[key] for key in (1, 4, 6, 7)] == ["bad grasp", "", "<b>slips", "wobbles"]
    assert stored(failure) == ("stuck", "ada")
    assert "<b>slips" not in press(bo, page, "stuck").text and stored(failure) == ("", "")
