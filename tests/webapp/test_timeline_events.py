"""The events that the viewer is given, for one episode and side by side."""

import json

from jobs.storage import storage
from tests.support.helpers import run_now


def test_a_cause_is_marked_once_at_its_step(home, member):
    good, bad = (run_now("evaluate", policy=name, benchmark="toy/point", episodes=1) for name in ("expert", "zero"))
    episode = bad.episodes.get()
    file = storage().local_path(episode.path) / "episode.json"
    plain = json.loads(file.read_text())
    assert member.get(f"/episodes/{episode.pk}/").context["timeline"]["events"] == []

    reported = {"stages": ["grasped", "succeeded"], "events": [[3, "grasped"], [9, "dropped"], [15, "stalled"]]}
    for cause, step, marks in (
        ("dropped", 9, [(3, "Grasped", "stage"), (9, "Dropped", "cause"), (15, "Stalled", "")]),
        ("undone", 5, [(3, "Grasped", "stage"), (5, "Undone", "cause"), (9, "Dropped", ""), (15, "Stalled", "")]),
        ("too slow", None, [(3, "Grasped", "stage"), (9, "Dropped", ""), (15, "Stalled", "")]),
    ):
        file.write_text(json.dumps(plain | reported | {"cause": cause, "cause_step": step}))
        (alone,) = member.get(f"/episodes/{episode.pk}/").context["timeline"]["events"]
        (beside,) = member.get(f"/compare/flips/?run={good.pk}&run={bad.pk}").context["clock"]["events"]
        assert [(mark["step"], mark["name"], mark["kind"]) for mark in alone["marks"]] == marks
        assert beside == {"title": "zero", "marks": alone["marks"]}
