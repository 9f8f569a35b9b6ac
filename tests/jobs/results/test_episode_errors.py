"""An episode's error may be a whole traceback."""

import html
import traceback

import pytest

from jobs.results.episode_errors import headline
from tests.support.reading import words
from tests.support.synthetic import evaluation


def raised(error):
    try:
        raise error
    except type(error):
        return traceback.format_exc()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (raised(ValueError("no grip")), "ValueError: no grip"),
        (f"{raised(KeyError('a'))}\nDuring handling:\n\n{raised(ValueError('no grip'))}", "ValueError: no grip"),
        (f"The policy failed: {raised(ValueError('no grip'))}", "ValueError: no grip"),
        (raised(RuntimeError("Cannot load:\n\tsize mismatch\nTry again")), "RuntimeError: Cannot load:"),
        ("The episode took more than its 3 s", "The episode took more than its 3 s"),
        ("", ""),
    ],
)
def test_a_headline_names_the_exception(error, expected):
    assert headline(error) == expected


@pytest.mark.parametrize("began", [True, False])
def test_a_run_counts_its_errors_and_only_the_episodes_page_opens_with_a_traceback(records, member, began):
    run, common = evaluation("a", "E" * 10), raised(ValueError("<b>no grip</b>"))
    texts = ["lost", common, common, f"Another route\n{common}", *(f"odd {number}" for number in range(6))]
    for index, text in enumerate(texts):
        run.episodes.filter(index=index).update(error=text)
    if not began:
        run.update(fingerprint={})
    page = member.get(f"/runs/{run.pk}/")
    assert "3 × ValueError: <b>no grip</b> Traceback" in words(page) and "3 × Other errors" in words(page)
    assert page.text.count("Traceback") == 1 and "<b>no grip" not in page.text
    grid = member.get("/episodes/")
    assert "ValueError: <b>no grip</b>" in words(grid) and "Traceback" not in grid.text
    own = member.get(f"/episodes/{run.episodes.get(index=1).pk}/").text
    assert f'traceback">{html.escape(common)}</pre>' in own
